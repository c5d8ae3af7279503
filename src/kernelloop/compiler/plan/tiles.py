"""The tiles and warps that a kernel with no product may have, the first choice first."""

from kernelloop.compiler.ir.index import vars_of, volume
from kernelloop.compiler.ir.tensor import ITEM_SIZE
from kernelloop.compiler.plan.frame import KernelFrame
from kernelloop.compiler.schedule import KernelSchedule, power_of_two

MAX_RESIDENT = 32768
"""The longest row that stays in a program's registers."""
FEW_PROGRAMS = 256
SMALLEST = 512
"""Elements in a tile. Smaller ones gain nothing, even where that leaves the GPU partly idle."""


def options_for(frame: KernelFrame) -> tuple[str, list[KernelSchedule]]:
    """The kind of kernel, and its options."""
    if frame.across is None:
        return ("transposing", _transposing(frame)) if len(frame.tiles) == 2 else ("pointwise", _pointwise(frame))
    kind, options = ("rows", _rows(frame)) if frame.across is frame.tiles[-1] else ("columns", _columns(frame))
    return kind, [option for option in options if option.method == "resident" or not frame.must_reside]


def _pointwise(frame: KernelFrame) -> list[KernelSchedule]:
    size = frame.tiles[0].size
    most = min(
        power_of_two(size),
        max(128 if frame.taps > 1 else SMALLEST, power_of_two(size * _scalars(frame) // FEW_PROGRAMS)),
    )
    blocks = [(1024, 4), (2048, 8), (512, 4), (4096, 8), (256, 4)]
    if frame.taps > 1:
        blocks = [(256, 4), (512, 4), (128, 4), (1024, 4), (2048, 8)]
        root = frame.stores[-1].tensor
        packed = ITEM_SIZE[root.dtype] == 2 and frame.taps <= 9  # A lane then loads several at once.
        blocks.insert(0, (1024, 4) if packed else (128, 4) if frame.taps >= 16 else (256, 4))
    return [_option("pointwise", (min(block, most),), warps) for block, warps in blocks]


def _transposing(frame: KernelFrame) -> list[KernelSchedule]:
    rows, columns = (power_of_two(var.size) for var in frame.tiles)
    shapes = [(32, 64, 4), (64, 64, 8), (64, 32, 4), (32, 128, 8), (128, 32, 8), (32, 32, 4), (16, 256, 8)]
    if frame.taps > 1:
        shapes = [(32, 32, 4), (32, 64, 8), (64, 32, 8), (16, 32, 4), (64, 64, 8)]
    options = []
    for height, width, warps in shapes:
        elements = min(height * width, max(SMALLEST, rows * columns * _scalars(frame) // FEW_PROGRAMS))
        elements = power_of_two(elements)
        height = min(rows, elements // min(width, columns, elements // 16))
        options.append(_option("pointwise", (height, min(columns, elements // height)), warps))
    return options


def _rows(frame: KernelFrame) -> list[KernelSchedule]:
    """The reduced axis is the one that is dense in memory."""
    length = power_of_two(frame.length)
    count = frame.tiles[0].size if len(frame.tiles) == 2 else 1
    most = min(power_of_two(count), power_of_two(count * _scalars(frame) // FEW_PROGRAMS))

    def option(method: str, block: int, elements: int, per_warp: int) -> KernelSchedule:
        rows = max(1, min(max(most, SMALLEST // block), elements // block, power_of_two(count)))
        warps = min(max(rows * block // per_warp, 1), 16)
        return KernelSchedule(method=method, tiles=(rows, block)[-len(frame.tiles) :], warps=warps)

    sizes = [(2048, 512), (1024, 256), (4096, 1024), (4096, 512), (512, 128)]
    if frame.taps > 1:
        sizes = [(1024, 256), (512, 128), (2048, 256), (2048, 512)]
    whole = [option("resident", length, *size) for size in sizes] if length <= MAX_RESIDENT else []
    blocks = [(2048, 256), (4096, 256), (1024, 256), (8192, 512), (4096, 512)]
    reread = frame.across in vars_of(frame.stores[-1].at)  # Then few programs at a time keep their rows in L2.
    blocks.sort(key=lambda block: length < (1 << 16 if reread else 1 << 18) or block[0] != 8192)
    looped = [option("looped", block, block, per_warp) for block, per_warp in blocks if block < length]
    fits = length <= (MAX_RESIDENT if reread else MAX_RESIDENT // 8) // (4 if frame.taps > 1 else 1)
    return whole + looped if fits or not looped else looped + whole


def _columns(frame: KernelFrame) -> list[KernelSchedule]:
    """The reduced axis is the tile's first, and neighbouring results read neighbouring memory."""
    length, count = power_of_two(frame.length), frame.tiles[1].size
    most = min(power_of_two(count), max(16, power_of_two(count * _scalars(frame) // FEW_PROGRAMS)))
    whole, looped = [], []
    for elements, warps in (4096, 4), (2048, 4), (8192, 8), (1024, 4), (4096, 8):
        elements //= 2 if frame.taps > 1 else 1
        if 8 * length <= elements:
            whole.append(_option("resident", (length, min(most, elements // length)), warps))
    for elements, width, warps in (2048, 64, 4), (4096, 128, 8), (2048, 32, 4), (2048, 256, 4), (1024, 64, 4):
        width = min(width, most)
        if elements // width < length:
            looped.append(_option("looped", (elements // width, width), warps))
    return whole + looped if length <= 256 else looped + whole


def _option(method: str, tiles: tuple[int, ...], warps: int) -> KernelSchedule:
    elements = tiles[0] * (tiles[1] if len(tiles) == 2 else 1)
    return KernelSchedule(method=method, tiles=tiles, warps=max(1, min(warps, elements // 32)))


def _scalars(frame: KernelFrame) -> int:
    return volume(frame.scalars)
