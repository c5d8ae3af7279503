"""`Written.load`: the user's module, with kernels for the calls that compute just what the task does."""

import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kernelloop.core.errors import UserError
from kernelloop.graph.trace import Precision
from kernelloop.inference import gpu
from kernelloop.inference.agreement import gap, whole_limit
from kernelloop.inference.calls import CallArguments, as_module, cloned, in_eval_mode, preserved, same_draws
from kernelloop.inference.capture import Captured, Exported, explained
from kernelloop.inference.standalone.runtime import KernelModule, load_source, overlapping, settings_in, weights_in
from kernelloop.inference.twin import Runner, original_of, twin_of
from kernelloop.sandbox.record.tensors import leaves, output_leaves, registration_order, weights_of
from kernelloop.tasks import Task
from kernelloop.tasks.task import construct

MAX_KNOWN_CALLS = 64


def load(task: Task, source: str, module: Any, captured: Captured | None) -> nn.Module:
    module = as_module(original_of(module))
    if type(module).forward is nn.Module.forward:
        module = _with_weights(task, module)
    runner = WrittenRunner(module, task, source, captured)
    runner.check_module()
    return twin_of(runner)


def _with_weights(task: Task, holder: nn.Module) -> nn.Module:
    """The task's own model, for a module that only holds weights."""
    model, held = _model_of(task), weights_in(holder, every_name=True)
    flattened = {_flat(path): tensor for path, tensor in held.items()}
    given = {path: held.get(path, flattened.get(_flat(path))) for path in model.state_dict()}
    for path, tensor in model.state_dict().items():
        if (found := given[path]) is None or found.shape != tensor.shape:
            raise UserError(f"the module has no weight {path} of shape {list(tensor.shape)}")
    model.load_state_dict(given, assign=True)
    return model


def _flat(path: str) -> str:
    """As a task that is made from a module names its weights."""
    return re.sub(r"^(?=\d)", "layer_", path.replace(".", "_"))


def _model_of(task: Task) -> nn.Module:
    with same_draws():
        names = load_source(task.source)
        model: nn.Module = construct(names.Model, names.get_init_inputs())
    return model.eval()


def _renamed(weights: dict[str, Tensor], paths: dict[str, str]) -> dict[str, Tensor]:
    return {path: weights[own] for path, own in paths.items()}


class _Route:
    """How calls of one form reach the kernels: which of the module's weights stands for which of the task's."""

    def __init__(self, exported: Exported, paths: tuple[str, ...], sorts_outputs: bool) -> None:
        self.paths = {path: own for path, own in zip(paths, exported.weights, strict=True) if path}
        schemas = (getattr(node.target, "_schema", None) for node in exported.program.graph.nodes)
        self.in_place = any(schema.is_mutable for schema in schemas if schema)
        count = sum(bool(spec.arg.name) for spec in exported.program.graph_signature.output_specs)
        self._template = exported.unflatten([torch.empty(0) for _ in range(count)])
        self._order = (output_leaves if sorts_outputs else leaves)(self._template)

    def shaped(self, results: Any) -> Any:
        """The kernels' results, in the containers that the module returns."""
        found = {id(marker): result for marker, result in zip(self._order, output_leaves(results), strict=True)}
        return tree_map_only(Tensor, lambda marker: found[id(marker)], self._template)


class WrittenRunner(Runner):
    """Exports each new form of call, and gives it to the kernels only if the program is the task's."""

    def __init__(self, module: nn.Module, task: Task, source: str, captured: Captured | None) -> None:
        super().__init__(module)
        self._task, self._source = task, source
        self._routes: dict[Hashable, _Route | str] = {}
        self._kernels: Any = None
        self._example_paths: dict[str, str] | None = None
        self._from_module = captured is not None
        if captured:
            self._example, self._digest, self._paths = captured.call, captured.digest, captured.weights
        else:
            self._export_task()
        # A deep copy of an example may have other strides.
        self._layouts, self._described = self._example.layouts(), self._example.describe()

    def _export_task(self) -> None:
        model = _model_of(self._task)
        with same_draws(), torch.no_grad():
            example = CallArguments.of(load_source(self._task.source).get_inputs()).map(cloned)
            self._example, self._digest, self._paths = example.on("meta"), "", ()
            try:
                exported = Exported(model, example)
                self._digest, self._paths = exported.digest, tuple(exported.weights)
            except Exception as error:
                self.warn(f"the task cannot be exported, to compare it with the module ({explained(error)})")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routes": {}, "_kernels": None}

    def check_module(self) -> None:
        """Warn at once if this is not the module that the kernels were written for."""
        device = next((each.device for each in self.module.state_dict().values()), torch.device("cpu"))
        with in_eval_mode(self.module):
            if isinstance(found := self._compared(self._example.on(device)), str):
                self.warn(found)
            else:
                self._example_paths = found.paths

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, weights = CallArguments(args, kwargs).canonical(self.module), weights_in(self.module)
        route = self._route(call, weights)
        if isinstance(route, str):
            self.warn(route)
            return self.in_pytorch(*args, **kwargs)
        return self._run(route, call, weights)

    def attribute(self, name: str) -> Any:
        """The answer's own, such as a weight under the name and in the shape that its kernels have for it."""
        if self._example_paths is None or name not in self._source:
            return super().attribute(name)
        kernels, weights = self._built(), weights_in(self.module)
        if not hasattr(kernels, "bound_to") or not hasattr(kernels.module, name):  # Fragments have no one module.
            return super().attribute(name)
        device = next((each.device for each in weights.values()), torch.device("cpu"))
        return getattr(kernels.bound_to(_renamed(weights, self._example_paths), device), name)

    def _route(self, call: CallArguments, weights: dict[str, Tensor]) -> _Route | str:
        """Or why the call runs in PyTorch."""
        tensors = call.tensors
        devices = {each.device for each in (*tensors, *self.module.parameters())}
        if len(devices) != 1 or not gpu.runs_kernels(device := devices.pop()):
            return "its inputs and weights are not on one NVIDIA GPU"
        if torch.is_autocast_enabled(device.type):
            return "its kernels are not verified under autocast"
        if torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *weights.values())):
            return "gradients are needed, and its kernels are for inference: call it under torch.no_grad()"
        if gpu.breaks_determinism(self._source):
            return gpu.UNORDERED
        if any(each.data_ptr() % 16 for each in tensors):
            return "an input does not start at a multiple of 16 bytes"
        key = call.signature(), settings_in(self.module), tuple(part.training for part in self.module.modules())
        if key not in self._routes:
            if len(self._routes) == MAX_KNOWN_CALLS:
                return "it is called in too many ways"
            with preserved(self.module):
                found = self._compared(call)
                self._routes[key] = found if isinstance(found, str) else self._tried(found, call, weights)
        if isinstance(route := self._routes[key], _Route) and route.in_place and overlapping(tensors):
            return "it works in place, and its inputs share memory"
        return route

    def _compared(self, call: CallArguments) -> _Route | str:
        if call.layouts() != self._layouts:
            return f"its kernels are verified for {self._described}, not {call.describe()}"
        try:
            with torch.no_grad():
                exported = Exported(self.module, call)
        except Exception as error:
            return f"it cannot be exported, to compare it with the task ({explained(error)})"
        if exported.digest != self._digest:
            return "it does not compute what the task does: its mode, a constant, an op or a weight's form differs"
        return _Route(exported, self._paths, sorts_outputs=not self._from_module)

    def _tried(self, route: _Route, call: CallArguments, weights: dict[str, Tensor]) -> _Route | str:
        """The judge drew values of its own, and may have had another GPU or none."""
        ours, theirs = call.map(cloned), call.map(cloned)
        with torch.no_grad():
            with preserved(self.module):
                settings = settings_in(self.module)
                expected = leaves(self.in_pytorch(*theirs.args, **theirs.kwargs)) + theirs.tensors
                replaced = any(weights.get(path) is not each for path, each in weights_in(self.module).items())
                if replaced or settings_in(self.module) != settings:
                    return "its forward sets attributes, which kernels would not"
            try:
                got = leaves(self._run(route, ours, weights)) + ours.tensors
            except Exception as error:
                return f"its kernels fail here ({explained(error)})"
        dtypes = {each.dtype for each in (*expected, *weights.values())}
        precision: Precision = "bfloat16" if torch.bfloat16 in dtypes else "float16" if torch.half in dtypes else "tf32"
        return route if gap(got, expected) <= whole_limit(precision) else "its kernels give other values on this call"

    def _run(self, route: _Route, call: CallArguments, weights: dict[str, Tensor]) -> Any:
        given = iter(call.tensors)
        args = call.tensors if self._from_module else self._example.map(lambda _: next(given)).args
        return route.shaped(self._built()(_renamed(weights, route.paths), *args))

    def _built(self) -> Any:
        if self._kernels is None:
            self._kernels = self._build()
        return self._kernels

    def _build(self) -> Any:
        with registration_order() as order:
            model = _model_of(self._task)
        answer, weights = load_source(self._source), weights_in(model)
        with same_draws(), torch.inference_mode(False):
            arguments = load_source(self._task.source).get_init_inputs()
            if hasattr(answer, "build_kernels"):
                return construct(lambda *args, **kwargs: answer.build_kernels(weights, *args, **kwargs), arguments)
            return KernelModule(construct(answer.ModelNew, arguments), weights, True, [*weights_of(model, order)])
