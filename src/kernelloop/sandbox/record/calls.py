"""Calling an answer's forward on the tape, again and again, to see that every call does the same."""

import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kernelloop.sandbox.protocol import policy
from kernelloop.sandbox.protocol.jobs import Assignment
from kernelloop.sandbox.protocol.plan import Call, Launch
from kernelloop.sandbox.record import meta, survival
from kernelloop.sandbox.record.assemble import RecordedCall, split_off_preparation
from kernelloop.sandbox.record.steps import NotedStep, NotedView
from kernelloop.sandbox.record.tensors import map_tensors, named_inputs, output_leaves
from kernelloop.sandbox.record.triton_hooks import Driver
from kernelloop.sandbox.types import Refusal, Status

CALLS = 17
"""The first, and 16 that must agree."""
FEWEST_CALLS, STEPS_IN_ALL = 3, 60_000
"""A long forward is called only as often as fits in this many steps. Each configuration of a launch counts as one."""
COUNTING_CALLS, COUNTING_SECONDS = 1100, 2.0
"""How long to go on while the answer seems to be counting its calls."""


class Caller:
    """Records the calls of one model. `weights` are the storages that hold the reference's weights."""

    def __init__(
        self, job: Assignment, driver: Driver, model: nn.Module, template: list[Any], weights: set[int]
    ) -> None:
        self._job, self._driver, self._tape = job, driver, driver.tape
        self._model, self._template, self._weights = model, template, weights

    def settle(self) -> tuple[list[NotedStep], RecordedCall]:
        """What only the first call does, and the call that all later ones repeat."""
        first, inputs = self._call(self._new_inputs()), self._new_inputs()
        steady = self._later_call(inputs)
        preparation = split_off_preparation(self._tape, first, steady)
        if preparation is None:
            raise _changes(1)
        length = sum(len(step.form.configs) if isinstance(step.form, Launch) else 1 for step in steady.steps)
        calls = min(max(STEPS_IN_ALL // max(length, 1), FEWEST_CALLS), CALLS)
        if calls < CALLS:  # The judge would refuse it too, but only after the cost of a long plan.
            ops = [(step.form.op, step.line) for step in steady.steps if isinstance(step.form, Call)]
            policy.check_calls(
                ops, len(steady.steps) - len(ops), self._job.info.trace, self._job.settings.policy or "mixed"
            )
        self._repeat(inputs, steady, calls)
        return preparation, steady

    def _repeat(self, inputs: list[Any], steady: RecordedCall, calls: int) -> None:
        """Every later call must do what the second did: on new inputs, and on the same objects again."""
        deadline, state = time.monotonic() + COUNTING_SECONDS, _counters(self._model)
        for number in range(3, COUNTING_CALLS):
            inputs = inputs if number == calls else self._new_inputs()
            if split_off_preparation(self._tape, self._later_call(inputs), steady) != []:
                raise _changes(number, "on the same input tensors as the call before, " if number == calls else "")
            if number >= calls - 1:
                before, state = state, _counters(self._model)
                if number >= calls and (state == before or time.monotonic() > deadline):
                    return

    def _new_inputs(self) -> list[Any]:
        specs = self._job.info.trace.inputs.values()
        made = (meta.allocate((getattr(torch, spec.dtype), spec.shape, spec.stride)) for spec in specs)
        return [
            next(made) if isinstance(part, Tensor) else map_tensors(lambda _: next(made), part)
            for part in self._template
        ]

    def _later_call(self, inputs: list[Any]) -> RecordedCall:
        call = self._call(inputs)
        if self._job.settings.protocol != "kernelbench":
            survival.check(call, self._weights, self._driver.ir)
        return call

    def _call(self, inputs: list[Any]) -> RecordedCall:
        named = named_inputs(inputs)
        before = self._views(named.values())
        first_new = len(self._tape.storages)
        with torch.inference_mode():
            returned = self._model(*inputs)
        if self._tape.failure:
            raise self._tape.failure
        try:
            outputs = [self._on_gpu(place, output) for place, output in enumerate(output_leaves(returned))]
        except TypeError as error:
            raise Refusal(Status.WRONG, str(error)) from None
        if before != self._views(named_inputs(inputs).values()):
            raise Refusal(Status.WRONG, "forward changed the shape or the storage of an input")
        given = {view[0]: name for name, view in zip(named, before, strict=True)}
        return RecordedCall(given, self._tape.pop_steps(), self._views(outputs), first_new)

    def _on_gpu(self, place: int, output: Tensor) -> Tensor:
        """A number is a constant of the plan, since it cannot depend on the inputs' values."""
        if output.is_meta:
            return output
        if output.dim():
            raise Refusal(Status.WRONG, "forward returned a tensor that is not on the GPU")
        for spec in self._job.info.trace.outputs[place : place + 1]:
            if spec.shape:
                kind = type(output.item()).__name__
                raise Refusal(Status.WRONG, f"forward returned a {kind} where the reference returns {spec}")
        return self._tape.constant(output)

    def _views(self, tensors: Iterable[Tensor]) -> list[NotedView]:
        with torch._C.DisableTorchFunction():
            return [*map(self._tape.view, tensors)]


def _counters(model: nn.Module) -> list[Any]:
    holders = [sys.modules["answer"], type(model), *model.modules()]
    values = (value for holder in holders for value in vars(holder).values())
    return [
        len(value) if isinstance(value, list | dict) else value
        for value in values
        if isinstance(value, int | list | dict)
    ]


def _changes(number: int, detail: str = "") -> Refusal:
    return Refusal(
        Status.WRONG, f"the answer's work changes from call to call: {detail}call {number} does not do what call 2 does"
    )
