"""A program as the text of a task, in one of the many ways that a person might write it."""

import random
import re
from collections.abc import Sequence
from string import Formatter

from kernelloop.graph.ops import without_rank
from kernelloop.tasks.backward import ForwardCall, backward_source
from kernelloop.tasks.synthesis import words
from kernelloop.tasks.synthesis.op import applied_to
from kernelloop.tasks.synthesis.ops import OPS
from kernelloop.tasks.synthesis.style import Style
from kernelloop.tasks.synthesis.types import (
    Earlier,
    Input,
    Options,
    Program,
    ProgramStep,
    Setting,
    Slot,
    Surface,
    TaskForm,
    WeightSlot,
)

SIZES = ("in_features", "out_features", "in_channels", "out_channels", "width", "normalized_shape", "num_groups")
DRAWN = {
    "mask": "torch.rand({0}) > 0.5",
    "probabilities": "torch.rand({0}{dtype}).softmax(dim=-1)",
    "signs": "torch.randint(0, 2, ({0},)).{cast}() * 2 - 1",
    "classes": "torch.randint(0, {1}, ({0},))",
}


def render(program: Program, rng: random.Random, surface: Surface, form: TaskForm) -> str:
    task = _Task(program, Style(rng, surface), form.dtype)
    source = task.text()
    return backward_source(source, task.call()) if form.backward else source


class _Task:
    """The parts of one task's text, gathered step by step."""

    def __init__(self, program: Program, style: Style, dtype: str) -> None:
        self.program, self.style, self.dtype = program, style, dtype
        self.modules, self.passed = style.chance(0.3), style.chance(0.5)
        self.literal = style.varied and self.modules and not self.passed
        """The constructor takes nothing, as in a module that was written for one use."""
        self.arguments: dict[str, object] = {}
        self.sizes: list[str] = []
        """The arguments that are sizes."""
        self.init: list[str] = []
        self.attributes: set[str] = {"training", "forward", "float", "double", "half", "to", "type"}
        first = style.rare_pick(words.INPUTS[program.family if program.family in words.INPUTS else "first"], "x")
        self.inputs = {first: Input(program.shape)}
        self.variables = {first, "x"}
        self.saved: dict[int, str] = {}
        self.calls = [self._call(step) for step in program.steps]

    def _call(self, step: ProgramStep) -> str:
        """The step as an expression of `x`."""
        op, style = OPS[step.op], self.style
        as_module = not op.calls or (bool(op.module) and (self.modules or (op.kind == "pool" and style.rarely(0.6))))
        slots = step.slots | {
            key: Setting(*pair)
            for key, pair in zip("ab", zip(op.parameters, step.constants, strict=False), strict=False)
        }
        if not as_module:
            calls = op.calls + op.rare_calls if style.varied else op.calls
            return self._fill(style.pick(calls), slots, step, in_forward=True)
        stem = without_rank(step.op)
        of_its_kind = words.MODULES.get(op.kind, ())[:3] if style.varied else ()
        pool = words.MODULES.get(stem) or (stem, *of_its_kind)
        name = style.name(pool, self.attributes, tidy=4)
        self.init.append(f"self.{name} = {self._fill(op.module, slots, step, in_forward=False)}")
        return self._fill(op.applied, slots | {"name": name}, step, in_forward=True)

    def _fill(self, template: str, slots: dict[str, Slot], step: ProgramStep, in_forward: bool) -> str:
        filled = {}
        for key in dict.fromkeys(field for _, field, _, _ in Formatter().parse(template) if field):
            match slot := slots[key]:
                case Setting():
                    filled[key] = self._setting(slot, in_forward)
                case Options():
                    filled[key] = (", " if key == "more" else "") + self._options(slot, in_forward)
                case WeightSlot():
                    filled[key] = self._weight(slot, OPS[step.op].parameters[0])
                case Input():
                    filled[key] = self._input(slot, OPS[step.op].kind)
                case Earlier():
                    if slot.step not in self.saved:
                        self.saved[slot.step] = self.style.name(words.INPUTS["saved"], self.variables)
                    filled[key] = self.saved[slot.step]
                case _:
                    filled[key] = slot
        return template.format(**filled)

    def _setting(self, setting: Setting, in_forward: bool) -> str:
        size = setting.name in SIZES
        known = [name for name in self.sizes if setting.name == "width" and self.arguments[name] == setting.value]
        layer = setting.name in ("kernel_size", "stride", "padding", "output_padding", "dilation", "groups")
        if known:
            return known[-1]
        if self.literal or self.style.rarely(0.08) or not (size or self.passed or (layer and self.style.rarely(0.6))):
            return self.style.number(setting.value)
        name = self._argument(words.NAMES[setting.name], setting.value, own=in_forward)
        if size:
            self.sizes.append(name)
        if in_forward:
            self.init.append(f"self.{name} = {name}")
        return f"self.{name}" if in_forward else name

    def _argument(self, pool: Sequence[str], value: object, own: bool = False) -> str:
        """With `own`, the model keeps it under the same name."""
        name = self.style.name(pool, {*self.arguments, *(self.attributes if own else ())})
        self.arguments[name] = value
        self.attributes |= {name} if own else set()
        return name

    def _options(self, options: Options, in_forward: bool) -> str:
        positional = options.positional
        if positional and self.style.rarely(0.25):
            positional = self.style.rng.randrange(positional)
        values = {key: self._setting(setting, in_forward) for key, setting in options.settings.items()}
        return ", ".join(
            f"{key}={value}" if index >= positional else value for index, (key, value) in enumerate(values.items())
        )

    def _weight(self, weight: WeightSlot, role: str) -> str:
        style, name = self.style, self.style.name(words.NAMES[role], self.attributes)
        maker = "torch.randn" if role != "scale_weight" or style.chance(0.7) else "torch.ones"
        if not weight.shape:
            value = Setting("scaling_factor", style.rng.choice((0.5, 0.8, 1.5, 2.0)))
            made = f"torch.tensor({self._setting(value, in_forward=False)})"
        elif role == "matrix":
            sizes = map(Setting, ("out_features", "in_features"), weight.shape)
            made = f"torch.randn({', '.join(self._setting(size, False) for size in sizes)}) * 0.05"
        elif self.literal and style.chance(0.3):
            made = f"{style.pick((maker, 'torch.rand'))}({weight.shape})"
        elif not self.literal and style.chance(0.5):
            made = f"{maker}({self._argument([f'{name}_shape'], weight.shape)})"
        else:
            written = (self._setting(Setting("width", size), False) if size > 1 else "1" for size in weight.shape)
            made = f"{maker}({', '.join(written)})"
        buffer = style.rarely(0.08)
        self.init.append(f"self.register_buffer('{name}', {made})" if buffer else f"self.{name} = nn.Parameter({made})")
        return f"self.{name}.view{weight.view}" if weight.view else f"self.{name}"

    def _input(self, given: Input, kind: str) -> str:
        role = {"loss": "target", "matmul": "factor"}.get(
            kind, given.values if given.values in words.INPUTS else "second"
        )
        name = self.style.name(words.INPUTS[role], self.variables)
        self.inputs[name] = given
        return name

    def text(self) -> str:
        style = self.style
        # Numbers go last, as they do in most signatures.
        self.inputs = dict(sorted(self.inputs.items(), key=lambda item: item[1].values == "number"))
        if not style.varied or style.chance(0.6):
            self.arguments = {name: self.arguments[name] for name in (*self.sizes, *self.arguments)}
        if self.arguments and style.rarely(0.1):
            self._argument(words.NAMES[style.rng.choice(list(words.NAMES))], style.rng.choice((1, 2, 8, 0.5)))
        names = list(self.arguments)
        optional = style.rarely(0.3 if len(names) < 6 else 0.5)
        fewest = len(names) // 2 - 1 if len(names) > 6 else len(names) // 2
        given = style.rng.randint(fewest, len(names)) if optional else len(names)
        defaults = (
            {name: self.arguments[name] for name in names[min(given, style.rng.randint(given // 2, given)) :]}
            if given < len(names)
            else {}
        )
        steps = [without_rank(step.op) if style.varied else step.op for step in self.program.steps]
        narrowed = [f"self.to(torch.{self.dtype})"] if self.dtype != "float32" and self._weighted() else []
        model = style.model(steps, self.arguments, defaults, self.init + narrowed, self.inputs, self._forward())
        return style.file(model, self._tail(names[:given]))

    def _forward(self) -> list[str]:
        style, lines = self.style, []
        now, value = next(iter(self.inputs)), style.rare_pick(words.INPUTS["value"], "x")
        value = value if value not in self.variables - {"x", now} else "x"
        value = value if value not in list(self.inputs)[1:] else now
        comments, nested = style.chance(0.15), style.rarely(0.15)
        for index, (step, call) in enumerate(zip(self.program.steps, self.calls, strict=True)):
            if index in self.saved:
                lines.append(
                    f"{self.saved[index]} = {now}{style.rare_pick(('', '', '.clone()', '.clone().detach()'), '')}"
                )
            call = applied_to(call, now)
            following = self.calls[index + 1 : index + 2]
            if nested and following and index + 1 not in self.saved and len(re.findall(r"\bx\b", following[0])) == 1:
                now = call if re.fullmatch(r"[\w.]+\([^()]*\)", call) else f"({call})"
                continue
            if comments:
                lines.append(f"# {step.op.replace('_', ' ').capitalize()}")
            lines.append(f"{value} = {call}")
            now = value
        if not style.tidy or style.chance(0.4):
            return [*lines[:-1], f"return {call}"]
        return [*lines, f"return {value}"]

    def call(self) -> ForwardCall:
        """Of the task that `text` gave."""
        tensors = [name for name, given in self.inputs.items() if given.values != "number"]
        arguments = {name: f"x{tensors.index(name)}" if name in tensors else None for name in self.inputs}
        floating = [f"x{n}" for n, name in enumerate(tensors) if self.inputs[name].values not in ("mask", "classes")]
        weights: list[str] | None = None if self._weighted() else []
        return ForwardCall(arguments, floating, weights, [(self.dtype, self.program.result)], "tensor")

    def _weighted(self) -> bool:
        return any("nn." in line or "register_buffer" in line for line in self.init)

    def _narrow_rarely(self) -> None:
        """Now and then a task without weights, which would be float32, takes narrow inputs."""
        plain = all(given.values == "float" and given.shape for given in self.inputs.values())
        if self.dtype == "float32" and plain and not self._weighted() and self.style.rarely(0.08):
            self.dtype = self.style.pick(("float16", "bfloat16"))

    def _tail(self, passed: list[str]) -> list[str]:
        """The sizes, `get_inputs` and `get_init_inputs`."""
        style, shape = self.style, self.program.shape
        axes = style.rng.choice(words.AXES[len(shape)][: None if style.varied else 3]).split()
        literal = not style.tidy or style.rarely(0.07)
        settings: dict[str, object] = {}
        first = []
        for axis, (name, size) in enumerate(zip(axes, shape, strict=True)):
            same = [each for each in self.sizes if axis and each in passed and self.arguments[each] == size]
            while name in (*self.arguments, *self.inputs) or name in settings:
                name += "_size"
            first.append(same[0] if same else name)
            settings[first[-1]] = size
        sizes = [*first, *(name for name in self.sizes if name in passed)]
        settings |= {name: self.arguments[name] for name in passed}

        def written(value: object) -> str:
            known = (name for name in sizes if settings[name] == value)
            return str(value) if literal or value == 1 else next(known, str(value))

        self._narrow_rarely()
        tensors, dtype = {}, "" if self.dtype == "float32" else f", dtype=torch.{self.dtype}"
        cast = {"float32": "float", "float16": "half"}.get(self.dtype, self.dtype)
        for name, given in self.inputs.items():
            template = DRAWN.get(given.values, f"torch.{'randn' if self.program.signed else 'rand'}({{0}}{{dtype}})")
            named = first if given.shape == shape and not literal else map(written, given.shape)
            if given.values == "number":
                tensors[name] = str(round(style.rng.uniform(1.1, 4), 2))
            else:
                tensors[name] = template.format(
                    ", ".join(named) or "()", written(given.classes), dtype=dtype, cast=cast
                )
        values = [style.number(self.arguments[name]) if literal else name for name in passed]
        return style.functions({} if literal else settings, tensors, values)
