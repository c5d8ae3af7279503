"""Which of a kernel's arguments each access may point into, found from the IR alone."""

from collections import defaultdict

from kernelloop.sandbox.interpreter.parse import ACCESSES, Module, Op

ANYWHERE = "?"
KEEP_THE_BUFFER = {
    "tt.addptr",
    "tt.bitcast",
    "tt.broadcast",
    "tt.expand_dims",
    "tt.make_tensor_descriptor",
    "tt.reshape",
    "tt.splat",
    "tt.trans",
}


def origins(module: Module) -> dict[Op, set[str]]:
    """For each access, the names of arguments, or `ANYWHERE` where its pointer cannot be followed back."""
    sources: dict[str, list[str]] = defaultdict(list)
    for op in module.ops:
        if op.name == "scf.for":
            carried, yielded = op.operands[4:], op.regions[0][""].ops[-1].operands if op.results else []
            for result, name, first, later in zip(op.results, carried[::2], carried[1::2], yielded, strict=True):
                sources[name] += [first, later]
                sources[result].append(name)
        elif op.name == "tt.func" and op is not module.entry:
            for name in op.operands:
                sources[name].append(ANYWHERE)
        else:
            for name in op.results:
                sources[name].append(op.operands[0] if op.name in KEEP_THE_BUFFER else ANYWHERE)

    def follow(pointer: str) -> set[str]:
        seen, pending = set(), [pointer]
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if name in sources or name not in module.entry.operands:
                    pending += sources.get(name, [ANYWHERE])
        return seen & {*module.entry.operands, ANYWHERE}

    return {op: follow(op.operands[0]) for op in module.ops if op.name in ACCESSES}
