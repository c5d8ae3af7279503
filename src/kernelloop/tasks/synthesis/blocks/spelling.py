"""The parts of common layers, each in the many ways that people spell it.

A model that meets one spelling of a norm recites its answer. One that meets them all has to read the graph.
"""

from kernelloop.tasks.synthesis.blocks.block import ACTIVATIONS, BlockDraft
from kernelloop.tasks.synthesis.shape_rules import need
from kernelloop.tasks.synthesis.shapes import ELEMENTS
from kernelloop.tasks.synthesis.types import Shape

Outputs = dict[str, Shape]
"""Expressions, with their shapes."""
WRITTEN_OUT = {
    "gelu_new": "0.5 * {0} * (1.0 + torch.tanh(0.7978845608028654 * ({0} + 0.044715 * torch.pow({0}, 3.0))))",
    "gelu_fast": "{0} * 0.5 * (1 + torch.tanh(0.79788456 * {0} * (1 + 0.044715 * {0} * {0})))",
    "gelu_erf": "{0} * 0.5 * (1.0 + torch.erf({0} / 1.4142135623730951))",
    "quick_gelu": "{0} * torch.sigmoid(1.702 * {0})",
    "own_swish": "{0} * torch.sigmoid({0})",
    "soft_cap": "30.0 * torch.tanh({0} / 30.0)",
}
COMMON_ACTIVATIONS = ("gelu", "gelu", "gelu_tanh", "swish", "swish", "relu", "squared_relu")


class Spelling:
    """Each method writes a part into the block, and returns the name of its result. Sizes are plain numbers."""

    def __init__(self, block: BlockDraft) -> None:
        self.block, self.rng, self.narrow = block, block.rng, block.form.dtype != "float32"
        self.eps = self.rng.choice((1e-05, 1e-05, 1e-06, 1e-06, 1e-08, 1e-12))
        self.view = self.rng.choice(("reshape", "view"))
        self._drops = block.chance(0.35)

    def floats(self, name: str, *shape: int) -> str:
        self.block.holds(*shape)
        return self.block.floats(name, *map(str, shape))

    def weight(self, name: str, *shape: int, around: int = 0, spread: float = 0.1) -> str:
        return self.block.layer(name, f"nn.Parameter({around} + {spread} * torch.randn{(*shape,)})")

    def either(self, a: str, operator: str, b: str) -> str:
        """A sum or a product of two names or calls, in any order."""
        return self.block.let("h", f" {operator} ".join(self.rng.sample((a, b), 2)))

    def dropped(self, x: str) -> str:
        rate = self.rng.choice((0.0, 0.1, 0.1))
        return self.block.let("h", f"F.dropout({x}, {rate}, False)") if self._drops else x

    def activation(self, x: str) -> str:
        kind = self.block.choose(*COMMON_ACTIVATIONS * 2, *WRITTEN_OUT)
        return self.block.let("active", (ACTIVATIONS | WRITTEN_OUT)[kind].format(x))

    def halves(self, x: str, width: int, interleaved: bool = False) -> list[str]:
        """Two parts of the last axis, which has twice `width` elements."""
        ways = (f"{x}.chunk(2, dim=-1)", f"{x}.split({width}, dim=-1)", f"{x}[..., :{width}], {x}[..., {width}:]")
        return self.block.several("ab", f"{x}[..., ::2], {x}[..., 1::2]" if interleaved else self.rng.choice(ways))

    def linear(self, x: str, shape: Shape, out: int, bias: bool = True, plain: bool = False) -> str:
        block, (*outer, width) = self.block, shape
        need(width * out <= 2 * ELEMENTS[block.size][1])
        block.holds(*outer, out, taps=width)
        kind = "" if plain else block.choose(*[""] * 7, "addmm", "matmul", "lora")
        if kind in ("addmm", "matmul"):
            matrix = self.weight("matrix", width, out, spread=round(width**-0.5, 4))
            if kind == "matmul":
                product = block.let("h", f"{x} @ {matrix}")
                return self.either(product, "+", self.weight("bias", out)) if bias else product
            flat = f"torch.addmm({self.weight('bias', out)}, {x}.reshape(-1, {width}), {matrix})"
            return block.let("h", f"{flat}.{self.view}{(*outer, out)}")
        y = block.let("h", f"{block.layer('proj', f'nn.Linear({width}, {out}, bias={bias})')}({x})")
        if not kind:
            return y
        rank = self.rng.choice((4, 8, 16, 64))
        low = self.linear(self.linear(x, shape, rank, False, True), (*outer, rank), out, False, True)
        return self.either(y, "+", block.let("update", f"{low} * {self.rng.choice((0.5, 1.0, 2.0))}"))

    def norm(self, x: str, shape: Shape, axis: int = -1) -> str:
        """Over the last axis, or over an image's channels."""
        block, width = self.block, shape[axis]
        modules = ("layer_norm", "layer_norm", "rms_norm") if axis == -1 else ()
        kind = block.choose(*modules, "own_rms_norm", "own_rms_norm", "own_rms_norm", "own_layer_norm", "unit_norm")
        if kind in modules:
            more = self.rng.choice(("", "", "", "", ", elementwise_affine=False"))
            made = f"nn.{'LayerNorm' if kind == 'layer_norm' else 'RMSNorm'}({width}, eps={self.eps}{more})"
            return block.let("normed", f"{block.layer('norm', made)}({x})")
        cast = self.rng.choice(("before", "before", "after")) if self.narrow else ""
        unit = self._unit(kind, block.let("wide", f"{x}.float()") if cast else x, axis)
        back = self.rng.choice((f"{{}}.to({x}.dtype)", f"{{}}.type_as({x})"))
        unit = block.let("unit", back.format(unit)) if cast == "before" else unit
        sizes = (width, *[1] * (0 if axis == -1 else len(shape) - 2))
        if gain := block.choose("gain", "gain", "gain", "offset_gain", ""):
            weight = self.weight("gain", *sizes, around=int(gain == "gain")) + (".float()" if cast == "after" else "")
            unit = self.either(unit, "*", weight if gain == "gain" else self.either("1.0", "+", weight))
        if block.chance(0.8 if kind == "own_layer_norm" else 0.1):
            unit = self.either(unit, "+", self.weight("shift", *sizes))
        return block.let("normed", back.format(unit)) if cast == "after" else unit

    def _unit(self, kind: str, x: str, axis: int) -> str:
        block, along = self.block, f"{axis}, keepdim=True"
        if kind == "unit_norm":
            ways = (f"F.normalize({x}, dim={axis})", f"{x} / ({x}.norm(2, {along}) + {self.eps})")
            return block.let("unit", self.rng.choice(ways))
        variances = []
        if kind == "own_layer_norm":
            variances = [f"{x}.var({along}, unbiased=False)"] * 3
            x = block.let("centered", f"{x} - {x}.mean({along})")
        variances += [f"{square}.mean({along})" for square in (f"{x}.pow(2)",) * 3 + (f"{x}.square()", f"({x} * {x})")]
        variance = block.let("variance", f"{self.rng.choice(variances)} + {self.eps}")
        if block.chance(0.3):
            return block.let("unit", f"{x} / torch.sqrt({variance})")
        return self.either(x, "*", block.let("inverse", f"torch.rsqrt({variance})"))

    def rotated(self, values: Outputs, heads_first: bool) -> list[str]:
        """Rotary positions for queries and keys, which have their heads before or after their tokens."""
        block, (batch, *middle, width) = self.block, next(iter(values.values()))
        length, kind = middle[heads_first], block.choose("rotate_half", "rotate_half", "rotary_halves", "rotary_pairs")
        table = (*([batch] if block.chance(0.6) else []), length, width if kind == "rotate_half" else width // 2)
        spread = "" if heads_first and len(table) == 2 else f".unsqueeze({1 if heads_first else len(table) - 1})"
        cos, sin = (block.let(name, self.floats(name, *table) + spread) for name in ("cos", "sin"))
        found, scaled_first = [], block.chance(0.7)
        for x in values:
            if kind == "rotate_half":
                kept = block.let("kept", f"{x} * {cos}") if scaled_first else f"{x} * {cos}"
                low, high = f"{x}[..., :{width // 2}]", f"{x}[..., {width // 2}:]"
                low, high = (low, high) if block.chance(0.3) else self.halves(x, width // 2)
                found.append(block.let("turned", f"{kept} + torch.cat([-{high}, {low}], dim=-1) * {sin}"))
                continue
            a, b = self.halves(x, width // 2, interleaved=kind == "rotary_pairs")
            second = " + ".join(self.rng.sample((f"{a} * {sin}", f"{b} * {cos}"), 2))
            parts = f"[{a} * {cos} - {b} * {sin}, {second}], dim=-1"
            joined = f"torch.cat({parts})" if kind == "rotary_halves" else f"torch.stack({parts}).flatten(-2)"
            found.append(block.let("turned", joined))
        return found

    def attend(self, q: str, k: str, v: str, shape: Shape, sharing: int, keys: int) -> str:
        """`shape` is that of the queries, with their heads first. `sharing` of those have one head of `keys` keys."""
        block, (batch, heads, length, width) = self.block, shape
        block.holds(batch, heads, length, keys, taps=2 * width)
        called, more = bool(block.choose("", "called")), ""
        if sharing > 1 and called and block.chance(0.25):
            more = ", enable_gqa=True"
        elif sharing > 1:
            wide = (batch, heads // sharing, sharing, keys, width)
            ways = (
                f".unsqueeze(2).expand{wide}.reshape{(batch, heads, keys, width)}",
                f".repeat_interleave({sharing}, 1)",
            )
            way = self.rng.choice(ways)
            k, v = (block.let("repeated", value + way) for value in (k, v))
        mask = block.choose("", "", "added_mask", "key_mask", *("causal",) * (2 if keys == length else 0))
        given = ""
        if mask == "added_mask":
            given = self.floats("bias", *self.rng.choice(((batch, 1), (1, heads), ())), length, keys)
        elif mask == "key_mask":
            given = block.given("visible", f"torch.arange({keys}) < torch.randint(1, {keys + 1}, ({batch}, 1, 1, 1))")
        if called:
            more += f", attn_mask={given}" if given else ", is_causal=True" if mask else ""
            more += f", scale={width**-0.5}" if block.chance(0.5) else ""
            return block.let("mixed", f"F.scaled_dot_product_attention({q}, {k}, {v}{more})")
        return self._written_out(q, k, v, width, mask, given or f"torch.ones({length}, {keys}, device={q}.device)")

    def _written_out(self, q: str, k: str, v: str, width: int, mask: str, given: str) -> str:
        block, turned = self.block, f"{k}.transpose{self.rng.choice(((-2, -1), (-1, -2), (2, 3)))}"
        ways = (
            f"{q} @ {turned} * {width**-0.5}",
            f"{q} @ {turned} / {width**0.5}",
            f"({q} * {width**-0.5}) @ {turned}",
        )
        scores = block.let("scores", self.rng.choice(ways))
        if mask == "added_mask":
            scores = self.either(scores, "+", given)
        elif mask:
            hidden = self.rng.choice((f"{given}.tril() == 0", f"{given}.bool().triu(1)"))
            lowest = "float('-inf')" if self.narrow or block.chance(0.7) else "-1e9"
            scores = block.let(
                "scores", f"{scores}.masked_fill({hidden if mask == 'causal' else '~' + given}, {lowest})"
            )
        wide = self.narrow and block.chance(0.6)
        shares = f"F.softmax({scores}, dim=-1, dtype=torch.float32).to({q}.dtype)" if wide else f"{scores}.softmax(-1)"
        return block.let("mixed", f"{self.dropped(block.let('shares', shares))} @ {v}")
