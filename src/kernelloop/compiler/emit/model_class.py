"""What `ModelNew` takes from the task's text: the code that makes its weights, and no more."""

import ast
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeGuard

from kernelloop.compiler.constructor import attributes_in, definitions_for, matters, names_in
from kernelloop.compiler.errors import NoRule
from kernelloop.core.syntax import parse

MODULE = {"nn.Module", "torch.nn.Module", "Module"}
BUILDING = {"register_buffer", "register_parameter", "add_module", "register_module", "apply", "to"}
BUILDING |= {"modules", "named_modules", "children", "parameters", "named_parameters"}
"""Methods of a module that run no `forward`."""


@dataclass(frozen=True)
class ModelClass:
    """`ModelNew` without its `forward`."""

    definitions: tuple[str, ...]
    """Imports, constants, functions and classes from the task's top level."""
    bases: str
    members: tuple[str, ...]
    parameters: tuple[str, ...]
    """The names of the parameters of the task's `forward`."""


def model_class(source: str, weights: Iterable[str]) -> ModelClass:
    tree = parse(source)
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    needed = {path.partition(".")[0] for path in weights}
    if "Model" not in classes and needed:
        raise NoRule("no rule for weights of a Model that is not a class at the task's top level")
    members, bases = _flattened(classes) if "Model" in classes else ({}, [])
    forward = members.pop("forward", None)
    parameters = [arg.arg for arg in forward.args.args[1:]] if isinstance(forward, ast.FunctionDef) else []
    if not needed:
        empty = "def __init__(self, *args, **kwargs):\n    super().__init__()"
        return ModelClass((), "nn.Module", (empty,), tuple(parameters))
    runs_layers = len(classes) == 1 or _may_run_layers(classes)
    plain = {ast.unparse(base) for base in bases} <= MODULE
    kept = _needed_members(members, needed) if plain else list(members.values())
    for node in (node for member in kept for node in ast.walk(member)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super":
            node.args = []
        elif isinstance(node, ast.Name) and node.id == "Model":
            node.id = "ModelNew"
    wanted = set().union(*map(_free_names, [*kept, *([] if plain else bases)]))
    if not runs_layers:
        tree = ast.Module([_without_forward(node) for node in tree.body], [])
    tree.body = [part for node in tree.body for part in _one_import_each(node)]
    definitions: tuple[str, ...] = ()
    while (found := definitions_for(tree, wanted)) != definitions:  # A class may use one that is defined after it.
        definitions = found
    text = "nn.Module" if plain else ", ".join(map(ast.unparse, bases))
    return ModelClass(definitions, text, tuple(map(ast.unparse, kept)), tuple(parameters))


def _flattened(classes: dict[str, ast.ClassDef]) -> tuple[dict[str, ast.stmt], list[ast.expr]]:
    """The members and the bases of `Model`, with those of each base that it only adds methods to."""
    members: dict[str, ast.stmt] = {}
    current, seen = classes["Model"], {"Model"}
    while True:
        own = {name: node for node in current.body if (name := _member_name(node))}
        members = own | members
        base = ast.unparse(current.bases[0]) if len(current.bases) == 1 else ""
        if "__init__" in own or base not in classes or base in seen:
            return members, current.bases
        current = classes[base]
        seen.add(base)


def _member_name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _needed_members(members: dict[str, ast.stmt], needed: set[str]) -> list[ast.stmt]:
    start = members.get("__init__")
    if not isinstance(start, ast.FunctionDef):
        raise NoRule("no rule for weights that the task's Model does not make in an __init__")
    for argument in ast.walk(start.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    start.returns = None
    body = [statement for statement in start.body if not _is_docstring(statement)]
    while True:
        kept = [each for each in body if isinstance(each, ast.Expr) or matters(each, needed)]
        helpers = [node for name, node in members.items() if name in needed and node is not start]
        more = {node.attr for each in (*kept, *helpers) for node in ast.walk(each) if _names_member(node)}
        if any(map(_hands_on_self, (*kept, *helpers))):
            more |= set().union(*map(attributes_in, body))
        if more <= needed:
            start.body = kept
            return [node for node in members.values() if node is start or node in helpers]
        needed = needed | more


def _names_member(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls", "Model")


def _hands_on_self(tree: ast.AST) -> bool:
    """Code that is given the module itself may read any of its attributes."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super")
    return any(isinstance(arg, ast.Name) and arg.id == "self" for call in calls for arg in call.args)


def _free_names(node: ast.AST) -> set[str]:
    if not isinstance(node, ast.FunctionDef):
        return names_in(node)
    local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    return (names_in(node) - local) | names_in(node.args)


def _may_run_layers(classes: dict[str, ast.ClassDef]) -> bool:
    """Whether a constructor may call a layer, as one does that measures a layer's output on a made-up input."""
    methods = [node for each in classes.values() for node in each.body if isinstance(node, ast.FunctionDef)]
    names = {method.name for method in methods} - {"forward"}
    called = [method for method in methods if method.name == "__init__"]
    for method in called:
        for node in ast.walk(method):
            if isinstance(node, ast.Call) and _names_member(node.func):
                if node.func.attr not in names | BUILDING:
                    return True
                called += [other for other in methods if other.name == node.func.attr and other not in called]
    return any(name in ast.unparse(method) for method in called for name in ("no_grad", ".shape", ".size("))


def _without_forward(node: ast.stmt) -> ast.stmt:
    if not isinstance(node, ast.ClassDef) or not {ast.unparse(base) for base in node.bases} <= MODULE or not node.bases:
        return node
    node = copy.copy(node)
    node.body = [member for member in node.body if _member_name(member) != "forward"] or [ast.Pass()]
    return node


def _one_import_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
