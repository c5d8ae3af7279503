"""The `transformer` family: attention, feed-forward layers, norms, embeddings and heads, alone or as a layer."""

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.shape_rules import need
from kernelloop.tasks.synthesis.shapes import ELEMENTS

TOKENS = ("batch", "length", "width")


def transformer(block: BlockDraft) -> None:
    model = _Transformer(block)
    part = block.choose("scores", "scores", "attention", "mlp", "mlp", "add_norm", "layer", "embedding", "head")
    shape = model.batch, model.length, model.width
    if part == "scores":
        kv_heads = model.kv_heads()
        q = block.floats("q", "batch", "heads", "length", "head_dim")
        k, v = (block.floats(name, "batch", kv_heads, "length", "head_dim") for name in "kv")
        block.returns({model.attend(q, k, v): (model.batch, model.heads, model.length, model.head_dim)})
        return
    x = model.embedding() if part == "embedding" else block.floats("x", *TOKENS)
    if part == "head":
        model.head(model.norm(x) if block.chance(0.5) else x)
    elif part == "embedding":
        block.returns({model.norm(x): shape})
    elif part == "add_norm":
        total = block.let("h", f"{x} + {block.floats('residual', *TOKENS)}")
        block.returns(dict.fromkeys([model.norm(total), *([total] if block.choose("", "both") else [])], shape))
    else:
        where = block.choose("pre_norm", "pre_norm", "post_norm", *(() if part == "layer" else ("bare", "bare")))
        for name, sublayer in {"attention": model.attention, "mlp": model.mlp}.items():
            if part in (name, "layer"):
                out = sublayer(model.norm(x) if where == "pre_norm" else x)
                x = out if where == "bare" else block.let("h", f"{x} + {out}")
                x = model.norm(x) if where == "post_norm" else x
        block.returns({x: shape})


class _Transformer:
    """One draw of sizes. Each method writes a part into the block, and returns the name of its result."""

    def __init__(self, block: BlockDraft) -> None:
        self.block = block
        self.batch = block.sized("batch", block.by_size((1, 2, 3), (1, 1, 2, 4, 8, 16, 32, 64, 128)))
        lengths = (1, 16, 77, 128, 197, 256, 512, 1000, 1024, 2048, 4096, 8192)
        self.length = block.sized("length", block.by_size((5, 8, 12, 16, 19, 32), lengths))
        self.heads = block.by_size((2, 2, 4), (4, 6, 8, 12, 16, 32))
        self.head_dim = block.by_size((8, 16), (32, 64, 64, 80, 128))
        self.width = block.sized("width", self.heads * self.head_dim)
        self._sharing = 0
        block.holds(self.batch, self.length, self.width)

    def kv_heads(self) -> str:
        """Draws how many query heads share one of the keys', and names the sizes that attention needs."""
        block = self.block
        need(self.length > 1)
        block.sized("heads", self.heads)
        block.sized("head_dim", self.head_dim)
        self._sharing = 2 if block.choose("", "", "grouped") else 1
        block.sized(name := "kv_heads" if self._sharing > 1 else "heads", self.heads // self._sharing)
        return name

    def linear(self, name: str, value: str, sizes: str, before: int, after: int, bias: bool) -> str:
        need(before * after <= 2 * ELEMENTS[self.block.size][1])
        self.block.holds(self.batch, self.length, after, taps=before)
        made = f"nn.Linear({sizes}{'' if bias else ', bias=False'})"
        return f"{self.block.layer(name, made)}({value})"

    def norm(self, x: str) -> str:
        block, width = self.block, self.block.argument("width")
        if (kind := block.choose("layer_norm", "layer_norm", "rms_norm", "rms_scale")) != "rms_scale":
            made = f"nn.LayerNorm({width})" if kind == "layer_norm" else f"nn.RMSNorm({width}, eps=1e-06)"
            return block.let("normed", f"{block.layer('norm', made)}({x})")
        weight, narrow = block.layer("gain", f"nn.Parameter(torch.ones({width}))"), block.form.dtype != "float32"
        wide = block.let("wide", f"{x}.float()") if narrow else x
        unit = block.let("unit", f"{wide} * torch.rsqrt({wide}.pow(2).mean(-1, keepdim=True) + 1e-06)")
        return block.let("normed", f"{weight} * {unit}.to({x}.dtype)" if narrow else f"{weight} * {unit}")

    def mlp(self, x: str) -> str:
        block, bias = self.block, bool(self.block.choose("", "bias"))
        hidden = block.sized("hidden", self.width * block.rng.choice((4, 6, 7, 8, 8)) // 2)
        sizes = f"{block.argument('width')}, {block.argument('hidden')}"
        gating = block.choose("ungated", "gated", "packed_gate")
        if gating == "packed_gate":
            packed = self.linear("gate_up", x, "width, 2 * hidden", self.width, 2 * hidden, bias)
            gate, up = block.several(("gate", "up"), f"{packed}.chunk(2, dim=-1)")
        else:
            gate = self.linear("gate" if gating == "gated" else "up", x, sizes, self.width, hidden, bias)
            up = self.linear("up", x, sizes, self.width, hidden, bias) if gating == "gated" else ""
        active = block.activated(gate, "gelu", "gelu_tanh", "swish", "swish", "relu", "squared_relu")
        inner = block.let("inner", f"{active} * {up}" if up else active)
        return block.let("out", self.linear("down", inner, "hidden, width", hidden, self.width, bias))

    def attention(self, x: str) -> str:
        block, kv_heads = self.block, self.kv_heads()
        width, head_dim, kv = (
            block.argument("width"),
            block.argument("head_dim", kept=True),
            self.width // self._sharing,
        )
        batch, length, _ = block.several(("b", "n", "_"), f"{x}.shape")
        if self._sharing == 1 and block.choose("", "packed"):
            packed = self.linear("qkv", x, f"{width}, 3 * {width}", self.width, 3 * self.width, block.chance(0.5))
            heads = f"{packed}.view({batch}, {length}, 3, -1, {head_dim}).permute(2, 0, 3, 1, 4)"
            q, k, v = block.several("qkv", heads)
        else:  # The keys' bias would have no gradient.
            shared = f"{width}, {block.argument(kv_heads)} * head_dim"
            sizes = {"q": (f"{width}, {width}", self.width), "k": (shared, kv), "v": (shared, kv)}
            by_head = f".view({batch}, {length}, -1, {head_dim}).transpose(1, 2)"
            q, k, v = (
                block.let(name, self.linear(f"{name}_proj", x, text, self.width, after, bias=False) + by_head)
                for name, (text, after) in sizes.items()
            )
        merged = f"{self.attend(q, k, v)}.transpose(1, 2).reshape({batch}, {length}, -1)"
        return block.let("out", self.linear("out_proj", merged, f"{width}, {width}", self.width, self.width, True))

    def attend(self, q: str, k: str, v: str) -> str:
        block = self.block
        block.holds(self.batch, self.heads, self.length, self.length, taps=2 * self.head_dim)
        if block.choose("", "", "rotary"):
            q, k = self._rotated(q, k)
        if self._sharing > 1:
            k, v = (block.let(name, f"{value}.repeat_interleave(2, dim=1)") for name, value in (("k", k), ("v", v)))
        mask = block.choose("", "causal", "causal", "window", "padded")
        change = block.choose("library", "library", "written_out", "written_out", "soft_cap", "distance_bias")
        if change == "library" and mask in ("", "causal"):
            causal = ", is_causal=True" if mask else ""
            return block.let("mixed", f"F.scaled_dot_product_attention({q}, {k}, {v}{causal})")
        if mask == "causal" and change == "written_out" and (triangle := block.choose("", "triu", "tril")):
            scores = block.let("scores", f"{q} @ {k}.transpose(-2, -1) * {q}.size(-1) ** -0.5")
            ones = f"torch.ones({q}.size(2), {q}.size(2), dtype=torch.bool, device={q}.device)"
            future = block.let("future", f"{ones}.triu(1)" if triangle == "triu" else f"~{ones}.tril()")
            return block.let("mixed", f"{scores}.masked_fill({future}, float('-inf')).softmax(dim=-1) @ {v}")
        places = distance = ""
        if mask or change == "distance_bias":
            places = block.let("places", f"torch.arange({q}.size(2), device={q}.device)")
        if mask in ("causal", "window") or change == "distance_bias":
            distance = block.let("distance", f"{places}[:, None] - {places}")
        visible = mask and block.let("visible", self._visible(mask, places, distance))
        if change == "library":
            return block.let("mixed", f"F.scaled_dot_product_attention({q}, {k}, {v}, attn_mask={visible})")
        scores = block.let("scores", f"{q} @ {k}.transpose(-2, -1) * {q}.size(-1) ** -0.5")
        if change == "soft_cap":
            cap = block.rng.choice((5.0, 30.0, 50.0))
            scores = block.let("scores", f"{cap} * torch.tanh({scores} / {cap})")
        if change == "distance_bias":
            slopes = block.layer("slopes", f"nn.Parameter(0.1 * torch.rand({block.argument('heads')}, 1, 1) + 0.01)")
            scores = block.let("scores", f"{scores} - {slopes} * {distance}.abs()")
        masked = f"{scores}.masked_fill(~{visible}, float('-inf'))" if mask else scores
        return block.let("mixed", f"{masked}.softmax(dim=-1) @ {v}")

    def _visible(self, mask: str, places: str, distance: str) -> str:
        if mask == "padded":
            return (
                f"{places} < {self.block.given('lengths', 'torch.randint(2, length + 1, (batch,))')}.view(-1, 1, 1, 1)"
            )
        window = max(self.length // self.block.rng.choice((2, 4, 8)), 2)
        return f"{distance} >= 0" if mask == "causal" else f"({distance} >= 0) & ({distance} < {window})"

    def _rotated(self, q: str, k: str) -> list[str]:
        block, rotated = self.block, []
        angles = block.floats("angles", "length", "head_dim // 2")
        cos, sin = block.several(("cos", "sin"), f"{angles}.cos(), {angles}.sin()")
        for name, value in ("q", q), ("k", k):
            a, b = block.several((f"{name}_low", f"{name}_high"), f"{value}.chunk(2, dim=-1)")
            rotated.append(
                block.let(name, f"torch.cat([{a} * {cos} - {b} * {sin}, {a} * {sin} + {b} * {cos}], dim=-1)")
            )
        return rotated

    def _vocabulary(self) -> int:
        vocabulary = self.block.sized("vocabulary", self.block.by_size((50, 64, 100), (1000, 4096, 32000, 50257)))
        need(vocabulary * self.width <= 2 * ELEMENTS[self.block.size][1])
        self.block.argument("vocabulary")
        return vocabulary

    def embedding(self) -> str:
        block, width = self.block, self.block.argument("width")
        self._vocabulary()
        tokens = block.given("tokens", "torch.randint(0, vocabulary, (batch, length))")
        x = f"{block.layer('embed', f'nn.Embedding(vocabulary, {width})')}({tokens})"
        if block.choose("", "positions", "positions"):
            table = block.layer("positions", f"nn.Embedding({block.argument('length')}, {width})")
            x += f" + {table}(torch.arange({tokens}.size(1), device={tokens}.device))"
        return block.let("h", x)

    def head(self, x: str) -> None:
        block, vocabulary = self.block, self._vocabulary()
        sizes = f"{block.argument('width')}, vocabulary"
        logits = block.let("logits", self.linear("head", x, sizes, self.width, vocabulary, bias=False))
        if block.choose("", "", "temperature"):
            logits = block.let("logits", f"{logits} / {block.rng.choice((0.6, 0.7, 1.5))}")
        kind, drawn = block.choose("loss", "padded_loss", "log_probs"), "torch.randint(0, vocabulary, (batch, length))"
        if kind == "padded_loss":
            need(self.length > 4)
            drawn += ".masked_fill(torch.arange(length) % 4 == 3, -100)"
        labels = block.given("labels", drawn)
        if kind == "log_probs":
            picked = block.let("picked", f"{logits}.log_softmax(dim=-1).gather(-1, {labels}.unsqueeze(-1)).squeeze(-1)")
            block.returns({picked: (self.batch, self.length)})
        else:
            block.returns({f"F.cross_entropy({logits}.flatten(0, 1), {labels}.flatten())": ()})
