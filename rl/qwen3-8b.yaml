# Qwen3-8B on one node of 8 GPUs of 80 GB: four train, two generate and two judge. scripts/qwen3-8b-node.sh starts it.
# Never run. Rate, batch, turns, clipping and lengths are those of Dr. Kernel's 8B script, and the discount is Kevin's.
model: runs/qwen3-8b/sft
data: runs/qwen3-8b/data
output_dir: runs/qwen3-8b/grpo

sampler: pass_rate
turns: 3
discount: 0.4

max_steps: 300
learning_rate: 1e-6
lr_scheduler_type: constant
epsilon: 0.2
epsilon_high: 0.28
num_generations: 16
per_device_train_batch_size: 1
gradient_accumulation_steps: 64 # With four ranks, 16 tasks a step.
max_prompt_length: 10240
max_completion_length: 8192

use_vllm: true
vllm_mode: server
vllm_server_port: 8000
vllm_server_timeout: 1200
vllm_importance_sampling_clip_max: 2.0
ddp_timeout: 7200 # The other ranks wait while the server writes a whole turn.
gradient_checkpointing: true
fsdp: true
fsdp_config: {state_dict_type: SHARDED_STATE_DICT}
save_seconds: 1800
save_dtype: bfloat16
