"""One kernel or task to print: a decoder's features, the part of a step that is wanted, and a schedule."""

from dataclasses import dataclass, field
from itertools import groupby

from kernelloop.compiler.assemble import assemble
from kernelloop.compiler.decoder.features import Features
from kernelloop.compiler.decoder.schedule import LoopSchedule
from kernelloop.compiler.specialise import Code

KERNELS = "kernelloop.compiler.decoder.kernels"
BITS = {"int8": 8, "int4": 4}
MATRICES = ("qkv", "out", "gate_up", "down")
"""The weights that may be quantised. Each then has a `_scale` beside it."""


@dataclass(frozen=True)
class DecoderVariant(Features):
    """All that the text of the tasks and the kernels may ask of `ARCH`."""

    qk_norm: bool = False
    experts: int = 0
    top_k: int = 0
    recurrent: bool = False
    """Linear attention takes the place of attention."""
    head: bool = False
    """The step ends with logits."""
    whole: bool = False
    """It also starts from a token, and chooses the next."""
    generating: bool = False
    """It also moves on the position, notes a stop, and clears the next step's sums. QKV lies as in a checkpoint."""
    sampled: bool = False
    nucleus: bool = False
    """Samples are limited by top-p."""
    overlapped: bool = False
    """Each stage is a launch, which overlaps the one before by programmatic dependent launch. A yardstick."""
    schedule: LoopSchedule = field(default_factory=LoopSchedule)

    def kernel(self, name: str) -> str:
        """A self-contained file in which the class `name` of `kernels` is `ModelNew`."""
        return assemble(KERNELS, {name: "ModelNew"}, self)

    @property
    def bits(self) -> int | None:
        return BITS.get(self.weights)

    @property
    def stream_bias(self) -> bool:
        """Some projection that adds to the stream has a bias."""
        return self.out_bias or self.mlp_bias

    @property
    def wide_norms(self) -> bool:
        return self.qk_norm and self.norm_across_heads

    @property
    def late_merge(self) -> bool:
        return self.schedule.late_merge and not self.recurrent

    @property
    def paced(self) -> bool:
        """An expert's weights are asked for only once they are needed, so there is nothing to pace."""
        return self.schedule.parts > 2 and not (self.bits or self.mixture or self.overlapped)

    @property
    def some_slide(self) -> bool:
        """Some layers slide, and some do not."""
        return self.window is not None and not all(self.sliding)

    @property
    def slides(self) -> Code:
        """Whether `layer` slides, in a form that holds in Python and in Triton."""
        period, start, runs = len(self.sliding), 0, []
        for slides, run in groupby(self.sliding):
            end = start + len(list(run))
            if slides:
                bounds = {f"layer % {period} >= {start}": start > 0, f"layer % {period} < {end}": end < period}
                runs.append(_joined("&", [bound for bound, needed in bounds.items() if needed]))
            start = end
        return Code(_joined("|", runs))

    @property
    def layer_weights(self) -> str:
        """The names of the weights that are stacked by layer, with spaces between them."""
        present = {
            "attention_norm": self.pre_norm,
            "qkv": True,
            "qkv_bias": self.qkv_bias,
            "qk_gains": self.qk_norm,
            "decay": self.recurrent,
            "out": True,
            "out_bias": self.out_bias,
            "attention_post_norm": self.post_norm,
            "mlp_norm": self.pre_norm,
            "router": self.mixture,
            "gate_up": True,
            "gate_up_bias": self.mlp_bias,
            "down": True,
            "down_bias": self.mlp_bias,
            "mlp_post_norm": self.post_norm,
        }
        present |= {f"{name}_scale": self.bits is not None for name in MATRICES}
        return " ".join(name for name, there in present.items() if there)

    @property
    def other_weights(self) -> str:
        """The names of the rest, each after a space."""
        present = {
            "rope": not self.recurrent,
            "local_rope": self.local_theta is not None,
            "head_norm": self.head,
            "head": self.head,
            "embedding": self.whole and not self.tied,
        }
        return "".join(f" {name}" for name, there in present.items() if there)

    @property
    def all_weights(self) -> str:
        return self.layer_weights + self.other_weights


def _joined(operator: str, terms: list[str]) -> str:
    return terms[0] if len(terms) == 1 else f" {operator} ".join(f"({term})" for term in terms)
