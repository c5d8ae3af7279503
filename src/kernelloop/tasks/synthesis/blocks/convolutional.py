"""The `conv_block` family: the blocks that convolutional networks are stacked from."""

from typing import NamedTuple

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.shape_rules import need

SIDES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
TINY_SIDES = {1: (16, 30, 64), 2: (6, 8, 10, 12), 3: (4, 6)}
REAL_SIDES = {
    1: (256, 1000, 4096, 16384, 65536),
    2: (8, 14, 28, 32, 56, 64, 112, 128, 224, 256),
    3: (8, 16, 24, 32, 64),
}
ACTIVATIONS = ("relu", "relu", "relu", "swish", "gelu", "relu6", "hardswish", "leaky_relu", "mish")


class Image(NamedTuple):
    """An expression, with its channels and the length of its sides."""

    text: str
    channels: int
    side: int


def conv_block(block: BlockDraft) -> None:
    net = ConvNet(block)
    parts = {
        "plain": net.plain,
        "residual": net.residual,
        "inverted": net.inverted,
        "parallel": net.parallel,
        "dense": net.dense,
        "down_up": net.down_up,
        "channel_mlp": net.channel_mlp,
    }
    x = parts[block.choose("plain", "plain", "residual", *parts)](net.image)
    rank = net.rank
    match block.choose("", "", "", "max_pool", "avg_pool", "classifier"):
        case "":
            block.returns({x.text: (net.batch, x.channels, *[x.side] * rank)})
        case "classifier":
            classes = block.rng.choice((10, 16, 100))
            head = block.layer("head", f"nn.Linear({x.channels}, {classes})")
            block.returns({f"{head}({x.text}.mean(dim={tuple(range(2, 2 + rank))}))": (net.batch, classes)})
        case pool:
            need(x.side > 1 and (pool != "avg_pool" or rank < 3 or block.form.dtype == "float32"))
            block.returns({f"F.{pool}{rank}d({x.text}, 2)": (net.batch, x.channels, *[x.side // 2] * rank)})


class ConvNet:
    """One draw of sizes, with one kind of norm and one activation. Each part takes an image and gives one."""

    def __init__(self, block: BlockDraft) -> None:
        self.block = block
        self._draw()
        block.holds(self.batch, self.image.channels, self.image.side**self.rank)

    def _draw(self) -> None:
        block, self.rank = self.block, self.block.rng.choice((1, 2, 2, 2, 2, 3))
        self.batch = block.sized("batch", block.by_size((1, 2, 3), (1, 4, 8, 16, 32, 64, 128)))
        channels = block.sized("channels", block.by_size((3, 4, 8), (3, 4, 8, 16, 24, 32, 64, 128, 256, 512)))
        side = block.by_size(TINY_SIDES[self.rank], REAL_SIDES[self.rank])
        for name in SIDES[self.rank]:
            block.sized(name, side)
        self.image = Image(block.floats("x", "batch", "channels", *SIDES[self.rank]), channels, side)
        self._norm = block.choose("", "batch_norm", "batch_norm", "group_norm")
        self._activation = block.activated("{}", *ACTIVATIONS)

    def _width(self) -> int:
        return self.block.by_size((4, 8, 12, 16), (16, 32, 48, 64, 96, 128, 256, 512))

    def _count(self, channels: int) -> str:
        return self.block.argument("channels") if channels == self.image.channels else str(channels)

    def _let(self, name: str, image: Image, activate: bool = False) -> Image:
        text = self._activation.format(image.text) if activate else image.text
        return image._replace(text=self.block.let(name, text))

    def _conv(self, x: Image, out: int, size: int, stride: int = 1, groups: int = 1, normed: bool = True) -> Image:
        """Padded to keep the sides, and followed by the norm."""
        block, side, norm = self.block, (x.side - 1) // stride + 1, self._norm if normed else ""
        block.holds(self.batch, out, side**self.rank, taps=x.channels // groups * size**self.rank)
        settings = {"stride": (stride, 1), "padding": (size // 2, 0), "groups": (groups, 1), "bias": (not norm, True)}
        more = "".join(f", {key}={value}" for key, (value, default) in settings.items() if value != default)
        made = f"nn.Conv{self.rank}d({self._count(x.channels)}, {self._count(out)}, {size}{more})"
        text = f"{block.layer('conv', made)}({x.text})"
        if norm == "batch_norm":
            text = f"{block.layer('bn', f'nn.BatchNorm{self.rank}d({self._count(out)})')}({text})"
        elif norm:
            count = next(count for count in (8, 4, 2, 1) if out % count == 0 and out >= 2 * count)
            text = f"{block.layer('norm', f'nn.GroupNorm({count}, {self._count(out)})')}({text})"
        return Image(text, out, side)

    def _stride(self) -> int:
        return 2 if self.block.choose("", "", "strided") else 1

    def plain(self, x: Image) -> Image:
        x = self._let("h", self._conv(x, self._width(), self.block.rng.choice((3, 3, 5)), self._stride()), True)
        return self._let("h", self._conv(x, self._width(), 3), True) if self.block.choose("", "twice") else x

    def residual(self, x: Image) -> Image:
        stride, out = self._stride(), self._width() if self.block.choose("", "widened") else x.channels
        if self.block.choose("", "bottleneck"):
            h = self._let("h", self._conv(x, max(out // 4, 4), 1), True)
            h = self._conv(self._let("h", self._conv(h, h.channels, 3, stride), True), out, 1)
        else:
            h = self._conv(self._let("h", self._conv(x, out, 3, stride), True), out, 3)
        h = self._excited(self._let("h", h))
        skip = x if (stride, out) == (1, x.channels) else self._let("skip", self._conv(x, out, 1, stride))
        return self._let("out", h._replace(text=f"{h.text} + {skip.text}"), True)

    def inverted(self, x: Image) -> Image:
        wide, stride = x.channels * self.block.rng.choice((2, 4, 6)), self._stride()
        h = self._let("h", self._conv(x, wide, 1), True)
        h = self._excited(self._let("h", self._conv(h, wide, self.block.rng.choice((3, 5)), stride, wide), True))
        h = self._conv(h, x.channels, 1)
        return self._let("out", h._replace(text=f"{x.text} + {h.text}") if stride == 1 else h)

    def _excited(self, x: Image) -> Image:
        """Now and then, each channel is scaled by a gate that is computed from all channels' means."""
        if not self.block.choose("", "", "excited"):
            return x
        block, narrow = self.block, max(x.channels // 4, 4)
        mean = block.let("mean", f"F.adaptive_avg_pool{self.rank}d({x.text}, 1)")
        down = block.layer("squeeze", f"nn.Conv{self.rank}d({self._count(x.channels)}, {narrow}, 1)")
        up = block.layer("excite", f"nn.Conv{self.rank}d({narrow}, {self._count(x.channels)}, 1)")
        return self._let("h", x._replace(text=f"{x.text} * torch.sigmoid({up}(F.silu({down}({mean}))))"))

    def parallel(self, x: Image) -> Image:
        paths = [self._let("path", self._conv(x, self._width(), size), True) for size in (1, 3)]
        if self.block.choose("", "pooled_path"):
            pooled = x._replace(text=f"F.max_pool{self.rank}d({x.text}, 3, stride=1, padding=1)")
            paths.append(self._let("path", self._conv(pooled, self._width(), 1), True))
        return self._concatenated(paths)

    def dense(self, x: Image) -> Image:
        for _ in range(2 if self.block.choose("", "twice") else 1):
            x = self._concatenated([x, self._let("grown", self._conv(x, self._width(), 3), True)])
        return x

    def _concatenated(self, parts: list[Image]) -> Image:
        channels, side = sum(part.channels for part in parts), parts[0].side
        self.block.holds(self.batch, channels, side**self.rank)
        return self._let(
            "joined", Image(f"torch.cat([{', '.join(part.text for part in parts)}], dim=1)", channels, side)
        )

    def down_up(self, x: Image) -> Image:
        h, out = self._let("low", self._conv(x, self._width(), 3, stride=2), True), self._width()
        made = f"nn.ConvTranspose{self.rank}d({self._count(h.channels)}, {self._count(out)}, 2, stride=2)"
        up = self._let("up", Image(f"{self.block.layer('upsample', made)}({h.text})", out, x.side))
        return self._let("out", self._conv(self._concatenated([x, up]), self._width(), 3), True)

    def channel_mlp(self, x: Image) -> Image:
        """A depthwise convolution, and then a norm and two linear layers over the channels of each pixel."""
        need(x.channels >= 8 and not self._norm)
        block, channels, last = self.block, self._count(x.channels), self.rank + 1
        mixed = self._conv(x, x.channels, block.rng.choice((3, 7)), groups=x.channels, normed=False)
        block.holds(self.batch, 4 * x.channels, x.side**self.rank, taps=2 * x.channels)
        h = block.let("h", f"{mixed.text}.permute{(0, *range(2, last + 1), 1)}")
        norm, up = block.layer("norm", f"nn.LayerNorm({channels})"), f"nn.Linear({channels}, 4 * {channels})"
        h = self._let("h", x._replace(text=f"{block.layer('up', up)}({norm}({h}))"), True).text
        down = block.layer("down", f"nn.Linear(4 * {channels}, {channels})")
        return self._let("out", x._replace(text=f"{x.text} + {down}({h}).permute{(0, last, *range(1, last))}"))
