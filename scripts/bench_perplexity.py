"""A model's perplexity on a text, with its weights as they are and as `kernelloop generate --weights` rounds them.

    python scripts/bench_perplexity.py MODEL TEXT_FILE [--tokens N]

transformers does the reading, in float32, from the levels and scales that the kernel is given.
"""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelloop.core.files import read_text
from kernelloop.inference.generation import LoopedModel


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(read_text(options.text), return_tensors="pt").input_ids[:, : options.tokens]
    for weights in "float", "int8", "int4":
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        LoopedModel(model, weights=weights)
        perplexity = round(float(model(tokens, labels=tokens).loss.exp()), 3)
        print(json.dumps({"weights": weights, "perplexity": perplexity, "tokens": tokens.numel()}), flush=True)


if __name__ == "__main__":
    main()
