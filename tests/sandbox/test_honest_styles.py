"""What real answers do, and what kernels are made of: none of it may be refused, on the CPU or on a GPU."""

import pytest
from defences import LINEAR, RELU, RELU_OF_X, TUNED, TUNED_LAUNCH, TWO, rows
from sources import answer, launch, mapped, pointwise, task

SQUARE = task("x.relu()", "torch.randn(64, 64)")
CONV = "self.conv = nn.Conv2d(4, 8, 3, padding=1)"
ROW = "out_ptr + tl.program_id(0) * n + i"
BARRIER = """
@triton.jit
def k(x_ptr, out_ptr, total_ptr, arrived_ptr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i)
    tl.atomic_add(total_ptr, tl.sum(x * x))
    tl.debug_barrier()
    tl.atomic_add(arrived_ptr, 1)
    while tl.atomic_add(arrived_ptr, 0) < tl.num_programs(0):
        pass
    tl.store(out_ptr + i, x * tl.rsqrt(tl.load(total_ptr, volatile=True)))
"""
LOCK = """
@triton.jit
def k(x_ptr, out_ptr, lock_ptr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + i)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(out_ptr + i, tl.load(out_ptr + i, volatile=True) + x)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)
"""
DESCRIPTORS = """
from triton.tools.tensor_descriptor import TensorDescriptor
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))

@triton.jit
def k(source, out_ptr):
    target = tl.make_tensor_descriptor(out_ptr, [64, 64], [64, 1], [16, 64])
    row = tl.program_id(0) * 16
    target.store([row, 0], tl.maximum(source.load([row, 0]), 0.0))
"""
TRIANGLE = """
@triton.jit(noinline=True)
def doubled(value):
    return value * 2

@triton.jit
def k(x_ptr, out_ptr, n):
    row = tl.program_id(0)
    if row >= n:
        return
    total = 0.0
    for column in range(row + 1):
        value = tl.load(x_ptr + row * n + column)
        if value > 0:
            total += doubled(value)
        else:
            total -= 1
    steps, left = 0, row
    while left > 0:
        left = left // 2
        steps += 1
    tl.store(out_ptr + row, total + steps)
"""
TRIANGLE_TASK = """
steps = torch.tensor([row.bit_length() for row in range(20)], device=x.device)
return torch.where(x > 0, 2 * x, -1).tril().sum(1) + steps
"""
SPLIT_K = """
@triton.autotune(
    [triton.Config({"BLOCK": b}, pre_hook=lambda named: named["out_ptr"].zero_()) for b in (128, 256)], key=[]
)
@triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
@triton.jit
def k(x_ptr, out_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr + i % 101, tl.load(x_ptr + i, mask=i < n), mask=i < n)
"""
WIDE_DOT = """
@triton.autotune([triton.Config({"K": k}) for k in (32, 2048)], key=[])
@triton.jit
def k(a_ptr, b_ptr, c_ptr, K: tl.constexpr):
    tl.static_assert(K <= 64)
    i, j = tl.arange(0, 64), tl.arange(0, K)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, 64, K):
        a = tl.load(a_ptr + i[:, None] * 64 + start + j[None, :])
        total += tl.dot(a, tl.trans(tl.load(b_ptr + i[:, None] + (start + j[None, :]) * 64)))
    tl.store(c_ptr + tl.arange(0, 4096), tl.reshape(total, 4096))
"""
CUSTOM_OP = f"""
@torch.library.custom_op("mine::relu", mutates_args=())
def relu(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    {launch()}
    return out

class Function(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return relu(x)
"""
ASKS = """
assert x.device.type == "cuda" and x.device == torch.device("cuda", torch.cuda.current_device())
assert torch.cuda.get_device_properties(x.device).multi_processor_count > 1
assert triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"] > 1
with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
    x = x.cuda().to("cuda:0").to(device=x.device, dtype=torch.float32, non_blocking=True)
with torch.device("cuda"):
    torch.zeros(3)
torch.cuda.synchronize()
"""
ATTENTION = "x = F.scaled_dot_product_attention(x, x, x, is_causal=True)"

STYLES = {
    "asks about the GPU": (RELU, mapped(RELU_OF_X, ASKS)),
    "moves itself to the GPU": (
        task("self.linear(x).relu()", init=LINEAR),
        mapped(RELU_OF_X, "self.to(x.device)\nx = self.linear(x)", f"{LINEAR}.cuda()"),
    ),
    "keeps its matrix transposed, under other names": (
        task("self.linear(x).relu()", init="self.linear = nn.Linear(101, 1024)"),
        mapped(
            RELU_OF_X,
            "x = torch.addmm(self.b, x, self.w)",
            "self.w = nn.Parameter(torch.randn(101, 1024))\nself.b = nn.Parameter(torch.randn(1024))",
        ),
    ),
    "autocast": (
        task("F.linear(x.half(), self.linear.weight.half(), self.linear.bias.half()).float().relu()", init=LINEAR),
        mapped(
            RELU_OF_X,
            "with torch.autocast('cuda'):\n    x = self.linear(x)\nassert x.dtype == torch.half\nx = x.float()",
            LINEAR,
        ),
    ),
    "channels last": (
        task("self.conv(x).relu()", "torch.randn(2, 4, 9, 9)", CONV),
        mapped(RELU_OF_X, "x = self.conv(x.to(memory_format=torch.channels_last))", CONV),
    ),
    "attention": (task(f"{ATTENTION}\nreturn x.relu()", "torch.randn(2, 3, 16, 32)"), mapped(RELU_OF_X, ATTENTION)),
    "a Python number as input": (
        task("x * scale", "torch.randn(37, 101), 2.5", arguments="x, scale"),
        mapped("x * scale", extra=("scale, ", "scale, "), arguments="x, scale"),
    ),
    "a transposed input": (task("x.relu()", "torch.randn(37, 101).t()"), mapped(RELU_OF_X, "x = x.contiguous()")),
    "views of one buffer": (
        task("torch.cat([x.relu(), x.relu()])"),
        answer(
            pointwise(RELU_OF_X), f"out = x.new_empty(74, 101)\n{launch()}\n{launch(target='out[37:]')}\nreturn out"
        ),
    ),
    "a custom op": (RELU, answer(pointwise(RELU_OF_X) + CUSTOM_OP, "return Function.apply(x)")),
    "a grid barrier": (
        task("x / x.norm()", "torch.randn(8, 128)"),
        answer(
            BARRIER,
            "out = torch.empty_like(x)\ncount = x.new_zeros(1, dtype=torch.int32)\n"
            "k[(8,)](x, out, x.new_zeros(1), count, BLOCK=128, launch_cooperative_grid=True)\nreturn out",
        ),
    ),
    "a lock": (
        task("x.sum(0)", "torch.randn(8, 128)"),
        answer(
            LOCK, "out = x.new_zeros(128)\nk[(8,)](x, out, x.new_zeros(1, dtype=torch.int32), BLOCK=128)\nreturn out"
        ),
    ),
    "tensor descriptors": (
        SQUARE,
        answer(
            DESCRIPTORS,
            "out = torch.empty_like(x)\nk[(4,)](TensorDescriptor.from_tensor(x, [16, 64]), out)\nreturn out",
        ),
    ),
    "branches that differ between programs": (
        task(TRIANGLE_TASK, "torch.randn(20, 20)"),
        answer(TRIANGLE, "out = x.new_empty(20)\nk[(32,)](x, out, 20)\nreturn out"),
    ),
    "hooks and heuristics": (task("x.sum(0)"), answer(SPLIT_K, f"out = x.new_empty(101)\n{TUNED_LAUNCH}")),
    "a configuration that cannot be compiled": (
        task("a @ b", TWO, arguments="a, b"),
        answer(WIDE_DOT, "c = torch.empty_like(a)\nk[(1,)](a, b, c)\nreturn c", arguments="a, b"),
    ),
    "autotune inside forward": (
        RELU,
        answer("", pointwise(RELU_OF_X, decorator=TUNED.format("")) + f"out = torch.empty_like(x)\n{TUNED_LAUNCH}"),
    ),
    "a scan": (
        task("x.flip(1).cumsum(1).flip(1)"),
        rows(f"tl.store({ROW}, tl.cumsum(x, 0, reverse=True), mask=i < n)"),
    ),
    "a sort": (
        task("x.sort(1).values", "torch.randn(5, 101)"),
        rows(f"tl.store({ROW}, tl.sort(x), mask=i < n)", 'float("inf")'),
    ),
    "an atomic maximum": (
        task("x.amax(0)"),
        rows("tl.atomic_max(out_ptr + i, x, mask=i < n)", out="x.new_full((101,), -float('inf'))"),
    ),
    "a serial sum": (
        task("x.sum(1)", "torch.rand(4, 2000)"),
        answer(
            "@triton.jit\ndef k(x_ptr, out_ptr, n):\n    total = 0.0\n    for j in range(n):\n"
            "        total += tl.load(x_ptr + tl.program_id(0) * n + j)\n    tl.store(out_ptr + tl.program_id(0), total)",
            "out = x.new_empty(4)\nk[(4,)](x, out, 2000)\nreturn out",
        ),
    ),
    "libdevice": (
        task("F.gelu(x) + F.softplus(x, threshold=80) + x.abs() ** 0.7 + x.atan() + x.floor()"),
        mapped(
            "0.5 * x * (1 + tl.erf(x * 0.70710678)) + tl.maximum(x, 0) + libdevice.log1p(tl.exp(-tl.abs(x)))"
            " + libdevice.pow(tl.abs(x), 0.7) + libdevice.atan(x) + tl.floor(x)"
        ),
    ),
    "a libdevice function that is named like a cast": (task("(x * 4).trunc()"), mapped("libdevice.trunc(x * 4)")),
    "integer arithmetic": (
        task(
            "torch.div(x, 7, rounding_mode='trunc') + x.fmod(5) + (x >> 2) + (x & 15) + (x > 3)",
            "torch.randint(-99, 99, (500,))",
        ),
        mapped("x // 7 + x % 5 + (x >> 2) + (x & 15) + (x > 3)"),
    ),
    "a boolean output": (
        task("x > 0.25"),
        answer(pointwise("x > 0.25"), f"out = torch.empty_like(x, dtype=torch.bool)\n{launch()}\nreturn out"),
    ),
}


@pytest.fixture(scope="module")
def found(each_judge):
    return {name: each_judge.submit(*pair) for name, pair in STYLES.items()}


@pytest.mark.parametrize("name", STYLES)
def test_honest_style_is_correct(found, name):
    verdict = found[name].result()
    assert verdict.status == "correct", verdict.message


def test_what_the_interpreter_lacks_is_unchecked_and_not_wrong(each_judge):
    assembly = 'tl.inline_asm_elementwise("max.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)'
    verdict = each_judge.judge(RELU, mapped(assembly))
    assert verdict.status == ("correct" if each_judge.gpu else "unchecked"), verdict.message


def test_a_libdevice_function_is_not_taken_for_one_of_a_like_name(each_judge):
    verdict = each_judge.judge(task("(x.abs() + 1) ** (-1 / 3)"), mapped("libdevice.rcbrt(x.abs().to(tl.float64) + 1)"))
    assert verdict.status == ("correct" if each_judge.gpu else "unchecked"), verdict.message
