version: 1
model: {layers: 6, width: 384, heads: 6, context: 4096, vocabulary: 3072, line_share: 0.01}
judge: {policy: null, protocol: kernelloop, baseline: eager}
curate:
  seed: 0
  tasks: 21000
  test_tasks: 400
  rl_tasks: 512
  size: gpu
  tiny_share: 0.75
  families: [pointwise, pointwise, reduction, reduction, softmax, scan, norm, norm, pool, loss, matmul, linear, linear, linear,
    conv, conv, conv, conv]
  ops: [relu, sigmoid, tanh, abs, neg, square, gelu, swish, mish, softplus, softsign, selu, hardsigmoid, hardswish, elu, leaky_relu,
    hardtanh, clamp, add, subtract, multiply, divide, subtract_from, double, cube, gelu_tanh, unit_hardtanh, relu6, celu,
    log_sigmoid, softshrink, clamp_min, clamp_max, where, exp, log, sqrt, rsqrt, sin, cos, atan, erf, bias, scale, shift,
    ceiling, floor, prelu, add_input, subtract_input, multiply_input, scale_rows, scale_by_argument, mask, residual, gate,
    difference, triu, tril, glu, dropout, flatten, transpose, sum, mean, max, min, logsumexp, var, std, length, argmax, argmin,
    total_sum, total_mean, total_max, softmax, log_softmax, cumsum, cumprod, reverse_cumsum, exclusive_cumsum, layer_norm,
    rms_norm, rms_scale, l1_norm, l2_norm, center, frobenius_norm, batch_norm, group_norm, instance_norm, max_pool1d, max_pool2d,
    max_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, global_avg_pool, global_max_pool, mse_loss, l1_loss, smooth_l1_loss, huber_loss,
    bce_loss, hinge_loss, kl_loss, cross_entropy, triplet_loss, cosine_loss, linear, matmul, matmul_tn, matmul_nt, matmul_tt,
    bmm, scores, tensor_matmul, matvec, matmul_column, matmul_weight, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d,
    conv_transpose3d, depthwise_conv1d, depthwise_conv2d]
  length: [1, 6]
  constants: null
  surface: varied
  held_out_pairs: 0.05
  schedules: [1, 1]
  split_share: 0.03
  library_share: 1.0
  imports: []
  test_share: 0.1
  exclude: [KernelBench, decoder]
  dedupe: tests
  teacher: null
  judge_seconds: 190.0
  retime: false
  select: all
  noise: 0.02
  rl_pass_rate: null
  rl_reasoning_tokens: null
  format: jsonl
  validation_share: 0.0
  plots: false
sft: {seed: 0, lora: null, muon: true, max_seconds: 280.0, save_seconds: 60.0, save_dtype: float16, shard_megabytes: 15, renamed_copies: 8,
  compile_layers: true, max_steps: 6000, train_sampling_strategy: group_by_length, per_device_train_batch_size: 128, dataloader_drop_last: true,
  dataloader_num_workers: 1, logging_nan_inf_filter: false, learning_rate: 0.002, weight_decay: 0.7, adam_beta2: 0.98, warmup_steps: 50.0,
  logging_steps: 50.0}
grpo:
  seed: 0
  lora: null
  muon: false
  max_seconds: 130.0
  save_seconds: 60.0
  save_dtype: float16
  shard_megabytes: 15
  reward: {preset: ours, speed_weight: 0.9, max_speedup: 8.0, step: 0.1, bandwidth_weight: 0.5, bandwidth_tb_s: 3.0, tie: 0.02,
    tie_us: 0.4}
  max_prompt_length: null
  turns: 1
  discount: 0.4
  sampler: uniform
  language: triton
  compile_ahead: true
  max_steps: 128
  num_generations: 8
  generation_batch_size: 512
  per_device_train_batch_size: 64
  max_completion_length: 768
  cache_implementation: static
  learning_rate: 2.0e-05
  warmup_steps: 8.0
  logging_steps: 8.0
evaluate: {samples: 1, temperature: null, max_new_tokens: 1024, seed: 0}
