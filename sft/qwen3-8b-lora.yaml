# Qwen3-8B with LoRA on one GPU of 80 GB: scripts/qwen3-8b-lora.sh starts it. Run only for a few passes.
# Rank and rate are those reported for ConCuR. docs/scaling.md says what it needs.
model: Qwen/Qwen3-8B
lora: {rank: 32, alpha: 32}
data: runs/qwen3-8b-lora/data
output_dir: runs/qwen3-8b-lora/sft

learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_steps: 20
num_train_epochs: 3
max_length: 16384
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
gradient_checkpointing: true
save_seconds: 900
logging_steps: 1
