"""A transformers model that prefills as it always does, and decodes through the looped kernel."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from triton.errors import TritonError

from kernelloop.compiler.decoder import DecoderVariant, LoopSchedule, Weights
from kernelloop.core.config import validate
from kernelloop.core.errors import UserError
from kernelloop.inference.generation.changes import check_as_configured, fingerprint
from kernelloop.inference.generation.kernel import InterpretedKernel, empty_step
from kernelloop.inference.generation.quantise import GROUP
from kernelloop.inference.generation.request import (
    Continuation,
    Decoding,
    Prompt,
    check_fit,
    context_for,
    encode,
    stop_tokens,
)
from kernelloop.inference.generation.steps import Steps
from kernelloop.inference.generation.tuning import SavedSchedule, climb
from kernelloop.inference.generation.weights import check_weights, stack_weights
from kernelloop.policy.decoding import ATTENTION
from kernelloop.tasks.decoder import Config
from kernelloop.tasks.decoder.reading import LAYER_TYPES, Inexpressible, describe

PREFILL_TOKENS = 2048
"""A long prompt is prefilled in pieces of this length."""
TIMED_STEPS = 64
"""Of each schedule that is tried."""
DISAGREEMENT = 0.1
"""A schedule whose logits differ by this share is never chosen. Rounding alone moves them by a few percent."""


class LoopedModel:
    """Generates from a loaded `transformers` model, one launch a token.

    The model's weights become views of the kernel's, so there is one copy of them, and the model works as before.
    With `weights` of int8 or int4 they are rounded first, for good. `device` is by default the model's.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        weights: Weights = "float",
        device: str | torch.device | None = None,
        schedule: LoopSchedule | None = None,
    ) -> None:
        self.config = description(model, weights)
        places = {weight.device for weight in model.parameters()}
        if len(places) > 1 or model.device.type == "meta":
            raise UserError("the model's weights must all be loaded, and on one device")
        self.device = find_device(device or model.device)
        if self.config.features.score_cap:  # PyTorch's fused attention would leave the cap out of the prefill.
            model.set_attn_implementation("eager")
        self.model, self.tokenizer, self.schedule = model.eval(), tokenizer, schedule
        self._weights = stack_weights(model, self.config, self.device)
        self._fingerprint = fingerprint(model)

    def generate(self, prompts: str | Sequence[Prompt], *, streamer: Any = None, **options: Any) -> list[Continuation]:
        """Continues one text, or up to 8 prompts together. `options` are the fields of `Decoding`.

        `streamer` is one of transformers', such as `TextStreamer`, and takes a single prompt.
        """
        decoding = validate(Decoding, options, "options")
        tokens = encode([prompts] if isinstance(prompts, str) else prompts, self.tokenizer, self.model.config, decoding)
        stops = stop_tokens(self.model, self.tokenizer, decoding)
        if streamer is not None:
            if len(tokens) > 1:
                raise UserError("a streamer takes a single prompt")
            streamer.put(torch.tensor(tokens))
        made: list[list[int]] = [[] for _ in tokens]
        going = set(range(len(tokens)))
        try:
            step = self.prefill(tokens, decoding, stops)
            steps = Steps(step, [prompt[-1] for prompt in tokens], decoding.max_new_tokens, self.device)
            for chosen in steps:
                for row in going:
                    made[row].append(chosen[row])
                if streamer is not None:
                    streamer.put(torch.tensor(chosen))
                if not (going := {row for row in going if chosen[row] not in stops}):
                    break
            rate = sum(map(len, made)) / (time.perf_counter() - steps.started)
        except torch.OutOfMemoryError:
            raise UserError("the GPU has too little free memory for these prompts") from None
        finally:
            if streamer is not None:
                streamer.end()
        return [
            Continuation(text=self._text(own), token_ids=own, stopped=own[-1] in stops, tokens_per_second=rate)
            for own in map(tuple, made)
        ]

    def tune(
        self,
        prompts: str | Sequence[Prompt],
        *,
        rounds: int = 4,
        prepare: Callable[[list[LoopSchedule]], object] | None = None,
        **options: Any,
    ) -> dict[LoopSchedule, float]:
        """Searches for the fastest schedule for such a call of `generate`, and saves it for later calls and processes.

        Returns the tokens a second of each that was tried. `prepare` sees each round's first, to compile them together.
        """
        check_tunable(self.device)
        decoding = validate(Decoding, options, "options")
        tokens = encode([prompts] if isinstance(prompts, str) else prompts, self.tokenizer, self.model.config, decoding)
        batch, context, count = len(tokens), context_for(tokens, decoding), min(decoding.max_new_tokens, TIMED_STEPS)
        first, last_tokens = self._schedule(batch, context), [prompt[-1] for prompt in tokens]
        expected: list[Tensor] = []  # The first schedule's first logits.

        def rate(schedule: LoopSchedule) -> float:
            try:
                step = self.prefill(tokens, decoding, set(), schedule)
                list(Steps(step, last_tokens, 1, self.device))
                if not expected:
                    expected.append(step.logits.clone())
                if (step.logits - expected[0]).norm() > DISAGREEMENT * expected[0].norm():
                    return 0
                steps = Steps(step, last_tokens, count, self.device)
                return sum(map(len, steps)) / (time.perf_counter() - steps.started)
            except (TritonError, UserError):  # Too large for the GPU's shared memory, or too narrow for int4.
                if schedule == first:
                    raise
                return 0

        best, rates = climb(first, rate, rounds, prepare)
        self._saved(batch, context).write(best)
        self.schedule = self.schedule and best
        return rates

    @torch.no_grad()
    def prefill(
        self,
        prompts: list[list[int]],
        decoding: Decoding,
        stops: set[int],
        schedule: LoopSchedule | None = None,
        **options: Any,
    ) -> Any:
        """The kernel's module, with all but the last token of each prompt in its cache.

        A call of it is one step, and leaves the logits in its `logits`. `options` go to `DecoderVariant`.
        """
        if fingerprint(self.model) != self._fingerprint:
            raise UserError("the model's weights have moved, or a part or a hook has changed: make a new LoopedModel")
        config, dtype, batch, context = self.config, self.model.dtype, len(prompts), context_for(prompts, decoding)
        check_fit({"cache": config.cache_bytes(batch, context, dtype.itemsize)}, self.device)
        schedule = schedule or self._schedule(batch, context)
        if config.features.weights == "int4" and schedule.columns < GROUP:
            raise UserError(f"int4 weights need a schedule of at least {GROUP} columns")
        variant = generating_variant(config, decoding, schedule, **options)
        step = empty_step(config, variant, context, dtype, InterpretedKernel if self.device.type == "cpu" else None)
        weights = self._weights | self._rope_tables(max(map(len, prompts)) + decoding.max_new_tokens, context)
        step.load_state_dict(
            {name: weights[name].view(slot.shape) for name, slot in step.named_parameters()}, assign=True
        )
        shape = config.layers, batch, config.kv_heads, context, config.head_dim
        keys, values = (torch.empty(shape, dtype=dtype, device=self.device) for _ in range(2))
        for row, prompt in enumerate(prompts):
            for layer, cached in enumerate(self._cache_of(prompt[:-1]).layers):
                keys[layer, row, :, : len(prompt) - 1] = cached.keys[0]
                values[layer, row, :, : len(prompt) - 1] = cached.values[0]
        position = torch.tensor([len(prompt) - 1 for prompt in prompts], device=self.device)
        step.start(keys, values, position, sorted(stops), decoding.seed, decoding.temperature, decoding.top_p)
        return step

    def _cache_of(self, tokens: list[int]) -> Any:
        cache = transformers.DynamicCache()  # Made without the configuration, so that sliding layers keep everything.
        with sdpa_kernel(ATTENTION), contextlib.ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            for start in range(0, len(tokens), PREFILL_TOKENS):
                piece = torch.tensor([tokens[start : start + PREFILL_TOKENS]], device=self.device)
                self.model.base_model(piece, past_key_values=cache, use_cache=True)
        return cache

    def _rope_tables(self, length: int, context: int) -> dict[str, Tensor]:
        """The model's own cosines and sines, for the first `length` of `context` positions."""
        config, features, (full, sliding) = self.model.config, self.config.features, LAYER_TYPES
        kinds: dict[str, tuple[str, ...]] = {"rope": ()}
        if full in config.rope_parameters:
            kinds = {"rope": (full if full in config.layer_types else sliding,)}
            if features.local_theta:
                kinds["local_rope"] = (sliding,)
        tables, positions = {}, torch.arange(length, device=self.device)[None]
        for name, kind in kinds.items():
            both = torch.stack(self.model.base_model.rotary_emb(self._weights["head"], positions, *kind), 2)[0]
            table = both.chunk(2, -1)[0].to(self.model.dtype)  # Its two halves are alike.
            tables[name] = torch.nn.functional.pad(table, (0, 0, 0, 0, 0, context - length)).contiguous()
        return tables

    def _saved(self, batch: int, context: int) -> SavedSchedule:
        return SavedSchedule(self.config, self.model.dtype, batch, context, torch.cuda.get_device_name(self.device))

    def _schedule(self, batch: int, context: int) -> LoopSchedule:
        if self.schedule:
            return self.schedule
        first = self.config.first_schedule(batch, str(self.model.dtype).removeprefix("torch."))
        if self.device.type == "cuda":
            return self._saved(batch, context).read() or first
        # The interpreter pays for each item, and for each program that waits.
        tiles = first if self.config.hidden < 256 else LoopSchedule(256, 256, 256, 1024)
        return replace(tiles, most_splits=2, programs_per_sm=1)

    def _text(self, tokens: Sequence[int]) -> str | None:
        return None if self.tokenizer is None else self.tokenizer.decode(list(tokens), skip_special_tokens=True)


def generating_variant(config: Config, decoding: Decoding, schedule: LoopSchedule, **options: Any) -> DecoderVariant:
    sampled = decoding.temperature > 0
    options |= {"sampled": sampled, "nucleus": sampled and decoding.top_p < 1, "schedule": schedule}
    return config.variant(head=True, whole=True, generating=True, **options)


def description(model: Any, weights: Weights) -> Config:
    """Of a model that can be looped, with or without its weights."""
    if weights not in ("float", "int8", "int4"):
        raise UserError(f"weights must be float, int8 or int4, and not {weights!r:.40}")
    if not isinstance(model, transformers.PreTrainedModel):
        raise UserError(f"a {type(model).__name__} is not a transformers model. Merge an adapter into its base first")
    try:
        config = describe(model).quantised(weights)
        check_weights(model, config)
        check_as_configured(model)
    except Inexpressible as error:
        raise UserError(f"the looped kernel cannot run this model: {error}") from None
    return config


def find_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU, if there is one."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cuda", "cpu"):
        raise UserError(f"the device must be cuda or cpu, and not {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU to generate on: use --device cpu")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError("the looped kernel needs a GPU of compute capability 8.0 or later")
    return device


def check_tunable(device: torch.device) -> None:
    if device.type != "cuda":
        raise UserError("tuning times the kernel, which needs a GPU")
