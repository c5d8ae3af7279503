"""`ModelNew`'s constructor: the lines of the task's own that make its weights."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from kernelloop.compiler.errors import NoRule
from kernelloop.core.syntax import parse

GIVEN = {"self", "torch", "nn"}


@dataclass(frozen=True)
class ConstructorText:
    """The parts of `ModelNew.__init__`."""

    parameters: str = "self, *args"
    body: tuple[str, ...] = ()
    definitions: tuple[str, ...] = ()
    """What the body needs from the top level of the task."""
    inputs: int = 0
    """How many arguments `forward` names."""


def constructor(source: str, weights: Iterable[str], simple: bool) -> ConstructorText:
    """With `simple`, `*args` takes the place of the parameters after the last that is used."""
    tree = parse(source)
    model = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    methods = {node.name: node for each in model for node in each.body if isinstance(node, ast.FunctionDef)}
    given = methods["forward"].args if "forward" in methods else None
    inputs = len(given.args) - 1 + bool(given.vararg) if given else 0
    if not (needed := {name.partition(".")[0] for name in weights}):
        return ConstructorText(inputs=inputs)
    if "__init__" not in methods:
        raise NoRule("no rule for weights that the task's Model does not make in its own __init__")
    kept: list[ast.stmt] = []
    for statement in reversed(methods["__init__"].body):
        if matters(statement, needed):
            kept.insert(0, statement)
            needed |= attributes_in(statement)
    if needed & set(methods):
        raise NoRule("no rule for a constructor that calls the model's own methods")
    signature = methods["__init__"].args
    for argument in (*signature.args, *signature.kwonlyargs):
        argument.annotation = None
    used, parameters = names_in(*kept), ast.unparse(signature)
    if simple and not (signature.defaults or signature.vararg or signature.kwarg or signature.kwonlyargs):
        names = [argument.arg for argument in signature.args]
        parameters = ", ".join([*names[: max(i for i, name in enumerate(names) if name in used) + 1], "*args"])
    local = {node.arg for node in ast.walk(signature) if isinstance(node, ast.arg)}
    body = tuple(line for statement in kept for line in ast.unparse(statement).split("\n"))
    return ConstructorText(parameters, body, definitions_for(tree, (used - local) | names_in(signature)), inputs)


def matters(statement: ast.stmt, needed: set[str]) -> bool:
    if isinstance(statement, ast.Expr):
        return not isinstance(statement.value, ast.Constant) and "super" not in names_in(statement)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    assigned = [
        target.attr for target in targets if isinstance(target, ast.Attribute) and not attributes_in(target.value)
    ]
    return not assigned or bool(needed & set(assigned))


def attributes_in(tree: ast.AST) -> set[str]:
    return {
        node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }


def names_in(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def definitions_for(tree: ast.Module, wanted: set[str]) -> tuple[str, ...]:
    """The top-level statements that bind these names. It adds the names that those use to `wanted`."""
    found: list[str] = []
    for statement in reversed(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            bound = {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.ClassDef | ast.FunctionDef):
            bound = {statement.name}
        else:
            bound = {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        if bound & (wanted - GIVEN):
            found.insert(0, ast.unparse(statement))
            wanted |= names_in(statement)
    return tuple(found)
