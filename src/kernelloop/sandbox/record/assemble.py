"""From the recorded calls to one plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelloop.sandbox.protocol.ops import base_name
from kernelloop.sandbox.protocol.plan import Call, Kernel, Plan, Storage, View
from kernelloop.sandbox.record.steps import NotedStep, NotedView
from kernelloop.sandbox.record.tape import Tape
from kernelloop.sandbox.record.tensors import torch_name
from kernelloop.sandbox.types import Refusal, Status


@dataclass(frozen=True)
class RecordedCall:
    """One recorded call of forward."""

    inputs: dict[int, str]
    steps: list[NotedStep]
    outputs: list[NotedView]
    first_new: int
    """Storages from this number on were made during the call."""


def split_off_preparation(tape: Tape, call: RecordedCall, steady: RecordedCall) -> list[NotedStep] | None:
    """The steps of `call` beyond those of `steady`, or None if it does not do all that `steady` does."""
    by_name = {name: number for number, name in call.inputs.items()}
    same = {number: by_name[name] for number, name in steady.inputs.items()}
    paired = set(same.values())

    def unify(ours: Sequence[NotedView], theirs: Sequence[NotedView]) -> bool:
        """Whether the views are alike, once each storage that `steady` made is paired with one that `call` made."""
        if len(ours) != len(theirs):
            return False
        found: dict[int, int] = {}
        for (storage, offset, layout), (wanted, wanted_offset, wanted_layout) in zip(ours, theirs, strict=True):
            if offset != wanted_offset or layout != wanted_layout:
                return False
            expected = same.get(wanted, found.get(wanted))
            if expected is None and wanted >= steady.first_new and wanted not in tape.constants:
                if storage < call.first_new or storage in paired or storage in found.values():
                    return False
                if tape.storages[storage].nbytes() != tape.storages[wanted].nbytes():
                    return False
                found[wanted] = storage
            elif storage != (wanted if expected is None else expected):
                return False
        same.update(found)
        paired.update(found.values())
        return True

    extra, remaining = [], list(reversed(steady.steps))
    for step in call.steps:
        if remaining and step.form is remaining[-1].form and unify(step.views, remaining[-1].views):
            remaining.pop()
        else:
            extra.append(step)
    if remaining or not unify(call.outputs, steady.outputs):
        return None
    for step in extra:
        if not paired.isdisjoint(storages_of(step.views)):
            what = f"aten.{base_name(step.form.op)}" if isinstance(step.form, Call) else "a kernel"
            raise Refusal(
                Status.WRONG,
                f"the answer's work changes from call to call: at line {step.line}, only some calls run {what} on data "
                "from the inputs. The first call may prepare weights, from weights alone",
            )
    return extra


def storages_of(views: Iterable[NotedView]) -> set[int]:
    return {storage for storage, _, _ in views}


def assemble(
    tape: Tape, kernels: list[Kernel], weights: dict[int, str], prepare: list[NotedStep], call: RecordedCall
) -> Plan:
    """Drop the preparation that nothing needs, and number the remaining storages from 0."""
    used = storages_of(call.outputs) | storages_of(view for step in call.steps for view in step.views)
    needed, kept = set(used), []
    for step in reversed(prepare):
        made = [step.views[ref.tensor] for ref in step.form.results if ref] if isinstance(step.form, Call) else []
        if not needed.isdisjoint(storages_of(made or step.views)):
            needed.update(storages_of(step.views))
            kept.append(step)

    def storage(number: int) -> Storage | int:
        nbytes = tape.storages[number].nbytes()
        if number in call.inputs:
            return Storage(nbytes=nbytes, role="input", name=call.inputs[number])
        if number in weights:
            return Storage(nbytes=nbytes, role="weight", name=weights[number])
        if number in tape.constants:
            return Storage(nbytes=nbytes, role="constant", data=tape.constants[number])
        return Storage(nbytes=nbytes, role="kept") if number in used and number < call.first_new else nbytes

    numbers = {old: new for new, old in enumerate(sorted(needed | set(call.inputs)))}
    return Plan.model_validate(
        {
            "storages": tuple(map(storage, numbers)),
            "kernels": tuple(kernels),
            "prepare": _packed(reversed(kept), numbers),
            "forward": _packed(call.steps, numbers),
            "outputs": _views(call.outputs, numbers),
        }
    )


def _views(views: Iterable[NotedView], numbers: dict[int, int]) -> tuple[View, ...]:
    return tuple(
        View(storage=numbers[storage], dtype=torch_name(dtype), offset=offset, shape=tuple(shape), stride=stride)
        for storage, offset, (dtype, shape, stride) in views
    )


def _packed(steps: Iterable[NotedStep], numbers: dict[int, int]) -> tuple[Any, ...]:
    """Each step in full the first time, and after that as a `Repeat`."""
    entries: list[Any] = []
    firsts: dict[tuple[Any, ...], int] = {}
    for place, (form, views, line) in enumerate(steps):
        first = firsts.setdefault((id(form), line, *[layout for _, _, layout in views]), place)
        if first == place:
            entries.append(form.model_validate(vars(form) | {"tensors": _views(views, numbers), "line": line}))
        else:
            entries.append((first, *[number for storage, offset, _ in views for number in (numbers[storage], offset)]))
    return tuple(entries)
