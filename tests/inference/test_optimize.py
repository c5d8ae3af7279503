import copy
import io
import json
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch.testing import assert_close

import kernelloop
from kernelloop import Settings, UserError
from kernelloop.inference import Unsolved, gpu
from kernelloop.inference.optimizing import model as optimizing
from kernelloop.inference.optimizing import planning, solutions
from kernelloop.inference.optimizing.lowering import allows_tf32
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.solutions import Solutions
from kernelloop.inference.twin import FallbackWarning
from kernelloop.sandbox.check.tolerance import tf32

pytestmark = pytest.mark.filterwarnings("error::kernelloop.inference.twin.FallbackWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.eps = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16), 0.5

    def forward(self, x, mask=None, *, scale=1.0):
        y = self.down(F.gelu(self.up(self.norm(x)))) * scale + self.eps
        y += x
        return {"y": y if mask is None else y.masked_fill(mask, 0), "extra": None}


def optimize(module, *args, **kwargs):
    return kernelloop.optimize(module, args, kwargs, quiet=True)


def gradients(module, x, **kwargs):
    x = x.clone().requires_grad_()
    y = module(x, **kwargs)
    y = y["y"] if isinstance(y, dict) else y
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()], materialize_grads=True)


def kernel_calls(state, call):
    before = state.calls
    with torch.no_grad():
        call()
    return state.calls - before


def test_equal_fragments_are_solved_once_and_each_copy_runs_its_kernel(cpu_as_gpu):
    model, x = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(8, 8), nn.SiLU(True)))), torch.randn(4, 8)
    fast = optimize(model.eval(), x)
    assert [(row.name, row.count, row.kept) for row in fast.report] == [("linear_silu", 3, True)]
    assert len(cpu_as_gpu.searched) == 1 and kernel_calls(cpu_as_gpu, lambda: assert_close(fast(x), model(x))) == 3
    assert "linear_silu" in str(fast.report) and json.dumps(fast.report.as_json())
    assert list(fast.state_dict()) == list(model.state_dict()) and fast[0] is model[0] and len(fast[:2]) == 2


def test_it_follows_its_weights_however_they_change_and_survives_copying(cpu_as_gpu):
    model, x = Block().eval(), torch.randn(4, 16)
    fast = optimize(model, x, scale=2.0)
    fast.load_state_dict(Block().state_dict())
    model.up.weight.data.mul_(2)
    model.down.bias = nn.Parameter(torch.ones(16))
    torch.save(fast, saved := io.BytesIO())
    twins = [fast, copy.deepcopy(fast), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    for twin in twins:
        assert kernel_calls(cpu_as_gpu, lambda twin=twin: assert_close(twin(x=x, scale=2.0), model(x, scale=2.0)))
        assert isinstance(twin, Block) and len(twin.report) == len(fast.report)
    assert twins[1].up.weight is not model.up.weight and len(cpu_as_gpu.searched) == len(fast.report)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: ((x[:3],), {}),
        lambda model, x: ((x.t().contiguous().t(),), {}),
        lambda model, x: ((model.double() and x.double(),), {}),
        lambda model, x: ((x,), {"scale": 3.0}),
        lambda model, x: ((x, x > 0), {}),
        lambda model, x: ((model.train() and x,), {}),
        lambda model, x: ((setattr(model, "eps", 0.25) or x,), {}),
        lambda model, x: ((model.up.register_forward_hook(lambda *call: call[2] * 2) and x,), {}),
    ],
    ids=["shape", "strides", "type", "constant", "optional", "mode", "setting", "hook"],
)
def test_what_was_not_verified_is_right_with_one_warning(cpu_as_gpu, change):
    model, x = Block().eval(), torch.randn(4, 16)
    fast = optimize(model, x)
    args, kwargs = change(fast, x)
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        for _ in range(2):
            assert_close(fast(*args, **kwargs), model(*args, **kwargs))
    assert [each.category for each in caught] == [FallbackWarning]


@torch.no_grad()
def test_a_later_hook_for_all_modules_is_called(cpu_as_gpu):
    fast = optimize(model := nn.Sequential(nn.Tanh(), nn.ELU()), x := torch.randn(4, 8))
    with nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 2), pytest.warns(FallbackWarning):
        assert_close(fast(x), model(x))


@pytest.mark.slow
def test_gradients_come_from_backward_kernels_or_from_the_original_ops(cpu_as_gpu):
    cpu_as_gpu.through_aot()
    model, x = Block(), torch.randn(4, 16)
    for trains in True, False:
        fast = optimize(model.train(trains), x.clone().requires_grad_(trains))
        assert any(row.backward and row.kept for row in fast.report) == trains
        gradients(fast, x)
        before = cpu_as_gpu.calls
        assert_close(gradients(fast, x), gradients(model, x))
        assert cpu_as_gpu.calls - before == 6 or not trains


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Hazards(nn.Module):
    """What a fragment must not be moved across."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        y = (self.norm(x) * self.gain).tanh() + 2
        before, column = y * 3 + 1, y[:, 0]
        column.mul_(3)
        kept = torch.zeros(4, 8)
        kept[1] = y[2].cos()
        with torch.no_grad():
            frozen = y.exp() + 1
        low, high = (F.dropout(y, 0.5, self.training) + Reversed.apply(y).sin() + y.detach()).chunk(2, -1)
        return torch.cat([high, low], -1) * (kept + 1) + before * frozen + y.max(-1, keepdim=True).values


def test_writes_randomness_modes_and_custom_gradients_stay_as_they_are(cpu_as_gpu):
    model, x = Hazards(), torch.randn(4, 8)
    original, state = copy.deepcopy(model), torch.get_rng_state()
    fast = optimize(model, x.clone().requires_grad_())
    assert_close(model.state_dict(), original.state_dict())
    assert torch.equal(state, torch.get_rng_state())
    assert all(row.kept for row in fast.report) and len(fast.report) > 4, fast.report.notes
    results = []
    for each in fast, original:
        torch.manual_seed(1)
        results.append((gradients(each, x), each.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ({"edit": lambda source: source.replace("gelu", "silu")}, "on the model's own values it is off"),
        ({"edit": lambda source: source.replace("F.gelu", "missing")}, "it fails here (NameError"),
        ({"kernel_ms": 0.1}, "Inductor is as fast"),
    ],
)
def test_a_kernel_that_is_wrong_broken_or_slow_here_is_not_used(cpu_as_gpu, fault, note):
    vars(cpu_as_gpu).update(fault)
    fast = optimize(lambda x: F.gelu(x + 1), x := torch.randn(4, 8))
    assert not fast.report[0].kept and note in fast.report[0].note
    assert not kernel_calls(cpu_as_gpu, lambda: assert_close(fast(x), F.gelu(x + 1)))


def test_a_model_that_disagrees_as_a_whole_runs_in_pytorch(cpu_as_gpu, monkeypatch):
    traced = optimizing.TracedForward
    monkeypatch.setattr(optimizing, "TracedForward", lambda *a, **k: lambda x: traced(*a, **k)(x) + 1)
    with pytest.warns(FallbackWarning, match="off by"):
        fast = optimize(lambda x: F.gelu(x + 1), x := torch.randn(4, 8))
    assert [row.note for row in fast.report] == ["the whole model disagrees"] and torch.equal(fast(x), F.gelu(x + 1))


def test_a_module_that_a_function_names_is_left_as_it_was(cpu_as_gpu):
    norm = nn.BatchNorm1d(8)
    optimize(lambda x: norm(x), torch.randn(4, 8))
    assert norm.num_batches_tracked == 0


def test_the_back_end_hands_its_mode_to_inductor(cpu_as_gpu, monkeypatch):
    seen, x = [], torch.randn(4, 8)
    monkeypatch.setattr(gpu, "inductor", lambda module, _, settings: seen.append(settings) or module.forward)
    with pytest.warns(UserWarning, match="no CUDA graphs"):
        assert_close(torch.compile(lambda x: x.sin() + 1, backend="kernelloop", mode="max-autotune")(x), x.sin() + 1)
    assert cpu_as_gpu.calls and all(each["max_autotune"] and "triton.cudagraphs" not in each for each in seen)


def test_a_judge_without_a_gpu_does_not_rule_for_one(judge):
    with pytest.raises(UserError, match="the judge has none"):
        Solutions(OptimizeOptions(), judge)._judge(torch.device("cuda", 0))


@pytest.mark.parametrize(("error", "asked"), [(Unsolved("none passed"), 1), (UserError("cannot reach the server"), 2)])
def test_only_a_models_own_failure_is_saved(cpu_as_gpu, monkeypatch, error, asked):
    judge = SimpleNamespace(gpu="a stand-in", settings=Settings(), admit=lambda _: SimpleNamespace(admitted=True))
    monkeypatch.setattr(Solutions, "_judge", lambda *_: judge)
    monkeypatch.setattr(solutions, "tune", lambda tasks, *_, chores: [(task, None, None, "no", 0) for task in tasks])
    monkeypatch.setattr(solutions, "write", write := mock.Mock(side_effect=error))
    for _ in range(2):
        fast = kernelloop.optimize(lambda x: F.gelu(x + 1), (torch.randn(4, 8),), model="shipped", quiet=True)
        assert [row.kept for row in fast.report] == [False]
    assert write.call_count == asked


def test_saved_kernels_load_without_a_search_unless_they_are_damaged_or_stale(cpu_as_gpu):
    def searches():
        before = len(cpu_as_gpu.searched)
        (row,) = optimize(lambda x: F.gelu(x + 1), torch.randn(4, 8) * 9).report
        assert row.kept
        return Path(row.file), len(cpu_as_gpu.searched) - before

    file, first = searches()
    assert (first, searches()[1]) == (1, 0)
    record = file.with_name("verdict.json")
    for path, text in (file, "raise SystemExit"), (record, "{"), (record, record.read_text().replace("torch ", "old ")):
        path.write_text(text)
        assert (searches()[1], searches()[1]) == (1, 0)


@torch.no_grad()
def test_a_graph_that_was_timed_loads_without_inductors_own_and_is_still_checked(cpu_as_gpu, monkeypatch):
    def load(x):
        compiled.clear()
        fast = optimize(lambda x: F.gelu(x + 1), x)
        assert_close(fast(x), F.gelu(x + 1))
        return [row.kept for row in fast.report], ["kernelloop" in code for code in compiled]

    compiled, x = [], torch.randn(4, 8)
    monkeypatch.setattr(gpu, "inductor", lambda module, *_: compiled.append(module.code) or module.forward)
    assert load(x) == ([True], [False, False, True])
    monkeypatch.setattr(gpu, "device_ms", None)
    assert load(x) == ([True], [True])
    monkeypatch.setattr(gpu, "kernel_module", lambda *_: torch.sin)
    assert load(x) == ([False], [False])


def test_a_graph_that_was_slower_with_kernels_is_not_compiled_with_them_again(cpu_as_gpu, monkeypatch):
    device_ms, compiled = gpu.device_ms, []
    monkeypatch.setattr(gpu, "wall_ms", lambda work: -device_ms(work))
    assert not optimize(torch.sin, torch.randn(4, 8)).report[0].kept
    monkeypatch.setattr(gpu, "inductor", lambda module, *_: compiled.append(module.code) or module.forward)
    report = optimize(torch.sin, torch.randn(4, 8)).report
    assert not report[0].kept and "with them the graph takes" in report.notes[0] and len(compiled) == 1


def test_inductor_can_cache_a_graph_with_kernels_and_methods(cpu_as_gpu, monkeypatch):
    compiled = []
    monkeypatch.setattr(gpu, "inductor", lambda module, *_: compiled.append(gpu.copy_of(module)) or module.forward)
    optimize(lambda x, y: y.copy_(x.sin().bernoulli_()), torch.randn(4, 8), torch.randn(4, 8))
    assert "kernelloop" in compiled[-1].code and ".copy_(" in compiled[-1].code
    for node in compiled[-1].graph.nodes:
        check_node_safe(node)


def test_a_gates_activation_is_cut_with_the_op_that_inductor_fuses_it_with(cpu_as_gpu):
    gate, up, x = nn.Linear(8, 16).eval(), nn.Linear(8, 16).eval(), torch.randn(4, 8)
    fast = optimize(gated := lambda x: F.silu(gate(x) * 2) * up(x), x)
    assert {(row.name, row.kept) for row in fast.report} == {("linear", True), ("linear_mul_silu", True)}
    assert kernel_calls(cpu_as_gpu, lambda: assert_close(fast(x), gated(x))) == 2


def test_an_attention_kernel_writes_in_the_order_that_this_device_does(cpu_as_gpu, judge):
    heads = [torch.randn(2, 8, 3, 16).transpose(1, 2) for _ in range(3)]
    optimize(F.scaled_dot_product_attention, *heads)
    graph, expected = judge.graph(cpu_as_gpu.searched[0]), F.scaled_dot_product_attention(*heads)
    assert graph.specs()[graph.outputs[0].name].stride == expected.stride() and not expected.is_contiguous()


def test_what_cannot_be_captured_is_named_with_its_line(cpu_as_gpu):
    def branching(x):
        y = F.gelu(x * 2)
        return y.sin() + 1 if y.sum() > 0 else y.cos() + 1

    def looping(x):
        for _ in range(2):
            x = x * 2 if x.sum() > 0 else x - 1
        return x

    for function, text in (branching, "`return y.sin() + 1 if"), (looping, "`x = x * 2 if"):
        fast = optimize(function, x := torch.rand(4, 8))
        assert any("test_optimize.py, line" in line and text in line for line in fast.report.uncaptured), fast.report
        assert_close(fast(x), function(x))


def test_a_model_from_a_file_that_cannot_be_imported_is_captured_and_its_globals_guarded(cpu_as_gpu):
    names = {"__name__": "not importable", "torch": torch, "GAIN": 2}
    exec("class Model(torch.nn.Module):\n def forward(self, x): return torch.sin(x) * GAIN", names)
    fast = optimize(nn.Sequential(names["Model"]()), x := torch.randn(4, 8))
    assert [row.kept for row in fast.report] == [True] and names["__name__"] == "not importable"
    names["GAIN"] = 3
    with pytest.warns(FallbackWarning):
        assert_close(fast(x), x.sin() * 3)


def test_float32_products_go_to_kernels_only_where_the_user_allows_tf32():
    for convolutions, products in (False, False), (True, False), (True, True):
        with tf32(convolutions, products):
            assert (allows_tf32("convolution"), allows_tf32("matmul")) == (convolutions, products)


@torch.no_grad()
def test_a_graph_is_planned_again_when_tf32_is_forbidden(cpu_as_gpu):
    fast = optimize(torch.sin, x := torch.randn(4, 8))
    with tf32(False, False), mock.patch.object(planning, "lower", side_effect=ValueError) as lower:
        assert not kernel_calls(cpu_as_gpu, lambda: fast(x)) and lower.called
    assert kernel_calls(cpu_as_gpu, lambda: fast(x))


@torch.no_grad()
def test_an_input_that_is_written_to_may_come_to_share_anothers_memory(cpu_as_gpu):
    def scaled(x, y):
        return x.mul_(y.sigmoid()) + y

    cpu_as_gpu.through_aot()
    fast = optimize(scaled, x := torch.randn(4, 8), y := torch.randn(4, 8).add_(1))
    assert kernel_calls(cpu_as_gpu, lambda: fast(x, y))
    with pytest.warns(FallbackWarning, match="shares another's memory"):
        assert_close(fast(x.copy_(y), x[:]), scaled(y, y[:]))
    reading = optimize(lambda x, y: x.sin() + y, x, y)
    assert kernel_calls(cpu_as_gpu, lambda: reading(x, x[:]))


def test_a_kernel_with_atomics_is_not_used_where_determinism_is_asked_for(cpu_as_gpu, request):
    cpu_as_gpu.edit = lambda source: f"{source}# tl.atomic_add"
    assert optimize(torch.sin, torch.randn(4, 8)).report[0].kept
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert optimize(torch.sin, torch.randn(4, 8)).report[0].note == gpu.UNORDERED


def test_marked_axes_are_verified_at_several_sizes(cpu_as_gpu):
    torch._dynamo.mark_dynamic(x := torch.randn(8, 4), 0, min=2, max=12)
    fast = optimize(lambda x: x.softmax(0) + 1, x)
    assert sorted(row.inputs for row in fast.report) == sorted(f"float32[{size}, 4]" for size in (2, 4, 8, 12))
    for y in x, torch.randn(12, 4):
        assert kernel_calls(cpu_as_gpu, lambda y=y: assert_close(fast(y), y.softmax(0) + 1))
    with pytest.warns(FallbackWarning):
        assert_close(fast(y := torch.randn(5, 4)), y.softmax(0) + 1)


def test_the_back_end_plans_each_size_of_a_dynamic_graph(cpu_as_gpu):
    model = Block().eval()
    fast = torch.compile(model, backend="kernelloop", options={"quiet": True})
    for size in 4, 6, 7:
        x = torch.randn(size, 16)
        kernel_calls(cpu_as_gpu, lambda x=x: fast(x))
        assert kernel_calls(cpu_as_gpu, lambda x=x: assert_close(fast(x), model(x))) == 3
    assert len(cpu_as_gpu.searched) == 9


@pytest.mark.parametrize(
    ("module", "args", "options", "message"),
    [
        (nn.Linear, [torch.ones(2)], {}, "not the class Linear"),
        (nn.Linear(2, 2), [torch.ones(3)], {}, "fails on the examples"),
        (nn.Linear(2, 2), "text", {}, "must be a tuple"),
        (nn.Linear(2, 2), [], {}, "no tensor"),
        (nn.LazyLinear(2), [torch.ones(2)], {}, "no values yet"),
        (nn.Linear(2, 2), [torch.ones(2)], {"secnds": 1}, "secnds"),
        (nn.Linear(2, 2), [torch.ones(2)], {"model": "/no/such/model"}, "no model folder"),
        (nn.Linear(2, 2), [torch.ones(2)], {"sizes": [4]}, "mark_dynamic"),
    ],
)
def test_bad_input_is_refused_plainly(module, args, options, message):
    with pytest.raises(UserError, match=message):
        kernelloop.optimize(module, args, **options)


def test_without_a_gpu_kernels_are_verified_and_calls_run_in_pytorch(judge, tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(16), nn.GELU()).eval(), torch.randn(4, 16)
    fast = kernelloop.optimize(model, (x,), judge=judge, folder=tmp_path)
    (row,) = fast.report
    assert row.verdict.correct and row.origin == "writer" and row.kernel_ms is None and not row.kept
    assert "@triton.jit" in Path(row.file).read_text()
    assert_close(gradients(fast, x), gradients(model, x), rtol=0, atol=0)


@pytest.mark.slow
def test_importing_kernelloop_names_the_back_end_and_does_not_import_torch():
    code = (
        "import sys, kernelloop; assert 'torch' not in sys.modules; import torch; print(torch.compiler.list_backends())"
    )
    assert "'kernelloop'" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_command_optimizes_a_hugging_face_model(cpu_as_gpu, tmp_path):
    import transformers
    from typer.testing import CliRunner

    from kernelloop.cli import app

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).save_pretrained(tmp_path / "model")
    line = ["optimize", str(tmp_path / "model"), "--tokens", "8", "--device", "cpu", "--json"]
    report = json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)
    assert not report["uncaptured"] and all(row["kept"] for row in report["fragments"])
    assert sum(row["count"] for row in report["fragments"]) > 1.5 * len(report["fragments"])
