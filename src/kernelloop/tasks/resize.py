"""The same task at other sizes, by changing the whole numbers in its text."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from kernelloop.core.syntax import parse
from kernelloop.tasks.task import Task

MAX_TRIES = 24
SMALL = 8
"""A number up to this is a kernel's width, a stride or a count of colours, and is never shrunk."""
FLOORS = 16, 4
"""The least that a size shrinks to. `tl.dot` needs the first, and five axes may need the second."""
POWERS = [step / 40 for step in range(39, 7, -1)]
TRIES_PER_FLOOR = 2
ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}


def _sizes(tree: ast.Module) -> dict[ast.Constant, int]:
    """Whole numbers outside the classes: in constants, `get_inputs` and `get_init_inputs`."""
    statements = (node for node in tree.body if not isinstance(node, ast.ClassDef))
    nodes = (node for statement in statements for node in ast.walk(statement))
    constants = (node for node in nodes if isinstance(node, ast.Constant))
    return {node: node.value for node in constants if isinstance(node.value, int) and node.value > 1}


def resized(task: Task) -> Iterator[Task]:
    """Candidates, each with every occurrence of one number made smaller: odd sizes first, then halves.

    Not all of them run, or change an input's shape: the caller must see to that.
    """
    values = dict.fromkeys(_sizes(parse(task.source)).values())
    changes = [
        (old, new)
        for shrink in (lambda n: n * 3 // 4 | 1, lambda n: n // 2)
        for old in values
        if (new := shrink(old)) != old
    ]
    for old, new in changes[:MAX_TRIES]:
        yield _replaced(task, parse(task.source), {old: new})


def shrunk(task: Task, shapes: Sequence[tuple[int, ...]], elements: int) -> Iterator[Task]:
    """Candidates whose tensors should have at most `elements`, the largest first; `shapes` are the task's own.

    Every size shrinks by one power, so that equal sizes stay equal and the long axis stays the long one. The last
    candidate changes only the first axis of the first shape, for a model whose other sizes are written in its class.
    Not all of them run: the caller must see to that.
    """
    values = set(_sizes(_folded(task)).values())
    for floor in FLOORS:
        tried: list[dict[int, int]] = []
        for power in POWERS:
            changes = {value: _shrink(value, power, floor) for value in values}
            largest = max(math.prod(_shrink(size, power, floor) for size in shape) for shape in set(shapes))
            if changes not in tried and largest <= elements and len(tried) < TRIES_PER_FLOOR:
                tried.append(changes)
                yield _replaced(task, _folded(task), changes)
    if shapes[0] and (batch := shapes[0][0]) in values and batch > 3:
        yield _replaced(task, _folded(task), {batch: 2 + batch % 2})


def _shrink(size: int, power: float, floor: int) -> int:
    """A power of two, plus the remainder that `size` leaves by it: each block up to that long ends as it did."""
    if size <= max(SMALL, floor):
        return size
    block: int = max(2 ** int(power * math.log2(size)), floor)
    return block + size % block


class _Folder(ast.NodeTransformer):
    """Works out products and powers of whole numbers, so that `4096 * 2` is shrunk as one size."""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(ast.Constant(int(left)), op, ast.Constant(int(right))) if left < 1 << 64:
                if isinstance(op, ast.Mult | ast.Add) or (isinstance(op, ast.Pow | ast.LShift) and right < 64):
                    return ast.Constant(ARITHMETIC[type(op)](left, right))
        return node


def _folded(task: Task) -> ast.Module:
    tree = parse(task.source)
    _Folder().visit(tree)
    return tree


def _replaced(task: Task, tree: ast.Module, changes: dict[int, int]) -> Task:
    for node, size in _sizes(tree).items():
        node.value = changes.get(size, size)
    return Task(task.name, ast.unparse(tree), task.group)
