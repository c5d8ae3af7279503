# A 1M-parameter Llama from scratch, on every family but the decoder's. It is sized for 2 cores.
model: {layers: 4, width: 128, heads: 4, context: 2048, vocabulary: 2048, line_share: 0.02}

judge:
  device: cpu

curate:
  tasks: 5400
  test_tasks: 200
  rl_tasks: 128
  families: [pointwise, pointwise, reduction, reduction, softmax, scan, norm, norm, pool, loss, matmul,
             linear, linear, linear, conv, conv, conv, conv]
  length: [1, 5]
  held_out_pairs: 0.05
  dedupe: tests
  schedules: [1, 1]
  split_share: 0
  select: all

sft:
  max_steps: 4800
  renamed_copies: 7
  train_sampling_strategy: batch_rebalance
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 4
  muon: true
  learning_rate: 4e-3
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 40
  logging_steps: 50
  save_seconds: 120

grpo:
  max_steps: 8
  num_generations: 8
  generation_batch_size: 64
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 8
  max_completion_length: 640
  learning_rate: 3e-5
  save_seconds: 60

evaluate:
  max_new_tokens: 1024
