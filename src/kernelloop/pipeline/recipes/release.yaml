# A Llama of under 36 MiB, from scratch, for fused and looped decoder kernels and all that the compiler writes. It is sized
# for one H100 with 16 cores, and `--until prepare` needs no GPU.
model: {layers: 9, width: 384, heads: 6, context: 16384, vocabulary: 5120, line_share: 0.01}

judge:
  device: cuda
  timeout: 60 # A looped answer takes up to 15 s of an idle core to compile.

curate:
  prompt_style: graph
  size: large
  tiny_share: 0.1
  tasks: 512
  test_tasks: 256
  rl_tasks: 384
  families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, conv, conv, conv,
             branches, transformer, conv_block, decoder]
  # Not the decoder's: its answers have no schedule to choose, and a whole batch would wait for one of them to compile.
  rl_families: [pointwise, reduction, softmax, norm, pool, matmul, linear, linear, conv, conv, conv, conv, branches, transformer]
  half_share: 0.15
  held_out_pairs: 0.05
  decoder_features: true
  decoder_leave_out: [gemma-2, olmo-2, granite]
  exclude: [kernelbench] # Not the decoder suite, whose graphs are trained on, at made-up shapes.
  dedupe: tests
  writer: search
  search_budget: 6
  judge_seconds: 45
  select: concur

pretrain: &stream
  draw:
    length: [1, 8] # Long chains are dropped more often than short ones.
    tiny_share: 0.15
    size_shares: {huge: 0.45}
    families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, linear, conv, conv, conv, conv,
               conv, branches, branches, transformer, transformer, conv_block, decoder, decoder, decoder]
  judged_sample: 300
  allow_unchecked: true # So that a CPU can judge the sample: it runs the tiny pairs, and compiles the others.
  examples: 4000
  max_steps: 60000
  max_seconds: 1105
  per_device_train_batch_size: 64 # In one pass: with two of 32, the GPU waits for the host a third of the time.
  block_batches: 16
  repeats: 4 # 14 cores draw under a third of the tokens that the GPU can take.
  dataloader_num_workers: 14
  compile_layers: true
  logging_nan_inf_filter: false # It would wait for the GPU in every step.
  muon: true
  learning_rate: 2e-3
  weight_decay: 0.1
  adam_beta2: 0.98
  warmup_steps: 200
  logging_steps: 100
  save_seconds: 60

# What pre-training leaves unlearned: transposed and 3D convolutions, tails of several stages, real modules and formulas
# in any spelling, and the fragments that `write` cuts a network into.
midtrain:
  <<: *stream
  draw:
    length: [1, 6]
    stage_share: 0.5
    op_weights: {conv3d: 6, conv_transpose2d: 6, conv_transpose3d: 9, global_avg_pool: 4}
    tiny_share: 0.15
    size_shares: {huge: 0.55}
    fragment_shares: {network: 1, module: 0.2, expression: 0.1, transformer: 0.3, conv_block: 0.3}
    families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, linear,
               conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv, conv,
               branches, transformer, conv_block, module, module, module, module, module, module, network, network,
               expression, expression, expression, expression, decoder, decoder]
  examples: null
  max_steps: 8064
  max_seconds: 555
  repeats: 1
  ahead: 0.73 # With the rest from 14 cores, every pair is fresh.
  learning_rate: 1.5e-3

sft: &fine_tuning
  num_train_epochs: 2
  train_sampling_strategy: group_by_length
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 2
  muon: true
  learning_rate: 1e-4
  warmup_steps: 10
  save_seconds: 60

rounds: # Repair pairs start here, since they need the model's own mistakes.
  count: 1
  tasks: 192
  samples: 4
  temperature: 1 # For more mistakes to mend.
  max_new_tokens: 3072
  writer: compiler
  judge_seconds: 55
  repairs: 3
  replay: 1
  sft: *fine_tuning

grpo:
  turns: 2
  sampler: pass_rate
  max_steps: 256
  max_seconds: 200
  # 16 tasks a batch, and four updates from it.
  num_generations: 8
  generation_batch_size: 128
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 2
  max_completion_length: 3072
  compile_ahead: true
  learning_rate: 2e-5
  warmup_steps: 4
  logging_steps: 4
  save_seconds: 60
  save_dtype: float16
  shard_megabytes: 15

evaluate:
  samples: 1
  max_new_tokens: 6144
