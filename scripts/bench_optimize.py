"""Measure `write` on 30 real modules, and `optimize` on six models and on four ops with their backward passes.

    python scripts/bench_optimize.py modules [NAME...]    # Needs no GPU.
    python scripts/bench_optimize.py models [NAME...]
    python scripts/bench_optimize.py training
    python scripts/bench_optimize.py startup

Weights are random. Each prints a line a case, and then the figure that sums them up.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import kernelloop
from kernelloop import Judge, Settings, UserError
from kernelloop.inference import gpu, write
from kernelloop.inference.optimizing.pretrained import examples_for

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


def modules() -> Iterator[tuple[str, Case]]:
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
    yield from {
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
    }.items()


def bench_modules(names: list[str]) -> None:
    solved = []
    with Judge(Settings(profile=True, sanitize=True)) as judge:
        for name, (module, args, kwargs) in modules():
            if names and name not in names:
                continue
            try:
                written = write(module, args, kwargs, judge=judge)
                print(f"{name}: {written.origin}. {written.summary}", flush=True)
            except UserError as error:
                written = None
                print(f"{name}: UNSOLVED: {error}", flush=True)
            solved.append(written is not None)
    print(f"{sum(solved)} of {len(solved)} solved")


def built(name: str) -> tuple[nn.Module, dict[str, Any]]:
    with torch.device("cuda"):
        model, batch = MODELS[name]()
    examples = examples_for(model.bfloat16().eval(), batch, 512)
    if "pixel_values" in examples:
        model.to(memory_format=torch.channels_last)
        examples["pixel_values"] = examples["pixel_values"].contiguous(memory_format=torch.channels_last)
    return model, examples


@torch.no_grad()
def bench_models(names: list[str]) -> None:
    speedups = []
    for name in names or MODELS:
        model, examples = built(name)
        contenders = kernelloop.optimize(model, (), examples, cuda_graphs=True), torch.compile(model, dynamic=False)
        ours, theirs = (gpu.device_ms(lambda each=each, given=examples: each(**given)) for each in contenders)
        speedups.append(theirs / ours)
        print(f"{name}: {ours:.3f} ms against torch.compile's {theirs:.3f} ms, {theirs / ours:.3f}x", flush=True)
        torch.compiler.reset()
    print(f"least {min(speedups):.3f}, geometric mean {statistics.geometric_mean(speedups):.3f}")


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


def bench_training() -> None:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def with_backward(function: Callable[..., Any], args: tuple[Tensor, ...], count: int) -> None:
        sources = [each.detach().requires_grad_() for each in args[:count]]
        results = function(*sources, *args[count:])
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(results, sources, [each.detach() for each in results])

    heads = drawn(4, 2048, 32, 128).transpose(1, 2), drawn(4, 2048, 8, 128).transpose(1, 2)
    angles, labels = drawn(1, 2048, 64).repeat(1, 1, 2), torch.randint(32_000, (8192,), device="cuda")
    cases = {
        "rms-norm": (rms_norm, (drawn(8192, 4096), drawn(4096)), 2),
        "swiglu": (lambda gate, up: F.silu(gate) * up, (drawn(8192, 14_336), drawn(8192, 14_336)), 2),
        "rope": (llama.apply_rotary_pos_emb, (*heads, angles.cos(), angles.sin()), 2),
        "cross-entropy": (F.cross_entropy, (drawn(8192, 32_000), labels), 1),
    }
    liger = liger_ops()
    for name, (function, args, count) in cases.items():
        examples = [each.detach().requires_grad_(place < count) for place, each in enumerate(args)]
        contenders = {"kernelloop": kernelloop.optimize(function, examples), "torch.compile": torch.compile(function)}
        contenders |= {"Liger-Kernel": liger[name]} if liger else {}
        # Liger's cross-entropy waits for the host, so none of them is timed in a CUDA graph.
        times = {
            who: gpu.wall_ms(lambda each=each, args=args, count=count: with_backward(each, args, count))
            for who, each in contenders.items()
        }
        print(f"{name}: " + ", ".join(f"{who} {ms:.3f} ms" for who, ms in times.items()), flush=True)


def bench_startup() -> None:
    """Each figure is from a new process, and each contender starts with empty caches."""
    for how in "optimize", "compile":
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: f"{folder}/{name}" for name in ("KERNELLOOP_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
            for state in "cold", "warm":
                print(f"{how}, {state}: ", end="", flush=True)
                subprocess.run([sys.executable, __file__, "first-call", how], env=os.environ | caches, check=True)


@torch.no_grad()
def first_call(how: str) -> None:
    model, examples = built("resnet-50")
    start = time.monotonic()
    fast = torch.compile(model) if how == "compile" else kernelloop.optimize(model, (), examples, quiet=True)
    fast(**examples)
    torch.cuda.synchronize()
    print(f"{time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["modules", "models", "training", "startup", "first-call"])
    parser.add_argument("names", nargs="*")
    chosen = parser.parse_args()
    if chosen.what != "modules" and not torch.cuda.is_available():
        parser.error(f"{chosen.what} needs a GPU")
    torch.manual_seed(0)
    {
        "modules": lambda: bench_modules(chosen.names),
        "models": lambda: bench_models(chosen.names),
        "training": bench_training,
        "startup": bench_startup,
        "first-call": lambda: first_call(*chosen.names),
    }[chosen.what]()
