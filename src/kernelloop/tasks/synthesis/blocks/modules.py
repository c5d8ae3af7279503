"""The `module` family: the small modules that real models are made of, as libraries and people write them."""

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.blocks.spelling import Outputs, Spelling
from kernelloop.tasks.synthesis.blocks.tokens import layers, token_sizes
from kernelloop.tasks.synthesis.types import Shape


def module(block: BlockDraft) -> None:
    kinds = {"layers": layers, "heads": _heads, "loss": _loss, "image": _image}
    block.returns(kinds[block.choose(*["layers"] * 5, "heads", *kinds)](Spelling(block)))
    if block.chance(0.5):  # A graph numbers its weights as the constructor made them.
        block.shuffle_layers()


def _heads(spell: Spelling) -> Outputs:
    """Rotary positions or attention, on queries and keys that are given."""
    block, (batch, heads, length, width) = spell.block, token_sizes(spell.block)
    sharing, kind = block.rng.choice((1, 1, 2, heads)), block.choose("rotary", "attend", "attend")
    keys = length if kind == "rotary" or block.chance(0.75) else block.by_size((5, 12, 32), (77, 512, 4096))
    shapes = (batch, heads, length, width), (batch, heads // sharing, keys, width)
    if kind == "attend":
        q, k, v = (spell.floats(name, *shapes[name != "q"]) for name in "qkv")
        return {spell.attend(q, k, v, shapes[0], sharing, keys): shapes[0]}
    heads_first = block.chance(0.7)
    given: Outputs = {}
    for name, (_, count, *_) in zip("qk"[: block.rng.choice((1, 2, 2))], shapes, strict=False):
        shape = (batch, count, length, width) if heads_first else (batch, length, count, width)
        given[spell.floats(name, *shape)] = shape
    return dict(zip(spell.rotated(given, heads_first), given.values(), strict=True))


def _loss(spell: Spelling) -> Outputs:
    block, rng = spell.block, spell.rng
    batch, length = block.by_size((2, 4), (1, 2, 4, 8)), block.by_size((4, 8, 9, 16), (64, 128, 512, 1024))
    rows, classes = batch * length, block.by_size((10, 32, 50, 64, 100), (100, 1000, 4096, 32000, 50257))
    kind = block.choose("cross_entropy", "cross_entropy", "next_token", "picked", "distilled", "binary", "pairs")
    x = spell.floats("logits", *((batch, length) if kind == "next_token" else (rows,)), classes)
    x = block.let("wide", f"{x}.float()") if spell.narrow else x
    x = block.let("logits", f"{x} / {rng.choice((0.07, 0.7, 2.0))}") if block.choose("", "", "", "temperature") else x
    if kind in ("distilled", "binary", "pairs"):
        other = spell.floats("target", rows, classes) + (".float()" if spell.narrow else "")
        each = block.let("each", _against(spell, kind, x, other))
    else:
        drawn = f"torch.randint(0, {classes}, {(batch, length) if kind == 'next_token' else (rows,)})"
        padded = kind != "picked" and block.choose("", "padded")
        labels = block.given("labels", drawn + (".index_fill(-1, torch.tensor([2]), -100)" if padded else ""))
        if kind != "picked":
            if kind == "next_token":
                x, labels = f"{x}[:, :-1].reshape(-1, {classes})", f"{labels}[:, 1:].reshape(-1)"
            more = f", label_smoothing={rng.choice((0.05, 0.1, 0.2))}" if block.choose("", "smoothed") else ""
            more += ", reduction='sum'" if block.choose("", "", "", "summed") else ""
            return {f"F.cross_entropy({x}, {labels}{more})": ()}
        each = block.let("each", f"-{x}.log_softmax(-1).gather(-1, {labels}.unsqueeze(-1)).squeeze(-1)")
        further = {
            "focal": f"(1 - torch.exp(-{each})) ** 2 * {each}",
            "z_loss": f"{each} + 0.0001 * {x}.logsumexp(-1).pow(2)",
            "own_smoothing": f"0.9 * {each} - 0.1 * {x}.log_softmax(-1).mean(-1)",
        }
        each = block.let("each", further[word]) if (word := block.choose("", *further)) else each
    folded = block.choose("mean", "mean", "sum", "")
    return {f"{each}.{folded}()": ()} if folded else {each: (rows,)}


def _against(spell: Spelling, kind: str, x: str, y: str) -> str:
    """A loss for each row."""
    ways = {
        "distilled": {
            "kl": f"F.kl_div({x}.log_softmax(-1), {y}.softmax(-1), reduction='none').sum(-1)",
            "own_kl": f"({y}.softmax(-1) * ({y}.log_softmax(-1) - {x}.log_softmax(-1))).sum(-1)",
            "soft_labels": f"-({y}.softmax(-1) * {x}.log_softmax(-1)).sum(-1)",
        },
        "binary": {
            "bce": f"F.binary_cross_entropy_with_logits({x}, {y}.sigmoid(), reduction='none').mean(-1)",
            "dice": f"1 - 2 * ({x}.sigmoid() * {y}.sigmoid()).sum(-1) / ({x}.sigmoid() + {y}.sigmoid()).sum(-1)",
        },
        "pairs": {
            "cosine": f"F.cosine_similarity({x}, {y}, dim=-1)",
            "preference": f"-F.logsigmoid(0.1 * ({x} - {y}).sum(-1))",
            "distance": f"({x} - {y}).pow(2).sum(-1).sqrt()",
        },
    }[kind]
    return ways[spell.block.choose(*ways)]


def _image(spell: Spelling) -> Outputs:
    """One to three parts in a row, on a batch of images."""
    block, rng = spell.block, spell.rng
    batch, width = block.by_size((1, 2, 2), (1, 8, 16, 32, 64)), block.by_size((8, 16, 32), (32, 64, 96, 128, 256, 512))
    side = block.by_size((4, 6, 8, 8), (7, 14, 16, 28, 32, 56, 64, 128))
    x = first = spell.floats("x", batch, width, side, side)
    start: Shape = (batch, width, side, side)
    shape = start
    for _ in range(rng.choice((1, 2, 2, 3))):
        match block.choose("conv", "conv", "channel_norm", "group_norm", "excite", "upsample", "activation", "prelu"):
            case "conv":
                size, groups = rng.choice((1, 3, 3, 7)), rng.choice((1, 1, width))
                block.holds(*shape, taps=width // groups * size * size)
                made = f"nn.Conv2d({width}, {width}, {size}, padding={size // 2}, groups={groups})"
                x = block.let("h", f"{block.layer('conv', made)}({x})")
            case "channel_norm":
                x = spell.norm(x, shape, axis=1)
            case "group_norm":
                norm = block.layer("norm", f"nn.GroupNorm({rng.choice((2, 4, 8))}, {width}, eps={spell.eps})")
                x = spell.activation(block.let("h", f"{norm}({x})"))
            case "excite":
                mean = rng.choice((f"{x}.mean((2, 3))", f"F.adaptive_avg_pool2d({x}, 1).flatten(1)"))
                low = spell.linear(block.let("mean", mean), (batch, width), width // 4, plain=True)
                high = spell.linear(spell.activation(low), (batch, width // 4), width, plain=True)
                spread = rng.choice(("[:, :, None, None]", f".{spell.view}({batch}, {width}, 1, 1)"))
                x = spell.either(x, "*", block.let("gate", f"torch.sigmoid({high}){spread}"))
            case "upsample":
                x, shape = block.let("h", f"F.interpolate({x}, scale_factor=2.0)"), (batch, width, *[2 * shape[2]] * 2)
                block.holds(*shape)
            case "prelu":
                x = block.let("h", f"{block.layer('prelu', f'nn.PReLU({rng.choice((1, width))})')}({x})")
            case _:
                x = spell.activation(x)
    return {spell.either(first, "+", x) if shape == start and block.choose("", "", "residual") else x: shape}
