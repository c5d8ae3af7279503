"""Measure `write` on 30 real modules, and `optimize` on six models and on four ops with their backward passes.

    python scripts/bench_optimize.py modules [NAME...]    # Needs no GPU.
    python scripts/bench_optimize.py models [NAME...]
    python scripts/bench_optimize.py training [NAME...]   # With Liger-Kernel, if it is installed.
    python scripts/bench_optimize.py startup [NAME...]    # `models`, and warm starts of the first, or of ResNet-50.

Weights are random. It prints one JSON object a case. Each model or op has its own process; imports are not timed.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from limited import LimitedRun, add_limit_options, limited_run
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import kernelloop
from kernelloop import Judge, Settings, UserError
from kernelloop.inference import Budget, gpu, write
from kernelloop.inference.agreement import gap
from kernelloop.inference.optimizing.options import OptimizeOptions
from kernelloop.inference.optimizing.pretrained import examples_for
from kernelloop.sandbox.check.baselines import waits_for_host
from kernelloop.sandbox.record.tensors import leaves
from kernelloop.sandbox.runtime import gpus

DEVICE = "cuda"
TURNS = 7
OPS = "rms-norm", "swiglu", "rope", "cross-entropy"
Case = tuple[Any, tuple[Any, ...], dict[str, Any]]
WIDTH, TOKENS = 64, 16
MODELS = {
    "resnet-50": lambda: (transformers.ResNetModel(transformers.ResNetConfig()), 32),
    "convnext": lambda: (transformers.ConvNextModel(transformers.ConvNextConfig()), 32),
    "mobilenet-v2": lambda: (transformers.MobileNetV2Model(transformers.MobileNetV2Config()), 32),
    "vit": lambda: (transformers.ViTModel(transformers.ViTConfig()), 32),
    "bert": lambda: (transformers.BertModel(transformers.BertConfig()), 16),
    "llama": lambda: (transformers.LlamaForCausalLM(llama_config(2048, 8192, 32, 8, 16, 128_256)), 4),
}


def llama_config(width: int, inner: int, heads: int, groups: int, layers: int = 1, vocabulary: int = 100) -> Any:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "num_hidden_layers": layers}
    return transformers.LlamaConfig(hidden_size=width, intermediate_size=inner, vocab_size=vocabulary, **sizes)


def modules() -> dict[str, Case]:
    import peft

    def first_layer(family: str, **settings: Any) -> Any:
        sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
        config = transformers.AutoConfig.for_model(family, **sizes | settings)
        return transformers.AutoModel.from_config(config)

    x, image, small = torch.randn(2, TOKENS, WIDTH), torch.randn(2, 16, 8, 8), {"vocab_size": 100, "pad_token_id": 0}
    angles = torch.rand(2, TOKENS, 8).mul(6.28).repeat(1, 1, 2)
    mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1).repeat(2, 1, 1, 1)
    context = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": mask}
    grouped = small | {"num_key_value_heads": 2, "head_dim": 16}
    decoder, qwen, gemma = (first_layer(family, **grouped) for family in ("llama", "qwen3", "gemma2"))
    bert, gpt2 = first_layer("bert", **small), first_layer("gpt2", vocab_size=100, bos_token_id=0, eos_token_id=0)
    t5, vit = transformers.models.t5.modeling_t5, first_layer("vit", image_size=16, patch_size=4)
    resnet, convnext = transformers.models.resnet.modeling_resnet, transformers.models.convnext.modeling_convnext
    labels = torch.randint(50, (32,)).masked_fill(torch.arange(32) % 4 == 1, -100)
    lora = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
    heads = (torch.randn(2, 4, TOKENS, 16), torch.randn(2, 2, TOKENS, 16))
    vit_layer = next(each for each in vit.modules() if type(each).__name__ == "ViTLayer")
    return {
        "llama-norm": (llama.LlamaRMSNorm(WIDTH).bfloat16(), (x.bfloat16(),), {}),
        "llama-mlp": (decoder.layers[0].mlp, (x,), {}),
        "llama-rope": (llama.apply_rotary_pos_emb, (*heads, *context["position_embeddings"]), {}),
        "llama-attention": (decoder.layers[0].self_attn, (x,), context),
        "llama-layer": (decoder.layers[0], (x,), context),
        "qwen3-layer": (qwen.layers[0], (x,), context),
        "gemma2-norm": (gemma.norm, (x,), {}),
        "gemma2-layer": (gemma.layers[0], (x,), context),
        "bert-embeddings": (bert.embeddings, (torch.randint(100, (2, TOKENS)),), {}),
        "bert-layer": (bert.encoder.layer[0], (x,), {}),
        "bert-pooler": (bert.pooler, (x,), {}),
        "gpt2-mlp": (gpt2.h[0].mlp, (x,), {}),
        "gpt2-block": (gpt2.h[0], (x,), {}),
        "t5-feed-forward": (t5.T5LayerFF(transformers.T5Config(d_model=WIDTH, d_ff=128, is_gated_act=True)), (x,), {}),
        "vit-embeddings": (vit.embeddings, (torch.randn(2, 3, 16, 16),), {}),
        "vit-layer": (vit_layer, (x,), {}),
        "resnet-bottleneck": (resnet.ResNetBottleNeckLayer(16, 32, stride=2), (image,), {}),
        "convnext-layer": (convnext.ConvNextLayer(transformers.ConvNextConfig(), 16), (image,), {}),
        "lora-linear": (peft.inject_adapter_in_model(lora, nn.Sequential(nn.Linear(WIDTH, WIDTH)))[0], (x,), {}),
        "attention": (nn.MultiheadAttention(WIDTH, 4, batch_first=True), (x, x, x), {"need_weights": False}),
        "encoder-layer": (nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True), (x,), {}),
        "decoder-layer": (nn.TransformerDecoderLayer(WIDTH, 4, 128, batch_first=True), (x, x + 1), {}),
        "layer-norm-gelu": (nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU()), (x,), {}),
        "group-norm-silu": (nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, 1, 1)), (image,), {}),
        "stem": (nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2)), (image,), {}),
        "upsampling": (nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 3), nn.PReLU()), (image,), {}),
        "cross-entropy": (nn.CrossEntropyLoss(label_smoothing=0.1), (torch.randn(32, 50), labels), {}),
        "kl-divergence": (nn.KLDivLoss(reduction="batchmean"), (x.log_softmax(-1), (x * 2).softmax(-1)), {}),
        "lstm-cell": (nn.LSTMCell(WIDTH, 32), (x[0], (torch.randn(TOKENS, 32), torch.randn(TOKENS, 32))), {}),
        "cosine-similarity": (nn.CosineSimilarity(-1), (x, x + torch.randn_like(x)), {}),
    }


def bench_modules(run: LimitedRun, names: list[str], budget: Budget, model: str | None) -> None:
    torch.manual_seed(0)
    cases = modules()
    if not set(names) <= set(cases):
        sys.exit(f"error: modules takes some of {', '.join(cases)}")
    with Judge(Settings(profile=True, sanitize=True, workers_per_gpu=2)) as judge:
        for name in names or cases:
            try:
                written = write(*cases[name], model=model, judge=judge, budget=budget)
                run.report({"module": name, "solved": True, "origin": written.origin, "summary": written.summary})
            except UserError as error:
                run.report({"module": name, "solved": False, "summary": str(error)})


def built(name: str) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, batch = MODELS[name]()
    if name == "mobilenet-v2":  # With its own initialisation, its values shrink to 1e-22.
        for layer in (each for each in model.modules() if isinstance(each, nn.Conv2d)):
            nn.init.kaiming_normal_(layer.weight, a=0.75)
    examples = examples_for(model.bfloat16().eval(), batch, 512)
    if "pixel_values" in examples:
        model.to(memory_format=torch.channels_last)
        examples["pixel_values"] = examples["pixel_values"].contiguous(memory_format=torch.channels_last)
    return model, examples


def raced(clock: Callable[..., float], works: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median milliseconds. The contenders take turns, so that none has the cooler GPU."""
    turns = [{who: clock(work) for who, work in works.items()} for _ in range(TURNS)]
    return {f"{who}_ms": round(statistics.median(turn[who] for turn in turns), 4) for who in works}


def kept(report: Any) -> dict[str, Any]:
    return {"fragments": len(report), "kept": sum(row.kept for row in report), "notes": report.notes}


@torch.no_grad()
def bench_model(run: LimitedRun, name: str, options: dict[str, Any]) -> None:
    model, examples = built(name)
    start = time.monotonic()
    ours = functools.partial(fast := kernelloop.optimize(model, (), examples, cuda_graphs=True, **options), **examples)
    error = gap(leaves(ours()), leaves(model(**examples)))
    row = {"model": name, "optimize_s": round(time.monotonic() - start, 1), "error": round(error, 4)}
    run.report(row | kept(fast.report), fast.report.as_json())
    works = {"kernelloop": ours, "compile": functools.partial(torch.compile(model, dynamic=False), **examples)}
    times = raced(gpu.device_ms, works | {"eager": functools.partial(model, **examples)})
    speedup = round(times["compile_ms"] / times["kernelloop_ms"], 3)
    graphed = not any(map(waits_for_host, works.values()))
    run.report({"model": name, **times, "speedup": speedup, "graphed": graphed, "gpu": torch.cuda.get_device_name()})


@torch.no_grad()
def bench_warm_start(run: LimitedRun, name: str, how: str, options: dict[str, Any]) -> None:
    """Up to the first result, in a process that finds the caches that `bench_model` left."""
    model, examples = built(name)
    torch.cuda.synchronize()
    start = time.monotonic()
    if how == "compile":
        fast = torch.compile(model, dynamic=False)
    else:
        fast = kernelloop.optimize(model, (), examples, cuda_graphs=True, quiet=True, **options | {"seconds": 0})
    fast(**examples)
    torch.cuda.synchronize()
    row = {"model": name, f"warm_{how}_s": round(time.monotonic() - start, 2)}
    row |= {"cache_misses": torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_miss"]}
    run.report(row | ({} if how == "compile" else kept(fast.report)))


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def liger_ops() -> dict[str, Callable[..., Any]]:
    if not importlib.util.find_spec("liger_kernel"):
        return {}
    from liger_kernel.transformers import functional as liger

    return {
        "rms-norm": lambda x, weight: liger.liger_rms_norm(x, weight, 1e-6, in_place=False),
        "swiglu": liger.liger_swiglu,
        "rope": liger.liger_rope,
        "cross-entropy": liger.liger_cross_entropy,
    }


def training_case(name: str, rows: int = 2048) -> tuple[Callable[..., Any], list[Tensor]]:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

    if name == "rms-norm":
        return rms_norm, [drawn(4 * rows, 4096).requires_grad_(), drawn(4096).requires_grad_()]
    if name == "swiglu":
        return lambda gate, up: F.silu(gate) * up, [drawn(4 * rows, 14_336).requires_grad_() for _ in range(2)]
    if name == "rope":
        heads = (drawn(4, rows, count, 128).transpose(1, 2).requires_grad_() for count in (32, 8))
        angles = drawn(1, rows, 64).repeat(1, 1, 2)
        return llama.apply_rotary_pos_emb, [*heads, angles.cos(), angles.sin()]
    labels = torch.randint(32_000, (4 * rows,), device=DEVICE)
    return F.cross_entropy, [drawn(4 * rows, 32_000).requires_grad_(), labels]


def bench_training(run: LimitedRun, name: str, options: dict[str, Any]) -> None:
    """Liger's cross-entropy waits for the host, so nothing is timed in a CUDA graph."""
    function, args = training_case(name)

    def with_backward(contender: Callable[..., Any], given: list[Tensor]) -> list[Tensor]:
        results = leaves(contender(*given))
        return [*torch.autograd.grad(results, [each for each in given if each.requires_grad], upstream)]

    upstream = [torch.randn_like(each) for each in leaves(function(*args))]
    expected, fast = with_backward(function, args), kernelloop.optimize(function, args, **options)
    contenders = {"kernelloop": fast, "compile": torch.compile(function, dynamic=False)}
    works = {who: functools.partial(with_backward, each, args) for who, each in contenders.items()}
    errors = {who: round(gap(work(), expected), 4) for who, work in works.items()}
    row = {"op": name, **raced(gpu.wall_ms, works), "errors": errors, "gpu": torch.cuda.get_device_name()}
    run.report(row | kept(fast.report), fast.report.as_json())
    if liger := liger_ops():  # It comes last, since it writes over its inputs and the gradients that it is given.
        work = functools.partial(with_backward, liger[name], args)
        error = round(gap(work(), expected), 4)
        run.report({"op": name, "error": error, **raced(gpu.wall_ms, {"liger": work})})


def bench_each(run: LimitedRun, what: str, names: Iterable[str], chosen: argparse.Namespace) -> None:
    options = {"seconds": chosen.search_seconds, "verdicts": chosen.verdicts}
    for cache in "KERNELLOOP_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        os.environ[cache] = str((chosen.cache or run.folder).absolute() / cache.lower())
    for place, name in enumerate(names):
        run.run(name, bench_training if what == "training" else bench_model, name, options)
        if what == "startup" and place == 0:
            for how in "optimize", "compile":
                run.run(f"{name}, warm", bench_warm_start, name, how, options)
    if speedups := [row["speedup"] for row in run.rows if "speedup" in row]:
        mean = round(statistics.geometric_mean(speedups), 3)
        run.report({"models": len(speedups), "least": min(speedups), "geometric_mean": mean})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["modules", "models", "training", "startup"])
    parser.add_argument("names", nargs="*")
    add_limit_options(parser)
    parser.add_argument("--search-seconds", type=float, default=OptimizeOptions().seconds, help="for each case")
    parser.add_argument("--verdicts", type=int, default=OptimizeOptions().verdicts, help="for each module or fragment")
    parser.add_argument("--model", help="for modules: this model alone answers, such as shipped")
    parser.add_argument("--cache", type=Path, help="keep the caches here, and continue from them; by default, none")
    chosen = parser.parse_args()
    known = OPS if chosen.what == "training" else MODELS
    if chosen.what != "modules" and not set(chosen.names) <= set(known):
        parser.error(f"{chosen.what} takes some of {', '.join(known)}")
    if chosen.what != "modules" and not gpus.find():
        parser.error(f"{chosen.what} needs a GPU")
    with limited_run(chosen) as run:
        if chosen.what == "modules":
            budget = Budget(verdicts=chosen.verdicts, seconds=chosen.search_seconds)
            run.run("modules", bench_modules, chosen.names, budget, chosen.model)
            run.report({"modules": len(run.rows), "solved": sum(row["solved"] for row in run.rows)})
        else:
            bench_each(run, chosen.what, chosen.names or (["resnet-50"] if chosen.what == "startup" else known), chosen)
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
