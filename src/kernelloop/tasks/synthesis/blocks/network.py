"""The `network` family: a few stages of an image classifier in a row, at the widths and sides of real ones."""

from kernelloop.tasks.synthesis.blocks.block import BlockDraft
from kernelloop.tasks.synthesis.blocks.convolutional import ConvNet, Image
from kernelloop.tasks.synthesis.shape_rules import need

SIDES = (7, 7, 8, 13, 14, 14, 15, 16, 27, 28, 28, 32, 56, 56, 64, 112, 126, 224, 256)
ACTIVATIONS = ("F.relu({})",) * 5 + ("F.hardtanh({}, 0.0, 6.0)", "F.relu6({})", "F.silu({})")


def network(block: BlockDraft) -> None:
    net = _Stages(block)
    stages = {
        "plain": net.plain,
        "residual": net.residual,
        "inverted": net.inverted,
        "parallel": net.parallel,
        "growing": net.growing,
        "shuffled": net.shuffled,
        "separable": net.separable,
        "pooled": net.pooled,
    }
    x = net.stem(net.image) if net.image.channels == 3 else net.image
    for _ in range(block.rng.choice((1, 1, 2, 2, 3))):
        x = stages[block.choose("residual", "inverted", *stages)](x)
    if not block.choose("", "", "", "classifier"):
        block.returns({x.text: (net.batch, x.channels, x.side, x.side)})
        return
    classes = block.by_size((10,), (10, 100, 1000))
    pooled = block.let("pooled", f"F.adaptive_avg_pool2d({x.text}, (1, 1)).flatten(1)")
    block.returns({f"{block.layer('head', f'nn.Linear({x.channels}, {classes})')}({pooled})": (net.batch, classes)})


class _Stages(ConvNet):
    """The parts of a `conv_block` and some more. Smaller images have more channels, in any multiple of 8."""

    def _draw(self) -> None:
        block, rng, self.rank = self.block, self.block.rng, 2
        self.batch = block.by_size((1, 2), (1, 2, 8, 10, 16, 32, 64, 128, 256))
        side = block.by_size((6, 8, 12), SIDES)
        self._most = 16 if block.size == "tiny" else min(max(24_000 // side, 192), 2048)
        channels = block.sized("channels", 3 if side > 100 and block.chance(0.4) else self._width())
        self.image = Image(block.floats("x", *map(str, (self.batch, channels, side, side))), channels, side)
        self._norm, self._activation = block.choose("", "batch_norm", "batch_norm"), rng.choice(ACTIVATIONS)
        block.words.append(self._activation.partition("(")[0].removeprefix("F."))

    def _width(self) -> int:
        width = self._most / 16 ** self.block.rng.random()
        step = self.block.rng.choice((8, 16, 32, 64, 1 << int(width).bit_length()))
        return max(round(width / step) * step, 8) if self.block.size != "tiny" else 4 * max(round(width / 4), 1)

    def stem(self, x: Image) -> Image:
        size, stride = self.block.rng.choice(((3, 1), (3, 2), (7, 2), (5, 2), (9, 4), (11, 4)))
        return self._let("h", self._conv(x, self._width(), size, stride), True)

    def pooled(self, x: Image) -> Image:
        size, padding = self.block.rng.choice(((2, 0), (2, 0), (3, 0), (3, 1)))
        need(x.side > size)
        call = f"F.{self.block.choose('max', 'max', 'avg')}_pool2d({x.text}, {size}, 2, {padding})"
        return self._let("h", Image(call, x.channels, (x.side + 2 * padding - size) // 2 + 1))

    def separable(self, x: Image) -> Image:
        mixed = self._let("h", self._conv(x, x.channels, 3, self._stride(), x.channels), True)
        return self._let("h", self._conv(mixed, self._width(), 1), True)

    def growing(self, x: Image) -> Image:
        """Each layer reads all the earlier ones, and has its norm and its activation before its convolution."""
        block, parts, growth = self.block, [x], self.block.by_size((4,), (12, 16, 32, 32, 48))
        dropped = block.choose("", "dropout")
        for _ in range(int(block.choose("1", "2", "2", "3", "5"))):
            norm = block.layer("bn", f"nn.BatchNorm2d({self._count(x.channels)})")
            active = self._let("h", x._replace(text=f"{norm}({x.text})"), True)
            new = self._conv(active, growth, 3, normed=False)
            parts.append(self._let("new", new._replace(text=f"F.dropout({new.text}, 0.0, False)") if dropped else new))
            x = self._concatenated(parts)
        return x

    def shuffled(self, x: Image) -> Image:
        """Grouped convolutions, between which the groups trade channels."""
        groups = self.block.rng.choice((2, 3, 4))
        need(x.channels % groups == 0)
        narrow = groups * max(x.channels // groups // self.block.rng.choice((1, 2, 4)), 2)
        h = self._let("h", self._conv(x, narrow, 1, groups=groups), True)
        h = self._let("h", self._conv(h, narrow, 3, groups=narrow))
        split, whole = (self.batch, groups, narrow // groups, x.side, x.side), (self.batch, -1, x.side, x.side)
        h = self._let("h", h._replace(text=f"{h.text}.view{split}.transpose(1, 2).contiguous().view{whole}"))
        h = self._let("h", self._conv(h, x.channels, 1, groups=groups), True)
        return self._let("out", h._replace(text=f"{h.text} + {x.text}"))
