"""A kernel's frame: which axes its programs divide among them, which lie along its tiles, and which it reduces."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from kernelloop.compiler.ir import access, ops
from kernelloop.compiler.ir.access import InRange, Read
from kernelloop.compiler.ir.index import ZERO, Atom, Index, Indices, Mod, Var, offset, unflatten, vars_of, volume
from kernelloop.compiler.ir.tensor import Tensor
from kernelloop.compiler.plan.products import box_of, extents
from kernelloop.compiler.plan.strides import Strides
from kernelloop.compiler.plan.survey import CannotFuse, Survey
from kernelloop.compiler.schedule import cdiv

INT32_LIMIT = 2**31 - 2**20
"""A little below what 32 bits hold, since a last tile reaches beyond its axis."""
MAX_WHOLE = 256
"""The longest axis that a product's tile can hold whole, and so reduce."""
MAX_NESTED_ROW = 8192
"""The longest dense row that stays in registers at each step of a pool."""
MIN_WHOLE = 32
"""The shortest piece of a longer axis that is worth a tile of its own."""
MAX_PADDING = 1.5
LARGE_IMAGE = 2048
"""From this many pixels on, tiles stay inside one image: little is wasted, and offsets stay small."""
FEW_RESULTS, LONG_CHAIN = 64 * 64 * 64, 2048
"""With too few results to fill the GPU, a pool is not fused if each would wait for this many terms in turn."""


@dataclass
class KernelFrame:
    """The variables of one kernel, and what it stores in terms of them."""

    tiles: list[Var]
    """One for each axis of a tile. In a kernel with products they are the rows and the columns."""
    scalars: list[Var]
    phases: list[Var]
    """Scalars too, but neighbouring programs differ in them."""
    across: Var | None
    """The one of `tiles` that is reduced."""
    part: Var | None
    """The one of `scalars` that counts the chunks of a split reduction."""
    stores: list[Read]
    """The root comes last."""
    products: list[Tensor]
    reductions: list[Read]
    taps: int
    """How many steps the serial loops take."""
    swapped: bool
    """Where Triton cannot see which axis is dense in memory, it takes the first for that. So the last goes there."""
    must_reside: bool
    """Whether one tile must hold the whole reduced axis."""
    names: dict[Atom, str] = field(default_factory=dict)

    @property
    def chunk(self) -> int:
        return getattr(self.reductions[0].tensor.op, "chunk", 0) if self.reductions else 0

    @property
    def length(self) -> int:
        """How many terms one program reduces."""
        return self.chunk or (self.across.size if self.across else 1)


def check(survey: Survey) -> None:
    """Raises `CannotFuse` unless it has a frame."""
    if survey.products:
        _around_products(survey)


def frame_for(
    stored: Sequence[Tensor], is_loaded: Callable[[Tensor], bool], strides: Strides, siblings: bool = False
) -> KernelFrame:
    """For a kernel that stores these tensors. Raises `CannotFuse`.

    Each is needed for the last, unless they are `siblings` of one shape.
    """
    survey = Survey(
        stored[-1], lambda tensor: tensor not in stored and is_loaded(tensor), stored[:-1] if siblings else ()
    )
    stores = [*(_covering(survey, tensor) for tensor in stored[:-1]), Read(stored[-1], survey.at)]
    values: dict[Var, Index] = {}
    phases, guards = list(survey.phases), list(survey.guards)
    scalars = [var for var in survey.own if var not in phases]
    if survey.products:
        groups = _around_products(survey)
        if paired := _paired_phase(survey, groups[0], strides):
            phases.remove(paired)
        if patch := _patch(survey, groups[0], paired):
            groups[0] = [inner for _, inner in patch.values()]
            for var, (outer, inner) in patch.items():
                values[var] = (outer.index * inner.size if outer.size > 1 else ZERO) + inner.index
                guards += [InRange(var.index, var.size)] if var.size % inner.size else []
                scalars += [outer] if outer.size > 1 else []
        groups[0] += [paired] if paired else []
        names: tuple[str, ...] = (
            ("pixel", "channel") if isinstance(survey.products[0].tensor.op, ops.Conv) else ("row", "col")
        )
    else:
        places = _places(survey, stores, strides)
        phases += _rereading(survey, places)
        scalars = [var for var in scalars if var not in phases]
        groups = _around_memory(survey, places, phases)
        _refuse_scattered(survey, groups, strides)
        if survey.nested and volume(survey.across) > (MAX_NESTED_ROW if groups[-1] == survey.across else MAX_WHOLE):
            raise CannotFuse(survey.nested)
        names = ("row", "col") if len(groups) == 2 else ("index",)
    tiles, along = [], dict[Var, Index]()
    for name, group in zip(names, groups, strict=False):
        tiles.append(Var(name, volume(group)))
        along |= zip(group, unflatten(tiles[-1].index, [var.size for var in group]), strict=True)
    values = along | {var: value.substitute(along) for var, value in values.items()}

    def placed(at: Indices) -> Indices:
        return tuple(part.substitute(values) for part in at)

    ragged = tuple(InRange(guard.at.substitute(values), guard.size) for guard in guards)
    return KernelFrame(
        tiles=tiles,
        scalars=[var for var in scalars if var not in values],
        phases=phases,
        across=tiles[groups.index(survey.across)] if survey.across else None,
        part=survey.part,
        stores=[Read(store.tensor, placed(store.at), ragged) for store in stores],
        products=[*dict.fromkeys(product.tensor for product in survey.products)],
        reductions=survey.reductions,
        taps=volume(survey.loops),
        swapped=not survey.products and len(tiles) == 2 and _hides_density(places[0].substitute(values), tiles[1]),
        must_reside=survey.nested is not None,
        names={value.atom: var.name for var, value in values.items() if value.atom and var in survey.own},
    )


def _covering(survey: Survey, tensor: Tensor) -> Read:
    """Where the kernel computes each element of `tensor`, and does so once."""
    at = survey.covered.get(tensor)
    if at is None or survey.guards or volume(used := vars_of(at)) != tensor.numel:
        raise CannotFuse(tensor)
    if survey.part and not used.isdisjoint(survey.across):
        used |= {survey.part}
    if not used >= set(survey.own).difference(survey.across):
        raise CannotFuse(tensor)
    return Read(tensor, at)


def _around_products(survey: Survey) -> list[list[Var]]:
    """The variables along a tile's rows, and those along its columns."""
    free = [var for var in dict.fromkeys([*survey.own, *survey.across]) if var not in survey.phases]
    first, found = survey.products[0].tensor, []
    for product, at, _ in survey.products:
        roles = access.roles(product, at)
        uniform = vars_of((*roles.batch, *access.phases(product, at)))
        m, n = vars_of(roles.m) - uniform, roles.n.vars - uniform
        found.append([[var for var in free if var in role] for role in (m, n)])
        alone = not isinstance(product.op, ops.FlashAttention) and not isinstance(first.op, ops.FlashAttention)
        if m & n or found[-1] != found[0] or not (alone or len(survey.products) == 1):
            raise CannotFuse(product)
    rows, columns = found[0]
    chain = volume(survey.loops) * extents(first).k
    if survey.loops and chain >= LONG_CHAIN and volume([*free, *survey.phases]) < FEW_RESULTS:
        raise CannotFuse(first)
    if survey.across:
        reduction, count = survey.reductions[0].tensor, volume(survey.across)
        length = getattr(reduction.op, "chunk", 0) or count
        within = next((role for role in (rows, columns) if set(role) >= set(survey.across)), None)
        if within is None or length > MAX_WHOLE or (count < MIN_WHOLE and len(within) > len(survey.across)):
            raise CannotFuse(reduction)
        if isinstance(first.op, ops.FlashAttention) or (survey.part and length & (length - 1)):
            raise CannotFuse(reduction)
        within[:] = survey.across
    if isinstance(first.op, ops.Conv) and rows != survey.across and volume(rows[1:]) >= LARGE_IMAGE:
        rows = rows[1:] if rows[0] in survey.products[0].at[0].vars else rows
    if not (rows and columns) and first is not survey.root and min(first.shape) > 1:
        raise CannotFuse(first)
    return [rows, columns]


def _paired_phase(survey: Survey, rows: list[Var], strides: Strides) -> Var | None:
    """The last axis's phase of a transposed convolution, if one tile must hold both to write whole lines."""
    conv, at, _ = survey.products[0]
    if not isinstance(conv.op, ops.Conv) or len(survey.products) > 1 or survey.loops or rows == survey.across:
        return None
    found = access.phases(conv, at)
    if not found or conv.op.stride[-1] != 2 or len(found[-1].vars) != 1 or isinstance(survey.root.op, ops.Scatter):
        return None
    (phase,) = found[-1].vars
    alone = phase in survey.phases and phase.size == 2 and phase not in vars_of(at[:-1])
    return phase if alone and offset(survey.at, strides(survey.root)).step(phase) == 1 else None


def _patch(survey: Survey, rows: list[Var], paired: Var | None) -> dict[Var, tuple[Var, Var]]:
    """For a convolution by TMA, whose tile is a box of pixels: the last two axes, each as boxes and places in one."""
    conv, at, _ = survey.products[0]
    op = conv.op
    if not isinstance(op, ops.Conv) or "tma" not in op.schedule.method or survey.loops or rows == survey.across:
        return {}
    axes = [axis for axis in range(2, conv.rank) if at[axis].vars.intersection(rows)][-2:]
    found = rows[len(rows) - len(axes) :]
    for axis, var in zip(axes, found, strict=False):
        stride = op.stride[axis - 2]
        if (
            at[axis].vars.intersection(rows) != {var}
            or at[axis].step(var) != stride
            or not (op.transposed or stride == 1)
        ):
            return {}
    if not axes or len(found) < len(axes):
        return {}
    box = box_of([var.size for var in found], op.schedule.tiles[0] // (2 if paired else 1), MAX_PADDING)
    if box is None:
        return {}
    sides = zip(found, box, strict=True)
    return {var: (Var(f"{var.name[0]}_tile", cdiv(var.size, n)), Var(var.name, n)) for var, n in sides}


def _places(survey: Survey, stores: list[Read], strides: Strides) -> list[Index]:
    """The offsets that the kernel touches. The first decides its order: the root's, or the largest of a reduction."""
    written = [] if isinstance(survey.root.op, ops.Scatter) else stores[::-1]
    places = [offset(read.at, strides(read.tensor)) for read in (*written, *survey.loads)]
    if survey.across:
        places.sort(key=lambda place: -volume(place.vars & {*survey.own, *survey.across}))
    return places or [ZERO]


def _rereading(survey: Survey, places: list[Index]) -> list[Var]:
    """Short axes along which a reduction reads the same memory again. Neighbouring programs share it in the cache."""
    kept = [var for var in survey.own if var not in survey.across and var is not survey.part]
    found = [var for var in kept if var not in places[0].vars and var.size <= 16]
    return found if survey.across and volume(kept) >= 4096 * volume(found) else []


def _around_memory(survey: Survey, places: list[Index], phases: list[Var]) -> list[list[Var]]:
    """The variables along each axis of a tile, so that neighbouring lanes touch neighbouring memory."""
    kept = [var for var in survey.own if var not in (*survey.across, *phases, survey.part)]
    if not isinstance(survey.root.op, ops.Scatter):
        kept = _outermost_first(kept, places[0])
    if survey.across:
        every = [*kept, *survey.across]
        nearest = _innermost(every, places[0])
        turned = (place for place in places if place.vars >= set(every) and _innermost(every, place) in kept)
        if nearest not in kept:  # The tile's other axis can then follow a tensor that lies the other way.
            kept = _outermost_first(kept, next(turned, places[0]))
        return [group for group in ([survey.across, kept] if nearest in kept else [kept, survey.across]) if group]
    while len(kept) > 1 and volume(kept) >= INT32_LIMIT:
        kept = kept[1:]
    large = (place for place in places if 4 * volume(place.vars) >= volume(kept))
    for place in large:
        nearest = _innermost(kept, place)
        if nearest and nearest is not kept[-1] and abs(place.step(kept[-1])) > 2:
            cut = kept.index(nearest) + 1
            return [kept[:cut], kept[cut:]]
    return [kept] if kept else []


def _refuse_scattered(survey: Survey, groups: list[list[Var]], strides: Strides) -> None:
    """Many results of a reduction are better stored as they come, and put in another order by a kernel of its own."""
    if isinstance(survey.root.op, ops.Copy) and groups[:1] == [survey.across] and survey.root.numel >= 1 << 20:
        place = offset(survey.at, strides(survey.root))
        if len(groups) == 2 and place.vars.isdisjoint(survey.across) and place.step(groups[1][-1]) >= 8:
            raise CannotFuse(survey.reductions[0].tensor)


def _hides_density(place: Index, var: Var) -> bool:
    steps = [atom for atom, factor in place.terms if factor == 1]
    return not any(
        atom is var or (isinstance(atom, Mod) and atom.of == var.index and atom.by % 2 == 0) for atom in steps
    )


def _outermost_first(found: list[Var], place: Index) -> list[Var]:
    return sorted(found, key=lambda var: -abs(place.step(var)))


def _innermost(found: Iterable[Var], place: Index) -> Var | None:
    return min((var for var in found if place.step(var)), key=lambda var: abs(place.step(var)), default=None)
