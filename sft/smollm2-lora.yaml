# A LoRA adapter on a real pretrained model, small enough for a CPU. It downloads 270 MB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 16, alpha: 32}
data:
  tasks: 24
  test_tasks: 4
  surface: plain
  families: [pointwise]
  ops: [relu, sigmoid, abs, neg, add, multiply]
  length: [1, 2]
  schedules: [1, 1]
  split_share: 0
  select: all
output_dir: runs/smollm2-sft

max_steps: 60
per_device_train_batch_size: 1
learning_rate: 2e-3
warmup_steps: 3
logging_steps: 5
save_seconds: 60
