"""Real kernels in the user's process. Each is made to count as faster, since no test may depend on a time."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kernelloop
from kernelloop import Judge, Settings
from kernelloop.inference import Budget, gpu, write
from kernelloop.inference.optimizing import solutions
from kernelloop.inference.optimizing.kernel import FragmentKernel
from kernelloop.inference.standalone.runtime import load_source
from kernelloop.inference.twin import FallbackWarning

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::kernelloop.inference.twin.FallbackWarning")]
CLOSE = {"rtol": 3e-2, "atol": 3e-2}


@pytest.fixture(scope="module")
def gpu_judge():
    with Judge(Settings(device="cuda", profile=True, sanitize=True, workers_per_gpu=1)) as judge:
        yield judge


@pytest.fixture
def calls(monkeypatch, gpu_judge):
    made, run = [], FragmentKernel.run

    def favouring(clock):
        def timed(work):
            before = len(made)
            return clock(work) / (1e6 if len(made) > before else 1)

        return timed

    monkeypatch.setattr(FragmentKernel, "run", lambda self, tensors: made.append(self) or run(self, tensors))
    monkeypatch.setattr(gpu, "device_ms", favouring(gpu.device_ms))
    monkeypatch.setattr(gpu, "wall_ms", favouring(gpu.wall_ms))
    monkeypatch.setattr(solutions.Solutions, "_judge", lambda *_: gpu_judge)
    return made


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gain = nn.Linear(64, 128), nn.Parameter(torch.rand(64))

    def forward(self, x, *, scale=1.0):
        gate, value = self.up(x).chunk(2, -1)
        return F.silu(gate) * value * self.gain * scale


@torch.no_grad()
def test_optimize_the_back_end_and_loading_again_run_kernels(calls, monkeypatch, tmp_path):
    model, x = Gated().cuda().half().eval(), torch.randn(32, 64, device="cuda").half()
    fast = kernelloop.optimize(model, (x,), {"scale": 2.0}, folder=tmp_path, verdicts=1)
    assert fast.report and all(row.kept and row.verdict.correct for row in fast.report), str(fast.report)

    monkeypatch.setattr(solutions, "tune", None)
    torch.save(fast, saved := io.BytesIO())
    backed = torch.compile(model, backend="kernelloop", options={"folder": tmp_path})
    for each in fast, backed, torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        each(x, scale=2.0)
        next(each.parameters()).data.add_(1)
        before = len(calls)
        assert_close(each(x, scale=2.0), Gated.forward(each, x, scale=2.0), **CLOSE)
        assert len(calls) > before

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x, scale=2.0)
    model.gain.mul_(-1)
    graph.replay()
    assert_close(y, model(x, scale=2.0), **CLOSE)
    with pytest.warns(FallbackWarning):
        assert torch.equal(fast(x[:5]), model(x[:5]))


def test_training_runs_verified_backward_kernels(calls, tmp_path):
    def gated(x, gain):
        return F.silu(x) * gain

    args = [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((32, 64), (64,))]
    fast = kernelloop.optimize(gated, args, folder=tmp_path, verdicts=1)
    assert any(row.kept and row.backward for row in fast.report), str(fast.report)
    before = len(calls)
    assert_close(*(torch.autograd.grad(each(*args).square().sum(), args) for each in (fast, gated)), **CLOSE)
    assert len(calls) == before + 2


def test_a_written_kernel_runs_loaded_and_standalone(gpu_judge):
    module, x = nn.Sequential(nn.LayerNorm(64), nn.GELU()).cuda(), torch.randn(32, 64, device="cuda")
    written = write(module, [x], proposers=["writer"], judge=gpu_judge, budget=Budget(verdicts=1))
    assert written.confirmed and written.speedup_over_compile and "x torch.compile" in written.summary
    fast, alone = written.load(module), load_source(written.source).ModelNew().cuda()
    nn.init.normal_(module[0].weight)
    alone.load_state_dict(module.state_dict())
    with torch.no_grad():
        for each in fast, copy.deepcopy(fast), alone, copy.deepcopy(alone):
            assert_close(each(x), module(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="for inference"):
        alone(x).sum().backward()
    with pytest.warns(FallbackWarning, match="gradients"):
        fast(x).sum().backward()
    assert module[0].weight.grad.any()


@torch.no_grad()
def test_a_file_that_works_in_place_on_one_of_two_inputs_passes_live(gpu_judge):
    def gate(x, y):
        return x.mul_(y.sigmoid()) + y

    x, y = (torch.randn(32, 64, device="cuda") for _ in range(2))
    written = write(gate, [x.clone(), y], proposers=["writer"], judge=gpu_judge, budget=Budget(verdicts=1))
    ours, theirs = x.clone(), x.clone()
    assert written.confirmed
    assert_close((written.load(gate)(ours, y), ours), (gate(theirs, y), theirs), rtol=1e-4, atol=1e-4)
