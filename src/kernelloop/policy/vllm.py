"""Generation with vLLM, for models that are too large to score at the pace of `decoding`."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kernelloop.core.errors import UserError, cannot
from kernelloop.core.files import read_text
from kernelloop.policy.checkpoint import LocalModel, tokenizer_source
from kernelloop.policy.generation import Completion, Sampling
from kernelloop.policy.prompt import Messages
from kernelloop.policy.rows import completion, context_of, encode, too_long
from kernelloop.sandbox.runtime import gpus
from kernelloop.sandbox.types import Device

BATCH = 1024
"""Replies are handed over, and so saved, this many at a time."""
MEMORY_SHARE = 0.8
"""Less than vLLM's own share, which is 0.92 or all, since the judge's idle workers hold some of the GPU."""
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def require_vllm(device: Device | None) -> None:
    """Refuse a machine where vLLM cannot run, and set what it reads when it is imported."""
    if find_spec("vllm") is None:
        raise UserError("vLLM is not installed: pip install 'kernelloop[vllm]'")
    if device == "cpu" or not gpus.find():
        raise UserError("vLLM needs an NVIDIA GPU, and none is in use")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # The judge's threads would not survive a fork.
    # FlashInfer's sampler is compiled with nvcc when vLLM starts. It serves only top-k and top-p, which we never use.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")


def keep_to_loopback() -> None:
    """vLLM's processes, and a trainer that sends them weights, would otherwise meet at the machine's outer address."""
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


class VllmModel(LocalModel):
    """A `Generator` with `LocalModel`'s prompts, limits and end tokens, on one GPU."""

    def __init__(self, name: str | Path, device: Device | None = None) -> None:
        require_vllm(device)
        keep_to_loopback()
        super().__init__(name, device)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"vllm {super().fingerprint}".encode()).hexdigest()

    def generate(self, prompts: Mapping[str, Messages], sampling: Sampling) -> Iterator[dict[str, Completion]]:
        if not prompts:
            return
        from transformers import AutoConfig, AutoTokenizer
        from vllm import SamplingParams

        tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer_source(self.name, self.base))
        context = context_of(AutoConfig.from_pretrained(self.base or self.name))
        rows = encode(tokenizer, prompts, context, sampling.max_new_tokens)
        yield from too_long(rows)
        if not (rows := [row for row in rows if row.room > 0]):
            return
        engine, adapter = self._start(max(len(row.prompt) + row.room for row in rows))
        try:
            for start in range(0, len(rows), BATCH):
                batch = rows[start : start + BATCH]
                settings = [
                    SamplingParams(
                        temperature=sampling.effective_temperature,
                        max_tokens=row.room,
                        seed=int.from_bytes(hashlib.sha256(repr((sampling.seed, row.key)).encode()).digest()[:4]),
                        # vLLM adds the model's own, but does not know an adapter's tokenizer.
                        stop_token_ids=[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
                        detokenize=False,
                    )
                    for row in batch
                ]
                asked = [{"prompt_token_ids": row.prompt} for row in batch]
                results = engine.generate(asked, settings, use_tqdm=False, lora_request=adapter)
                done = {}
                for row, result in zip(batch, results, strict=True):
                    ids, stopped = list(result.outputs[0].token_ids), result.outputs[0].finish_reason == "stop"
                    done[row.key] = completion(tokenizer, row, ids, {ids[-1]} if stopped else set())
                yield done
        finally:
            engine.llm_engine.engine_core.shutdown()  # Its process holds the GPU, which the judge needs next.

    def _start(self, length: int) -> tuple[Any, Any]:
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        options, adapter = {}, None
        if self.base is not None:
            rank = json.loads(read_text(self._config)).get("r", 0)
            most = next((size for size in LORA_RANKS if size >= rank), rank)
            options, adapter = {"enable_lora": True, "max_lora_rank": most}, LoRARequest("adapter", 1, self.name)
        with cannot(f"load {self.name} in vLLM", ValueError, RuntimeError):
            model = self.base or self.name
            return LLM(model, max_model_len=length, gpu_memory_utilization=MEMORY_SHARE, **options), adapter
