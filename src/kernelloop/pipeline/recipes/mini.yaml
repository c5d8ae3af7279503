# An 11M-parameter Llama from scratch, rewarded on measured speedup. Sized for one H100 with 16 cores, where each
# stage has a wall-clock budget; on a slower machine, raise judge_seconds and both max_seconds.
model: {layers: 6, width: 384, heads: 6, context: 4096, vocabulary: 4096}

judge:
  device: cuda
  timeout: 20

curate:
  size: gpu
  tasks: 5000
  test_tasks: 200
  rl_tasks: 256
  # What 70 seconds of SFT can learn. The defaults hold far more, and need far more data.
  surface: tidy
  families: [pointwise, reduction, softmax, norm, linear]
  ops: [relu, sigmoid, tanh, abs, neg, square, gelu, swish, mish, softplus, softsign, selu, hardsigmoid, hardswish, elu,
        leaky_relu, hardtanh, clamp, add, subtract, multiply, divide, sum, mean, max, min, logsumexp, softmax,
        log_softmax, layer_norm, rms_norm, rms_scale, l1_norm, l2_norm, linear]
  length: [1, 4]
  schedules: [1, 1]
  split_share: 0.1
  judge_seconds: 145
  select: all # Slow schedules stay, so that GRPO has something to prefer.

sft:
  max_steps: 2400
  max_seconds: 70
  per_device_train_batch_size: 32
  dataloader_drop_last: true
  muon: true
  learning_rate: 2e-3
  weight_decay: 0.3
  adam_beta2: 0.98
  warmup_steps: 50
  logging_steps: 20
  save_seconds: 30
  save_dtype: float16 # Not bfloat16: from such weights, autocast would round GRPO's first small updates away.
  shard_megabytes: 15

grpo:
  max_steps: 48
  max_seconds: 85
  # 32 tasks a batch, and two updates from it.
  num_generations: 8
  generation_batch_size: 256
  per_device_train_batch_size: 128
  max_completion_length: 512
  cache_implementation: static
  learning_rate: 3e-5
  warmup_steps: 2
  logging_steps: 2
  save_seconds: 30
  save_dtype: bfloat16
  shard_megabytes: 15

evaluate:
  max_new_tokens: 512
