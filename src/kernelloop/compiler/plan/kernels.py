"""Gives each kernel its name and its tiles. Equal kernels become one."""

from dataclasses import dataclass

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.index import volume
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Tensor
from kernelloop.compiler.plan import tiles
from kernelloop.compiler.plan.frame import KernelFrame
from kernelloop.compiler.plan.fusion import FusedKernel
from kernelloop.compiler.plan.products import SHARED_MEMORY
from kernelloop.compiler.plan.strides import Strides
from kernelloop.compiler.schedule import Chooser, KernelSchedule, power_of_two

REGISTERS = 128 * 128
"""The elements that four warps hold without spilling."""
MAX_WORDS = 3
MINOR = {"biased", "add", "sub", "mul", "div", "neg", "rsub", "scale", "shift", "mean", "peak", "total", "variance"}
MINOR |= {"scores", "mean_square", "counts", "picked", "error", "table", "inverse_std", "size"}
"""Labels that name a kernel only if it has no others."""


@dataclass(frozen=True)
class Tiling:
    """A kernel's blocks, one for each of its frame's tiles, and how it is launched."""

    blocks: tuple[int, ...]
    warps: int
    stages: int = 1
    swapped: bool = False
    """The frame's columns lie along the tile's first axis."""
    unit: str = ""


def signature(kernel: FusedKernel, strides: Strides) -> tuple[object, ...]:
    """Equal for kernels whose code is equal but for names."""
    places = {tensor: place for place, tensor in enumerate([*kernel.reads, *kernel.inside])}
    stored = [(places[each], each.shape, strides(each), each.dtype) for each in (*kernel.reads, *kernel.writes)]
    computed = [(each.op, each.shape, each.dtype, *(places[arg] for arg in each.args)) for each in kernel.inside]
    return *stored, *computed


def title(kernel: FusedKernel) -> str:
    """A name for it, from the reference's ops."""
    root, labels = kernel.writes[-1], list(dict.fromkeys(tensor.label for tensor in kernel.inside if tensor.label))
    if root.label.startswith("partial_"):
        return "_".join(
            [*(label for label in labels if label not in MINOR and "partial" not in label), root.label][-2:]
        )
    if "variance" in labels and root.numel < max(each.numel for each in kernel.inside) and set(labels) <= MINOR:
        return "statistics"
    labels = [label for label in labels if label not in MINOR] or [label for label in labels if label != "biased"]
    if labels:
        return "_".join(labels if len(labels) <= MAX_WORDS else [*labels[: MAX_WORDS - 1], labels[-1]])
    if any(each.function for each in kernel.inside):
        return "add_bias" if any(each.label for each in kernel.inside) else "elementwise"
    if kernel.reads and isinstance(kernel.reads[0].op, ops.Source):
        return f"pack_{kernel.reads[0].label or 'weight'}"
    return "copy" if kernel.reads else "fill"


def tiling_for(kernel: FusedKernel, identity: tuple[object, ...], chooser: Chooser) -> Tiling:
    frame = kernel.frame
    if frame.products:
        return _around_product(frame)
    if not frame.tiles:
        return Tiling((), 1)
    kind, options = tiles.options_for(frame)
    kept = volume([*frame.scalars, *(var for var in frame.tiles[:-1] if var is not frame.across)])
    last = frame.tiles[-1]
    sizes = (
        (kept * last.size, frame.length)
        if frame.across and last is not frame.across
        else (kept, frame.length if frame.across else last.size)
    )
    unit = chooser.choose(kind, (*sizes, frame.taps), identity, options)
    return Tiling(unit.choice.tiles, unit.choice.warps, swapped=frame.swapped, unit=unit.name)


def _around_product(frame: KernelFrame) -> Tiling:
    """The product's own tiles, but that a reduced axis is held whole, and no tile is longer than its axis."""
    product = frame.products[0]
    chosen = _schedule(product)
    blocks = [
        min(block, max(16, power_of_two(var.size))) for block, var in zip(chosen.tiles, frame.tiles, strict=False)
    ]
    if frame.across:
        axis = frame.tiles.index(frame.across)
        blocks[axis] = max(16, power_of_two(frame.length))
        blocks[1 - axis] = max(
            16, min(blocks[1 - axis], max(chosen.tiles[0] * chosen.tiles[1], 64 * 128) // blocks[axis])
        )
    warps, stages = chosen.warps, chosen.stages
    if not isinstance(product.op, ops.FlashAttention):
        held = len(frame.products) + bool(frame.taps > 1 or frame.part)  # Tiles that are in registers at once.
        if blocks[0] * blocks[1] * held > 2 * REGISTERS and not frame.across:
            blocks[0] = max(blocks[0] // 2, 32)
        warps = 8 if blocks[0] * blocks[1] * held > REGISTERS else warps
        depth = sum(_schedule(each).tiles[2] * ITEM_SIZE[each.args[0].dtype] for each in frame.products)
        stages = max(1, min(stages, SHARED_MEMORY // (sum(blocks) * depth)))
    return Tiling(tuple(blocks), warps, stages, "swapped" in chosen.method, product.op.unit)


def _schedule(product: Tensor) -> KernelSchedule:
    assert isinstance(product.op, ops.Contraction)
    return product.op.schedule
