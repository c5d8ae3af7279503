"""A program as the text of a task, in one of the many ways that a person might write it."""

import random

from kernelloop.data.synthesis.ops import OPS
from kernelloop.data.synthesis.program import Program

AXES = {
    2: (("batch_size", "dim"), ("batch_size", "features"), ("rows", "cols")),
    3: (("batch_size", "dim1", "dim2"), ("batch_size", "channels", "length")),
    4: (("batch_size", "channels", "height", "width"), ("batch_size", "features", "dim1", "dim2")),
}
SUMMARIES = ("Applies {} in turn.", "A small model: {}.", "Computes {} on its input.", "Module made of {}.")
FORWARD_DOC = (
    '"""',
    "Args:",
    "    x (torch.Tensor): The input.",
    "",
    "Returns:",
    "    torch.Tensor: The result.",
    '"""',
)


def render(program: Program, rng: random.Random, *, varied: bool) -> str:
    def chance(share: float) -> bool:
        return varied and rng.random() < share

    def pick(options: tuple[str, ...]) -> str:
        return rng.choice(options) if varied else options[0]

    linear = program.family == "linear"
    modules, passed, comments, typed = chance(0.3), chance(0.5), chance(0.15), chance(0.3)
    # Sizes come first among the constructor's arguments, then constants.
    arguments: dict[str, object] = {}
    width = "out_features" if linear else "num_features"
    if linear:
        arguments["in_features"] = program.in_features
    if any("{n}" in OPS[step.op].module for step in program.steps):
        arguments[width] = program.shape[-1]

    attributes: dict[str, str] = {}
    body: list[str] = []
    for step in program.steps:
        op = OPS[step.op]
        as_module = not op.calls or (modules and bool(op.module))
        template = op.module if as_module else pick(op.calls)
        values: dict[str, object] = dict(zip("ab", step.constants, strict=False))
        names = dict(zip("ab", op.parameters, strict=False))
        if "{dim}" in template:
            values["dim"], names["dim"] = program.dim, "axis"
        for slot, name in names.items():
            if passed and name not in arguments:
                arguments[name] = values[slot]
                values[slot] = name if as_module else f"self.{name}"
                if not as_module:
                    attributes[name] = name
        call = template.format(n=width, keep=", keepdim=True" if program.keepdim else "", **values)
        if as_module:
            name = pick(op.attributes or (step.op,))
            name += f"_{len(attributes)}" if name in attributes else ""
            attributes[name], call = call, f"self.{name}(x)"
        body += [f"# {step.op.replace('_', ' ').capitalize()}"] * comments + [f"x = {call}"]
    if not varied or chance(0.4):
        body[-1] = body[-1].replace("x = ", "return ", 1)
    else:
        body.append("return x")

    lines = ["class Model(nn.Module):"]
    if chance(0.6):
        summary = pick(SUMMARIES).format(", ".join(step.op.replace("_", " ") for step in program.steps))
        lines += _indent(['"""', summary, '"""'] if chance(0.6) else [f'"""{summary}"""'], 1)
    if attributes or chance(0.8):
        lines.append(f"    def __init__({', '.join(['self', *arguments])}):")
        lines.append(f"        {pick(('super()', 'super(Model, self)'))}.__init__()")
        lines += [*(f"        self.{name} = {value}" for name, value in attributes.items()), ""]
    lines.append("    def forward(self, x: torch.Tensor) -> torch.Tensor:" if typed else "    def forward(self, x):")
    lines += _indent([*FORWARD_DOC * chance(0.2), *body], 2)

    text = "\n".join(lines)
    imports = "import torch\nimport torch.nn as nn\n"
    if "F." in text and chance(0.5):
        text = text.replace("F.", "torch.nn.functional.")
    elif "F." in text:
        imports += "import torch.nn.functional as F\n"
    return f"{imports}\n{text}\n\n{_inputs(program, arguments, rng, varied)}"


def _inputs(program: Program, arguments: dict[str, object], rng: random.Random, varied: bool) -> str:
    shape, axes = program.shape, rng.choice(AXES[len(program.shape)])
    if program.family == "linear":
        shape, axes = (shape[0], program.in_features), ("batch_size", "in_features")
    settings = dict(zip(axes, shape, strict=True)) | arguments if varied else {}
    sizes, passed = (axes, list(arguments)) if varied else (map(str, shape), map(str, arguments.values()))
    tensor = f"torch.{'randn' if program.signed else 'rand'}({', '.join(sizes)})"
    body = f"x = {tensor}\n    return [x]" if varied and rng.random() < 0.4 else f"return [{tensor}]"
    blocks = [
        "\n".join(f"{name} = {value}" for name, value in settings.items()),
        f"def get_inputs():\n    {body}",
        f"def get_init_inputs():\n    return [{', '.join(passed)}]\n",
    ]
    return "\n\n".join(filter(None, blocks))


def _indent(lines: list[str], depth: int) -> list[str]:
    return ["    " * depth + line if line else "" for line in lines]
