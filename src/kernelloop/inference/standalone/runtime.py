"""Copied into each standalone file, so it imports nothing of kernelloop, and its names keep clear of an answer's."""

import linecache
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from hashlib import sha256
from inspect import signature
from itertools import pairwise
from numbers import Number
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

NOT_SETTINGS = frozenset([*vars(torch.nn.Module()), "_kernels", "_guard"])
SIMPLE_TYPES = (float, int, str, type(None), torch.dtype, torch.device, slice, range, Number)


@cache
def optimiser_steps() -> list[int]:
    """Counts them from now on, since fused optimisers change weights without raising their versions."""
    steps = [0]
    register_optimizer_step_post_hook(lambda *_: steps.append(steps.pop() + 1))
    return steps


def load_source(source: str) -> Any:
    """Run `source` as a module, which Triton and pickle can find again."""
    name = f"kernelloop_{sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(keepends=True), f"<{name}>")
        sys.modules[name] = ModuleType(name)
        try:
            exec(compile(source, f"<{name}>", "exec", dont_inherit=True), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def weights_in(model: torch.nn.Module, every_name: bool = False) -> dict[str, torch.Tensor]:
    """Each parameter, buffer and tensor attribute, by its first path."""
    found: dict[Hashable, tuple[str, torch.Tensor]] = {}
    for prefix, part in model.named_modules(remove_duplicate=not every_name):
        for name, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if isinstance(value, torch.Tensor):
                path = f"{prefix}.{name}" if prefix else name
                found.setdefault(path if every_name else id(value), (path, value))
    return dict(found.values())


def tensors_among(values: Any) -> list[torch.Tensor]:
    if isinstance(values, dict):
        values = tuple(values.values())
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_among(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def strides_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Those that matter, or None for a tensor that is contiguous."""
    if tensor.layout != torch.strided:
        return ()
    if tensor.is_contiguous():
        return None
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def sharing_memory(tensors: Sequence[Any]) -> set[int]:
    """The places of the tensors that lie in the same storage as another."""
    places: dict[int, list[int]] = {}
    for place, each in enumerate(tensors):
        if isinstance(each, torch.Tensor) and each.layout == torch.strided:
            places.setdefault(each.untyped_storage()._cdata, []).append(place)
    return {place for together in places.values() if len(together) > 1 for place in together}


def overlapping(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether one lies between another's first and last byte. The `live` engine cuts all inputs from one storage."""
    spans = []
    for each in (tensors[place] for place in sharing_memory(tensors) if tensors[place].numel()):
        first, width = each.storage_offset(), each.element_size()
        last = first + sum((size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True))
        spans.append((each.untyped_storage()._cdata, first * width, (last + 1) * width))
    return any(storage == other and start < end for (storage, _, end), (other, start, _) in pairwise(sorted(spans)))


def plain(value: Any, depth: int = 4) -> Hashable:
    """A value as data that can be compared. Tensors count by their shapes, and objects by their attributes."""
    if isinstance(value, SIMPLE_TYPES):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, strides_of(value)
    if type(value).__name__ == "ndarray":
        return value.dtype.str, value.shape, sha256(value.tobytes()).digest()
    if not depth:
        return type(value).__name__
    if isinstance(value, (list, tuple)):
        return tuple(plain(item, depth - 1) for item in value)
    if isinstance(value, Mapping):
        return tuple((key, plain(item, depth - 1)) for key, item in value.items())
    if isinstance(value, (set, frozenset)):
        return frozenset(plain(item, depth - 1) for item in value)
    if isinstance(value, torch.nn.Module):
        return settings_in(value, depth - 1)
    if isinstance(value, partial):
        return plain((value.func, value.args, value.keywords), depth)
    if isinstance(value, FunctionType):
        code, held = value.__code__, [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        numbers = (*code.co_consts, *(value.__defaults__ or ()), *held)
        return value.__qualname__, code.co_code, code.co_names, plain(numbers, depth)
    return getattr(value, "__qualname__", None) or (
        type(value).__name__,
        plain(getattr(value, "__dict__", {}), depth - 1),
    )


def global_hooks() -> tuple[int, ...]:
    return *torch.nn.modules.module._global_forward_hooks, *torch.nn.modules.module._global_forward_pre_hooks


def settings_in(model: torch.nn.Module, depth: int = 4) -> Hashable:
    """All that the model's work may depend on, but for its mode and its weights' values."""
    tied: dict[int, int] = {}
    return tuple(
        (
            type(part).__name__,
            getattr(getattr(type(part).forward, "__code__", None), "co_code", None),
            plain(weights := {**part._parameters, **part._buffers}),
            tuple(tied.setdefault(id(each), len(tied)) for each in (*weights.values(), *part._modules.values())),
            plain({name: value for name, value in vars(part).items() if name not in NOT_SETTINGS}, depth),
            (*part._forward_hooks, *part._forward_pre_hooks, *global_hooks()) if part is not model else (),
        )
        for part in model.modules()
    )


class KernelModule:
    """An answer's module, run on weights that another module owns.

    It is made afresh whenever they change, so nothing that it prepared from them goes stale. With `copies` it gets
    them contiguous and in its own types: as copies that it may change, unless it `only_reads` them and they are so
    already. An answer may call those of `numbered` w0, w1, ...
    """

    def __init__(
        self,
        blank: torch.nn.Module,
        weights: Mapping[str, torch.Tensor],
        copies: bool,
        numbered: Sequence[str] = (),
        only_reads: bool = False,
    ) -> None:
        self._blank, self._copies, self._only_reads = blank.eval(), copies, only_reads
        self._pairs = self._paired(blank, weights, numbered)
        for name, own in weights_in(blank).items():
            if name in self._pairs and isinstance(own, torch.nn.Parameter):  # Only its shape is needed.
                own.data = own.new_zeros(()).expand(own.shape)
        self._stamp: Hashable = None
        self.module = blank

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stamp": None, "module": self._blank}

    def __call__(self, weights: Mapping[str, torch.Tensor], *args: Any) -> Any:
        device = tensors_among((args, weights))[0].device
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            return self.bound_to(weights, device)(*args)

    def bound_to(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> torch.nn.Module:
        used = [weights[name] for name in self._pairs.values() if name in weights]
        versions = [each._version for each in used if self._copies and not each.is_inference()]
        steps = optimiser_steps() if self._copies else []
        stamp = device, *((id(each), each.data_ptr()) for each in used), *versions, *steps
        if stamp != self._stamp:
            self.module, self._stamp = self._rebuilt(weights, device), stamp
        return self.module

    def _rebuilt(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> torch.nn.Module:
        replaced = {}
        for name, own in weights_in(self._blank).items():
            if (given := weights.get(self._pairs.get(name, ""))) is None:
                value = own.detach().to(device)
            else:
                value = given.detach().to(device)
                if value.shape != own.shape:
                    value = (value.t() if value.shape[::-1] == own.shape and own.dim() == 2 else value).reshape(
                        own.shape
                    )
                if self._copies:
                    value = value.to(own.dtype, copy=not self._only_reads).contiguous()
            replaced[id(own)] = torch.nn.Parameter(value, False) if isinstance(own, torch.nn.Parameter) else value
        module = deepcopy(self._blank, replaced)
        if any(part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks for part in module.modules()):
            shapes = {name: own.shape for name, own in weights_in(module).items()}
            fitting = {name: each for name, each in weights.items() if shapes.get(name, each.shape) == each.shape}
            module.load_state_dict(fitting, strict=False)
        return module

    @staticmethod
    def _paired(blank: torch.nn.Module, weights: Mapping[str, torch.Tensor], order: Sequence[str]) -> dict[str, str]:
        """As the judge pairs them: by name or number, and then the rest by order and size."""

        def size(tensor: torch.Tensor) -> tuple[int, bool]:
            return tensor.numel(), tensor.is_floating_point()

        own, numbered = weights_in(blank), {f"w{place}": name for place, name in enumerate(order)}
        if own.keys() <= numbered.keys() and not own.keys() <= weights.keys():
            return {name: numbered[name] for name in own}
        pairs = {name: name for name in own if name in weights and own[name].shape == weights[name].shape}
        for same_kind in True, False:
            for name in (name for name in blank.state_dict() if name in own and name not in pairs):
                free = (theirs for theirs in weights if theirs not in pairs.values())
                alike = [theirs for theirs in free if size(weights[theirs]) == size(own[name])]
                if found := [theirs for theirs in alike if not same_kind or type(weights[theirs]) is type(own[name])]:
                    pairs[name] = found[0]
        return pairs


class InputGuard:
    """Raises an error for any use of a model that its kernels were not verified for.

    `verified` holds each task that they passed, with the dtype, shape and `strides_of` of its inputs.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        verified: Sequence[tuple[str, Sequence[tuple[str, tuple[int, ...], Any]]]],
        eval_only: bool,
        writes: bool,
    ) -> None:
        self._eval_only, self._writes, self._settings = eval_only, writes, settings_in(model)
        self._source, self._cases = verified[0][0], []
        self._passed: Hashable = None
        given = plain(self._bound("__init__", *arguments), 8)
        for source, inputs in verified:
            with torch.random.fork_rng([]):
                task = load_source(source)
                match wanted := task.get_init_inputs():
                    case [[], dict(keywords)]:
                        bound = self._bound("__init__", (), keywords)
                    case _:
                        bound = self._bound("__init__", wanted, {})
                if plain(bound, 8) == given:
                    self._cases.append((inputs, self._constants(self._bound("forward", self._examples(task), {}))))
        if not self._cases:
            wanted = load_source(self._source).get_init_inputs()
            raise ValueError(f"these kernels are verified only for the constructor arguments {wanted}")

    def __call__(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments, by position."""
        if self._eval_only and any(part.training for part in model.modules()):
            raise RuntimeError("these kernels are for inference: call .eval() on the model")
        if settings_in(model) != self._settings:
            raise ValueError("a setting of the model, a hook, or the type or layout of a weight is not as verified")
        if kwargs:
            bound = signature(load_source(self._source).Model.forward).bind(model, *args, **kwargs)
            if bound.kwargs:
                raise ValueError(f"these kernels are not verified with the argument {next(iter(bound.kwargs))}")
            args = bound.args[1:]
        tensors = tensors_among(args)
        if (form := plain(args, 8)) != self._passed:
            self._check(args, tensors)
            self._passed = form
        if self._writes and overlapping(tensors):
            raise ValueError("these kernels work in place, and are not verified for inputs that share memory")
        devices = {each.device for each in (*tensors, *model.parameters())}
        if len(devices) > 1 or devices.pop().type != "cuda":
            raise ValueError("these kernels need the inputs and the weights on one NVIDIA GPU")
        if torch.is_autocast_enabled("cuda"):
            raise RuntimeError("these kernels are not verified under autocast")
        return args

    def _check(self, args: tuple[Any, ...], tensors: list[torch.Tensor]) -> None:
        constants = self._constants(self._bound("forward", args, {}))
        cases = [inputs for inputs, wanted in self._cases if wanted == constants]
        if not cases:
            raise ValueError("the arguments that are not tensors must be those of the task's get_inputs()")
        got = [(str(each.dtype).removeprefix("torch."), tuple(each.shape), strides_of(each)) for each in tensors]
        if got not in cases and not self._between(got, cases):
            raise ValueError(f"these kernels are verified for inputs of {cases[0]}, and got {got}")

    def _bound(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = signature(getattr(load_source(self._source).Model, method)).bind(None, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    @staticmethod
    def _examples(task: Any) -> Any:
        try:
            with torch.device("meta"):
                return task.get_inputs()
        except (RuntimeError, TypeError):  # It looks at the values that it draws.
            return task.get_inputs()

    @staticmethod
    def _constants(arguments: dict[str, Any]) -> Hashable:
        return plain(tree_map_only(torch.Tensor, lambda _: "a tensor", arguments), 8)

    @staticmethod
    def _between(got: Sequence[Any], cases: Sequence[Sequence[Any]]) -> bool:
        """Whether each size is within those that were verified, and sizes that were always equal still are."""
        forms = [[(dtype, len(shape), strides) for dtype, shape, strides in inputs] for inputs in (got, *cases)]
        if any(form != forms[0] for form in forms):
            return False
        sizes = [[size for _, shape, _ in inputs for size in shape] for inputs in (got, *cases)]
        chosen: dict[tuple[int, ...], int] = {}
        return all(
            min(seen) <= size <= max(seen) and chosen.setdefault(tuple(seen), size) == size
            for size, *seen in zip(*sizes, strict=True)
        )


def for_inference(run: Callable[[], Any], sources: Any) -> Any:
    """What `run` returns. If `sources` need gradients, a backward pass through it raises an error."""
    results = run()
    needing = [each for each in tensors_among(sources) if each.requires_grad] if torch.is_grad_enabled() else []
    if not needing:
        return results
    return tree_map_only(torch.Tensor, lambda result: NoBackward.apply(result, *needing), results)


class NoBackward(torch.autograd.Function):
    """Makes a missing gradient an error."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("these kernels are for inference, and give no gradients: train the original model")


def rename_state(model: torch.nn.Module, names: Mapping[str, str | None]) -> None:
    """Have the model save and load its weights under these keys. One that stands for None is not needed."""
    model._register_state_dict_hook(partial(keys_on_saving, names))
    model.register_load_state_dict_pre_hook(partial(keys_on_loading, names))


def keys_on_saving(names: Mapping[str, str | None], _: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    own = {path: state.pop(prefix + path) for path in set(names.values()) if path and prefix + path in state}
    state.update({prefix + key: own[path] for key, path in names.items() if path in own})


def keys_on_loading(names: Mapping[str, str | None], _: Any, state: dict[str, Any], prefix: str, *__: Any) -> None:
    given = {key: state.pop(prefix + key) for key in names if prefix + key in state}
    state.update({prefix + path: given[key] for key, path in names.items() if path and key in given})
