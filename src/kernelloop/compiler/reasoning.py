"""Why an answer is built as it is: for each decision, the figure of the task that settles it."""

from collections.abc import Sequence

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.access import is_library
from kernelloop.compiler.ir.index import volume
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.fusion import FusedKernel
from kernelloop.compiler.plan.products import extents
from kernelloop.compiler.plan.steps import AnswerPlan, SharedKernel

MAX_SENTENCES = 12
RIDGE = 128
"""With fewer terms than this for each result, a product waits for memory, and not for arithmetic."""


def explain(steps: AnswerPlan, rewrites: Sequence[str]) -> str:
    sentences = list(rewrites)
    for place, step in enumerate(steps.steps):
        if isinstance(step, FusedKernel):
            sentences.append(_kernel(steps.shared[place]))
        elif is_library(step):
            sentences.append(_library(step))
        elif isinstance(step.op, ops.Joined):
            sentences.append(
                f"Write each piece to its place in the concatenation, and spare a copy of {_bytes(step.nbytes)}."
            )
        elif isinstance(step.op, ops.Recurrence):
            sentences.append(
                f"Each of {step.shape[0]} steps needs the one before: do the inputs' product once for all of them, and"
                " then one launch a step for the hidden product and the cell."
            )
    sentences = list(dict.fromkeys(sentences))
    if len(sentences) > MAX_SENTENCES:
        distinct = len({shared.name for shared in steps.shared.values()})
        rest = f"And so on. Equal layers share code: {len(steps.shared)} launches of {distinct} kernels."
        sentences[MAX_SENTENCES:] = [rest]
    return " ".join(sentences)


def _library(product: Tensor) -> str:
    assert isinstance(product.op, ops.Contraction)
    size = extents(product)
    what = "convolution" if isinstance(product.op, ops.Conv) else "product"
    cause = "arithmetic dominates" if size.k > RIDGE and size.flops > 1e9 else "there is little to gain by fusing it"
    layout = ", in channels-last, which its tensor cores read as it is" if product.op.schedule.layout else ""
    return (
        f"The {what} sums {size.k:,} terms for each of {product.numel:,} results: {cause}, so call the library{layout}."
    )


def _kernel(shared: SharedKernel) -> str:
    kernel, tiling, frame = shared.kernel, shared.tiling, shared.kernel.frame
    launch = (
        f"{shared.name} takes tiles of {' by '.join(map(str, tiling.blocks)) or 'one'}, with num_warps={tiling.warps}."
    )
    read, written = (_bytes(sum(each.nbytes for each in side)) for side in (kernel.reads, kernel.writes))
    if frame.products:
        return f"{_product(frame.products[0], kernel)} {launch}"
    if frame.across:
        rows = volume(var for var in (*frame.scalars, *frame.tiles) if var not in (frame.across, frame.part))
        shape = f"{rows:,} reduction{'s' if rows > 1 else ''} of {frame.across.size:,} terms"
        if frame.part:
            return f"{shape} would leave most of the GPU idle: split each in {frame.part.size}. {launch}"
        if tiling.blocks[frame.tiles.index(frame.across)] >= frame.length:
            return f"{shape}: each fits one tile, so {read} are read once. {launch}"
        return f"{shape}: loop over each, with running results in the lanes. {launch}"
    if isinstance(kernel.writes[-1].op, ops.Copy) and all(
        isinstance(each.op, ops.Copy | ops.Reindex | ops.Pad) for each in kernel.inside
    ):
        return f"Copy {written} into the order in which they are read next. {launch}"
    if frame.taps > 1:
        return (
            f"Each result needs only {frame.taps} taps: loop over them in each lane, and write {written} once. {launch}"
        )
    turn = ", in square tiles since the two layouts differ" if len(frame.tiles) == 2 else ""
    return f"Elementwise work is bound by memory: read {read} and write {written} in one pass{turn}. {launch}"


def _product(product: Tensor, kernel: FusedKernel) -> str:
    assert isinstance(product.op, ops.Contraction)
    size, chosen = extents(product), product.op.schedule
    if isinstance(product.op, ops.FlashAttention):
        skip = ", and skip the keys beyond the diagonal" if product.op.causal else ""
        return (
            f"The scores would take {_bytes(product.args[0].nbytes)}: keep them in tiles with an online softmax{skip}."
        )
    what, terms = ("convolution", "taps") if isinstance(product.op, ops.Conv) else ("product", "terms")
    facts = f"{size.k:,} {terms} against {_bytes(product.nbytes)} of output"
    if chosen.splits > 1:
        return f"{size.m:,} by {size.n:,} results are too few tiles for the GPU: split the sum in {chosen.splits}."
    if chosen.method.endswith("twice"):
        return f"{facts}: storing it costs more than the {what}, so compute it in each kernel that needs it."
    if 2 * sum(each.nbytes for each in kernel.writes) <= product.nbytes:
        return f"{facts}, which is only reduced: fuse the {what}, and never write it."
    if size.k <= RIDGE:
        return f"{facts}: writing dominates, so fuse the {what} and write once."
    return f"{facts}: do the {what} on tensor cores, and its tail while the tile is in registers."


def _bytes(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{float(f'{count / size:.2g}'):g} {unit}"
    return f"{count} bytes"
