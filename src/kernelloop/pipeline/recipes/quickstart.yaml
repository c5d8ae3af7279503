# A tiny Llama from scratch learns to fuse short chains of pointwise operators. Two cores are enough.
model: {layers: 2, width: 96, heads: 4, context: 1024}

curate:
  tasks: 400
  test_tasks: 32
  surface: plain
  families: [pointwise]
  ops: [relu, sigmoid, tanh, gelu, abs, neg, add, multiply]
  length: [1, 3]
  constants: 2
  schedules: [1, 1]
  split_share: 0
  select: all

sft:
  max_steps: 800
  per_device_train_batch_size: 8
  muon: true
  learning_rate: 4e-3
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 30
  save_seconds: 30

grpo:
  max_steps: 12
  num_generations: 8
  per_device_train_batch_size: 64
  max_completion_length: 224
  temperature: 1.2 # Without a GPU all right answers earn the same, so a group needs a mistake to learn from.
  learning_rate: 1e-4
  save_seconds: 30

evaluate:
  samples: 4
  max_new_tokens: 224
