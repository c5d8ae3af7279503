# A tiny Llama from scratch learns to fuse short chains of pointwise operators. Two cores are enough.
model: {layers: 2, width: 96, heads: 4, context: 1024}

curate:
  tasks: 400
  test_tasks: 16
  surface: plain
  families: [pointwise]
  ops: [relu, sigmoid, abs, neg, add, multiply]
  length: [1, 3]
  constants: 2
  schedules: [1, 1]
  split_share: 0
  select: all

sft:
  max_steps: 700
  per_device_train_batch_size: 8
  muon: true
  learning_rate: 4e-3
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 30
  save_seconds: 30

grpo:
  max_steps: 6
  num_generations: 4
  per_device_train_batch_size: 24
  max_completion_length: 192
  learning_rate: 1e-4
  save_seconds: 30

evaluate:
  max_new_tokens: 192
