#!/usr/bin/env bash
# SFT, GRPO and evaluation of Qwen3-8B with LoRA on one GPU. Never run. Start it again, and it continues.
# The judge takes any further GPUs. With JUDGE=URL, a judge elsewhere does the work.
set -euo pipefail
data=$(realpath -e "${1:?usage: $0 DATA [OUTPUT], where DATA is a folder that kernelloop curate wrote}")
root=$(dirname "$(realpath "$0")")/..
output=$(realpath -m "${2:-runs/qwen3-8b-lora}")
judge=(${JUDGE:+--judge "$JUDGE"})

python "$root/sft/train.py" --config "$root/sft/qwen3-8b-lora.yaml" --data "$data" --output_dir "$output/sft"
python "$root/rl/grpo.py" --config "$root/rl/qwen3-8b-lora.yaml" --model "$output/sft" --data "$data" \
    --output_dir "$output/grpo" "${judge[@]}"
kernelloop eval --vllm --suite kernelbench --levels 1,2 --model "$output/sft" --model "$output/grpo" \
    --output "$output/eval" "${judge[@]}"
