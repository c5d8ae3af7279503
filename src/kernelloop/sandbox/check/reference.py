"""The reference, with inputs and weights that are made anew from secret seeds whenever they are needed.

Nothing is kept on the device between uses, so there is nothing there for an answer's kernels to find or to alter.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernelloop.sandbox.check import variation
from kernelloop.sandbox.check.ties import Order, TieBreak
from kernelloop.sandbox.engines.base import Tensors
from kernelloop.sandbox.protocol.jobs import Calibration, TaskInfo, Variant, WeightSet
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.stand_in import Redirect
from kernelloop.sandbox.record.tensors import (
    copy_strided,
    distinct_elements,
    output_leaves,
    weights_of,
)
from kernelloop.sandbox.types import Refusal, Status
from kernelloop.tasks.task import construct

KERNELBENCH_SEED = 42


class _Slot(NamedTuple):
    """The place of a tensor among the arguments."""

    requires_grad: bool


class Reference:
    """A task, loaded in a worker."""

    def __init__(
        self, text: str, info: TaskInfo, device: torch.device, calibration: Calibration, as_kernelbench: bool
    ) -> None:
        self.info, self.device, self.calibration, self.as_kernelbench = info, device, calibration, as_kernelbench
        self._template: list[Any] = []
        self._nesting = tree_flatten([])[1]
        self._on_host = False
        self._ties: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        with self.blamed():
            source.seed_all(0)
            self.task = source.load("task", text)
            self._arguments = self.task.get_init_inputs()

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        redirect = Redirect("cpu") if self.device.type == "cpu" else contextlib.nullcontext()
        with source.blamed(Status.BAD_TASK, "task"), redirect:
            yield

    def _make(self, function: Any, seed: int, on_host: bool = False) -> Any:
        """Straight on the device if the task's code allows, since drawing gigabytes on the host takes seconds."""
        if not (on_host or self._on_host or self.device.type == "cpu"):
            try:
                source.seed_all(seed)
                with self.device:
                    return function()
            except (TypeError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                    raise
                self._on_host = True
        source.seed_all(seed)
        return function()

    def model(self, weights: WeightSet = "own") -> nn.Module:
        seed = self.calibration.seed + get_args(WeightSet).index(weights)
        with self.blamed():
            model = self._make(
                lambda: construct(self.task.Model, self._arguments),
                KERNELBENCH_SEED if self.as_kernelbench else seed,
                on_host=self.as_kernelbench,
            )
            model.to(self.device).train(self.as_kernelbench)
            if weights == "own":
                return model
            for name, weight in weights_of(model).items():
                if pattern := self.calibration.weights.get(name):
                    variation.perturb(weight.tensor, pattern)
                    if weights == "rescaled" and weight.kind == "parameter":
                        variation.rescale(weight.tensor, pattern)
            return model

    def weights(self, weights: WeightSet = "own") -> Tensors:
        if not self.info.kinds:
            return {}
        return {name: weight.tensor for name, weight in weights_of(self.model(weights)).items()}

    def inputs(self, variant: Variant) -> Tensors:
        with self.blamed():
            drawn, self._nesting = tree_flatten(list(self._make(self.task.get_inputs, variant.seed)))
            self._template = [_Slot(x.requires_grad) if isinstance(x, Tensor) else x for x in drawn]
            inputs = {f"x{place}": x for place, x in enumerate(x for x in drawn if isinstance(x, Tensor))}
            del drawn
            if [(name, tuple(tensor.shape)) for name, tensor in inputs.items()] != [
                (name, spec.shape) for name, spec in self.info.trace.inputs.items()
            ]:
                raise ValueError("get_inputs() gives other shapes each time")
            storages = set()
            for name, spec in self.info.trace.inputs.items():
                tensor = inputs[name].detach()
                if (
                    tensor.device != self.device
                    or tensor.stride() != spec.stride
                    or tensor.untyped_storage().data_ptr() in storages
                    or not _is_fresh(self.task, tensor)
                ):
                    empty = torch.empty_strided(spec.shape, spec.stride, dtype=tensor.dtype, device=self.device)
                    tensor = copy_strided(empty, tensor)
                storages.add(tensor.untyped_storage().data_ptr())
                inputs[name] = tensor
                if variant.inputs != "own" and name in self.calibration.inputs:
                    variation.vary(distinct_elements(tensor), self.calibration.inputs[name], variant)
            return inputs

    def scalars(self) -> str:
        """The last inputs drawn, but for their tensors."""
        return repr((self._template, self._nesting))

    def run(self, variant: Variant) -> list[Tensor]:
        return self.call(self.model(variant.weights), self.inputs(variant))

    def forward(self, model: Any, inputs: Tensors) -> list[Tensor]:
        """The outputs, as the reference returns them."""
        given = iter(inputs.values())
        with self.blamed(), torch.set_grad_enabled(self.info.differentiates):
            flat = [self._argument(next(given), part) if isinstance(part, _Slot) else part for part in self._template]
            arguments = tree_unflatten(flat, self._nesting)
            return [output.detach() for output in output_leaves(model(*arguments))]

    def call(self, model: Any, inputs: Tensors) -> list[Tensor]:
        """The results to compare: the outputs, and then the inputs that the reference changes."""
        with self._ties:
            return self.results(self.forward(model, inputs), inputs)

    def results(self, outputs: list[Tensor], inputs: Tensors) -> list[Tensor]:
        changed = (inputs[name] for name in self.calibration.mutated)
        return [comparable(tensor.to(self.device)) for tensor in (*outputs, *changed)]

    @contextlib.contextmanager
    def breaking_ties(self, results: list[Tensor], order: Order = "as PyTorch does") -> Iterator[None]:
        """Within this, each call breaks the ties that PyTorch leaves open as `results` did."""
        before = self._ties
        if self.calibration.open_ties:
            self._ties = TieBreak(results, order)
        try:
            yield
        finally:
            self._ties = before

    def _argument(self, tensor: Tensor, like: _Slot) -> Tensor:
        return tensor.detach().requires_grad_(like.requires_grad) if self.info.differentiates else tensor


def making_room(held: list[Tensor], work: Callable[[], list[Tensor]]) -> list[Tensor]:
    """If `work` runs out of memory, move `held` to the host and try again: slow, but it fits a small card."""
    try:
        return work()
    except (Refusal, torch.OutOfMemoryError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
    gc.collect()
    held[:] = map(_on_the_host, held)
    return work()


def _on_the_host(tensor: Tensor) -> Tensor:
    """Pinned memory is reused from one trial to the next, and copies far faster than new pageable memory."""
    try:
        return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor) if tensor.is_cuda else tensor
    except RuntimeError:
        return tensor.cpu()


def _is_fresh(task: Any, tensor: Tensor) -> bool:
    """False for an input that the task keeps in a global and hands out each time."""
    held = (value for value in vars(task).values() if isinstance(value, Tensor))
    return all(value.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr() for value in held)


def comparable(tensor: Tensor) -> Tensor:
    """The same values in a type that PyTorch can compute with, which its 8-bit floats are not."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor
