"""One decoder task: a kind of work at a model's sizes."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Literal

from kernelloop.compiler.assemble import assemble, piece
from kernelloop.compiler.decoder import DecoderVariant, Features
from kernelloop.tasks.decoder.config import Config
from kernelloop.tasks.task import Task

MODELS = "kernelloop.tasks.decoder.models"
RUNGS = {
    "operator": ("rms_norm", "rope", "gemv", "swiglu", "attention", "int8_gemv", "int4_gemv", "routing"),
    "block": ("qkv", "attention_out", "mlp", "moe", "head"),
    "layer": ("layer",),
    "looped": ("stack", "stack_head", "recurrent"),
}
KINDS = {kind: rung for rung, kinds in RUNGS.items() for kind in kinds}
"""Those of the suite `decoder`, each with its rung."""
WHOLE_STEP = "step"
"""One more kind, of the looped rung: from a token to the next."""
NEED_EXPERTS = ("routing", "moe")
STACKS = ("layer", "stack", "stack_head", WHOLE_STEP)


@dataclass(frozen=True)
class Spec:
    """One kind of work in a decoder, at a batch and a context."""

    kind: str
    config: Config
    batch: int = 1
    context: int = 512
    dtype: Literal["bfloat16", "float32"] = "bfloat16"

    @property
    def rung(self) -> str:
        return "looped" if self.kind == WHOLE_STEP else KINDS[self.kind]

    @property
    def layers(self) -> int:
        return self.config.layers if self.rung == "looped" else 1

    def tiny(self) -> "Spec":
        """For a CPU, and in float32, where the checks are tighter."""
        return replace(self, config=self.config.tiny(), context=min(self.context // 8, 200), dtype="float32")

    def at_other_depth(self) -> "Spec":
        """Half as deep, so that it fits wherever this does."""
        return replace(self, config=replace(self.config, layers=(self.layers + 1) // 2 if self.layers > 1 else 2))

    @cached_property
    def task(self) -> "DecoderTask":
        draw, variant = f"{self._piece}_inputs", self.variant
        arguments, drawn = (piece(MODELS, name, variant).arguments for name in (self.class_name, draw))
        sizes = vars(self.config) | {"layers": self.layers, "batch": self.batch, "context": self.context}
        written = {name: repr(value) for name, value in sizes.items()} | {"dtype": f"torch.{self.dtype}"}
        used = [name for name in written if name in (*arguments, *drawn)]
        constants = "".join(f"{name} = {written[name]}\n" for name in used)
        source = assemble(MODELS, {self.class_name: "Model", draw: "get_inputs"}, variant)
        source = re.sub(r"def get_inputs\(.*\):", f"{constants}\n\ndef get_inputs():", source)
        source += f"\n\ndef get_init_inputs():\n    return [{', '.join(arguments)}]\n"
        name = f"{self.kind}-{self.config.name}-b{self.batch}"
        if "context" in used:
            name += f"-c{self.context}"
        return DecoderTask(name, source, self.rung, spec=self)

    @property
    def answer(self) -> str:
        """The reference answer. It takes every size from its constructor and its inputs."""
        return self.variant.kernel(self.class_name)

    @cached_property
    def variant(self) -> DecoderVariant:
        """What the task and its answer are printed from. Linear attention has none of a model's features."""
        config = self.config
        if self.kind == "recurrent":
            config = replace(config, qk_norm=False, features=Features())
        elif self.kind in NEED_EXPERTS:
            config = replace(config, features=replace(config.features, gated=True, mlp_bias=False))
        whole = self.kind == WHOLE_STEP
        variant = config.variant(
            recurrent=self.kind == "recurrent", head=whole or self.kind == "stack_head", whole=whole
        )
        return replace(variant, schedule=config.first_schedule(self.batch, self.dtype))

    @property
    def nbytes(self) -> int:
        """The weights and the cache or state that the task holds, leaving out vectors."""
        config = self.config
        if self.kind in STACKS:
            tables = {"stack_head": 1, WHOLE_STEP: 1 if config.features.tied else 2}.get(self.kind, 0)
            config = replace(config, layers=self.layers)
            held = config.weight_bytes(self._item) + config.cache_bytes(self.batch, self.context, self._item)
            return held + tables * config.vocab * config.hidden * self._item
        width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv, out = (width + 2 * kv_width) * config.hidden, width * config.hidden
        up, head = config.intermediate * config.hidden, config.vocab * config.hidden
        cache = 2 * self.batch * self.context * kv_width
        elements = {
            "gemv": up,
            "attention": cache,
            "qkv": qkv + cache,
            "attention_out": cache + out,
            "mlp": (3 if config.features.gated else 2) * up,
            "moe": config.experts * 3 * up,
            "head": head,
            "recurrent": self.layers * (4 * out + self.batch * width * config.head_dim + 3 * up),
        }
        packed = {"int8_gemv": up, "int4_gemv": up // 2}
        return packed.get(self.kind) or elements.get(self.kind, 0) * self._item

    @property
    def traffic(self) -> float:
        """The bytes that one step must move. For experts, that is the mean over the router's choices."""
        config, item = self.config, self._item
        if self.kind in STACKS:
            return self._stack_traffic
        if self.kind in ("attention", "attention_out"):
            return replace(self, context=min(self.context, config.features.window or self.context)).nbytes
        if self.kind == "moe":
            return self.nbytes * self._share_of_experts
        if self.kind == "qkv":  # It only appends to the cache.
            return replace(self, context=1).nbytes
        width = config.heads * config.head_dim
        each = {
            "rms_norm": (2 + 1 / self.batch) * config.hidden,
            "rope": 2 * width + config.head_dim,
            "swiglu": 3 * config.intermediate,
            "routing": config.experts + config.top_k,
            "recurrent": self.layers * width * config.head_dim,  # The state is written as well as read.
        }
        return self.nbytes + self.batch * item * each.get(self.kind, 0)

    @property
    def _stack_traffic(self) -> float:
        config, features = replace(self.config, layers=self.layers), self.config.features
        weights = config.weight_bytes(self._item, config.experts * self._share_of_experts if features.mixture else None)
        windows = (features.window if slides else None for slides in islice(cycle(features.sliding), self.layers))
        seen = sum(min(self.context, window or self.context) for window in windows)
        head = config.vocab * config.hidden * self._item if self.variant.head else 0
        return weights + replace(config, layers=1).cache_bytes(self.batch, seen, self._item) + head

    @property
    def _share_of_experts(self) -> float:
        return 1 - (1 - self.config.top_k / self.config.experts) ** self.batch

    @property
    def _item(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def _piece(self) -> str:
        return "stack" if self.kind in STACKS else self.kind

    @property
    def class_name(self) -> str:
        """Of the piece that is the task, and of the piece that answers it."""
        return self._piece.title().replace("_", "")


@dataclass(frozen=True, kw_only=True)
class DecoderTask(Task):
    """A task that knows its reference answer, and itself at other sizes."""

    spec: Spec
