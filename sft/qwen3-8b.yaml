# Qwen3-8B, all weights, sharded over 8 GPUs of 80 GB: scripts/qwen3-8b-node.sh starts it. Never run.
# Rate, batch, epochs and length are those of Dr. Kernel's 8B script. docs/scaling.md has the memory arithmetic.
model: Qwen/Qwen3-8B
data: runs/qwen3-8b/data
output_dir: runs/qwen3-8b/sft

learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_steps: 20
num_train_epochs: 4
max_length: 18432
per_device_train_batch_size: 1
gradient_accumulation_steps: 8 # 64 samples a step.
gradient_checkpointing: true
fsdp: true
fsdp_config: {state_dict_type: SHARDED_STATE_DICT}
save_seconds: 1800
logging_steps: 1
