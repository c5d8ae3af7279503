"""From the recorded calls to one plan."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelloop.sandbox.protocol.ops import base_name
from kernelloop.sandbox.protocol.plan import Call, Kernel, Launch, Plan, Storage, View
from kernelloop.sandbox.record.tape import Tape
from kernelloop.sandbox.types import Refusal, Status

AnyStep = Call | Launch


@dataclass(frozen=True)
class RecordedCall:
    """One recorded call of forward."""

    inputs: dict[int, str]
    steps: list[AnyStep]
    outputs: list[View]
    first_new: int
    """Storages from this number on were made during the call."""


def split_off_preparation(tape: Tape, take: RecordedCall, model: RecordedCall) -> list[AnyStep] | None:
    """The steps of `take` beyond those of `model`, or None if it does not do all that `model` does."""
    by_name = {name: number for number, name in take.inputs.items()}
    same = {number: by_name[name] for number, name in model.inputs.items()}

    def unify(ours: Iterable[View], theirs: Iterable[View]) -> bool:
        found: dict[int, int] = {}
        for view, wanted in zip(ours, theirs, strict=True):
            expected = same.get(wanted.storage, found.get(wanted.storage))
            if expected is None and wanted.storage >= model.first_new and wanted.storage not in tape.constants:
                sizes = {tape.storages[number].nbytes() for number in (view.storage, wanted.storage)}
                if (
                    view.storage < take.first_new
                    or view.storage in taken
                    or view.storage in found.values()
                    or len(sizes) > 1
                ):
                    return False
                expected = found[wanted.storage] = view.storage
            if view != wanted.model_copy(update={"storage": wanted.storage if expected is None else expected}):
                return False
        same.update(found)
        taken.update(found.values())
        return True

    taken = set(same.values())
    extra, wanted = [], list(reversed(model.steps))
    for step in take.steps:
        if wanted and _form(step) == _form(wanted[-1]) and unify(step.tensors, wanted[-1].tensors):
            wanted.pop()
        else:
            extra.append(step)
    if wanted or len(take.outputs) != len(model.outputs) or not unify(take.outputs, model.outputs):
        return None
    for step in extra:
        if any(view.storage in taken for view in step.tensors):
            what = f"aten.{base_name(step.op)}" if isinstance(step, Call) else "a kernel"
            raise Refusal(
                Status.WRONG,
                f"the answer's work changes from call to call: at line {step.line}, only some calls run {what} on data "
                "from the inputs. The first call may prepare weights, from weights alone",
            )
    return extra


def _form(step: AnyStep) -> tuple[str, int]:
    return step.model_dump_json(exclude={"tensors", "line"}), len(step.tensors)


def assemble(
    tape: Tape, kernels: list[Kernel], weights: dict[int, str], prepare: list[AnyStep], take: RecordedCall
) -> Plan:
    """Drop the preparation that nothing needs, and number the remaining storages from 0."""
    used = {view.storage for view in (*take.outputs, *(view for step in take.steps for view in step.tensors))}
    needed, kept = set(used), []
    for step in reversed(prepare):
        made = [step.tensors[ref.tensor] for ref in step.results if ref] if isinstance(step, Call) else []
        if any(view.storage in needed for view in made or step.tensors):
            needed.update(view.storage for view in step.tensors)
            kept.append(step)

    def storage(number: int) -> Storage:
        nbytes = tape.storages[number].nbytes()
        if number in take.inputs:
            return Storage(nbytes=nbytes, role="input", name=take.inputs[number])
        if number in weights:
            return Storage(nbytes=nbytes, role="weight", name=weights[number])
        if number in tape.constants:
            return Storage(nbytes=nbytes, role="constant", data=tape.constants[number])
        return Storage(nbytes=nbytes, role="kept" if number in used and number < take.first_new else "scratch")

    numbers = {old: new for new, old in enumerate(sorted(needed | set(take.inputs)))}

    def views(old: Iterable[View]) -> tuple[View, ...]:
        return tuple(view.model_copy(update={"storage": numbers[view.storage]}) for view in old)

    def steps(old: Iterable[AnyStep]) -> tuple[AnyStep, ...]:
        return tuple(step.model_copy(update={"tensors": views(step.tensors)}) for step in old)

    return Plan(
        storages=tuple(map(storage, numbers)),
        kernels=tuple(kernels),
        prepare=steps(reversed(kept)),
        forward=steps(take.steps),
        outputs=views(take.outputs),
    )
