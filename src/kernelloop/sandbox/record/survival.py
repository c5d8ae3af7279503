"""The rule that a result survives the next call: forward may not write its output into memory that it keeps."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator

import torch

from kernelloop.sandbox.protocol.plan import Call, TensorArg
from kernelloop.sandbox.record.assemble import RecordedCall, storages_of
from kernelloop.sandbox.record.steps import NotedStep
from kernelloop.sandbox.types import Refusal, Status

VALUE = re.compile(r"%[\w$.-]+")
OPERATION = re.compile(r'(\s*)(?:(%[^=]*) = )?"?([\w.]+)(.*)')
BINDING = re.compile(r"(%[\w$.-]+) = (%[\w$.-]+)")
READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}


def overwritten(place: int) -> Refusal:
    return Refusal(
        Status.WRONG,
        f"output {place} is in a buffer that the answer keeps and writes again, so a second call or a later one "
        "overwrites an earlier result: allocate the output in forward",
    )


def check(call: RecordedCall, weights: Container[int], ir_of: Callable[[int], str]) -> None:
    """Inputs and the reference's weights may be returned and updated, as the reference may do the same."""
    for place, (storage, _, _) in enumerate(call.outputs):
        if storage >= call.first_new or storage in call.inputs or storage in weights:
            continue
        uses = {(id(step.form), step.views): step for step in call.steps if storage in storages_of(step.views)}
        if any(step.views[index][0] == storage for step in uses.values() for index in _written(step, ir_of)):
            raise overwritten(place)


def _written(step: NotedStep, ir_of: Callable[[int], str]) -> Iterator[int]:
    """The indices of the tensors that a step may write."""
    if isinstance(step.form, Call):
        name, _, overload = step.form.op.partition(".")
        declared = getattr(getattr(torch.ops.aten, name), overload)._schema.arguments
        given = dict(zip((argument.name for argument in declared), step.form.args, strict=False)) | step.form.kwargs
        written = [given.get(part.name) for part in declared if part.alias_info and part.alias_info.is_write]
        yield from (value.tensor for value in written if isinstance(value, TensorArg))
        return
    for config in step.form.configs:
        params = [config.params[place] for place in written_parameters(ir_of(config.kernel))]
        yield from (value.tensor for value in (*params, *config.zeroed) if isinstance(value, TensorArg))


def written_parameters(ir: str) -> set[int]:
    """The places of the parameters from which the address of a store may derive. In doubt, one counts."""
    origins: dict[str, set[int]] = defaultdict(set)
    written: set[int] = set()
    owners: dict[
        int, tuple[list[str], list[str]]
    ] = {}  # By indentation: the results and arguments of a loop or branch.
    operations = [found.groups("") for found in map(OPERATION.match, ir.splitlines()) if found]
    for _ in range(2):  # What a loop yields flows back to its start.
        for indent, results, name, rest in operations:
            operands = VALUE.findall(rest)
            reached = set().union(*(origins[operand] for operand in operands))
            if name == "tt.func" and rest.startswith(" public"):
                for place, parameter in enumerate(operands):
                    origins[parameter].add(place)
            elif name == "scf.yield":
                outer_results, arguments = owners.get(len(indent) - 2, ([], []))
                for result in outer_results:
                    origins[result] |= reached
                for argument, operand in zip(arguments, operands, strict=False):
                    origins[argument] |= origins[operand]
            elif name in ("tt.call", "scf.while") or name.startswith("cf."):
                written |= reached
            elif re.search(r"store|atomic|scatter|descriptor_reduce|inline_asm", name) and operands:
                written |= reached if "asm" in name else origins[operands[0]]
            elif name not in READS:
                bindings = BINDING.findall(rest)
                owners[len(indent)] = VALUE.findall(results), [inner for inner, _ in bindings]
                for inner, outer in bindings:
                    origins[inner] |= origins[outer]
                for result in VALUE.findall(results):
                    origins[result] |= reached
    return written
