"""The reference, with inputs and weights that are made anew from secret seeds whenever they are needed.

Nothing is kept on the device between uses, so there is nothing there for an answer's kernels to find or to alter.
"""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernelloop.sandbox.engines.base import Tensors
from kernelloop.sandbox.protocol.jobs import Calibration, Pattern, TaskInfo, Variant
from kernelloop.sandbox.record import source
from kernelloop.sandbox.record.stand_in import Redirect
from kernelloop.sandbox.record.tensors import (
    chunks,
    copy_strided,
    distinct_elements,
    map_tensors,
    named_inputs,
    output_leaves,
    weights_of,
)
from kernelloop.sandbox.types import Refusal, Status

SCALES = {"large": 30.0, "small": 0.05}
HEAVIEST = 200.0
PERTURBATION = 0.3
KERNELBENCH_SEED = 42


class Reference:
    def __init__(
        self, text: str, info: TaskInfo, device: torch.device, calibration: Calibration, as_kernelbench: bool
    ) -> None:
        self.info, self.device, self.calibration, self.as_kernelbench = info, device, calibration, as_kernelbench
        self._template: list[Any] = []
        self._on_host = False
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

    def model(self, weights: int) -> nn.Module:
        with self.blamed():
            seed = KERNELBENCH_SEED if self.as_kernelbench else self.calibration.seed + weights
            model = self._make(lambda: self.task.Model(*self._arguments), seed, on_host=self.as_kernelbench)
            model.to(self.device).train(self.as_kernelbench)
            for name, weight in weights_of(model).items() if weights else ():
                if name in self.calibration.weights:
                    _perturb(weight.tensor, self.calibration.weights[name])
                    if weights < 0 and weight.kind == "parameter":
                        _keep_the_signal(weight.tensor, self.calibration.weights[name])
            return model

    def weights(self, weights: int) -> Tensors:
        if not self.info.kinds:
            return {}
        return {name: weight.tensor for name, weight in weights_of(self.model(weights)).items()}

    def inputs(self, variant: Variant) -> Tensors:
        with self.blamed():
            drawn = list(self._make(self.task.get_inputs, variant.seed))
            self._template = map_tensors(lambda x: torch.empty(0, device="meta", requires_grad=x.requires_grad), drawn)
            inputs = named_inputs(drawn)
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
                    _vary(distinct_elements(tensor), self.calibration.inputs[name], variant)
            return inputs

    def scalars(self) -> str:
        """The last inputs drawn, but for their tensors."""
        return repr(map_tensors(lambda _: None, self._template))

    def run(self, variant: Variant) -> list[Tensor]:
        return self.call(self.model(variant.weights), self.inputs(variant))

    def call(self, model: Any, inputs: Tensors) -> list[Tensor]:
        """The outputs, and then the inputs that the reference changes."""
        given = iter(inputs.values())
        with self.blamed(), torch.set_grad_enabled(self.info.differentiates):
            arguments = map_tensors(lambda like: self._argument(next(given), like), self._template)
            outputs = [output.detach() for output in output_leaves(model(*arguments))]
        return [*(output.to(self.device) for output in outputs), *(inputs[name] for name in self.calibration.mutated)]

    def _argument(self, tensor: Tensor, like: Tensor) -> Tensor:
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


def root_mean_square(tensor: Tensor) -> float:
    total = sum(
        torch.linalg.vector_norm(part.to(torch.promote_types(part.dtype, torch.float64))) ** 2
        for (part,) in chunks(tensor)
    )
    return math.sqrt(float(total) / max(tensor.numel(), 1))


def pattern_of(tensor: Tensor, may_be_mask: bool) -> Pattern:
    """Masks and labels stay as they are, even if they are stored as floats."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return Pattern(kind="fixed")
    (low, high), rms = map(float, tensor.aminmax()), root_mean_square(tensor)
    sample = next(chunks(tensor))[0]
    if not math.isfinite(rms) or (may_be_mask and low < high and bool((sample == sample.round()).all())):
        return Pattern(kind="fixed")
    return Pattern(kind="positive" if low > 0 else "constant" if low == high else "general", rms=rms)


def _perturb(tensor: Tensor, pattern: Pattern) -> None:
    """A weight that is all positive stays so: it may be a variance."""
    for (part,) in chunks(tensor.detach()) if pattern.kind != "fixed" else ():
        noise = torch.randn_like(part)
        if pattern.kind == "positive":
            part.mul_(noise.mul_(PERTURBATION).exp_())
        else:
            part.add_(noise, alpha=PERTURBATION * (pattern.rms or 1))


def _keep_the_signal(tensor: Tensor, pattern: Pattern) -> None:
    """He's scale. At PyTorch's default each layer loses most of its input, so a deep net gives out only its biases."""
    if tensor.ndim > 1 and pattern.kind == "general" and (fan_in := tensor[0].numel()) > 1:
        tensor.detach().mul_(math.sqrt(2 / fan_in / (1 + PERTURBATION**2)) / pattern.rms)


def _vary(tensor: Tensor, pattern: Pattern, variant: Variant) -> None:
    """Each factor is a chaotic function of the value that it scales, so zeros and symmetries survive."""
    if pattern.kind == "fixed":
        return
    if pattern.kind == "constant":
        _perturb(tensor, pattern)
    for (part,) in chunks(tensor):
        if variant.signed or variant.inputs == "heavy":
            cauchy = part.float().mul(7919 / (pattern.rms or 1)).tan_()
            if variant.inputs == "heavy":
                part.mul_((cauchy if variant.signed else cauchy.abs_()).clamp_(-HEAVIEST, HEAVIEST))
            else:
                part.copysign_(cauchy)
        if variant.inputs in SCALES:
            part.mul_(SCALES[variant.inputs])


def describe(variant: Variant) -> str:
    signs = "signed " if variant.signed else ""
    inputs = {
        "own": "the task's own inputs",
        "signed": "signed inputs",
        "heavy": f"{signs}heavy-tailed inputs",
    }.get(variant.inputs) or f"{signs}inputs scaled by {SCALES[variant.inputs]:g}"
    return inputs + (f" and {'rescaled' if variant.weights < 0 else 'perturbed'} weights" if variant.weights else "")
