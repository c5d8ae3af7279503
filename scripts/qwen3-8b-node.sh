#!/usr/bin/env bash
# SFT, GRPO and evaluation of Qwen3-8B on one node of 8 GPUs. Never run. Start it again, and it continues.
set -euo pipefail
data=$(realpath -e "${1:?usage: $0 DATA [OUTPUT], where DATA is a folder that kernelloop curate wrote}")
root=$(dirname "$(realpath "$0")")/..
output=$(realpath -m "${2:-runs/qwen3-8b}")
launch=(accelerate launch --multi_gpu --num_machines 1 --mixed_precision bf16 --dynamo_backend no)

"${launch[@]}" --num_processes 8 "$root/sft/train.py" --config "$root/sft/qwen3-8b.yaml" \
    --data "$data" --output_dir "$output/sft"

# This server takes new weights from anyone who can reach it, so it stays on loopback. The weights arrive in
# buffers of their own, for which its cache must leave room.
CUDA_VISIBLE_DEVICES=6,7 VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 \
    VLLM_USE_FLASHINFER_SAMPLER=0 vllm serve "$output/sft" --gpu-memory-utilization 0.85 \
    --host 127.0.0.1 --port 8000 --tensor-parallel-size 2 --dtype bfloat16 --max-model-len 18432 \
    --logprobs-mode processed_logprobs --weight-transfer-config '{"backend": "nccl"}' >"$output/vllm.log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT

# The ranks take the first four GPUs that they see, and the judge takes the rest.
CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 "${launch[@]}" --num_processes 4 "$root/rl/grpo.py" \
    --config "$root/rl/qwen3-8b.yaml" --model "$output/sft" --data "$data" --output_dir "$output/grpo"
kill "$server"
wait "$server" || true
trap - EXIT

kernelloop eval --vllm --suite kernelbench --levels 1,2 --model "$output/sft" --model "$output/grpo" \
    --output "$output/eval"
