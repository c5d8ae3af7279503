"""One decoder task: a kind of work at a model's sizes."""

import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Literal

from kernelloop.compiler.assemble import assemble, library
from kernelloop.tasks.decoder.config import Config
from kernelloop.tasks.task import Task

MODELS, KERNELS = "kernelloop.tasks.decoder.models", "kernelloop.compiler.decoder"
RUNGS = {
    "operator": ("rms_norm", "rope", "gemv", "swiglu", "attention", "int8_gemv", "int4_gemv", "routing"),
    "block": ("qkv", "attention_out", "mlp", "moe", "head"),
    "layer": ("layer",),
    "looped": ("stack", "stack_head", "recurrent"),
}
KINDS = {kind: rung for rung, kinds in RUNGS.items() for kind in kinds}
NEED_EXPERTS = ("routing", "moe")


@dataclass(frozen=True)
class Spec:
    kind: str
    config: Config
    batch: int = 1
    context: int = 512
    dtype: Literal["bfloat16", "float32"] = "bfloat16"

    @property
    def rung(self) -> str:
        return KINDS[self.kind]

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
        pieces, draw = library(MODELS), f"{self._piece}_inputs"
        arguments = pieces[self._class].arguments
        sizes = asdict(self.config) | {"layers": self.layers, "batch": self.batch, "context": self.context}
        written = {name: repr(value) for name, value in sizes.items()} | {"dtype": f"torch.{self.dtype}"}
        used = [name for name in written if name in (*arguments, *pieces[draw].arguments)]
        constants = "".join(f"{name} = {written[name]}\n" for name in used)
        source = self._renamed(assemble(MODELS, self._class, draw), "Model")
        source = re.sub(rf"def {draw}\(.*\):", f"{constants}\n\ndef get_inputs():", source)
        source += f"\n\ndef get_init_inputs():\n    return [{', '.join(arguments)}]\n"
        name = f"{self.kind}-{self.config.name}-b{self.batch}" + f"-c{self.context}" * ("context" in used)
        return DecoderTask(name, source, self.rung, spec=self)

    @property
    def answer(self) -> str:
        """The reference answer. It takes every size from its constructor and its inputs."""
        return self._renamed(assemble(KERNELS, self._class), "ModelNew")

    @property
    def nbytes(self) -> int:
        """The weights and the cache or state that the task holds, leaving out vectors."""
        config = self.config
        width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv, out = (width + 2 * kv_width) * config.hidden, width * config.hidden
        up, head = config.intermediate * config.hidden, config.vocab * config.hidden
        cache = 2 * self.batch * self.context * kv_width
        stack = self.layers * (qkv + cache + out + 3 * up)
        elements = {
            "gemv": up,
            "attention": cache,
            "qkv": qkv + cache,
            "attention_out": cache + out,
            "mlp": 3 * up,
            "moe": config.experts * 3 * up,
            "head": head,
            "layer": stack,
            "stack": stack,
            "stack_head": stack + head,
            "recurrent": self.layers * (4 * out + self.batch * width * config.head_dim + 3 * up),
        }
        packed = {"int8_gemv": up, "int4_gemv": up // 2}
        return packed.get(self.kind) or elements.get(self.kind, 0) * (2 if self.dtype == "bfloat16" else 4)

    @property
    def traffic(self) -> float:
        """The bytes that one step must move. For experts, that is the mean over the router's choices."""
        config, item = self.config, 2 if self.dtype == "bfloat16" else 4
        if self.kind == "moe":
            return self.nbytes * (1 - (1 - config.top_k / config.experts) ** self.batch)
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
    def _piece(self) -> str:
        return "stack" if self.kind == "layer" else self.kind

    @property
    def _class(self) -> str:
        return self._piece.title().replace("_", "")

    def _renamed(self, source: str, name: str) -> str:
        return source.replace(f"class {self._class}(", f"class {name}(")


@dataclass(frozen=True, kw_only=True)
class DecoderTask(Task):
    """A task that knows its reference answer, and itself at other sizes."""

    spec: Spec
