"""The `branches` family: a value forks, each branch goes its own way, and they are joined or returned side by side."""

from kernelloop.tasks.synthesis import shape_rules, shapes
from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.op import applied_to
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.screen import sound
from kernelloop.tasks.synthesis.shape_rules import need
from kernelloop.tasks.synthesis.types import Program, ProgramStep, Shape

AXES = {2: ("rows",), 3: ("batch", "length"), 4: ("batch", "heads", "length")}
ALONG_ROWS = {
    "softmax": "torch.softmax({0}, dim=-1)",
    "log_softmax": "F.log_softmax({0}, dim=-1)",
    "center": "{0} - {0}.mean(dim=-1, keepdim=True)",
    "rms_scale": "{0} * torch.rsqrt({0}.pow(2).mean(-1, keepdim=True) + 1e-05)",
}
STATISTICS = {"mean": "{}.mean(dim={})", "sum": "{}.sum(dim={})", "max": "{}.amax(dim={})", "var": "{}.var(dim={})"}


def branches(block: BlockDraft) -> None:
    rng, count = block.rng, block.rng.choice((2, 2, 3))
    fork = block.choose("shared", "shared", "chunked", "interleaved")
    *outer, width = shapes.any_shape(rng, block.size, rng.choice((2, 2, 3, 3, 4)), image=False)
    need(width >= 8 * count)
    width = width if fork == "shared" else width // count
    whole = block.sized("width", width if fork == "shared" else width * count)
    axes = [*AXES[len(outer) + 1], "width"]
    for name, size in zip(axes, outer, strict=False):
        block.sized(name, size)
    block.holds(*outer, whole)
    x = block.floats("x", *axes)
    stem = _stem(block, x, axes, (*outer, whole))
    names = "abc"[:count]
    if fork == "chunked":
        starts = block.several(names, f"{stem}.chunk({count}, dim=-1)")
    else:
        starts = [stem if fork == "shared" else f"{stem}[..., {start}::{count}]" for start in range(count)]
    shape = (*outer, width)
    ends = [_branch(block, name, start, shape) for name, start in zip(names, starts, strict=True)]
    outputs = _joined(block, ends, shape)
    match block.choose("", "", "statistic", "stem", "update"):
        case "statistic":
            dim = rng.choice((-1, -1, 0))
            statistic = block.let("summary", STATISTICS[block.choose(*STATISTICS)].format(ends[0], dim))
            outputs[statistic] = shape[1:] if dim == 0 else shape[:-1]
        case "stem":
            need(stem != x)
            outputs[stem] = (*outer, whole)
        case "update":
            need(fork == "shared" and not block.form.backward)
            block.forward.append(f"{block.floats('average', *axes)}.mul_(0.9).add_({ends[-1]}, alpha=0.1)")
    block.returns(outputs)


def _stem(block: BlockDraft, x: str, axes: list[str], shape: Shape) -> str:
    match block.choose("", "", "add_input", "linear", "layer_norm"):
        case "add_input":
            return block.let("h", f"{x} + {block.floats('skip', *axes)}")
        case "linear":
            return block.let("h", _linear(block, x, shape, block.argument("width")))
        case "layer_norm":
            norm = block.layer("norm", f"nn.LayerNorm({block.argument('width')})")
            return block.let("h", f"{norm}({x})")
    return x


def _linear(block: BlockDraft, value: str, shape: Shape, width: str) -> str:
    need(shape[-1] ** 2 <= 2 * shapes.ELEMENTS[block.size][1])
    block.holds(*shape, taps=shape[-1])
    return f"{block.layer('linear', f'nn.Linear({width}, {width})')}({value})"


def _branch(block: BlockDraft, name: str, value: str, shape: Shape) -> str:
    """One or two steps, screened as a chain is."""
    rng, steps = block.rng, list[ProgramStep]()
    plain = [
        op
        for op in block.ops
        if OPS[op].place is shape_rules.same and len(shape) in OPS[op].ranks and not OPS[op].idle
        for _ in range(OPS[op].weight)
    ]
    need(plain)
    for _ in range(rng.choice((1, 1, 2))):
        kind = rng.choices(("pointwise", "rows", "linear"), (6, 2, 1))[0]
        if kind == "pointwise":
            op = OPS[key := rng.choice(plain)]
            steps.append(ProgramStep(key, constants := rng.choice(op.constants)))
            template = rng.choice(op.calls).format(**dict(zip("ab", constants, strict=False)))
            call = applied_to(template, value)
        elif kind == "rows":
            steps.append(ProgramStep(key := rng.choice(list(ALONG_ROWS)), axes=(len(shape) - 1,), width=shape[-1]))
            call = ALONG_ROWS[key].format(value)
        else:
            steps.append(ProgramStep("linear"))
            call = _linear(block, value, shape, str(shape[-1]))
        value = block.let(name, call)
    need(sound(Program("branches", tuple(steps), shape, signed=True)))
    block.words.append("+".join(map(str, steps)))
    return value


def _joined(block: BlockDraft, ends: list[str], shape: Shape) -> dict[str, Shape]:
    listed = ", ".join(ends)
    need(len(set(block.words[-len(ends) :])) == len(ends))
    match block.choose("apart", "apart", "summed", "gated", "concatenated", "stacked", "chosen"):
        case "summed":
            return {block.let("out", " + ".join(ends)): shape}
        case "gated":
            return {block.let("out", " + ".join([f"{ends[0]} * {ends[1]}", *ends[2:]])): shape}
        case "concatenated":
            block.holds(*shape, len(ends))
            return {block.let("out", f"torch.cat([{listed}], dim=-1)"): (*shape[:-1], shape[-1] * len(ends))}
        case "stacked":
            block.holds(*shape, len(ends))
            return {block.let("out", f"torch.stack([{listed}], dim=1)"): (shape[0], len(ends), *shape[1:])}
        case "chosen":
            mask = block.given("mask", f"torch.rand({shape[-1]}) > 0.5")
            return {block.let("out", " - ".join([f"torch.where({mask}, {ends[0]}, {ends[1]})", *ends[2:]])): shape}
    return dict.fromkeys(ends, shape)
