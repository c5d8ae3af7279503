"""Times generation on a GPU, with random weights of real shapes: tokens a second by the wall clock, after the prefill.

    python scripts/bench_generate.py [--model NAME[:int4]]... [--parts looped,stages,...] [--tune ROUNDS]

Prints one JSON object a line. A prompt has 32 tokens and gains 128, unless a part says otherwise.
"""

import argparse
import contextlib
import gc
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
import transformers
import triton
from limited import LimitedRun, add_limit_options, limited_run
from triton.backends.compiler import GPUTarget
from triton.errors import TritonError

from kernelloop.compiler.decoder import LoopSchedule
from kernelloop.inference.generation import Decoding, LoopedModel
from kernelloop.inference.generation.kernel import InterpretedKernel, empty_step
from kernelloop.inference.generation.model import description, generating_variant
from kernelloop.inference.generation.request import context_for
from kernelloop.sandbox.runtime import gpus
from kernelloop.tasks.decoder import Config

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "llama-3.2-1b": ("llama", (16, 2048, 8192, 32, 8), {"vocab_size": 128_256, "tie_word_embeddings": True}),
    "qwen3-0.6b": ("qwen3", (28, 1024, 3072, 16, 8), {"tie_word_embeddings": True}),
    "qwen3-8b": ("qwen3", (36, 4096, 12_288, 32, 8), {}),
    "gemma-2-2b": ("gemma2", (26, 2304, 9216, 8, 4), {}),
    "qwen3-30b-a3b": ("qwen3_moe", (48, 2048, 6144, 32, 4), {"head_dim": 128, "norm_topk_prob": True}),
}
WEIGHTS = "float", "int8", "int4"
NEW_TOKENS = 128
REPEATS = 3


@dataclass(frozen=True)
class Load:
    """One way to run the kernel."""

    batch: int = 1
    prompt: int = 32
    sampling: dict[str, float] = field(default_factory=dict)
    overlapped: bool = False
    """A launch for each stage, in a CUDA graph, with programmatic dependent launch."""
    schedule: LoopSchedule | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, **self.sampling}

    def prompts(self, config: Config) -> list[list[int]]:
        return torch.randint(config.vocab, (self.batch, self.prompt), generator=torch.Generator()).tolist()

    def scheduled(self, config: Config) -> LoopSchedule:
        return self.schedule or config.first_schedule(self.batch, "bfloat16")


LOADS = {
    "looped": Load(),
    "stages": Load(overlapped=True),
    "batch-8": Load(batch=8),
    "context-4096": Load(prompt=4096 - NEW_TOKENS),
    "top-p": Load(sampling={"temperature": 0.8, "top_p": 0.9}),
}
PARTS = (*LOADS, "transformers", "transformers-compiled")


class CompileOnly(InterpretedKernel):
    """Fills Triton's cache for a launch, with no GPU, so that processes can compile side by side."""

    target: GPUTarget

    def launch(self, grid: tuple[int, int, int], *args: Any, **options: Any) -> None:
        source, parsed = self.source(*args, **options)
        self.compiled = triton.compile(source, self.target, vars(parsed))


def precompile(config: Config, load: Load, capability: int) -> None:
    CompileOnly.target, decoding = GPUTarget("cuda", capability, 32), Decoding(**load.options)
    context = context_for([range(load.prompt)], decoding)
    variant = generating_variant(config, decoding, load.scheduled(config), overlapped=load.overlapped)
    step = empty_step(config, variant, context, torch.bfloat16, CompileOnly)
    with torch.device("meta"):
        cache, tokens = torch.empty(1, dtype=torch.bfloat16), torch.empty(load.batch, dtype=torch.int64)
        step.start(cache, cache, tokens, [], 0, decoding.temperature, decoding.top_p)
        with contextlib.suppress(TritonError):  # The launch itself will say so.
            step(tokens, tokens)


def start_compiling(pool: Any, config: Config, loads: Iterable[Load]) -> Any:
    major, minor = torch.cuda.get_device_capability()
    return pool.starmap_async(precompile, [(config, load, 10 * major + minor) for load in loads], chunksize=1)


def build(name: str, device: str) -> Any:
    kind, sizes, keys = MODELS[name]
    keys = dict(zip(SIZES, sizes, strict=True)) | keys | {"max_position_embeddings": 8192, "eos_token_id": None}
    with torch.device(device):
        config = transformers.AutoConfig.for_model(kind, **keys)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class GenerateBench:
    """One model on the GPU."""

    def __init__(self, name: str, weights: str, pool: Any, run: LimitedRun) -> None:
        self.looped, self.pool, self.run = LoopedModel(build(name, "cuda"), weights=weights), pool, run
        self.common = {"model": name, "weights": weights, "gpu": torch.cuda.get_device_name()}

    def report(self, part: str, rate: float, **figures: Any) -> None:
        self.run.report({"part": part, "tokens_per_second": round(rate, 1), **figures, **self.common})

    def rate(self, load: Load) -> float:
        self.looped.schedule, prompts = load.scheduled(self.looped.config), load.prompts(self.looped.config)
        if load.overlapped:
            return self._stages(load, prompts)
        runs = [self.looped.generate(prompts, **load.options)[0] for _ in range(REPEATS)]
        return statistics.median(run.tokens_per_second for run in runs)

    def error(self, load: Load) -> float:
        """Of the first step's logits, relative to those of transformers on the same weights."""
        self.looped.schedule, prompts = load.scheduled(self.looped.config), load.prompts(self.looped.config)
        step = self.looped.prefill(prompts, Decoding(**load.options), set(), overlapped=load.overlapped)
        given = torch.tensor(prompts, device="cuda")
        step(given[:, -1].clone(), given.new_empty(load.batch))  # Aligned, as in a run, or Triton would compile anew.
        expected = self.looped.model(given, logits_to_keep=1).logits[:, 0].float()
        return round(float((step.logits - expected).norm() / expected.norm()), 4)

    def _stages(self, load: Load, prompts: list[list[int]]) -> float:
        """The graph holds two steps, since steps take turns with two blocks of sums."""
        step = self.looped.prefill(prompts, Decoding(**load.options), set(), overlapped=True)
        even, odd = (torch.tensor([prompt[-1] for prompt in prompts], device="cuda") for _ in range(2))
        start, graph, rates = step.cache.position.clone(), torch.cuda.CUDAGraph(), []
        step(even, odd)
        with torch.cuda.graph(graph):
            step(odd, even)
            step(even, odd)
        for _ in range(REPEATS):
            step.cache.position.copy_(start)
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(NEW_TOKENS // 2):
                graph.replay()
            torch.cuda.synchronize()
            rates.append(load.batch * NEW_TOKENS / (time.perf_counter() - began))
        return statistics.median(rates)

    def tune(self, load: Load, rounds: int) -> None:
        def compile_all(schedules: list[LoopSchedule]) -> None:
            start_compiling(self.pool, self.looped.config, (replace(load, schedule=each) for each in schedules)).get()

        self.looped.schedule, prompts = load.scheduled(self.looped.config), load.prompts(self.looped.config)
        for schedule, rate in self.looped.tune(prompts, rounds=rounds, prepare=compile_all, **load.options).items():
            self.report("tried", rate, **asdict(schedule))
        best = replace(load, schedule=self.looped.schedule)
        self.report("tuned", self.rate(best), error=self.error(best), **asdict(best.schedule))


def transformers_rate(model: Any, compiled: bool) -> float:
    """From the prefill's token to the last. With a static cache, `generate` compiles the step when it is first run."""
    times: list[float] = []

    def note(given: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if len(times) in (0, NEW_TOKENS):
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        return given.new_zeros(1, dtype=torch.bool)

    model.generate(
        torch.randint(model.config.vocab_size, (1, Load.prompt), device=model.device),
        max_new_tokens=NEW_TOKENS + 1,
        do_sample=False,
        cache_implementation="static" if compiled else None,
        stopping_criteria=transformers.StoppingCriteriaList([note]),
    )
    return NEW_TOKENS / (times[NEW_TOKENS] - times[0])


@torch.no_grad()
def measure(run: LimitedRun, models: list[tuple[str, str]], parts: list[str], rounds: int) -> None:
    """All the models' kernels compile side by side while the first is built, and before anything is timed."""
    with multiprocessing.get_context("fork").Pool() as pool:  # Before CUDA starts.
        loads = [LOADS[part] for part in parts if part in LOADS]
        configs = [description(build(name, "meta"), weights) for name, weights in models]
        compiling = [start_compiling(pool, config, loads) for config in configs]
        for name, weights in models:
            bench = GenerateBench(name, weights, pool, run)
            for each in compiling:
                each.get()
            for part in parts:
                if part in LOADS:
                    bench.report(part, bench.rate(LOADS[part]), error=bench.error(LOADS[part]))
                else:
                    compiled = part != "transformers"
                    transformers_rate(bench.looped.model, compiled)  # It compiles, or cuDNN plans for each length.
                    bench.report(part, transformers_rate(bench.looped.model, compiled))
            if rounds:
                bench.tune(LOADS[parts[0]], rounds)
            del bench
            torch.compiler.reset()
            gc.collect()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", help=f"{', '.join(MODELS)}; by default the first")
    parser.add_argument("--weights", choices=WEIGHTS, default="float", help="of the models that name none")
    parser.add_argument("--parts", default=",".join(PARTS), help="default: %(default)s")
    parser.add_argument("--tune", type=int, default=0, metavar="ROUNDS", help="search for the first part's schedule")
    add_limit_options(parser)
    options = parser.parse_args()
    parts, named = options.parts.split(","), (each.partition(":") for each in options.model or [*MODELS][:1])
    models = [(name, weights or options.weights) for name, _, weights in named]
    if not all(name in MODELS and weights in WEIGHTS for name, weights in models):
        parser.error(f"--model takes one of {', '.join(MODELS)}, and after a colon one of {', '.join(WEIGHTS)}")
    if not set(parts) <= set(PARTS) or (options.tune and parts[0] not in LOADS):
        parser.error(f"--parts takes some of {','.join(PARTS)}, and with --tune the first must be one of ours")
    if not gpus.find():
        parser.error("this benchmark needs an NVIDIA GPU")
    with limited_run(options) as run:
        run.run("generation", measure, models, parts, options.tune)
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
