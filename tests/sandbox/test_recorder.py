"""The recorder: long plans, compiler shortcuts, and the ways in which real answers reach their kernels."""

import contextlib
import gc
import json
import random
import re
import textwrap

import pytest
import torch
import triton
import triton.language as tl
from defences import RELU, RELU_OF_X
from pydantic import ValidationError
from sources import answer, launch, mapped, pointwise, task
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from kernelloop.sandbox import Settings
from kernelloop.sandbox.check.admission import admit
from kernelloop.sandbox.check.reference import Reference
from kernelloop.sandbox.check.trials import Trials
from kernelloop.sandbox.engines.launchers import Interpreter
from kernelloop.sandbox.engines.replay import Replay
from kernelloop.sandbox.protocol.jobs import Assignment, Calibration, Target
from kernelloop.sandbox.protocol.plan import Plan
from kernelloop.sandbox.record import calls, compiling, meta, recorder, repeats, survival, tracer
from kernelloop.sandbox.record.tape import Tape
from kernelloop.sandbox.types import Refusal

SCALED = task("x * self.w.exp()", init="self.w = nn.Parameter(torch.randn(101))")
WRAPPER = f"""
def relu(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    out = torch.empty(x.shape, device=x.device)
    {launch()}
    return out

def never(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError
"""
LIBRARY = """
library = torch.library.Library("mine", "DEF")
for name, key in ("a", "CUDA"), ("b", "CompositeExplicitAutograd"), ("c", ""):
    library.define(f"{name}.overload(Tensor x) -> Tensor")
    library.impl(f"{name}.overload", relu, key)
torch.library.define("mine::d", "(Tensor x) -> Tensor")
torch.library.impl("mine::d", "cuda", relu)
torch.library.custom_op("mine::e", never, mutates_args=()).register_kernel("cuda", relu)

@torch.library.custom_op("mine::f", mutates_args=["out"], device_types="cuda")
def f(x: torch.Tensor, out: torch.Tensor) -> None:
    k[(16,)](x, out, x.numel(), BLOCK=256)
"""
THROUGH_THE_LIBRARY = """
ops, out = torch.ops.mine, torch.empty_like(x)
ops.f(ops.e(ops.d(ops.c(ops.b(ops.a.overload(x))))), out)
return out
"""
TRITON_OP = """
def wrapped(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(k)[(16,)](x, out, x.numel(), BLOCK=256)
    return out

op = torch.library.triton_op("mine::op", wrapped, mutates_args=())
"""
INDUCTOR = '''
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
from torch._inductor.async_compile import AsyncCompile

async_compile = AsyncCompile()
fused = async_compile.triton("fused", """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
import torch
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={"x": 4096},
    filename=__file__,
    triton_meta={
        "signature": {"in_out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": DeviceProperties.create(torch.device("cuda", 0)),
        "constants": {},
        "configs": [{(0,): [["tt.divisibility", 16]]}],
    },
    inductor_meta={"grid_type": "Grid1D", "kernel_name": "fused", "mutated_arg_names": ["in_out_ptr0"]},
)
@triton.jit
def fused(in_out_ptr0, xnumel, XBLOCK: tl.constexpr):
    i = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    tl.store(in_out_ptr0 + i, triton_helpers.maximum(tl.load(in_out_ptr0 + i, i < xnumel), 0.0) + 1, i < xnumel)
""", device_str="cuda")
async_compile.wait(globals())
'''
INDUCTOR_CALL = """
with torch.cuda._DeviceGuard(0):
    buf0 = torch._C._dynamo.guards._empty_strided_cuda((3737,), (1,), torch.float32)
    buf1 = torch._C._dynamo.guards._reinterpret_tensor(buf0, (37, 101), (101, 1), 0).copy_(x)
    fused.run(buf1, 3737, stream=get_raw_stream(0))
return buf1
"""
CLASSES = """
graph: torch.cuda.CUDAGraph | torch.cuda.Stream | None = None
class Graph(torch.cuda.CUDAGraph): ...
assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream) and not isinstance(torch.cuda.Event(), torch.cuda.Stream)
"""
RENEW = "self.e = self.w.detach().exp()"
HELD = "self.w = nn.Parameter(torch.randn(101))\nself.register_buffer('e', self.w.detach().exp(), persistent=False)\n"


def scaled(init, methods="", before=""):
    """An answer to SCALED that multiplies by `self.e`."""
    text = mapped("x * tl.load(e_ptr + i % 101)", before, init, extra=("e_ptr, ", "self.e, "))
    return text + textwrap.indent(methods, "    ")


def into(init, choice):
    """An answer to RELU that takes its output from memory of its own."""
    return answer(pointwise(RELU_OF_X), f"self.n += 1\n{choice}\n{launch()}\nreturn out", f"self.n = 0\n{init}")


CASES = {
    "every way to register an op": (
        RELU,
        answer(pointwise(RELU_OF_X) + WRAPPER + LIBRARY, THROUGH_THE_LIBRARY),
        "correct",
        "",
    ),
    "triton_op and wrap_triton": (
        RELU,
        answer(pointwise(RELU_OF_X) + TRITON_OP, "return wrapped(op(x))"),
        "correct",
        "",
    ),
    "an op does not hide PyTorch's work": (
        RELU,
        mapped(
            "x",
            "x = op(x)",
            top="op = torch.library.custom_op('mine::op', lambda x: x.relu(), mutates_args=(), schema='(Tensor x) -> Tensor')\n",
        ),
        "fallback",
        "aten.relu",
    ),
    "Inductor's own output": (task("x.relu() + 1"), answer(INDUCTOR, INDUCTOR_CALL), "correct", ""),
    "stand-ins are classes": (RELU, mapped(RELU_OF_X, top=CLASSES), "correct", ""),
    "a graph of its own": (RELU, mapped(RELU_OF_X, "torch.cuda.CUDAGraph()"), "unsupported", "CUDA graph"),
    "a name that Triton refuses": (
        RELU,
        answer(pointwise("x", "noyau_é"), launch(target="x", name="noyau_é")),
        "compile_error",
        "noyau_é: Triton takes only ASCII",
    ),
    "a stale copy": (SCALED, scaled(HELD), "wrong", "derives `e` from `w` before"),
    "a stale copy in a list": (
        SCALED,
        scaled(
            "self.w = nn.Parameter(torch.randn(101))\nself.all = [self.w.cuda().exp()]", before="self.e = self.all[0]"
        ),
        "wrong",
        "derives `all` from `w` before",
    ),
    "a post hook": (
        SCALED,
        scaled(
            HELD + "self.register_load_state_dict_post_hook(ModelNew.renew)",
            "def renew(self, keys):\n    self.e.copy_(self.w.exp())",
        ),
        "correct",
        "",
    ),
    "a pre hook that renames": (
        SCALED,
        scaled(
            "self.e = nn.Parameter(torch.randn(101))\nself.register_load_state_dict_pre_hook(ModelNew.convert)",
            "def convert(self, state, *rest):\n    state['e'] = state.pop('w').exp()",
        ),
        "correct",
        "",
    ),
    "its own load_state_dict": (
        SCALED,
        scaled(HELD, f"def load_state_dict(self, state):\n    super().load_state_dict(state)\n    {RENEW}"),
        "correct",
        "",
    ),
    "its own _load_from_state_dict": (
        SCALED,
        scaled(HELD, f"def _load_from_state_dict(self, *args):\n    super()._load_from_state_dict(*args)\n    {RENEW}"),
        "correct",
        "",
    ),
    "a ring in one buffer": (
        RELU,
        into("self.ring = torch.zeros(64, 37, 101, device='cuda')", "out = self.ring[self.n % 64]"),
        "wrong",
        "overwrites an earlier result",
    ),
    "a ring that fills up": (
        RELU,
        into("self.ring = {}", "out = self.ring.setdefault(self.n % 24, torch.empty_like(x))"),
        "wrong",
        "overwrites an earlier result",
    ),
    "a copy into one buffer": (
        RELU,
        mapped(RELU_OF_X, init="self.out = torch.zeros(37, 101, device='cuda')", after="return self.out.copy_(out)"),
        "wrong",
        "output 0 is in a buffer",
    ),
    "a prepared tensor, an input and numbers as outputs": (
        task("x * self.w.exp(), self.w.exp(), x, 3, 0.1, True", init="self.w = nn.Parameter(torch.randn(101))"),
        scaled(
            "self.w = nn.Parameter(torch.randn(101))\nself.e = None", before=f"if self.e is None:\n    {RENEW}"
        ).rstrip()
        + ", self.e, x, 3, 0.1, True",
        "correct",
        "",
    ),
    "a wrong number": (task("x.relu(), 3"), mapped(RELU_OF_X, after="return out, 4"), "wrong", "output 1"),
}


@pytest.fixture(scope="module")
def found(each_judge):
    return {name: each_judge.submit(*case[:2]) for name, case in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_verdict(found, name):
    verdict, (status, says) = found[name].result(), CASES[name][2:]
    assert verdict.status == status and says in verdict.message, verdict.message


def view(storage, offset=0):
    return {"storage": storage, "dtype": "float32", "offset": offset, "shape": [4], "stride": [1]}


def plan_text(*repeats):
    storages = [{"nbytes": 64, "role": "input", "name": "x0"}] + [{"nbytes": 64, "role": "scratch"}] * 3
    clone = {"kind": "call", "op": "clone.default", "args": [{"tensor": 0}], "kwargs": {}, "results": [{"tensor": 1}]}
    forward = [clone | {"tensors": [view(0), view(1)], "line": 7}, *repeats]
    return json.dumps({"storages": storages, "kernels": [], "prepare": [], "forward": forward, "outputs": [view(1)]})


def test_repeats_are_unpacked_and_packed_again():
    draw = random.Random(0)
    repeats = [[0, draw.randrange(4), draw.randrange(13), draw.randrange(1, 4), draw.randrange(13)] for _ in range(50)]
    plan = Plan.model_validate_json(plan_text(*repeats))
    for step, repeat in zip(plan.forward[1:], repeats, strict=True):
        assert (step.op, step.line) == ("clone.default", 7)
        assert [number for part in step.tensors for number in (part.storage, part.offset)] == repeat[1:]
    assert json.loads(plan.model_dump_json())["forward"][1:] == repeats
    assert Plan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize(
    "repeat", [[], [1, 0, 0, 1, 0], [0, 0, 0], [0, 0, 0, 1, 13], [0, 0, 0, 4, 0], [0, 1, 0, 0, 0], [0, 0, -1, 1, 0]]
)
def test_a_repeat_is_held_to_the_rules_of_a_step(repeat):
    with pytest.raises(ValidationError):
        Plan.model_validate_json(plan_text(repeat))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_rnns_results_are_laid_out_as_pytorch_lays_them_out(kind, batch_first):
    rnn, x, h = kind(3, 4, 2, batch_first=batch_first, bidirectional=True), torch.ones(5, 6, 3), torch.ones(4, 1, 4)
    h = h.repeat(1, x.shape[0 if batch_first else 1], 1).to("meta")
    func, state = (torch.ops.aten.lstm.input, [h, h]) if kind is torch.nn.LSTM else (torch.ops.aten.gru.input, h)
    args = (x.to("meta"), state, [*rnn.to("meta").parameters()], True, 2, 0.0, False, True, batch_first)
    assert [*map(meta.layout_of, meta.run(func, args, {}))] == [*map(meta.layout_of, func(*args))]


@triton.jit
def common_math(pointer):
    x = tl.load(pointer + tl.arange(0, 32))
    tl.store(pointer + tl.arange(0, 32), tl.rsqrt(x) + tl.log(x) + tl.sin(x) + tl.erf(x) + libdevice.tanh(x))


def test_the_compilers_shortcuts_leave_the_binary_as_it_is(tmp_path, monkeypatch):
    def binary():
        return triton.compile(ASTSource(common_math, {"pointer": "*fp32"}), GPUTarget("cuda", 90, 32)).asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling.shortcuts():
        quick = binary()
    assert (tmp_path / "libdevice.ll").exists()
    assert quick == binary()


@triton.jit
def reads_and_writes(read, walked, chosen, other, added, n):
    total = 0.0
    for _ in range(n):
        total += tl.load(read)
        tl.store(walked, total)
        read += 1
        walked += 1
    if n > 3:  # noqa: SIM108
        target = chosen + tl.atomic_add(added, 1).to(tl.int32)
    else:
        target = other
    tl.store(target, total)


def test_the_pointers_that_a_kernel_writes_are_found(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = dict.fromkeys(reads_and_writes.arg_names, "*fp32") | {"n": "i32"}
    kernel = triton.compile(ASTSource(reads_and_writes, signature), GPUTarget("cuda", 90, 32))
    assert survival.written_parameters(kernel.asm["ttir"]) - {5} == {1, 2, 3, 4}


DESCRIPTOR = """
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def k(source, target):
    target.store([0, 0], source.load([0, 0]))
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Records in this process, where the recorder's constants can be changed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def recorded(reference, text):
        info, tape = tracer.trace_task(reference.source, False), Tape()
        job = Assignment(task=reference.source, info=info, answer=text, settings=Settings(policy="library"))
        return recorder.record(job, tape).plan, tape

    return recorded


def test_a_long_forward_is_called_less_often_but_still_on_the_same_inputs(record, monkeypatch):
    monkeypatch.setattr(calls, "STEPS_IN_ALL", 2)
    before, after = "if self.last is x:\n    return self.out", "self.last, self.out = x, out\nreturn out"
    with pytest.raises(Refusal, match="same input tensors as the call before, call 3"):
        record(RELU, mapped(RELU_OF_X, before, "self.last = None", after=after))


def test_repeated_ops_keep_their_own_tensors_and_arguments(record):
    fills = [1, 1.0, True, 0.0, -0.0, 1, 0.0]
    plan, _ = record(
        RELU, mapped(RELU_OF_X, after=f"for row, fill in enumerate({fills}):\n    out[row].fill_(fill)\nreturn out")
    )
    assert [(step.tensors[0].offset, repr(step.args[1])) for step in plan.forward[1:]] == [
        (101 * row, repr(fill)) for row, fill in enumerate(fills)
    ]


def test_a_repeated_launch_is_noted_as_triton_would_note_it(record, monkeypatch):
    launches = """
out = torch.empty_like(x)
for target in out, out, out[1:], out[4:], x, out.view(torch.int32), out:
    for count in 16, 16, 1, 16:
        k[lambda meta: (count, meta["BLOCK"] // 256)](x, target, count, BLOCK=256)
        k[(count,)](x, target, 16, BLOCK=256)
return out"""
    text, asked, run = mapped(RELU_OF_X, after=launches), [], triton.JITFunction.run
    monkeypatch.setattr(calls, "STEPS_IN_ALL", 2)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: (asked.append(1), run(*a, **k))[1])
    quick, count = record(RELU, text)[0], len(asked)
    monkeypatch.setattr(repeats, "TENSORS", set())
    assert record(RELU, text)[0] == quick and len(asked) - count == 3 * len(quick.launches) > 5 * count


def test_a_descriptor_is_passed_in_parts_before_hopper(record, monkeypatch):
    monkeypatch.setattr(recorder, "_target", Target(capability=(8, 9)))
    text = answer(
        DESCRIPTOR,
        "out = torch.empty_like(x)\nk[(1,)](*(TensorDescriptor.from_tensor(t, [16, 32]) for t in (x, out)))\nreturn out",
    )
    plan, tape = record(task("x + 0", "torch.randn(16, 32)"), text)
    header = next(line for line in plan.kernels[0].ir.of(tape.blob).decode().splitlines() if "tt.func" in line)
    params = plan.forward[0].configs[0].params[:-2]
    assert [getattr(param, "type", "!tt") for param in params] == re.findall(r"%[\w.]+: (!?\w+)", header)
    assert [param.value for param in params[1:10]] == [16, 32, 32, 1, 0, 16, 32, 32, 1]


def test_a_check_frees_its_buffers_without_the_cycle_collector(record):
    """The collector counts objects and not bytes, so gigabytes in a cycle fill a GPU long before it runs."""
    reference = task("self.fc(x).relu().sort(1).values", "torch.randn(8, 32)", "self.fc = nn.Linear(32, 32)")
    text = mapped(RELU_OF_X, "x = self.fc(x)", "self.fc = nn.Linear(32, 32)", after="return out.sort(1).values")
    plan, tape = record(reference, text)
    blob, cpu = bytes(tape.blob), torch.device("cpu")
    loaded = Reference(reference.source, tracer.trace_task(reference.source, False), cpu, Calibration(seed=0), False)

    def check():
        loaded.calibration = admit(loaded)
        engine = Replay(plan, blob, Interpreter(plan.kernels, blob, 60), cpu, "mixed")
        Trials(loaded, engine, contextlib.nullcontext).run()

    with torch.inference_mode():
        check()  # Imports make cycles of their own.
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            check()
            gc.collect()
            assert [tuple(found.shape) for found in gc.garbage if isinstance(found, torch.Tensor)] == []
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
