from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from kernelloop import Settings, Verdict
from kernelloop.inference import gpu
from kernelloop.inference.optimizing import solutions
from kernelloop.inference.standalone.runtime import load_source


@pytest.fixture
def cpu_as_gpu(monkeypatch, tmp_path):
    """All of the GPU's path but for Triton, Inductor and the clock. A fragment's kernel is its task's own model.

    `calls` counts the kernels' calls, `edit` changes an answer's text, and `kernel_ms` is what a call adds to a time.
    """
    state = SimpleNamespace(calls=0, searched=[], edit=lambda source: source, kernel_ms=-0.1)
    correct = Verdict(status="correct", engine="interpret")

    def tune(tasks, judge, budget, chores):
        for task in tasks:
            state.searched.append(task)
            yield task, SimpleNamespace(code=f"{state.edit(task.source)}\nModelNew = Model\n"), correct, "", 1

    def kernel_module(answer, device):
        def call(*tensors):
            state.calls += 1
            with ThreadPoolExecutor(1) as thread:  # Inside an operator autograd is off, and a backward task needs it.
                return thread.submit(load_source(answer).ModelNew(), *(each.data for each in tensors)).result()

        return call

    def clock(work):
        before = state.calls
        work()
        return 100 + (state.calls - before) * state.kernel_ms * 50

    monkeypatch.setenv("KERNELLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr(solutions, "tune", tune)
    monkeypatch.setattr(
        solutions.Solutions, "_judge", lambda *_: SimpleNamespace(gpu="a stand-in", settings=Settings())
    )
    monkeypatch.setattr(gpu, "runs_kernels", lambda device: device.type == "cpu")
    monkeypatch.setattr(gpu, "kernel_module", kernel_module)
    monkeypatch.setattr(gpu, "inductor", lambda module, inputs, settings: module.forward)
    monkeypatch.setattr(gpu, "device_ms", clock)
    monkeypatch.setattr(gpu, "wall_ms", clock)
    state.through_aot = lambda: monkeypatch.setattr(gpu, "inductor", lambda module, args, _: aot_eager(module, args))
    torch.manual_seed(0)
    return state
