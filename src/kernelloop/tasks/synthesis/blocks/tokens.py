"""Modules that take a batch of tokens: norms, gates, MLPs and attention, alone or in a row."""

from collections.abc import Callable

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.blocks.spelling import Outputs, Spelling
from kernelloop.tasks.synthesis.shape_rules import need
from kernelloop.tasks.synthesis.shapes import ELEMENTS
from kernelloop.tasks.synthesis.types import Shape


def token_sizes(block: BlockDraft) -> Shape:
    """A batch, its heads, its tokens and a head's width."""
    batch = block.by_size((1, 2, 2, 3, 4), (1, 1, 2, 4, 8, 16, 32, 64))
    length = block.by_size((4, 7, 8, 8, 16, 16, 32), (16, 77, 128, 197, 256, 512, 1000, 1024, 2048, 4096))
    heads = block.by_size((2, 4, 4, 8), (4, 8, 12, 16, 32))
    return batch, heads, length, block.by_size((8, 12, 16, 16, 32), (32, 64, 64, 80, 96, 128))


def layers(spell: Spelling) -> Outputs:
    """One to three parts in a row, on a batch of tokens."""
    block, (batch, heads, length, head_dim) = spell.block, token_sizes(spell.block)
    tokens = _Tokens(spell, (batch, length, heads * head_dim), heads)
    x = tokens.start()
    parts = {"norm": tokens.norm, "bias_activation": tokens.activation, "modulate": tokens.modulated}
    parts |= {"mlp": tokens.mlp, "attention": tokens.attention, "linear": tokens.linear, "add_input": tokens.added}
    kept: Outputs = {}
    for _ in range(block.rng.choice((1, 1, 1, 2, 2, 3)) - (tokens.began and block.chance(0.6))):
        name = block.choose("norm", "norm", "add_input", *parts)
        if name in ("mlp", "attention") and block.choose("", "residual"):
            x = tokens.residual(x, parts[name])
            continue
        x = parts[name](x)
        if name == "add_input":
            kept |= {x: tokens.shape} if block.choose("", "returned") else {}
            x = tokens.norm(x)
    return tokens.end(x) | kept


class _Tokens:
    """Parts that keep the shape of a batch of tokens."""

    def __init__(self, spell: Spelling, shape: Shape, heads: int) -> None:
        self.spell, self.block, self.shape, self.heads, self.began = spell, spell.block, shape, heads, False

    def start(self) -> str:
        spell, block, (batch, length, width) = self.spell, self.block, self.shape
        kind = block.choose(*[""] * 10, "gate", "packed_gate", "embedding", "patches")
        self.began = bool(kind)
        if kind == "gate":
            return spell.either(spell.activation(spell.floats("x", *self.shape)), "*", spell.floats("y", *self.shape))
        if kind == "packed_gate":
            return self._gated(spell.floats("x", batch, length, 2 * width), width)
        return (
            {"embedding": self._embedded, "patches": self._patches}[kind]() if kind else spell.floats("x", *self.shape)
        )

    def _embedded(self) -> str:
        spell, block, (batch, length, width) = self.spell, self.block, self.shape
        block.holds(*self.shape)

        def looked_up(name: str, count: int) -> str:
            need(count * width <= 2 * ELEMENTS[block.size][1])
            given = block.given(name, f"torch.randint(0, {count}, {(batch, length)})")
            return block.let("h", f"{block.layer('embed', f'nn.Embedding({count}, {width})')}({given})")

        x = looked_up("tokens", block.by_size((50, 100), (1000, 30522, 32000)))
        x = block.let("h", f"{x} * {width**0.5}") if block.choose("", "", "scaled") else x
        x = spell.either(x, "+", looked_up("kinds", 2)) if block.choose("", "", "token_types") else x
        table = spell.weight("positions", 1, 2 * length, width)
        return spell.dropped(spell.either(x, "+", f"{table}[:, :{length}]"))

    def _patches(self) -> str:
        spell, block, (batch, _, width) = self.spell, self.block, self.shape
        side, patch = block.by_size((2, 4), (7, 14, 16)), block.by_size((2, 4), (4, 8, 14, 16))
        image = spell.floats("image", batch, 3, side * patch, side * patch)
        conv = block.layer("patches", f"nn.Conv2d(3, {width}, {patch}, stride={patch})")
        x, length = block.let("h", f"{conv}({image}).flatten(2).transpose(1, 2)"), side * side
        if block.choose("", "class_token"):
            token = f"{spell.weight('token', 1, 1, width)}.expand({batch}, -1, -1)"
            x, length = block.let("h", f"torch.cat([{token}, {x}], dim=1)"), length + 1
        self.shape = batch, length, width
        block.holds(*self.shape, taps=3 * patch * patch)
        return spell.dropped(spell.either(x, "+", spell.weight("positions", 1, length, width)))

    def _gated(self, packed: str, width: int) -> str:
        gate, up = self.spell.rng.sample(self.spell.halves(packed, width, self.block.chance(0.1)), 2)
        return self.spell.either(self.spell.activation(gate), "*", up)

    def norm(self, x: str) -> str:
        return self.spell.norm(x, self.shape)

    def linear(self, x: str) -> str:
        return self.spell.dropped(self.spell.linear(x, self.shape, self.shape[-1], self.block.chance(0.7)))

    def activation(self, x: str) -> str:
        return self.spell.activation(self.spell.either(x, "+", self.spell.weight("bias", self.shape[-1])))

    def added(self, x: str) -> str:
        return self.spell.either(self.spell.dropped(x), "+", self.spell.floats("residual", *self.shape))

    def modulated(self, x: str) -> str:
        spell, (batch, _, width) = self.spell, self.shape
        x = self.norm(x) if self.block.chance(0.6) else x
        scale, shift = (f"{spell.floats(name, batch, width)}.unsqueeze(1)" for name in ("scale", "shift"))
        return spell.either(spell.either(x, "*", spell.either("1", "+", scale)), "+", shift)

    def mlp(self, x: str) -> str:
        spell, (*outer, width), bias = self.spell, self.shape, self.block.chance(0.5)
        hidden, gating = width * spell.rng.choice((1, 2, 2, 3, 4, 4)), self.block.choose("", "gated", "packed_gate")
        if gating == "packed_gate":
            inner = self._gated(spell.linear(x, self.shape, 2 * hidden, bias), hidden)
        else:
            inner = spell.activation(spell.linear(x, self.shape, hidden, bias))
            inner = spell.either(inner, "*", spell.linear(x, self.shape, hidden, bias)) if gating else inner
        return spell.dropped(spell.linear(spell.dropped(inner), (*outer, hidden), width, bias))

    def attention(self, x: str) -> str:
        spell, block, (batch, length, width) = self.spell, self.block, self.shape
        if block.choose(*[""] * 6, "multihead"):
            block.holds(batch, self.heads, length, length, taps=2 * width // self.heads)
            need(3 * width * width <= 2 * ELEMENTS[block.size][1])
            layer = block.layer("attention", f"nn.MultiheadAttention({width}, {self.heads}, batch_first=True)")
            return block.let("h", f"{layer}({x}, {x}, {x}, need_weights=False)[0]")
        head_dim, bias, sharing = width // self.heads, block.chance(0.5), 2 if block.choose("", "", "grouped") else 1
        widths, normed = (width, width // sharing, width // sharing), block.choose("", "", "", "", "head_norm")
        packed = []
        if block.choose("", "", "packed"):
            packed = block.several("qkv", f"{spell.linear(x, self.shape, sum(widths), bias, True)}.split({widths}, -1)")
        parts: Outputs = {}
        for place, each in enumerate(widths):
            value, count = packed[place] if packed else spell.linear(x, self.shape, each, bias, True), each // head_dim
            value = block.let(
                "h", f"{value}.{spell.view}({batch}, {length}, {spell.rng.choice((-1, count))}, {head_dim})"
            )
            value = spell.norm(value, (batch, length, count, head_dim)) if normed and place < 2 else value
            parts[block.let("heads", f"{value}.transpose(1, 2)")] = (batch, count, length, head_dim)
        q, k, v = parts
        q, k = spell.rotated({q: parts[q], k: parts[k]}, True) if block.chance(0.4) else (q, k)
        mixed = spell.attend(q, k, v, (batch, self.heads, length, head_dim), sharing, length)
        merge = spell.rng.choice((f".reshape({batch}, {length}, -1)", f".contiguous().view{self.shape}", ".flatten(2)"))
        return spell.dropped(spell.linear(block.let("h", f"{mixed}.transpose(1, 2){merge}"), self.shape, width, bias))

    def residual(self, x: str, part: Callable[[str], str]) -> str:
        spell, where = self.spell, self.block.choose("pre_norm", "pre_norm", "post_norm", "bare")
        y = part(self.norm(x) if where == "pre_norm" else x)
        if self.block.choose("", "", "", "layer_scale"):
            y = spell.either(y, "*", spell.weight("scale", self.shape[-1], around=1))
        y = spell.either(x, "+", y)
        return self.norm(y) if where == "post_norm" else y

    def end(self, x: str) -> Outputs:
        spell, block, (batch, length, width) = self.spell, self.block, self.shape
        match block.choose(*[""] * 12, "pooler", "mean_pool", "masked_pool"):
            case "pooler":
                first = block.let("first", f"{x}[:, {spell.rng.choice((0, 0, -1))}]")
                return {f"torch.tanh({spell.linear(first, (batch, width), width)})": (batch, width)}
            case "mean_pool":
                return {spell.norm(block.let("pooled", f"{x}.mean(1)"), (batch, width)): (batch, width)}
            case "masked_pool":
                seen = block.given("seen", f"torch.arange({length}) < torch.randint(1, {length + 1}, ({batch}, 1))")
                mask = block.let("mask", f"{seen}.unsqueeze(-1).to({x}.dtype)")
                return {f"({x} * {mask}).sum(1) / {mask}.sum(1).clamp(min=1e-09)": (batch, width)}
        return {x: self.shape}
