version: 1
model: {layers: 9, width: 384, heads: 6, context: 16384, vocabulary: 5120, line_share: 0.01}
judge: {policy: null, protocol: kernelloop, baseline: eager, narrow_products: false}
curate:
  seed: 0
  tasks: 512
  test_tasks: 256
  rl_tasks: 384
  size: large
  tiny_share: 0.1
  size_shares: {}
  families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, conv, conv, conv, branches, transformer,
    conv_block, decoder]
  rl_families: [pointwise, reduction, softmax, norm, pool, matmul, linear, linear, conv, conv, conv, conv, branches, transformer]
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
  op_weights: {}
  length: [1, 6]
  stage_share: null
  constants: null
  surface: varied
  decoder_features: true
  decoder_leave_out: [gemma-2, olmo-2, granite]
  held_out_pairs: 0.05
  half_share: 0.15
  backward_share: 0.0
  fragment_shares: {}
  writer: search
  search_budget: 6
  schedules: [1, 2]
  split_share: 0.05
  library_share: 1.0
  prompt_style: graph
  imports: []
  test_share: 0.1
  exclude: [KernelBench]
  dedupe: tests
  teacher: null
  judge_seconds: 45.0
  retime: true
  select: concur
  noise: 0.02
  repairs: 0
  rl_pass_rate: null
  rl_reasoning_tokens: null
  format: jsonl
  validation_share: 0.0
  plots: false
pretrain:
  seed: 0
  lora: null
  muon: true
  max_seconds: 1105.0
  save_seconds: 60.0
  save_dtype: null
  shard_megabytes: null
  eval_data: null
  eval_tasks: null
  keep_steps: null
  keep_optimizer: true
  allow_change: false
  eval_judge: true
  renamed_copies: null
  compile_layers: true
  draw:
    length: [1, 8]
    tiny_share: 0.15
    size_shares: {huge: 0.45}
    families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, linear, conv, conv, conv, conv,
      conv, branches, branches, transformer, transformer, conv_block, decoder, decoder, decoder]
  judged_sample: 300
  allow_unchecked: true
  examples: 4000
  repeats: 4
  block_batches: 16
  ahead: 0.0
  max_steps: 60000
  per_device_train_batch_size: 64
  dataloader_num_workers: 14
  logging_nan_inf_filter: false
  learning_rate: 0.002
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 200.0
  logging_steps: 100.0
midtrain:
  seed: 0
  lora: null
  muon: true
  max_seconds: 555.0
  save_seconds: 60.0
  save_dtype: null
  shard_megabytes: null
  eval_data: null
  eval_tasks: null
  keep_steps: null
  keep_optimizer: true
  allow_change: false
  eval_judge: true
  renamed_copies: null
  compile_layers: true
  draw:
    length: [1, 6]
    stage_share: 0.5
    op_weights: {conv3d: 6, conv_transpose2d: 6, conv_transpose3d: 9, global_avg_pool: 4}
    tiny_share: 0.15
    size_shares: {huge: 0.55}
    fragment_shares: {network: 1, module: 0.2, expression: 0.1, transformer: 0.3, conv_block: 0.3}
    families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, linear, conv, conv, conv, conv,
      conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, branches, transformer, conv_block,
      module, module, module, module, module, module, network, network, expression, expression, expression, expression, decoder,
      decoder]
  judged_sample: 300
  allow_unchecked: true
  examples: null
  repeats: 1
  block_batches: 16
  ahead: 0.73
  max_steps: 8064
  per_device_train_batch_size: 64
  dataloader_num_workers: 14
  logging_nan_inf_filter: false
  learning_rate: 0.0015
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 200.0
  logging_steps: 100.0
sft: {seed: 0, lora: null, muon: true, max_seconds: null, save_seconds: 60.0, save_dtype: null, shard_megabytes: null, eval_data: null,
  eval_tasks: null, keep_steps: null, keep_optimizer: true, allow_change: false, eval_judge: true, renamed_copies: null, compile_layers: false,
  num_train_epochs: 2.0, train_sampling_strategy: group_by_length, per_device_train_batch_size: 8, gradient_accumulation_steps: 2,
  learning_rate: 0.0001, warmup_steps: 10.0}
rounds:
  samples: 4
  temperature: 1.0
  max_new_tokens: 3072
  seed: 0
  count: 1
  tasks: 192
  turns: 1
  vllm: false
  writer: compiler
  search_budget: 8
  judge_seconds: 55.0
  select: fastest
  repairs: 3
  replay: 1.0
  sft: {seed: 0, lora: null, muon: true, max_seconds: null, save_seconds: 60.0, save_dtype: null, shard_megabytes: null, eval_data: null,
    eval_tasks: null, keep_steps: null, keep_optimizer: true, allow_change: false, eval_judge: true, renamed_copies: null,
    compile_layers: false, num_train_epochs: 2.0, train_sampling_strategy: group_by_length, per_device_train_batch_size: 8,
    gradient_accumulation_steps: 2, learning_rate: 0.0001, warmup_steps: 10.0}
grpo:
  seed: 0
  lora: null
  muon: false
  max_seconds: 200.0
  save_seconds: 60.0
  save_dtype: float16
  shard_megabytes: 15
  eval_data: null
  eval_tasks: null
  keep_steps: null
  keep_optimizer: true
  allow_change: false
  reward: {preset: ours, speed_weight: 0.9, max_speedup: 8.0, step: 0.1, bandwidth_weight: 0.5, bandwidth_tb_s: 3.0, tie: 0.02,
    tie_us: 0.4}
  max_prompt_length: null
  turns: 2
  discount: 0.4
  sampler: pass_rate
  curriculum:
    levels: 4
    groups: []
    pass_rate: 0.6
    window: 32
    review: 0.25
    patience: null
  language: triton
  compile_ahead: true
  max_steps: 256
  num_generations: 8
  generation_batch_size: 128
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 2
  max_completion_length: 3072
  learning_rate: 2.0e-05
  warmup_steps: 4.0
  logging_steps: 4.0
evaluate: {samples: 1, temperature: null, max_new_tokens: 6144, seed: 0}
