"""How one task's author writes: everything about the text that leaves its meaning alone."""

import random
from collections.abc import Iterable, Sequence

from kernelloop.tasks.synthesis import words
from kernelloop.tasks.synthesis.types import Input, Surface

FORWARD_DOC = ("Args:", "    x (torch.Tensor): The input.", "", "Returns:", "    torch.Tensor: The result.")


class Style:
    """One author's habits. `chance` and `pick` vary a tidy or varied task; `rarely` and `rare_pick` a varied one."""

    def __init__(self, rng: random.Random, surface: Surface) -> None:
        self.rng, self.tidy, self.varied = rng, surface != "plain", surface == "varied"
        self._typed, self._chatty = self.chance(0.3), self.rarely(0.3)

    def chance(self, share: float) -> bool:
        return self.tidy and self.rng.random() < share

    def rarely(self, share: float) -> bool:
        return self.varied and self.rng.random() < share

    def pick(self, options: Sequence[str]) -> str:
        return self.rng.choice(options) if self.tidy else options[0]

    def rare_pick(self, options: Sequence[str], otherwise: str) -> str:
        return self.rng.choice(options) if self.varied else otherwise

    def name(self, pool: Sequence[str], taken: set[str], tidy: int = 1) -> str:
        """One that is not `taken`, and is added to it. A tidy task picks among the first `tidy` of the pool."""
        name = stem = self.pick(pool[: None if self.varied else tidy])
        if self.rarely(0.15):
            name = words.decorated(self.rng, stem)
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}{number}" if self.varied else f"{stem}_{number}"
        taken.add(name)
        return name

    def number(self, value: object) -> str:
        return str(value).replace("e-0", "e-") if self.rarely(0.7) else str(value)

    def model(
        self,
        steps: list[str],
        arguments: dict[str, object],
        defaults: dict[str, object],
        init: list[str],
        inputs: dict[str, Input],
        forward: list[str],
        one_output: bool = True,
    ) -> str:
        lines = ["class Model(nn.Module):"]
        if self.chance(0.6) or self.rarely(0.4):
            summary = self.pick(words.SUMMARIES[: None if self.varied else 4])
            summary = summary.format(", ".join(step.replace("_", " ") for step in steps))
            lines += _indent(
                self._docstring(words.sentence(self.rng) + "." if self.rarely(0.3) else summary, arguments), 1
            )
        if init or arguments or self.chance(0.8):
            typed, parameters = self._typed and self.varied, ["self"]
            for name, value in arguments.items():
                default = f"{' = ' if typed else '='}{self.number(value)}" if name in defaults else ""
                parameters.append(f"{name}: {type(value).__name__}{default}" if typed else name + default)
            lines.append(f"    def __init__({', '.join(parameters)}):")
            body = self._docstring(words.sentence(self.rng) + ".", arguments) if self.rarely(0.15) else []
            body.append(f"{self.pick(('super()', 'super(Model, self)'))}.__init__()")
            lines += [*_indent([*body, *self._remarked(init)], 2), self.rare_pick(("", "", "", "    ", "        "), "")]
        kinds = {name: "float" if given.values == "number" else "torch.Tensor" for name, given in inputs.items()}
        signature = ", ".join(f"{name}: {kind}" if self._typed else name for name, kind in kinds.items())
        lines.append(f"    def forward(self, {signature}){' -> torch.Tensor' if self._typed and one_output else ''}:")
        if self.chance(0.2) or self.rarely(0.15):
            lines += _indent(['"""', *(self._described(kinds) if self.varied else FORWARD_DOC), '"""'], 2)
        return "\n".join([*lines, *_indent(self._remarked(forward), 2)])

    def _docstring(self, summary: str, arguments: dict[str, object]) -> list[str]:
        if arguments and self.rarely(0.25):
            return ['"""', summary, "", *self._entries({k: type(v).__name__ for k, v in arguments.items()}), '"""']
        return ['"""', summary, '"""'] if self.chance(0.6) else [f'"""{summary}"""']

    def _entries(self, kinds: dict[str, str]) -> list[str]:
        entries = (f"    {name} ({kind}): {words.sentence(self.rng)}." for name, kind in kinds.items())
        return [self.pick(("Args:", "Args:", "Parameters:")), *entries]

    def _described(self, kinds: dict[str, str]) -> list[str]:
        sentence = words.sentence(self.rng)
        summary = [f"{sentence}.", ""] if self.chance(0.5) else []
        return [*summary, *self._entries(kinds), "", "Returns:", f"    torch.Tensor: {words.sentence(self.rng)}."]

    def _remarked(self, lines: Iterable[str]) -> list[str]:
        def remark(line: str) -> str:
            if self._chatty and not line.startswith("#") and self.chance(0.3):
                return f"{line}  # {words.sentence(self.rng)}"
            return f"{line} " if self.rarely(0.02) else line

        return list(map(remark, lines))

    def functions(self, settings: dict[str, object], tensors: dict[str, str], passed: list[str]) -> list[str]:
        lines = [f"{name} = {self.number(value)}" for name, value in settings.items()]
        if len(lines) > 3 and self.rarely(0.25):
            start = self.rng.randrange(len(lines) - 1)
            names, values = zip(*(line.split(" = ") for line in lines[start : start + 2]), strict=True)
            chained = values[0] == values[1]
            lines[start : start + 2] = [" = ".join([*names, values[0]] if chained else map(", ".join, (names, values)))]
        body = [f"return [{', '.join(tensors.values())}]"]
        if self.chance(0.4):
            body = [*(f"{name} = {value}" for name, value in tensors.items()), f"return [{', '.join(tensors)}]"]
        header = [f"# {words.sentence(self.rng)}"] if lines and self.rarely(0.15) else []
        return [
            "\n".join([*header, *self._remarked(lines)]),
            "\n".join(["def get_inputs():", *_indent(body, 1)]),
            "\n".join(["def get_init_inputs():", *_indent(self._remarked([f"return [{', '.join(passed)}]"]), 1)]),
        ]

    def file(self, model: str, tail: list[str]) -> str:
        imports = "import torch\n" + self.rare_pick(
            ("import torch.nn as nn",) * 7 + ("from torch import nn",), "import torch.nn as nn"
        )
        if "F." in model and self.chance(0.5):
            model = model.replace(
                "F.", self.rare_pick(("torch.nn.functional.",) * 2 + ("nn.functional.",), "torch.nn.functional.")
            )
        elif "F." in model or self.rarely(0.05):
            imports += "\nimport torch.nn.functional as F"
        gap = "\n\n\n" if self.rarely(0.15) else "\n\n"
        if self.rarely(0.08):
            imports = self.pick((f'"""{words.sentence(self.rng)}."""\n\n', "import math\n")) + imports
        return gap.join(filter(None, [imports, model, *tail])) + "\n"


def _indent(lines: Iterable[str], depth: int) -> list[str]:
    return ["    " * depth + line if line else "" for line in lines]
