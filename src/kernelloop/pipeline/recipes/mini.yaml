# An 11M-parameter Llama from scratch, on every family but the decoder's, rewarded on measured speedup. Sized for one H100
# with 16 cores, where each stage has a wall-clock budget; on a slower machine, raise judge_seconds and both max_seconds.
model: {layers: 6, width: 384, heads: 6, context: 4096, vocabulary: 3072, line_share: 0.01}

judge:
  device: cuda
  timeout: 10

curate:
  size: gpu
  tasks: 21000
  tiny_share: 0.75 # A CPU can judge these beforehand,
  retime: false # and its verdicts stand.
  test_tasks: 400
  rl_tasks: 512
  families: [pointwise, pointwise, reduction, reduction, softmax, scan, norm, norm, pool, loss, matmul,
             linear, linear, linear, conv, conv, conv, conv]
  length: [1, 6]
  held_out_pairs: 0.05
  dedupe: tests
  schedules: [1, 1]
  split_share: 0.03
  judge_seconds: 190
  select: all # Slow schedules stay, so that GRPO has something to prefer.

sft:
  max_steps: 6000
  max_seconds: 280
  renamed_copies: 8
  compile_layers: true
  train_sampling_strategy: group_by_length
  per_device_train_batch_size: 128
  dataloader_drop_last: true
  dataloader_num_workers: 1
  logging_nan_inf_filter: false # It would wait for the GPU in every step.
  muon: true
  learning_rate: 2e-3
  weight_decay: 0.7 # Each pair is seen dozens of times.
  adam_beta2: 0.98
  warmup_steps: 50
  logging_steps: 50
  save_seconds: 60
  save_dtype: float16 # Not bfloat16: from such weights, autocast would round GRPO's first small updates away.
  shard_megabytes: 15

grpo:
  max_steps: 128
  max_seconds: 130
  # 64 tasks a batch, and eight updates from it.
  num_generations: 8
  generation_batch_size: 512
  per_device_train_batch_size: 64
  max_completion_length: 768
  cache_implementation: static
  compile_ahead: true
  learning_rate: 2e-5
  warmup_steps: 8
  logging_steps: 8
  save_seconds: 60
  save_dtype: float16
  shard_megabytes: 15

evaluate:
  samples: 1
  max_new_tokens: 1024
