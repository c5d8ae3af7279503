"""Peak memory and seconds of the Qwen3-8B LoRA recipe's SFT and GRPO steps at full length, with random weights.

    python scripts/bench_training.py           # about a minute on one GPU of 80 GB
    python scripts/bench_training.py --tiny    # the same code on a tiny model, anywhere

TRL's trainers make three steps of two passes, and a recipe's step is as many passes as it accumulates. GRPO trains on
given completions of full length. Generation is measured apart, without vLLM and on fewer rows than the recipe's,
whose KV cache would not fit. Nothing is downloaded, and no judge is started.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl

from kernelloop.cli.train import load
from kernelloop.pipeline.doctor import memory, trial
from kernelloop.rl import GrpoConfig
from kernelloop.rl import trainer as grpo
from kernelloop.sft import SftConfig
from kernelloop.sft import trainer as sft
from kernelloop.training import scratch
from kernelloop.training.config import Scratch

ROOT = Path(__file__).parents[1]
QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 4}


def progress(step: trial.Trial) -> None:
    print(
        f"a step: {step.pass_seconds:.3f} s a pass, peak {(step.peak or 0) / 1e9:.2f} GB", file=sys.stderr, flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", nargs="+", choices=["sft", "grpo"], default=["sft", "grpo"])
    parser.add_argument("--generated-rows", type=int, default=8)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU: give --tiny")

    _, tuning = load(SftConfig, ROOT / "sft/qwen3-8b-lora.yaml")
    _, rl = load(GrpoConfig, ROOT / "rl/qwen3-8b-lora.yaml")
    tokenizer = scratch.train_tokenizer(["any text will do"], Scratch())
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    architecture = transformers.Qwen3Config(**QWEN3_8B | (TINY if options.tiny else {}) | ends)
    shrink, prompt = 64 if options.tiny else 1, rl.max_prompt_length
    replies = {"sft": tuning.options["max_length"] - prompt, "grpo": rl.options["max_completion_length"]}
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{card}; torch {torch.__version__}, transformers {transformers.__version__}, TRL {trl.__version__}")

    for stage in options.stages:
        config, module = (tuning, sft) if stage == "sft" else (rl, grpo)
        with tempfile.TemporaryDirectory() as folder:
            args = module.arguments(config, Path(folder), None)
        rows = args.per_device_train_batch_size, options.generated_rows if stage == "grpo" else 0
        work = memory.Workload(architecture, tuning.lora, prompt // shrink, replies[stage] // shrink, *rows)
        held = torch.cuda.memory_allocated()
        expected, found = memory.estimate(work, args), trial.measure(config, work, tokenizer, None, so_far=progress)
        figures = {
            "stage": stage,
            "tokens_a_pass": work.rows * (work.prompt + work.reply),
            "pass_seconds": round(found.pass_seconds, 3),
            "passes_a_step": args.gradient_accumulation_steps,
            "step_seconds": round(found.pass_seconds * args.gradient_accumulation_steps, 1),
            "peak_gb": found.peak and round(found.peak / 1e9, 2),
            "of_which_held_before_gb": round(held / 1e9, 2),
            "doctors_estimate_gb": round((expected.state + expected.activations) / 1e9, 2),
        }
        if found.token_seconds:
            figures |= {
                "generated_rows": work.generated_rows,
                "generation_context": work.prompt + work.reply // 2,
                "generated_tokens_a_second": round(work.generated_rows / found.token_seconds),
                "generation_peak_gb": found.generation_peak and round(found.generation_peak / 1e9, 2),
            }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
