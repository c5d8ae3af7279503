"""How programs share the work, as the fixed text of a kernel and of its launch.

Every layout names an element's flat index `i` and its bound `mask`. One that folds names a result's flat index `row`.
"""

from dataclasses import dataclass, replace

Launch = tuple[int | None, int]
"""A block, where the schedule chooses one, and warps."""


@dataclass(frozen=True)
class Layout:
    """One way to share the work.

    Upper-case `parameters` are known at compile time. With `loop`, each fold is a pass that it opens.
    """

    reason: str
    launches: tuple[Launch, ...]
    host: str
    parameters: str
    arguments: str
    head: str
    loop: str = ""
    accumulator: str = ""
    keep: str = ""
    """The bound of `row`, as a further argument."""
    helper: str = ""


ELEMENTS = "i = {program} * BLOCK + tl.arange(0, BLOCK)\nmask = i < n"
INDEX = "i = (row // s * n + j) * s + row % s"
TILE = "row = {program} * TILE + tl.arange(0, TILE)\nkeep = row < rows"
TILE_GRID = "rows = x.numel() // n\ngrid = (triton.cdiv(rows, tile),)"
WARPS: tuple[Launch, ...] = tuple((None, warps) for warps in (1, 2, 4, 8, 16))

# The first two launches spend most of their time starting programs.
FLAT = Layout(
    "Each element stands alone, so treat it as flat.",
    ((64, 2), (128, 4), (256, 4), (512, 4), (1024, 4), (2048, 8)),
    "n = x.numel()\nblock = {block}\ngrid = (triton.cdiv(n, block),)",
    "n BLOCK",
    "n, block",
    ELEMENTS,
)
PARTIAL = replace(FLAT, reason="Each program folds one block to a partial result.", launches=FLAT.launches[3:])
ROW = Layout(
    "A program holds one row along {span}, masks its padding and writes {result}.",
    WARPS,
    "block = triton.next_power_of_2(n)\ngrid = (x.numel() // n,)",
    # Triton specialises on a stride of 1, so the last axis pays nothing for this generality.
    "n s BLOCK",
    "n, s, block",
    f"row = {{program}}\nj = tl.arange(0, BLOCK)\n{INDEX}\nmask = j < n",
)
# Neighbouring rows lie along a tile's last axis, so that strided rows are read together.
ROWS = Layout(
    "A row along {span} fits one block and gives {result}. A program takes a tile of rows.",
    WARPS[1:],
    f"block = triton.next_power_of_2(n)\ntile = triton.cdiv(2048, block)\n{TILE_GRID}",
    "rows n s BLOCK TILE",
    "rows, n, s, block, tile",
    f"{TILE}\nj = tl.arange(0, BLOCK)[:, None]\n{INDEX}\nmask = (j < n) & keep",
    keep=", keep",
)
LOOP = replace(
    ROWS,
    reason="A row along {span} may be long, so each fold loops over it. It gives {result}.",
    launches=((512, 4), (1024, 4), (2048, 8), (4096, 8)),
    host=f"tile = 32 if s > 1 else 1\nblock = {{block}} // tile\n{TILE_GRID}",
    head=TILE,
    loop=f"""\
for start in range(0, n, BLOCK):
    j = start + tl.arange(0, BLOCK)[:, None]
    {INDEX}
    mask = (j < n) & keep""",
    accumulator="[BLOCK, TILE]",
)


def _window(name: str, position: str) -> str:
    """The helper that finds tap `k` of output `o`. `position` sets `p`, the input's index along one axis."""
    return f"""\
@triton.jit
def {name}(o, k, AXES: tl.constexpr):
    offset, step, inside = 0, 1, True
    for axis in tl.static_range(len(AXES)):
        length, out, size, stride, padding, dilation = AXES[axis]
        {position}
        offset, inside = offset + p * step, (p >= 0) & (p < length) & inside
        o, k, step = o // out, k // size, step * length
    return offset + k * step, inside
"""


def _geometry(settings: str, lengths: str) -> str:
    """The host's lines for a window with these settings along each axis, whose output has these lengths."""
    return f"""\
axes = list(zip(x.shape[2:], {settings}))
out = [{lengths} in axes]
axes = tuple(zip(x.shape[2:], out, size, stride, padding, dilation))[::-1]
taps, area, volume = (torch.Size(sizes).numel() for sizes in (size, out, x.shape[2:]))"""


WINDOW = _window("window", "p = o % out * stride - padding + k % size * dilation")
TRANSPOSED_WINDOW = _window(
    "transposed_window",
    "q = o % out + padding - k % size * dilation\n        p = tl.where(q % stride == 0, q // stride, -1)",
)
GEOMETRY = _geometry("size, stride, padding, dilation", "(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d")
TRANSPOSED_GEOMETRY = _geometry(
    "size, stride, padding, dilation, output_padding",
    "(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e",
)
POOL = Layout(
    "Each output loops over its window.",
    FLAT.launches[1:5],
    f"{GEOMETRY}\nshape = (*x.shape[:2], *out)\nrows = x.shape[:2].numel() * area\n"
    "block = {block}\ngrid = (triton.cdiv(rows, block),)",
    "rows TAPS AREA VOLUME AXES BLOCK",
    "rows, taps, area, volume, axes, block",
    "row = {program} * BLOCK + tl.arange(0, BLOCK)\nkeep = row < rows",
    """\
for k in range(TAPS):
    offset, inside = window((row % AREA).to(tl.int32), k, AXES)
    i = row // AREA * VOLUME + offset
    mask = inside & keep""",
    "[BLOCK]",
    ", keep",
    WINDOW,
)

MATMUL = Layout(
    "A program sums one tile of the product with tl.dot.",
    ((32, 2), (64, 4), (128, 8)),
    """\
m, k, n = x.size(-2), x.size(-1), w.size(-1)
batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
x = x.expand(*batch, m, k).reshape(-1, m, k)
w = w.expand(*batch, k, n).reshape(-1, k, n)
shape = (*batch, m, n)
block = {block}
grid = (len(x) * triton.cdiv(m, block) * triton.cdiv(n, block),)""",
    "m k n xb xm xk wb wk wn BLOCK",
    "m, k, n, *x.stride(), *w.stride(), block",
    """\
tile = {program}
high, wide = tl.cdiv(m, BLOCK), tl.cdiv(n, BLOCK)
batch = tile // wide // high
row = tile // wide % high * BLOCK + tl.arange(0, BLOCK)[:, None]
col = tile % wide * BLOCK + tl.arange(0, BLOCK)[None, :]
acc = tl.zeros([BLOCK, BLOCK], tl.float32)
for start in range(0, k, 32):
    j = start + tl.arange(0, 32).to(tl.int64)
    a = tl.load(x_ptr + batch * xb + row * xm + j[None, :] * xk, (row < m) & (j[None, :] < k), 0.0)
    b = tl.load(w_ptr + batch * wb + j[:, None] * wk + col * wn, (j[:, None] < k) & (col < n), 0.0)
    acc = tl.dot(a, b, acc)
i = (batch * m + row) * n + col
mask = (row < m) & (col < n)""",
)


def _convolution(channels: str, geometry: str, tap: str, window: str, helper: str) -> Layout:
    """`channels` counts a group's outputs, `tap` indexes the weights, and `helper` defines the function `window`."""
    return Layout(
        "The convolution is a matmul of the weights with gathered windows: a program sums one tile with tl.dot.",
        ((32, 2), (64, 4), (128, 8)),
        f"""\
size, ci, co = w.shape[2:], x.size(1) // groups, {channels}
{geometry}
shape = (len(x), groups * co, *out)
n = len(x) * area
block = {{block}}
tile = min(max(triton.next_power_of_2(co), 16), 64)
grid = (triton.cdiv(n, block), triton.cdiv(co, tile), groups)""",
        "n CI CO TAPS AREA VOLUME AXES BLOCK TILE",
        "n, ci, co, taps, area, volume, axes, block, tile",
        f"""\
o = {{program}} * BLOCK + tl.arange(0, BLOCK)[None, :]
co = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
group = tl.program_id(2)
image = o // AREA * tl.num_programs(2) + group
acc = tl.zeros([TILE, BLOCK], tl.float32)
for start in range(0, CI * TAPS, 32):
    k = start + tl.arange(0, 32)
    offset, inside = {window}((o % AREA).to(tl.int32), k[:, None], AXES)
    tap = {tap}
    a = tl.load(w_ptr + tap, (co < CO) & (k[None, :] < CI * TAPS), 0.0)
    b = tl.load(x_ptr + image * CI * VOLUME + offset, inside & (o < n) & (k[:, None] < CI * TAPS), 0.0)
    acc = tl.dot(a, b, acc)
i = (image * CO + co) * AREA + o % AREA
mask = (co < CO) & (o < n)""",
        helper=helper,
    )


CONV = _convolution("w.size(0) // groups", GEOMETRY, "(group * CO + co) * CI * TAPS + k[None, :]", "window", WINDOW)
TRANSPOSED_CONV = _convolution(
    "w.size(1)",
    TRANSPOSED_GEOMETRY,
    "((group * CI + k[None, :] // TAPS) * CO + co) * TAPS + k[None, :] % TAPS",
    "transposed_window",
    TRANSPOSED_WINDOW,
)
