"""The methods and tiles that a product may have, the first choice first. The rules are fitted to an H100."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Tensor
from kernelloop.compiler.schedule import KernelSchedule, cdiv, power_of_two

SHARED_MEMORY = 200_000
MULTIPROCESSORS = 132
TWO_WAVES = 240
"""Programs that give nearly every multiprocessor two."""
MAX_FUSED_DEPTH = 1200
"""With more terms for each result, the library's faster arithmetic outweighs a pass over memory for the tail."""
MAX_FUSED_MATMUL_DEPTH = {4: 1024, 2: 384}
"""The same for a matmul, by the bytes of an element."""
NARROW = 96
"""With so few channels out, the library's convolution is slow, and ours is chosen for deeper sums too."""
MAX_UNROLLED = 32
"""Steps of a gathered sum. In a loop, working out each lane's tap takes over three times the instructions."""
LONGEST_SUM = 1 << 16
"""Tensor cores round towards zero as they add, which a longer sum shows."""
WORTH_A_COPY = 512
"""Uses of each element of a float32 operand that is packed first. Unpacked, a product takes over twice as long."""
DIRECT = KernelSchedule(method="direct")
UNFOLDED = KernelSchedule(method="unfolded")
LIBRARY = KernelSchedule(method="library")
LIBRARY_CHANNELS_LAST = KernelSchedule(method="library", layout="channels_last")

Tile = tuple[int, int, int, int, int]
"""Rows, columns, depth, warps and stages."""


class Extents(NamedTuple):
    """A product as `batch` matrix products of `[m, k] @ [k, n]`."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * math.prod(self)


class Surroundings(NamedTuple):
    """What a product's method depends on, beside its own sizes."""

    library: bool
    """Whether the policy leaves this call to PyTorch."""
    channels_last: bool = False
    """Whether its input already is."""
    normalised: bool = False
    """Whether its result is needed both for statistics over many pixels, and again after them."""
    pool: int = 1
    """The taps of the pools in its tail."""
    reduces_channels: bool = False
    reduces_pixels: bool = False
    shrinks: int = 1
    """How many of its results the pools make one of. A program computes them all, so there are that many fewer."""
    joins: bool = False
    """Whether its tail takes a second tensor of its size, as a residual connection does."""
    has_tail: bool = False
    """Whether more than a bias follows it."""
    reduces: bool = False
    """Whether its tail holds a reduction other than a pool."""
    slow_functions: int = 0
    """How many of its tail's functions take dozens of instructions, as `tanh` does."""
    unpacked: bool = False
    """Whether an operand of a matmul does not lie along the summed axis."""


def extents(product: Tensor) -> Extents:
    a, b = product.args[:2]
    op = product.op
    if isinstance(op, ops.Conv):
        taps = math.prod(b.shape[2:]) * (a.shape[1] // op.groups)
        depth = cdiv(taps, math.prod(op.stride)) if op.transposed else taps
        return Extents(op.groups, product.numel // product.shape[1], product.shape[1] // op.groups, depth)
    batch = math.prod(b.shape[:-2])
    return Extents(batch, product.numel // product.shape[-1] // batch, product.shape[-1], a.shape[-1])


def conv_options(conv: Tensor, around: Surroundings) -> list[KernelSchedule]:
    op, (x, weight) = conv.op, conv.args
    assert isinstance(op, ops.Conv)
    size, channels, taps = extents(conv), x.shape[1] // op.groups, math.prod(weight.shape[2:])
    library = [LIBRARY_CHANNELS_LAST, LIBRARY] if conv.rank > 3 and x.shape[1] > 1 else [LIBRARY]
    library = library if around.library else []
    if size.n == 1 or (channels * size.n <= 4 and size.k <= MAX_FUSED_DEPTH):
        wide = (around.channels_last and taps > 9) or size.k > MAX_FUSED_DEPTH
        return [*library, DIRECT] if wide else [DIRECT, *library]
    fused = (_few_channels if channels < 16 else _many_channels)(conv, op, around)
    if around.normalised:
        twice = [option.model_copy(update={"method": f"{option.method}_twice"}) for option in fused[:2]]
        cheap = size.k * size.n <= 3200 and size.m * size.n >= 1 << 23 and not op.transposed
        fused = [*twice, *fused] if cheap else [*fused[:2], *twice, *fused[2:]]
    if size.k >= 8 * max(size.m, size.n, 512) and op.groups == 1 and not op.transposed:
        # A weight's gradient has few results, and a filter as large as an image.
        return [UNFOLDED, *library, *fused] if taps >= 128 else [*library, *fused[:2], UNFOLDED, *fused[2:]]
    idle = _programs(fused[0], size, around.shrinks) < MULTIPROCESSORS // 2 and size.k >= 1024
    looped = channels < 16 and size.k > MAX_UNROLLED * fused[0].tiles[2] and not op.transposed
    fast = ITEM_SIZE[conv.dtype] == 2 and min(fused[0].tiles[:2]) >= 128
    deep = size.k > MAX_FUSED_DEPTH * (3 if size.n <= NARROW else 2 if fast else 1)
    if taps == 1 and not fused[0].layout and conv.dtype == "float32" and size.k >= 256 and size.n >= 64:
        return library[::-1] + fused  # The library needs no copy for this, and our tiles would be turned on the way.
    slow_tail = around.slow_functions >= 2 and size.k >= 512 and around.pool == 1 and not around.reduces_channels
    if idle or looped or slow_tail or (deep and not (op.transposed and max(op.stride) > 1)):
        return library + fused
    return [*fused[:2], *library, *fused[2:]]


def _few_channels(conv: Tensor, op: ops.Conv, around: Surroundings) -> list[KernelSchedule]:
    """The sum is short and unrolled, and patches are gathered from the input as it lies."""
    size = extents(conv)
    # Triton gives a load the layout of a store of the same shape, which would scatter the lanes of a patch.
    depth = 32 if size.n <= 16 or (ITEM_SIZE[conv.dtype] == 2 and size.k > 96 and not op.transposed) else 16
    few = around.shrinks > 1 and size.batch * size.m // around.shrinks < 128 * TWO_WAVES
    pixels = 64 if few or (around.pool >= 9 and size.n >= 64) else 128
    tiles: list[Tile] = [(pixels, 64, depth, 4, 1), (256, 64, depth, 4, 1), (192 - pixels, 64, depth, 4, 1)]
    if size.n <= 8 and op.transposed and not few:
        tiles[:2] = tiles[1::-1]
    if size.n > 64:  # Each tile of channels gathers the patches anew, which a long sum spends most of its time on.
        tiles.insert(0 if size.k > 128 and around.pool == 1 else 2, (128, 128, depth, 4, 1))
    tiles += [(128, 64, 48 - depth, 4, 1), (128, 64, depth, 4, 3)]
    kinds = [("fused", ""), ("swapped", ""), ("swapped", "channels_last"), ("fused", "channels_last")]
    if around.normalised and (around.channels_last or size.n >= 64):
        kinds = kinds[2:] + kinds[:2]
    elif around.channels_last:
        kinds.reverse()
    elif size.n <= 16 and size.k <= 16 and around.pool == 1 and not around.reduces_channels:
        kinds[:2] = kinds[1::-1]
    return [_fitted(method, layout, tile, size, conv.dtype) for tile in tiles for method, layout in kinds]


def _many_channels(conv: Tensor, op: ops.Conv, around: Surroundings) -> list[KernelSchedule]:
    """Each step of the sum is one tap and a block of channels, which a channels-last input holds side by side."""
    size, channels = extents(conv), conv.args[0].shape[1] // op.groups
    depth = min(128 // ITEM_SIZE[conv.dtype], max(16, channels & -channels))
    strided = op.transposed and max(op.stride) > 1
    large: Tile = (256, 128, depth, 8 if size.n > 32 else 4, 3)
    tiles: list[Tile] = [(128, 128, depth, 4, 3), large, (64, 64, depth, 4, 3), (256, 128, depth, 4, 3)]
    half = ITEM_SIZE[conv.dtype] == 2
    if not (strided or around.normalised or half) if size.n <= 64 else around.reduces_channels and around.pool == 1:
        tiles[:2] = large, tiles[0]
    # With a short sum the tail sets the pace, and two large tiles in it would spill registers.
    heavy = around.joins or around.slow_functions > 1 or (half and not op.transposed)
    tiles.insert(0 if heavy and size.k <= 8 * depth else 2, (128, 64, depth, 4, 3))
    lengths = [cdiv(length, s) for length, s in zip(conv.shape[2:], op.stride, strict=True)][-2:]
    boxed = around.pool == 1 and not around.reduces_pixels and (op.transposed or max(op.stride) == 1)
    most = 1 if strided else 1.1  # Boxes on a transposed convolution's ragged rows write parts of sectors.
    boxed = boxed and channels % depth == 0 and box_of(lengths, tiles[0][0] // (2 if strided else 1), most) is not None
    methods = (
        ["swapped", "fused", "tma_swapped", "tma"]
        if around.reduces_pixels or (half and around.pool == 1 and not (around.reduces_channels or op.transposed))
        else ["fused", "swapped", "tma", "tma_swapped"]
    )
    if boxed and size.flops > 1e9 and not half and (size.n <= 64 or (around.reduces_channels and not strided)):
        swaps = strided and not around.reduces_channels
        methods = ["tma_swapped", "tma", "fused", "swapped"] if swaps else ["tma", "tma_swapped", "fused", "swapped"]
    found = [_fitted(method, "channels_last", tile, size, conv.dtype) for tile in tiles for method in methods]
    enough = TWO_WAVES if size.k <= 512 else 200 if size.k <= 1024 or not half else 96  # Long sums want large tiles.
    found.sort(key=lambda option: -min(_programs(option, size, around.shrinks), enough))
    plain: list[Tile] = [(pixels, 64 if around.joins else 128, depth, 4, 3) for pixels in (128, 64)]
    plain = plain[::-1] if size.n > 32 and not op.transposed else plain
    turns = ("swapped", "fused") if size.n <= 32 or not around.reduces_channels else ("fused", "swapped")
    as_it_lies = [_fitted(method, "", tile, size, conv.dtype) for tile in plain for method in turns]
    reads = math.prod(conv.args[1].shape[2:])  # Of each element. Where they are few, the copy is much of the time.
    if isinstance(conv.args[0].base.op, ops.Source) and not op.transposed:
        reads = cdiv(reads, math.prod(op.stride))
    if reads <= 3 and not around.channels_last and size.batch * size.m * cdiv(size.n, 128) > 512 * 128:
        first = size.n <= 32 or (reads == 1 and size.n <= 4 * size.k)
        return as_it_lies + found if first else [*found[:2], *as_it_lies, *found[2:]]
    return [*found[:8], *as_it_lies, *found[8:]]


def box_of(lengths: Sequence[int], pixels: int, most: float) -> tuple[int, ...] | None:
    """The box of this many pixels that covers one or two axes best, unless it pads them to over `most` times."""
    boxes = [(1 << shift, pixels >> shift)[-len(lengths) :] for shift in range(max(pixels.bit_length() - 3, 1))]

    def padded(box: tuple[int, ...]) -> int:
        return math.prod(cdiv(length, side) * side for length, side in zip(lengths, box, strict=True))

    box = min(boxes[: None if lengths[1:] else 1], key=padded)
    return box if padded(box) <= most * math.prod(lengths) else None


def matmul_options(matmul: Tensor, around: Surroundings) -> list[KernelSchedule]:
    size, dtype = extents(matmul), matmul.args[0].dtype
    library = [LIBRARY] if around.library else []
    if min(size.m, size.n) == 1 or size.k < 4:
        return [DIRECT, *library]
    depth = 128 // ITEM_SIZE[dtype]
    tiles: list[Tile] = [(128, 256, depth, 8, 3), (128, 128, depth, 4, 3), (256, 128, depth, 8, 4)]
    tiles += [(128, 128, depth, 8, 4), (64, 128, depth, 4, 4), (64, 64, depth, 4, 4), (32, 32, 2 * depth, 4, 3)]
    layout = "packed" if dtype == "float32" and min(size.m, size.n) >= WORTH_A_COPY else ""
    methods = ["tma", "fused"] if size.k % depth == 0 and size.flops > 1e9 and size.m > 128 else ["fused"]
    ordered = [tiles[1], tiles[0], *tiles[2:]] if size.k <= 8 * depth else tiles
    fuses = around.has_tail and size.k <= MAX_FUSED_MATMUL_DEPTH[ITEM_SIZE[dtype]] and min(size.m, size.n) >= 64
    fuses = fuses and size.flops > 1e9 and not (around.reduces and size.n > 256) and not around.unpacked
    if fuses:  # After a short sum the tail sets the pace, and small tiles let other programs multiply meanwhile.
        short = size.k * ITEM_SIZE[dtype] <= 1024 and not around.reduces
        ordered = [(128, 64, depth, 4, 3), (64, 128, depth, 4, 3), *ordered] if short else tiles
    own = [_fitted(method, layout, tile, size, dtype) for tile in ordered for method in methods]
    as_they_lie = [_fitted(method, "", tiles[1], size, dtype) for method in (*methods, "swapped")]
    own += as_they_lie
    own.sort(key=lambda option: -min(_programs(option, size), MULTIPROCESSORS - 4))
    split = []
    plans = [*itertools.product((tiles[1], tiles[-2]), ("fused", "swapped"), (2, 1))]
    if min(size.m, size.n) >= 256 and size.k > LONGEST_SUM:
        plans[:0] = [((256, 128, depth, 8, 3), method, 1) for method in ("swapped", "fused")]
    for tile, method, waves in plans:
        option = _fitted(method, "", tile, size, dtype)
        most = min(waves * MULTIPROCESSORS // _programs(option, size), size.k // (4 * depth))
        divisors = [count for count in range(2, most + 1) if size.k % count == 0]
        aligned = [count for count in divisors if size.k // count % depth == 0 and 2 * count > most]
        split += [option.model_copy(update={"splits": max(aligned or divisors)})] if divisors else []
    if split and size.k >= 8 * max(size.m, size.n):
        own = split if size.k > LONGEST_SUM else split + own
    else:
        own += split
    if size.flops < 1e9 and (matmul.op == ops.Matmul(of_sums=True) or (min(size.m, size.n) <= 4 and not library)):
        return [DIRECT, *library, *own]
    direct = [DIRECT] if min(size.m, size.n) <= 8 else []
    return [own[0], *library, *own[1:]] if fuses else [*library, *own, *direct]


def attention_options(attention: Tensor, head: int) -> list[KernelSchedule]:
    """The tiles are of queries, of the values' width and of keys."""
    size, item = extents(attention), ITEM_SIZE[attention.args[1].dtype]
    width, options = max(16, power_of_two(size.n)), []
    tiles = [(64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (128, 32, 4, 3), (64, 32, 4, 2), (32, 32, 4, 1)]
    if item == 4:
        tiles = [(128, 32, 8, 2), (64, 32, 4, 2), (128, 64, 8, 2), (64, 64, 4, 2), (32, 32, 4, 1), (16, 16, 4, 1)]
    for queries, keys, warps, stages in tiles:
        queries, keys = _clipped(queries, size.m), _clipped(keys, size.k)
        shared = item * (queries * (power_of_two(head) + keys) + (stages + 1) * keys * (power_of_two(head) + width))
        if shared <= SHARED_MEMORY:
            warps = min(warps, 4) if queries < 128 else warps
            options.append(KernelSchedule(method="flash", tiles=(queries, width, keys), warps=warps, stages=stages))
    return sorted(options, key=lambda option: size.batch * cdiv(size.m, option.tiles[0]) < MULTIPROCESSORS // 2)


def _fitted(method: str, layout: str, tile: Tile, size: Extents, dtype: str) -> KernelSchedule:
    m, n, k, warps, stages = tile
    m, n, k = _clipped(m, size.m), _clipped(n, size.n), _clipped(k, size.k)
    warps = 4 if m * n <= 64 * 64 else warps
    stages = min(stages, max(2, cdiv(size.k, k)))  # More would only take shared memory from other programs.
    stages = max(1, min(stages, SHARED_MEMORY // ((m + n) * k * ITEM_SIZE[dtype])))
    return KernelSchedule(method=method, layout=layout, tiles=(m, n, k), warps=warps, stages=stages)


def _clipped(block: int, size: int) -> int:
    return max(16, min(block, power_of_two(size)))


def _programs(option: KernelSchedule, size: Extents, shrinks: int = 1) -> int:
    return size.batch * cdiv(size.m, shrinks * option.tiles[0]) * cdiv(size.n, option.tiles[1])
