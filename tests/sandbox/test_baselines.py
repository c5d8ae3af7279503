"""Who holds the GPU's lock while a baseline is compiled. The lock is real, and Inductor compiles for the CPU."""

import fcntl
import os

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from kernelloop.sandbox.check import baselines
from kernelloop.sandbox.check.gpu_lock import GpuLock, Watchdog
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.protocol.jobs import Calibration, Variant
from kernelloop.sandbox.record.tracer import trace_task

TASK = """import torch

class Model(torch.nn.Module):
    def forward(self, x, y):
        rows = torch.diagonal(x.view(8, 8, 4)).sum() + x.as_strided((4, 4), (8, 2), 3).sum()
        return torch.softmax(x[:, 1:].t(), 0) + rows, y.flatten()[3:] * 2

def get_inputs():
    return [torch.rand(8, 32), torch.rand(6, 10)[1:, ::2]]

def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_the_gpu_is_free_while_the_host_compiles_and_a_large_task_holds_no_inputs(tmp_path, monkeypatch):
    from torch._inductor import compile_fx

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch._inductor.config, "force_disable_caches", True)
    gate, room, other = (os.open(tmp_path / name, os.O_RDWR | os.O_CREAT) for name in ("gate", "room", "room"))
    lock, variant, seen, compile = GpuLock([gate, room], Watchdog(print)), Variant(seed=1), [], compile_fx.compile_fx
    reference = Reference(TASK, trace_task(TASK, False), torch.device("cpu"), Calibration(seed=0), False)

    def watched(graph, inputs, **options):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_UN)
        seen.append(sum(each.untyped_storage().nbytes() for each in inputs))
        run = compile(graph, inputs, **options)
        return lambda *arguments: (seen.append(lock.is_alone), run(*arguments))[1]

    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda *a, **k: (compile if "decompositions" in k else watched)(*a, **k)
    )
    codes = []
    for holding in lock.together, lock.alone:
        with holding(), torch.inference_mode():
            (model, inputs), (code,) = run_and_get_code(baselines.compile_aside, reference, variant, lock)
            torch.testing.assert_close(inputs, reference.inputs(variant))
            torch.testing.assert_close(reference.forward(model, inputs), reference.run(variant))
            codes.append(code[code.index("async_compile = ") :])
    assert seen == [1264, True, False, 0, True, True] and codes[0] == codes[1]
