"""Whether a model's answer can be given the original's own weights, and so follows every change to them."""

import ast
import re

from kernelloop.core.syntax import parse

KEEPS_OR_CHANGES = re.compile(r".*[^_]_$|(__)?setattr|register_|atomic_|(append|setdefault|update|out|inplace)$")
"""Names of what remembers something between calls, or works in place."""


def only_reads_weights(code: str) -> bool:
    """False if, outside its constructors, it may keep anything for a later call or write to a tensor that it reads."""
    tree = parse(code)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name != "__init__"]
    names = (getattr(node, "attr", None) or getattr(node, "id", "") for node in ast.walk(tree))
    return not any("hook" in name or "cache" in name for name in names) and not any(map(_has_effects, functions))


def _has_effects(function: ast.FunctionDef) -> bool:
    is_kernel = any("jit" in ast.unparse(decorator) for decorator in function.decorator_list)
    for node in ast.walk(function):
        match node:
            case ast.Global() | ast.Nonlocal() | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return True
            case ast.AugAssign() if not is_kernel:
                return True
            case ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)) | ast.keyword(arg=str(name)):
                if KEEPS_OR_CHANGES.match(name):
                    return True
    return not _pointers(function, "store").isdisjoint(_pointers(function, "load"))


def _pointers(kernel: ast.FunctionDef, access: str) -> set[str]:
    """The variables that the addresses of its loads or its stores start from."""
    assigned = {ast.unparse(node.targets[0]): node.value for node in ast.walk(kernel) if isinstance(node, ast.Assign)}

    def start(address: ast.expr, seen: frozenset[str]) -> str:
        match address:
            case ast.BinOp(left=inner) | ast.Subscript(value=inner) | ast.Call(args=[inner, *_]):
                return start(inner, seen)
            case ast.Name(id=name) if name in assigned and name not in seen:
                return start(assigned[name], seen | {name})
        return ast.unparse(address)

    calls = (node for node in ast.walk(kernel) if isinstance(node, ast.Call) and node.args)
    return {start(call.args[0], frozenset()) for call in calls if getattr(call.func, "attr", "") == access}
