# Every stage in about a minute on 2 cores, with no download. Too small to learn much.
model: {layers: 2, width: 64, heads: 2, context: 1024}

curate:
  tasks: 8
  test_tasks: 2
  surface: plain
  families: [pointwise]
  ops: [relu, sigmoid, abs, neg, add, multiply]
  length: [1, 2]
  schedules: [1, 1]
  split_share: 0
  select: all

sft:
  max_steps: 160
  per_device_train_batch_size: 4
  learning_rate: 8e-3
  warmup_steps: 5
  muon: true

grpo:
  max_steps: 2
  per_device_train_batch_size: 8
  num_generations: 4
  max_completion_length: 256
  temperature: 0.7
  learning_rate: 1e-4

evaluate:
  max_new_tokens: 256
