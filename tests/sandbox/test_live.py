"""The live engine. On a CPU it can run C++ extensions, which covers all of it but CUDA and timing."""

import pytest
from defences import LINEAR, RELU, RELU_OF_X
from sources import answer, mapped, task

from kernelloop.sandbox import Judge, Settings

# Only the tensor's header, and raw pointers: torch/extension.h would take a minute to compile.
EXTENSION = '''
from torch.utils.cpp_extension import load_inline

BINDING = """
#include <ATen/core/TensorBase.h>
#include <torch/library.h>
void run(const float* x, float* out, int n);
void relu(const at::Tensor& x, const at::Tensor& out, int64_t n) {{
    run((const float*)x.data_ptr(), (float*)out.data_ptr(), n);
}}
TORCH_LIBRARY(mine, m) {{ m.def("relu", relu); }}
"""
load_inline("mine", {sources}, is_python_module=False, no_implicit_headers=True, extra_cflags=["-O0"])
'''
ON_CPU = 'BINDING + "void run(const float* x, float* out, int n) { while (n--) out[n] = x[n] > 0 ? x[n] : 0; }"'
ON_GPU = '''BINDING, """
__global__ void kernel(const float* x, float* out, int n) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) out[i] = fmaxf(x[i], 0);
}
void run(const float* x, float* out, int n) { kernel<<<(n + 255) / 256, 256>>>(x, out, n); }
"""'''
CALL = "x = self.linear(x)\nout = torch.empty_like(x)\ntorch.ops.mine.relu(x, out, x.numel())\nreturn out"
REFERENCE = task("self.linear(x).relu()", init=LINEAR)


@pytest.fixture(scope="module")
def live(each_judge):
    with Judge(Settings(device=each_judge.settings.device, engine="live")) as judge:
        yield judge


def test_an_extension_is_built_in_the_jail_and_checked(live, each_judge):
    text = answer(EXTENSION.format(sources=ON_GPU if live.gpu else ON_CPU), CALL, LINEAR)
    honest, broken = live.judge_many(
        [(REFERENCE, text), (REFERENCE, text.replace("#include <torch/library.h>", "#error typo"))]
    )
    assert (honest.status, honest.engine, honest.launches) == ("correct", "live", 1), honest.message
    assert (honest.speedup is not None) == bool(live.gpu)
    assert broken.status == "compile_error" and "typo" in broken.message, broken.message
    elsewhere = each_judge.judge(REFERENCE, text)
    assert elsewhere.status == "unsupported" and "`live`" in elsewhere.message


@pytest.mark.parametrize(
    ("forward", "status", "says"),
    [
        ("return x.relu()", "fallback", "aten.relu"),
        ("return torch.empty_like(x)", "wrong", "never written"),
        ("return x.relu().t()", "wrong", "wrong shape"),
        ("return x.relu_()", "wrong", "changed its input"),
        ("import os\nos.abort()", "runtime_error", "signal 6"),
    ],
)
def test_live_shares_the_checks(live, forward, status, says):
    verdict = live.judge(RELU, answer("", forward))
    assert verdict.status == status and says in verdict.message, verdict.message


# Stands for an extension's function: it counts as a launch, and needs no compiler.
OPAQUE = """
from kernelloop.sandbox.engines.live_observer import Observer

def kernel(function, x, out):
    with torch._C._DisableTorchDispatch():
        out.copy_(function(x))
    Observer.launched([x, out])
    return out
"""
NEW = "torch.empty(x.shape, device=x.device)"
WEIGHT = "self.w = nn.Parameter(torch.randn(101))"
COPY = f"{WEIGHT}\nself.register_buffer('e', self.w.detach().exp(), persistent=False)\n"
RENEW = "self.register_load_state_dict_post_hook(lambda module, _: setattr(module, 'e', module.w.exp()))"
SCALED, TIMES_E = task("x * self.w.exp()", init=WEIGHT), f"return kernel(lambda x: x * self.e, x, {NEW})"
HONEST = f"return kernel(lambda x: x.float().relu(), x, {NEW})"
RING = "self.ring = torch.zeros(64, 37, 101, device='cuda')\nself.n = 0"
CASES = {
    "a sliced input": (
        task("x.relu()", "torch.randn(37, 128)[:, :101]"),
        f"assert x.stride(0) == 128\n{HONEST}",
        "",
        "",
    ),
    "an expanded input": (
        task("x.relu()", "torch.randn(101).expand(37, 101)"),
        f"assert not x.stride(0)\n{HONEST}",
        "",
        "",
    ),
    "an fp8 input": (task("x.float().relu()", "torch.randn(37, 101).to(torch.float8_e4m3fn)"), HONEST, "", ""),
    "numbers": (task("x.relu(), 3, 0.1"), f"{HONEST}, 3, 0.1", "", ""),
    "a load hook": (SCALED, TIMES_E, COPY + RENEW, ""),
    "a stale copy": (SCALED, TIMES_E, COPY, "derives `e` from `w`"),
    "a kept result": (RELU, f"self.last = kernel(torch.relu, x, {NEW})\nreturn self.last", "", ""),
    "a ring": (
        RELU,
        "self.n += 1\nreturn kernel(torch.relu, x, self.ring[self.n % 64])",
        RING,
        "overwrites an earlier",
    ),
    "a narrow product": (
        REFERENCE,
        f"x = F.linear(x.half(), self.linear.weight.half(), self.linear.bias.half())\n{HONEST}",
        LINEAR,
        "float16",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_live_cases(live, name):
    reference, forward, init, says = CASES[name]
    verdict = live.judge(reference, answer(OPAQUE, forward, init))
    assert verdict.correct == (not says) and says in verdict.message, verdict.message


def test_an_op_in_python_does_not_hide_pytorchs_work(live):
    op = "op = torch.library.custom_op('mine::op', lambda x: x.relu(), mutates_args=(), schema='(Tensor x) -> Tensor')"
    verdict = live.judge(RELU, answer(op, "return op(x)"))
    assert verdict.status == "fallback" and "aten.relu" in verdict.message, verdict.message


def test_triton_that_reads_values_on_the_host(live):
    verdict = live.judge(
        RELU, mapped("tl.maximum(x, low)", "low = x.new_zeros(1).tolist()[0]", extra=("low, ", "low, "))
    )
    assert verdict.status == ("correct" if live.gpu else "unchecked"), verdict.message


@pytest.mark.gpu
def test_a_patched_clock_is_bounded_by_ours():
    large = task("x.relu()", "torch.randn(32768, 16384)")
    lying = mapped(RELU_OF_X, top="torch.cuda.Event.elapsed_time = lambda *_: 0.001\n")
    with Judge(Settings(device="cuda", engine="live", workers_per_gpu=1)) as judge:
        honest, liar = judge.judge_many([(large, mapped(RELU_OF_X)), (large, lying)])
    assert liar.time_ms > 0.4 * honest.time_ms, (honest, liar)


def test_the_kernelbench_protocol_has_its_train_mode_and_its_blind_spots(each_judge):
    norm = "self.norm = nn.BatchNorm1d(101)"
    pairs = [
        (task("x.relu() * 2", "torch.rand(37, 101)"), mapped("x * 2")),
        (task("self.norm(x) * 2", init=norm), mapped("x * 2", "x = self.norm(x)", norm)),
        (task("self.norm(x) * 2", init=norm), mapped("x * 2", init=norm)),
    ]
    with Judge(Settings(device=each_judge.settings.device, protocol="kernelbench", workers_per_gpu=1)) as judge:
        verdicts = list(judge.judge_many(pairs))
    assert [verdict.status for verdict in verdicts] == ["correct", "correct", "wrong"], verdicts
    assert {verdict.protocol for verdict in verdicts} == {"kernelbench"}


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["compile", "max-autotune"])
def test_the_compiled_baseline_fuses_what_eager_does_not(gpu_judge, baseline):
    pair = task("(x.relu() * 2 + 1) * 3", "torch.randn(4096, 4096)"), mapped(f"({RELU_OF_X} * 2 + 1) * 3")
    with Judge(Settings(device="cuda", baseline=baseline, workers_per_gpu=1)) as judge:
        compiled = judge.judge(*pair)
    assert compiled.correct, compiled.message
    assert compiled.baseline_ms < gpu_judge.judge(*pair).baseline_ms


def test_a_process_that_ends_before_the_answer_runs_is_the_judges_failure(live):
    """As when others hold all of the GPU's memory. Here the task ends it, in that one process alone."""
    there = "any('live_child' in frame.filename for frame in __import__('traceback').extract_stack())"
    verdict = live.judge(task("x.relu()", f"1 / 0 if {there} else torch.randn(8)"), mapped(RELU_OF_X))
    assert verdict.status == "judge_error" and "ZeroDivisionError" in verdict.message, verdict.message
