"""Builds a functional graph from PyTorch's calls, which may write to tensors and to views of them.

A write gives the tensor a new name, and is carried to each base above it at once. Any other view of that storage is
taken again when it is next read.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kernelloop.graph import ops
from kernelloop.graph.aliases import Alias, TracedStorage, fills_its_storage, geometry_of
from kernelloop.graph.arguments import Argument, Ref, TorchName, map_refs
from kernelloop.graph.listing import MAX_LISTED
from kernelloop.graph.schemas import encode, functional_form, schema_of, tensors_in
from kernelloop.graph.trace import Precision, TensorSpec
from kernelloop.graph.types import MAX_NODES, Constant, Graph, Node, weight_name
from kernelloop.graph.views import ALIAS, ViewOp, relate

MAX_CONSTANT_VALUES = 1 << 16
"""In all of a graph's constants together. Single numbers are always kept."""


class GraphBuilder:
    """Hand it each call, then `finish`. With a `problem`, the result is good for a trace and for nothing else."""

    def __init__(self, inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        self.problem = ""
        self.literals: list[np.ndarray] = []
        """The lists in the running subscript, `x[:, [0, 2]]`. On meta, PyTorch makes tensors of them without values."""
        self._nodes: list[Node] = []
        self._listed = 0
        self._constants: dict[str, Constant] = {}
        self._room = MAX_CONSTANT_VALUES
        self._defaults: dict[str, dict[str, Argument]] = {}
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._memories: dict[int, TracedStorage] = {}
        self._objects: dict[int, tuple[Tensor, Alias]] = {}
        """Tensors that a trace may name, by `id`. They are kept alive, so later ones are found by their geometry."""
        self._data_dependent = False
        self._given = {weight_name(path): tensor for path, tensor in weights.items()} | dict(inputs)
        self._weights = {weight_name(path): self._add(each, weight_name(path), True) for path, each in weights.items()}
        self._inputs = {name: self._add(tensor, name, True) for name, tensor in inputs.items()}

    def call(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Callable[[], Any]) -> Any:
        """Note a call, which `run` makes, and return its result."""
        if len(self._nodes) > MAX_NODES and self._listed >= MAX_LISTED:
            return run()
        schema, read = schema_of(overload), dict[str, Alias]()

        def operand(value: Any) -> Argument:
            if not isinstance(value, Tensor):
                self._refuse(f"it passes a {type(value).__name__} to {schema.target}")
                return TorchName(repr(value).removeprefix("torch."))
            name = self._current(alias := self._find(value))
            if alias.label in self._constants and alias.memory.label not in self._constants:
                # A trace calls a constant by the name of its latest view.
                name = self._imply(ALIAS, {"self": name}, alias.memory.label, alias.geometry.spec)
            read[name] = alias
            return Ref(name)

        bound = schema.bind(args, kwargs)
        encoded = {key: encode(value, operand) for key, value in bound.items()}
        written = [(each, self._find(each)) for key in schema.writes_to(bound) for each in tensors_in(bound[key])]
        given = tensors_in(list(bound.values()))
        if overload._opname.startswith("as_strided") and not fills_its_storage(given[0]):
            self._refuse("it calls as_strided on a part of a tensor")
        result = run()
        results = tensors_in(result)
        if written or (results and not (len(results) == 1 and given and results[0] is given[0])):
            self._note(overload, encoded, read, written, results)
        return result

    def saw_values(self, tensors: Sequence[Tensor]) -> None:
        """The reference's Python, or the shape of a result, now depends on what these hold."""
        memories = (self._memories.get(each.untyped_storage()._cdata) for each in tensors if not each.is_meta)
        self._data_dependent |= any(memory.varies for memory in memories if memory)

    def finish(self, outputs: Sequence[Tensor], library: Mapping[Any, int], precision: Precision) -> Graph:
        """The graph, not yet validated."""
        returned = tuple(Ref(self._current(self._find(tensor))) for tensor in outputs)
        updates = {}
        for name, alias in (self._inputs | self._weights).items():
            if self._given[name].untyped_storage()._cdata != alias.memory.storage.cdata:  # By `tensor.data = other`.
                updates[name] = Ref(self._current(self._find(self._given[name])))
            elif alias.memory.version:
                updates[name] = Ref(self._current(alias))
        if len(self._nodes) > MAX_NODES:
            self.problem = f"its graph has more than the limit of {MAX_NODES:,} nodes"
        needed, nodes = {ref.name for ref in (*returned, *updates.values())}, []
        for node in reversed(self._nodes):
            if node.stands_for is None or not needed.isdisjoint(node.results):
                nodes.append(node)
                needed.update(node.reads())
        return Graph.model_construct(
            inputs={name: alias.geometry.spec for name, alias in self._inputs.items()},
            weights={name: alias.geometry.spec for name, alias in self._weights.items()},
            constants={name: constant for name, constant in self._constants.items() if name in needed},
            nodes=tuple(reversed(nodes)),
            outputs=returned,
            updates=updates,
            defaults=self._defaults,
            library=dict(library),
            precision=precision,
            data_dependent=self._data_dependent,
        )

    def _note(
        self,
        overload: Any,
        args: dict[str, Argument],
        read: dict[str, Alias],
        written: list[tuple[Tensor, Alias]],
        results: list[Tensor],
    ) -> None:
        returns_it = len(written) == len(results) == 1 and results[0] is written[0][0]
        functional = functional_form(overload) if returns_it else None
        schema = schema_of(functional or overload)
        if schema.defaults:
            self._defaults[schema.target] = schema.defaults
        named = {self._fresh("t"): tensor for tensor in results}
        names = {id(tensor): name for name, tensor in named.items()}
        if torch.Tag.inplace_view in overload.tags:  # Such as `squeeze_`, which makes a tensor a view of its old self.
            if not functional or functional._opname in ops.REPLACES_STORAGE:
                self._refuse(f"it calls {overload._opname}")
            for tensor, alias in written:
                if alias in (*self._inputs.values(), *self._weights.values()) and geometry_of(tensor) != alias.geometry:
                    self._refuse(f"{overload._opname} changes the shape or strides of its caller's tensor")
            written = []
        elif any(geometry_of(tensor) != alias.geometry for tensor, alias in written):
            self._refuse(f"it has {overload._opname} resize a tensor")
            written = []
        changed = {alias: names.get(id(tensor)) or self._fresh("u") for tensor, alias in written}
        node = Node.model_construct(
            target=schema.target,
            args=args,
            results={name: geometry_of(tensor).spec for name, tensor in named.items()},
            writes={} if functional else {alias.name: new for alias, new in changed.items()},
        )
        self._nodes.append(node)
        self._listed += bool(results)
        varies = any(alias.memory.varies for alias in read.values())
        if len({alias.memory for alias in changed}) < len(changed):
            self._refuse(f"{overload._opname} writes to several views of one tensor at once")
        for alias, name in changed.items():
            alias.memory.varies |= varies
            self._write(alias, name)
            if name in named:
                alias.label = name
                self._remember(named[name], alias)
        for place, (name, tensor) in enumerate(named.items()):
            if name not in changed.values():
                self._add(tensor, name, varies, read, node).place = place

    def _add(
        self,
        tensor: Tensor,
        name: str,
        varies: bool,
        read: Mapping[str, Alias] | None = None,
        node: Node | None = None,
    ) -> Alias:
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(storage._cdata)) is None:
            memory = self._memories[storage._cdata] = TracedStorage(StorageWeakRef(storage), varies)
        bases = {key: base for key, base in (read or {}).items() if base.memory is memory}
        alias = Alias(memory, geometry_of(tensor), name, name, memory.version, bases, node if bases else None)
        if not bases:
            memory.roots.append(alias)
        self._remember(tensor, alias)
        return alias

    def _remember(self, tensor: Tensor, alias: Alias) -> None:
        alias.memory.aliases[alias.geometry], alias.memory.label = alias, alias.label
        if self._listed <= MAX_LISTED:
            self._objects[id(tensor)] = tensor, alias
        else:
            self._objects.pop(id(tensor), None)

    def _find(self, tensor: Tensor) -> Alias:
        memory, geometry = self._memories.get(tensor.untyped_storage()._cdata), geometry_of(tensor)
        _, known = self._objects.get(id(tensor), (None, None))
        if known and known.memory is memory and known.geometry == geometry:
            return known
        alias = memory.aliases.get(geometry) if memory else None
        if alias and known:  # After `tensor.data = other`, the trace still calls it by its own name.
            name = self._imply(ALIAS, {"self": self._current(alias)}, known.label, geometry.spec)
            alias = self._add(tensor, name, True, {alias.name: alias}, self._nodes[-1])
            alias.label = known.label
        if alias:
            return alias
        if memory and (memory.varies or memory.version):
            return self._unseen_view(tensor, memory)
        return self._constant(tensor)

    def _unseen_view(self, tensor: Tensor, memory: TracedStorage) -> Alias:
        """A view that was taken before the call."""
        root, geometry = memory.roots[0], geometry_of(tensor)
        if (relation := relate(root.geometry, geometry)) is None:
            self._refuse(f"it uses a view of {root.label} that was taken before the call")
            return self._constant(tensor)
        name = self._imply(relation.take, {"self": root.name}, root.label, geometry.spec)
        alias = self._add(tensor, name, True, {root.name: root}, self._nodes[-1])
        alias.label = root.label
        return alias

    def _constant(self, tensor: Tensor) -> Alias:
        name, values = self._fresh("c"), None
        if not tensor.is_meta and (tensor.numel() <= self._room or not tensor.dim()):
            values = tuple(tensor.detach().resolve_conj().reshape(-1).tolist())
        elif self.literals and self.literals[0].shape == tensor.shape and tensor.numel() <= self._room:
            values = tuple(self.literals.pop(0).reshape(-1).tolist())
        self._room -= len(values or ())
        self._constants[name] = Constant.model_construct(spec=geometry_of(tensor).spec, values=values)
        return self._add(tensor, name, False)

    def _write(self, alias: Alias, name: str) -> None:
        """`name` is what the tensor holds now. Carry that to its base, and so on up to the root."""
        memory, chain = alias.memory, [alias]
        while chain[-1].bases:
            chain.append(next(iter(chain[-1].bases.values())))
        for base in reversed(chain[1:]):
            self._current(base)
        if len(memory.roots) > 1:
            self._refuse(f"it writes to {alias.label}, which shares its memory with a tensor that is no view of it")
        memory.version += 1
        alias.name, alias.version = name, memory.version
        for view, base in itertools.pairwise(chain):
            if relation := relate(base.geometry, view.geometry):
                tensors = {"self": base.name, "src": view.name} if relation.scatters else {"self": view.name}
                base.name = self._imply(relation.restore, tensors, base.label, base.geometry.spec)
            elif 0 not in alias.geometry.shape:
                self._refuse(f"it writes through the view that {view.node.name if view.node else view.label} gives")
            base.version = memory.version

    def _current(self, alias: Alias) -> str:
        """The name of what a tensor holds now. A view is taken again if its storage was written to since."""
        version = alias.memory.version
        pending = [alias]
        while alias.version != version:
            view = pending[-1]
            if stale := [base for base in view.bases.values() if base.version != version]:
                pending.append(stale[0])
                continue
            if view.node:
                view.name = self._take_again(view, view.node)
            pending.pop().version = version
        return alias.name

    def _take_again(self, view: Alias, node: Node) -> str:
        base = next(iter(view.bases.values()))
        if len(node.results) > 1 and (relation := relate(base.geometry, view.geometry)):
            return self._imply(relation.take, {"self": base.name}, view.label, view.geometry.spec)

        def renewed(ref: Ref) -> Ref:
            return Ref(view.bases[ref.name].name) if ref.name in view.bases else ref

        args = {key: map_refs(renewed, value) for key, value in node.args.items()}
        results = {self._fresh("u"): spec for spec in node.results.values()}
        self._nodes.append(
            Node.model_construct(target=node.target, args=args, results=results, writes={}, stands_for=view.label)
        )
        return list(results)[view.place]

    def _imply(self, op: ViewOp, tensors: dict[str, str], label: str, spec: TensorSpec) -> str:
        name, args = self._fresh("u"), {key: Ref(name) for key, name in tensors.items()} | op.args
        self._nodes.append(
            Node.model_construct(target=op.target, args=args, results={name: spec}, writes={}, stands_for=label)
        )
        return name

    def _fresh(self, letter: str) -> str:
        return f"{letter}{next(self._counters[letter])}"

    def _refuse(self, reason: str) -> None:
        self.problem = self.problem or f"a graph cannot hold what it does: {reason}"
