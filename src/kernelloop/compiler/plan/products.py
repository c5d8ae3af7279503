"""The methods and tiles that a product may have, the first choice first. The rules are fitted to an H100."""

import itertools
import math
from typing import NamedTuple

from kernelloop.compiler.ir import ops
from kernelloop.compiler.ir.tensor import ITEM_SIZE, Tensor
from kernelloop.compiler.schedule import KernelSchedule, cdiv, power_of_two

SHARED_MEMORY = 200_000
MULTIPROCESSORS = 132
DIRECT = KernelSchedule(method="direct")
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
    shrinks: bool = False
    """Whether its tail ends in a pool or a reduction."""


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
    assert isinstance(conv.op, ops.Conv)
    size, channels = extents(conv), conv.args[0].shape[1] // conv.op.groups
    library = [LIBRARY_CHANNELS_LAST, LIBRARY] if conv.rank > 3 and conv.args[0].shape[1] > 1 else [LIBRARY]
    library = library if around.library else []
    if size.n == 1 or channels * size.n <= 4:
        return [DIRECT, *library]
    few = channels < 16
    step = max(16, channels & -channels) * (4 // ITEM_SIZE[conv.dtype]) if not few else 32

    def own(method: str, layout: str, *tiles: Tile) -> list[KernelSchedule]:
        wide = 4 // ITEM_SIZE[conv.dtype] if channels % 64 == 0 else 1
        return [_fitted(method, layout, (m, n, min(k * wide, step), w, s), size, conv.dtype) for m, n, k, w, s in tiles]

    if few:
        short: list[Tile] = [(128, 64, 16, 4, 1), (256, 64, 16, 4, 1), (128, 64, 32, 4, 1), (128, 64, 16, 4, 3)]
        short += [(256, 64, 16, 8, 1), (64, 64, 16, 4, 1)]
        fused = own("fused", "", *short) + own("swapped", "", *short)
        for method in "fused", "swapped":
            fused += own(method, "channels_last", *short[:4])
    else:
        long: list[Tile] = [(128, 128, 32, 4, 3), (256, 128, 32, 8, 3), (128, 128, 32, 4, 2), (256, 128, 32, 4, 3)]
        long += [(128, 128, 16, 4, 4), (128, 128, 32, 8, 3), (64, 64, 32, 4, 3)]
        fused = [
            each
            for method in ("tma", "tma_swapped", "fused", "swapped")
            for each in own(method, "channels_last", *long)
        ]
        fused += [
            each for method in ("fused", "swapped") for each in own(method, "", long[0], long[4], (128, 128, 16, 4, 1))
        ]
    if around.normalised:
        twice = [option.model_copy(update={"method": f"{option.method}_twice"}) for option in fused[:2]]
        fused = [*fused[:1], *twice, *fused[1:]]
    if few or around.shrinks:
        return [*fused[:1], *library, *fused[1:]]
    return library + fused


def matmul_options(matmul: Tensor, around: Surroundings) -> list[KernelSchedule]:
    size, dtype = extents(matmul), matmul.args[0].dtype
    library = [LIBRARY] if around.library else []
    if min(size.m, size.n) == 1 or size.k < 4:
        return [DIRECT, *library]
    depth = 128 // ITEM_SIZE[dtype]
    tiles: list[Tile] = [(128, 256, depth, 8, 3), (128, 128, depth, 4, 3), (256, 128, depth, 8, 4)]
    tiles += [(128, 128, depth, 8, 4), (64, 128, depth, 4, 4), (64, 64, depth, 4, 4), (32, 32, 2 * depth, 4, 3)]
    if size.k <= 4 * depth:
        tiles.insert(0, (64, 128, depth, 4, 2))
    layout = "packed" if dtype == "float32" and min(size.m, size.n) >= 512 else ""
    methods = ["tma", "fused"] if size.k % depth == 0 and size.flops > 1e9 else ["fused"]
    own = [_fitted(method, layout, tile, size, dtype) for method in methods for tile in tiles]
    own += [_fitted(method, "", tile, size, dtype) for method in (methods[0], "swapped") for tile in tiles[:2]]
    own.sort(key=lambda option: -min(_programs(option, size), MULTIPROCESSORS - 4))
    split = []
    for method, tile in itertools.product(dict.fromkeys([*methods, "swapped"]), (tiles[1], tiles[-2])):
        option = _fitted(method, "", tile, size, dtype)
        for waves in 2, 1:
            wanted = power_of_two(waves * MULTIPROCESSORS // _programs(option, size) + 1) // 2
            splits = math.gcd(wanted, size.k // depth) if wanted else 1
            if splits > 1 and size.k % depth == 0 and size.k // splits >= 4 * depth:
                split.append(option.model_copy(update={"splits": splits}))
    own = split + own if size.k >= 8 * max(size.m, size.n) else own + split
    if size.flops < 1e9 and (matmul.op == ops.Matmul(of_sums=True) or (min(size.m, size.n) <= 4 and not library)):
        return [DIRECT, *library, *own]
    if min(size.m, size.n) <= 8:
        own.append(DIRECT)
    return library + own


def attention_options(attention: Tensor, head: int) -> list[KernelSchedule]:
    """The tiles are of queries, of the values' width and of keys."""
    size, item = extents(attention), ITEM_SIZE[attention.args[1].dtype]
    width, options = max(16, power_of_two(size.n)), []
    tiles = [(128, 64, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2), (128, 32, 4, 3), (64, 32, 4, 2), (32, 32, 4, 1)]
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
    stages = max(1, min(stages, SHARED_MEMORY // ((m + n) * k * ITEM_SIZE[dtype])))
    return KernelSchedule(method=method, layout=layout, tiles=(m, n, k), warps=warps, stages=stages)


def _clipped(block: int, size: int) -> int:
    return max(16, min(block, power_of_two(size)))


def _programs(option: KernelSchedule, size: Extents) -> int:
    return size.batch * cdiv(size.m, option.tiles[0]) * cdiv(size.n, option.tiles[1])
