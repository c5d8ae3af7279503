# Goes on training the adapter of sft/qwen3-8b-lora.yaml on one GPU of 80 GB, where vLLM sleeps between batches.
# scripts/qwen3-8b-lora.sh starts it. Never run. Clipping is Dr. Kernel's; the rate is ten times theirs, for LoRA.
model: runs/qwen3-8b-lora/sft
data: runs/qwen3-8b-lora/data
output_dir: runs/qwen3-8b-lora/grpo

sampler: pass_rate

max_steps: 300
learning_rate: 1e-5
lr_scheduler_type: constant
epsilon: 0.2
epsilon_high: 0.28
num_generations: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 64 # 8 tasks a step.
max_prompt_length: 4096
max_completion_length: 8192

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.6
vllm_enable_sleep_mode: true
gradient_checkpointing: true
save_seconds: 900
