"""The same task at other sizes, by changing the whole numbers in its text."""

import ast
from collections.abc import Iterator

from kernelloop.core.syntax import parse
from kernelloop.tasks.task import Task

MAX_TRIES = 24


def _sizes(tree: ast.Module) -> list[ast.Constant]:
    """Whole numbers outside the classes: in constants, `get_inputs` and `get_init_inputs`."""
    statements = (node for node in tree.body if not isinstance(node, ast.ClassDef))
    nodes = (node for statement in statements for node in ast.walk(statement))
    return [node for node in nodes if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 1]


def resized(task: Task) -> Iterator[Task]:
    """Candidates, each with every occurrence of one number made smaller: odd sizes first, then halves.

    Not all of them run, or change an input's shape: the caller must see to that.
    """
    values = list(dict.fromkeys(int(str(node.value)) for node in _sizes(parse(task.source))))
    changes = [
        (old, new)
        for shrink in (lambda n: n * 3 // 4 | 1, lambda n: n // 2)
        for old in values
        if (new := shrink(old)) != old
    ]
    for old, new in changes[:MAX_TRIES]:
        tree = parse(task.source)
        for node in _sizes(tree):
            node.value = new if node.value == old else node.value
        yield Task(task.name, ast.unparse(tree), task.group)
