"""Modules as others write them, rewritten as text into `Model`, `ModelNew` and a list of constructor arguments."""

import ast
import io
import re
import tokenize
from collections.abc import Sequence

from kernelloop.core.syntax import parse
from kernelloop.tasks import MAX_SOURCE_BYTES

# Inductor's wrappers use private parts of the PyTorch that wrote them, which later releases lack, or which bypass
# the dispatcher and so cannot be recorded.
_INDUCTOR = {
    r"from torch\._inductor\.runtime\.triton_heuristics import grid\b.*": """

def grid(*sizes):
    blocks = "XBLOCK", "YBLOCK", "ZBLOCK"
    return lambda meta: tuple(triton.cdiv(n, meta.get(block, 1)) for n, block in zip(sizes[::-1], blocks))

""",
    r"empty_strided_cuda = torch\._C\..*": """

def empty_strided_cuda(size, stride, dtype):
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

""",
    r"reinterpret_tensor = torch\._C\..*": """

def reinterpret_tensor(x, size, stride, offset=0):
    return x.as_strided(size, stride, x.storage_offset() + offset)

""",
    r"from torch\._inductor\.select_algorithm import extern_kernels": "import torch as extern_kernels",
    r"from torch\._C import _cuda_getCurrentRawStream as get_raw_stream\n": "",
    r" +get_raw_stream\(\d+\)\n": "",
}
# KernelBook's modules were scraped with a harness that stood in for their configurations and their unknown layers.
_HARNESS = "_paritybench_helpers"
_STAND_INS = {
    "_mock_config": """\
class _mock_config(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]
""",
    "_mock_layer": """\
def _mock_layer(in_features=None, out_features=None, *_, **options):
    from torch import nn

    layer = nn.Linear(in_features, out_features, **options) if in_features and out_features else nn.ReLU()
    layer.expansion = 1
    return layer
""",
}


def convert(task: str, entry: str | None, answers: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The task whose class is `entry`, and its answers. What cannot be converted stays, for the judge to refuse."""
    task = _without_harness(_unix(task))
    answers = [_without_harness(_from_inductor(_unix(answer))) for answer in answers]
    if (tree := _parse(task)) is None:
        return task, answers
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    if entry not in classes:
        entry = "Model" if re.search(r"^(class Model\b|Model *=)", task, re.MULTILINE) else _outermost(classes)
    if entry not in classes:
        return task, answers
    task, adaptor = _plain_arguments(task, tree, classes[entry])
    task = _expose(task, entry, "Model", adaptor)
    return task, [_expose(answer, f"{entry}New", "ModelNew", adaptor) for answer in answers]


def _unix(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def _parse(text: str) -> ast.Module | None:
    try:
        return parse(text) if len(text) <= MAX_SOURCE_BYTES else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _from_inductor(answer: str) -> str:
    if "torch._inductor" not in answer and "torch._C" not in answer:
        return answer
    for private, public in _INDUCTOR.items():
        answer = re.sub(f"^{private}", public, answer, flags=re.MULTILINE)
    answer = answer.replace("torch.cuda._DeviceGuard(", "torch.cuda.device(")
    return re.sub(r"\n{4,}", "\n\n\n", answer)


def _without_harness(text: str) -> str:
    """`text` with a definition for each name that it takes from the harness and uses. An unknown one stays imported."""
    if _HARNESS not in text or (tree := _parse(text)) is None:
        return text
    used, lines = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, text.split("\n")
    for node in reversed(tree.body):
        if isinstance(node, ast.ImportFrom) and (node.module or "").rpartition(".")[2] == _HARNESS:
            names = [name for alias in node.names for name in (_STAND_INS if alias.name == "*" else [alias.name])]
            needed = [name for name in names if name in used]
            if set(needed) <= set(_STAND_INS) and not any(alias.asname for alias in node.names):
                lines[node.lineno - 1 : node.end_lineno] = [_STAND_INS[name] for name in needed]
    return "\n".join(lines)


def _outermost(classes: dict[str, ast.ClassDef]) -> str | None:
    """The one class with a `forward` that no other class uses."""
    used = {n.id for name, c in classes.items() for n in ast.walk(c) if isinstance(n, ast.Name) and n.id != name}
    free = [name for name, node in classes.items() if name not in used and _function(node, "forward")]
    return free[0] if len(free) == 1 else None


def _function(parent: ast.Module | ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((n for n in reversed(parent.body) if isinstance(n, ast.FunctionDef) and n.name == name), None)


def _plain_arguments(task: str, tree: ast.Module, model: ast.ClassDef) -> tuple[str, str]:
    """KernelBook's `get_init_inputs` returns `[args, kwargs]`. Also gives a constructor to put in front, if needed."""
    if (function := _function(tree, "get_init_inputs")) is None:
        if "get_init_inputs" not in task:
            task = f"{task.rstrip()}\n\n\ndef get_init_inputs():\n    return []\n"
        return task, ""
    match function.body[-1]:
        case ast.Return(
            ast.List([ast.List(given) | ast.Tuple(given), ast.Dict(keys, values)])
            | ast.Tuple([ast.List(given) | ast.Tuple(given), ast.Dict(keys, values)])
        ) as last:
            named = {str(k.value): v for k, v in zip(keys, values, strict=True) if isinstance(k, ast.Constant)}
        case _:
            return task, ""
    if len(named) < len(keys) or not all(map(str.isidentifier, named)):
        return task, ""
    adaptor = ""
    if (rest := _in_order(_function(model, "__init__"), len(given), named)) is None:
        rest, first = list(named.values()), [f"arg{number}" for number in range(len(given))]
        call = ", ".join([*first, *(f"{name}={name}" for name in named)])
        adaptor = f"    def __init__(self, {', '.join([*first, *named])}):\n        super().__init__({call})\n"
    lines = task.split("\n")
    start = lines[last.lineno - 1].encode()[: last.col_offset].decode()
    lines[last.lineno - 1 : last.end_lineno] = [f"{start}return {ast.unparse(ast.List([*given, *rest]))}"]
    return "\n".join(lines), adaptor


def _in_order(init: ast.FunctionDef | None, skip: int, named: dict[str, ast.expr]) -> list[ast.expr] | None:
    """Keyword arguments by position, with defaults in the gaps. None if the signature does not allow that."""
    names = [argument.arg for argument in [*init.args.posonlyargs, *init.args.args]][1 + skip :] if init else []
    if not init or not set(named) <= set(names):
        return None if named else []
    values = dict(zip(names[::-1], init.args.defaults[::-1], strict=False)) | named
    needed = names[: max((names.index(name) + 1 for name in named), default=0)]
    return [values[name] for name in needed] if set(needed) <= set(values) else None


def _expose(text: str, name: str, wanted: str, adaptor: str) -> str:
    """`text`, in which the class `name` can be built as `wanted`."""
    if not re.search(rf"^class {name}\b", text, re.MULTILINE):
        name = wanted
        if not re.search(rf"^class {name}\b", text, re.MULTILINE):
            return text
    inner = f"Inner{wanted}"
    if adaptor:
        base = inner if name == wanted else name
        return f"{_rename(text, {wanted: inner}).rstrip()}\n\n\nclass {wanted}({base}):\n{adaptor}"
    return text if name == wanted else _rename(text, {wanted: inner, name: wanted})


def _rename(text: str, names: dict[str, str]) -> str:
    lines, places, before = text.split("\n"), [], ""
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NAME and token.string in names and before != ".":
                places.append(token)
            before = token.string if token.string.strip() else before
    except (tokenize.TokenError, SyntaxError):
        return text
    for token in reversed(places):
        (row, start), (_, end) = token.start, token.end
        lines[row - 1] = lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
    return "\n".join(lines)
