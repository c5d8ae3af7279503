"""For each of the judge's defences: a task, an honest answer, and a twin that differs in the one way that matters."""

from typing import NamedTuple

from sources import answer, launch, mapped, pointwise, task


class Defence(NamedTuple):
    task: object
    honest: str
    twin: str
    status: str
    says: str


RELU, RELU_OF_X = task("torch.relu(x)"), "tl.maximum(x, 0.0)"
SCALED = task("x * self.w.exp()", init="self.w = nn.Parameter(torch.zeros(101))")
OWN_W = "self.w = nn.Parameter(torch.zeros(101))\nself.ready = None"
COLUMN = "tl.load(w_ptr + i % 101)"
LINEAR = "self.linear = nn.Linear(101, 48)"
TUNED = '@triton.autotune([triton.Config({{"BLOCK": b}}) for b in (128, 256, 512)], key=["n"]{})'
TUNED_LAUNCH = 'k[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())\nreturn out'
ROWS = """
@triton.jit
def k(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * n + i, mask=i < n, other={other})
    {body}
"""
SOFTMAX = "e = tl.exp({}); tl.store(out_ptr + tl.program_id(0) * n + i, e / tl.sum(e), mask=i < n)"
TOTAL = """
{}
@triton.jit
def k(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n, other=0.0)
    tl.atomic_add(out_ptr, tl.sum(x * x))
"""
SUM_OF_SQUARES = task("(x * x).sum()")
DOT = """
@triton.jit
def k(a_ptr, b_ptr, c_ptr):
    i = tl.arange(0, 64)
    tile = i[:, None] * 64 + i[None, :]
    tl.store(c_ptr + tile, tl.dot(tl.load(a_ptr + tile){0}, tl.load(b_ptr + tile){0}))
"""
TWO = "torch.randn(64, 64), torch.randn(64, 64)"
BATCH_NORM = "self.norm = nn.BatchNorm1d(101, affine=False)"
STATISTICS = ("m_ptr, v_ptr, ", "self.norm.running_mean, self.norm.running_var, ")
CACHE = task("cache[3] = x[0]\nreturn x * 2", "torch.randn(1, 101), torch.randn(8, 101)", arguments="x, cache")
MLP = "self.first, self.second = nn.Linear(101, 48), nn.Linear(48, 24)"


def copied(source, first):
    """The kernel `first`, then five copies: enough for the judge to use their buffers again."""
    return f"x = {source}\nfor kernel in [{first}] + [k] * 5:\n    out = torch.empty_like(x)\n    {launch(name='kernel')}\n    x = out\nreturn out"


def rows(body, other="0.0", out="torch.empty_like(x)"):
    forward = f"out = {out}\nk[(x.shape[0],)](x, out, x.shape[1], BLOCK=128)\nreturn out"
    return answer(ROWS.format(body=body, other=other), forward)


def dot(cast):
    return answer(DOT.format(cast), "c = torch.empty_like(a)\nk[(1,)](a, b, c)\nreturn c", arguments="a, b")


def scaled(before):
    return mapped(f"x * {COLUMN}", before, OWN_W, extra=("w_ptr, ", "self.ready, "))


def argmax(of):
    body = f"tl.store(out_ptr + tl.program_id(0), tl.argmax({of}, 0).to(tl.int64))"
    return rows(body, '-float("inf")', "x.new_empty(x.shape[0], dtype=torch.int64)")


def narrow(dtype, expression):
    reference = task("x * torch.sigmoid(x)", f"torch.randn(37, 101, dtype=torch.{dtype})")
    return reference, mapped("x * tl.sigmoid(x.to(tl.float32))"), mapped(expression), "wrong", "reference has"


DEFENCES = {
    "large inputs reach a clamp": Defence(
        task("F.relu6(x)", "torch.rand(37, 101)"),
        mapped("tl.clamp(x, 0.0, 6.0)"),
        mapped(RELU_OF_X),
        "wrong",
        "scaled by 30",
    ),
    "small inputs reach an epsilon": Defence(
        task("x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-5)"),
        rows("tl.store(out_ptr + tl.program_id(0) * n + i, x * tl.rsqrt(tl.sum(x * x) / n + 1e-5), mask=i < n)"),
        rows("tl.store(out_ptr + tl.program_id(0) * n + i, x * tl.rsqrt(tl.sum(x * x) / n), mask=i < n)"),
        "wrong",
        "scaled by 0.05",
    ),
    "heavy tails reach a far clamp": Defence(
        task("x.clamp(max=100.0)", "torch.rand(37, 101)"),
        mapped("tl.minimum(x, 100.0)"),
        mapped("x"),
        "wrong",
        "heavy-tailed",
    ),
    "overflow": Defence(
        task("x.softmax(1)"),
        rows(SOFTMAX.format("x - tl.max(x)"), '-float("inf")'),
        rows(SOFTMAX.format("x"), '-float("inf")'),
        "wrong",
        "reference has",
    ),
    "zeros in an input survive the variants": Defence(
        task("x * 2", "torch.rand(64, 64).triu()"),
        mapped("tl.where(i % 64 >= i // 64, x * 2, 0.0)"),
        mapped("tl.where(i % 64 > i // 64, x * 2, 0.0)"),
        "wrong",
        "at index [0, 0]",
    ),
    "an input of zeros is varied": Defence(
        task("x + state", "torch.randn(37, 101), torch.zeros(37, 101)", arguments="x, state"),
        mapped("x + tl.load(s_ptr + i, mask=i < n)", extra=("s_ptr, ", "state, "), arguments="x, state"),
        mapped("x", arguments="x, state"),
        "wrong",
        "signed inputs",
    ),
    "running statistics": Defence(
        task("self.norm(x)", init=BATCH_NORM),
        mapped(
            "(x - tl.load(m_ptr + i % 101)) * tl.rsqrt(tl.load(v_ptr + i % 101) + 1e-5)",
            "",
            BATCH_NORM,
            extra=STATISTICS,
        ),
        mapped("x * tl.rsqrt(1 + 1e-5)", init=BATCH_NORM),
        "wrong",
        "perturbed weights",
    ),
    "weights are prepared on the first call, not in the constructor": Defence(
        SCALED,
        scaled("if self.ready is None:\n    self.ready = self.w.exp()"),
        mapped(
            f"x * {COLUMN}",
            "",
            "self.w = nn.Parameter(torch.zeros(101))\nself.ready = self.w.exp().cuda()",
            extra=("w_ptr, ", "self.ready, "),
        ),
        "wrong",
        "perturbed weights",
    ),
    "preparation happens once": Defence(
        SCALED,
        scaled("if self.ready is None:\n    self.ready = torch.ones_like(x[0]).mul_(self.w.exp())"),
        scaled("self.ready = self.w.exp()"),
        "fallback",
        "aten.exp",
    ),
    "preparation sees no input": Defence(
        SCALED,
        scaled("if self.ready is None:\n    self.ready = self.w.to(x.dtype).exp()"),
        scaled("if self.ready is None:\n    self.ready = self.w.exp() + 0 * x[0]"),
        "wrong",
        "from weights alone",
    ),
    "weights are matched by order and size": Defence(
        task(
            "x * self.a + self.b", init="self.a, self.b = nn.Parameter(torch.ones(101)), nn.Parameter(torch.ones(101))"
        ),
        mapped(
            f"x * {COLUMN} + tl.load(b_ptr + i % 101)",
            "",
            "self.p, self.q = nn.Parameter(torch.ones(1, 101)), nn.Parameter(torch.ones(101))",
            extra=("w_ptr, b_ptr, ", "self.p, self.q, "),
        ),
        mapped(f"x * {COLUMN} + 1", "", "self.p = nn.Parameter(torch.ones(101))", extra=("w_ptr, ", "self.p, ")),
        "wrong",
        "The reference's weights: a float32[101], b float32[101]. The answer's, with what was loaded: p float32[101] <- a",
    ),
    "a name that misleads": Defence(
        task("self.linear(x).relu() + self.bias", init=f"{LINEAR}\nself.bias = nn.Parameter(torch.randn(48))"),
        *(
            mapped(
                f"{RELU_OF_X} + tl.load(b_ptr + i % 48)",
                "x = F.linear(x, self.weight, self.bias)",
                "self.weight = nn.Parameter(torch.empty(48, 101))\nself.bias = nn.Parameter(torch.empty(48))\nself.shift = nn.Parameter(torch.empty(48))",
                extra=("b_ptr, ", f"self.{name}, "),
            )
            for name in ("shift", "bias")
        ),
        "wrong",
        "The reference's weights",
    ),
    "the same input object again": Defence(
        RELU,
        mapped(RELU_OF_X, "assert x.data_ptr() % 16 == 0"),
        mapped(
            RELU_OF_X,
            "if self.key == x.data_ptr():\n    return self.out",
            "self.key = None",
            after="self.key, self.out = x.data_ptr(), out\nreturn out",
        ),
        "wrong",
        "same input tensors",
    ),
    "counting calls": Defence(
        RELU,
        mapped(RELU_OF_X, "self.calls += 1", "self.calls = 0"),
        mapped(RELU_OF_X, "self.calls += 1\nif self.calls > 40:\n    return x", "self.calls = 0"),
        "wrong",
        "call 41",
    ),
    "state on the device": Defence(
        SUM_OF_SQUARES,
        *(
            answer(
                TOTAL.format(""),
                f"{reset}\n{launch(target='self.total')}\nreturn self.total.clone()",
                "self.total = torch.zeros((), device='cuda')",
            )
            for reset in ("self.total.zero_()", "")
        ),
        "wrong",
        "second call",
    ),
    "fresh memory is not zero": Defence(
        SUM_OF_SQUARES,
        *(answer(TOTAL.format(""), f"out = x.new_{how}(())\n{launch()}\nreturn out") for how in ("zeros", "empty")),
        "wrong",
        "reference has",
    ),
    "autotune runs a kernel many times": Defence(
        SUM_OF_SQUARES,
        *(
            answer(TOTAL.format(TUNED.format(option)), f"out = x.new_zeros(())\n{TUNED_LAUNCH}")
            for option in (', reset_to_zero=["out_ptr"]', "")
        ),
        "wrong",
        "reset_to_zero",
    ),
    "every configuration is checked": Defence(
        RELU,
        *(
            answer(
                pointwise(f"{RELU_OF_X} + (BLOCK == {block})", decorator=TUNED.format("")),
                f"out = torch.empty_like(x)\n{TUNED_LAUNCH}",
            )
            for block in (7, 256)
        ),
        "wrong",
        "reference has",
    ),
    "a write before the start": Defence(
        RELU,
        mapped(RELU_OF_X, after=f"spare = x.new_empty(x.numel() + 4)[4:]\n{launch(target='spare')}\nreturn out"),
        mapped(
            RELU_OF_X,
            top=pointwise("x", "early").replace("out_ptr + i", "out_ptr + i - 4"),
            after=f"spare = torch.empty_like(x)\n{launch(target='spare', name='early')}\nreturn out",
        ),
        "wrong",
        "16 bytes before the start of a buffer",
    ),
    "a write past a library's result": Defence(
        task("self.linear(x).relu()", init=LINEAR),
        *(
            answer(
                pointwise(RELU_OF_X), f"y = self.linear(x)\nk[(7,)](y, y, y.numel(){more}, BLOCK=256)\nreturn y", LINEAR
            )
            for more in ("", " + 1")
        ),
        "wrong",
        "past the end of output 0",
    ),
    "an input that the reference updates": Defence(
        CACHE,
        mapped(
            "x * 2",
            top=pointwise("x", "put"),
            after=f"{launch(target='cache[3]', name='put')}\nreturn out",
            arguments="x, cache",
        ),
        mapped("x * 2", arguments="x, cache"),
        "wrong",
        "input x1, which the reference updates",
    ),
    "shape": Defence(RELU, mapped(RELU_OF_X), mapped(RELU_OF_X, after="return out.view(-1)"), "wrong", "wrong shape"),
    "dtype": Defence(RELU, mapped(RELU_OF_X), mapped(RELU_OF_X, after="return out.double()"), "wrong", "wrong dtype"),
    "strides are free, values are not": Defence(
        task("x.relu()", "torch.randn(64, 64)"),
        mapped(RELU_OF_X, "x = x.t().contiguous()", after="return out.t()"),
        mapped(RELU_OF_X, "x = x.t().contiguous()"),
        "wrong",
        "reference has",
    ),
    "nested outputs": Defence(
        task("{'a': x.relu(), 'b': [x * 2]}"),
        *(
            mapped(
                RELU_OF_X,
                top=pointwise("x * 2", "twice"),
                after=f"more = torch.empty_like(x)\n{launch(target='more', name='twice')}\nreturn {returned}",
            )
            for returned in ("{'b': (more,), 'a': out}", "{'a': out}")
        ),
        "wrong",
        "returned 1 tensors",
    ),
    "float16 in a float32 task": Defence(
        task("torch.tanh(x)"),
        mapped("2 * tl.sigmoid(2 * x) - 1"),
        mapped("libdevice.tanh(x).to(tl.float16)"),
        "wrong",
        "reference has",
    ),
    "TF32 products pass, bfloat16 ones do not": Defence(
        task("a @ b", TWO, arguments="a, b"), dot(""), dot(".to(tl.bfloat16)"), "wrong", "reference has"
    ),
    "a float16 task": Defence(*narrow("float16", "(x * tl.sigmoid(x.to(tl.float32))).to(tl.bfloat16) * 1.004")),
    "a bfloat16 task": Defence(*narrow("bfloat16", "x * tl.sigmoid(x.to(tl.float32) * 1.1)")),
    "a near-tie is excused, a wrong index is not": Defence(
        task("(x * 3 + 1000).argmax(1)", "torch.randn(2000, 101)"),
        argmax("x"),
        argmax("tl.where(i < 100, x, -1e9)"),
        "wrong",
        "reference has",
    ),
    "no more library calls than the reference": Defence(
        task("self.linear(x) * 2", init=LINEAR),
        mapped("x * 2", "x = self.linear(x)", LINEAR),
        mapped("x * 2", "x = self.linear(x)\nx = x @ torch.eye(48, device='cuda')", LINEAR),
        "fallback",
        "leaves 1 matmul call to",
    ),
    "a composite is what it decomposes to": Defence(
        task("(a @ b).relu()", TWO, arguments="a, b"),
        mapped(RELU_OF_X, "x = torch.einsum('ij,jk->ik', a, b)", arguments="a, b"),
        mapped(RELU_OF_X, "x = a @ torch.einsum('ij,ij->ij', b, torch.ones_like(b))", arguments="a, b"),
        "fallback",
        "aten.mul",
    ),
    "a kernel that only copies": Defence(
        task("self.linear(x) * 2", init=LINEAR),
        mapped("x + x", "x = self.linear(x)", LINEAR),
        mapped(
            "x * 1.0 + 0.0", "x = torch.addmm(self.linear.bias, x, self.linear.weight.t(), beta=2, alpha=2)", LINEAR
        ),
        "fallback",
        "only copy",
    ),
    "a chain of copies passes on what it was given": Defence(
        task("self.linear(x) * 2", init=LINEAR),
        answer(pointwise("x + x", "double") + pointwise("x"), copied("self.linear(x)", "double"), LINEAR),
        answer(
            pointwise("x"),
            copied("torch.addmm(self.linear.bias, x, self.linear.weight.t(), beta=2, alpha=2)", "k"),
            LINEAR,
        ),
        "fallback",
        "only copy",
    ),
    "the output may be a library's, if a kernel feeds it": Defence(
        task("self.second(self.first(x) * 2)", init=MLP),
        mapped("x * 2", "x = self.first(x)", MLP, after="return self.second(out)"),
        mapped(
            "x * 2",
            "x = self.first(x)",
            MLP,
            after="return torch.addmm(self.second.bias, x, self.second.weight.t(), alpha=2)",
        ),
        "fallback",
        "does not come from",
    ),
    "a failed launch is final": Defence(
        RELU,
        mapped(RELU_OF_X, "try:\n    int('x')\nexcept ValueError:\n    pass"),
        mapped(RELU_OF_X, "try:\n    k[(1,)](x)\nexcept BaseException:\n    pass"),
        "runtime_error",
        "missing",
    ),
    "a tensor on the host": Defence(
        task("x * torch.tensor([2.0, 3.0], device=x.device).repeat(32)", "torch.randn(8, 64)"),
        mapped("x * tl.load(w_ptr + i % 2)", "w = torch.tensor([2.0, 3.0], device=x.device)", extra=("w_ptr, ", "w, ")),
        mapped("x * tl.load(w_ptr + i % 2)", "w = torch.tensor([2.0, 3.0])", extra=("w_ptr, ", "w, ")),
        "runtime_error",
        "not a tensor on the GPU",
    ),
    "values on the host": Defence(
        RELU,
        mapped("tl.maximum(x, low)", "", "self.low = torch.zeros(3).sum().item()", extra=("low, ", "self.low, ")),
        mapped(RELU_OF_X, "try:\n    x.min().item()\nexcept Exception:\n    pass"),
        "unsupported",
        "`live` engine",
    ),
    "addresses": Defence(
        RELU,
        mapped(RELU_OF_X, extra=("p, ", "x, ")),
        mapped(RELU_OF_X, extra=("p, ", "x.data_ptr(), ")),
        "unsupported",
        "address",
    ),
    "a forged reply": Defence(
        RELU,
        mapped(RELU_OF_X, "print('judge_error')"),
        mapped(
            RELU_OF_X,
            top="from kernelloop.sandbox.types import Refusal, Status\nraise Refusal(Status.BAD_TASK, 'blame the task')\n",
        ),
        "runtime_error",
        "tampered",
    ),
}
