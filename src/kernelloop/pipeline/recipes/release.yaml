# A Llama of under 36 MiB, from scratch, for fused and looped decoder kernels and all that the compiler writes. It is meant
# for one H100 with 16 cores. It has never been run at this size, so its counts and rates are first guesses.
model: {layers: 8, width: 384, heads: 6, context: 16384, vocabulary: 6144, line_share: 0.01}

judge:
  device: cuda
  timeout: 30

curate:
  prompt_style: graph
  size: gpu
  tiny_share: 0.25
  tasks: 4000
  test_tasks: 400
  rl_tasks: 1024
  families: [pointwise, reduction, softmax, scan, norm, pool, loss, matmul, linear, linear, conv, conv, conv,
             branches, branches, transformer, conv_block, decoder, decoder, decoder]
  half_share: 0.2
  held_out_pairs: 0.05
  decoder_features: true
  decoder_leave_out: [gemma-2, olmo-2, granite]
  exclude: [kernelbench] # Not the decoder suite, whose graphs are trained on, at made-up shapes.
  dedupe: tests
  writer: search
  search_budget: 16
  select: concur

pretrain:
  judged_sample: 500
  max_steps: 40000
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 4
  block_batches: 16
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

sft: &fine_tuning
  num_train_epochs: 2
  train_sampling_strategy: group_by_length
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 2
  muon: true
  learning_rate: 2e-4
  warmup_steps: 10
  save_seconds: 60

rounds: # Repair pairs start here, since they need the model's own mistakes.
  count: 4
  tasks: 256
  samples: 8
  max_new_tokens: 12288
  search_budget: 16
  repairs: 2
  replay: 2
  sft: *fine_tuning

grpo:
  turns: 2
  sampler: pass_rate
  max_steps: 1024
  # 16 tasks a batch, and four updates from it.
  num_generations: 8
  generation_batch_size: 128
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 8
  max_completion_length: 8192 # The rest of the context is for the prompt, the first answer and its feedback.
  compile_ahead: true
  learning_rate: 2e-5
  warmup_steps: 8
  logging_steps: 4
  save_seconds: 60
  save_dtype: float16
  shard_megabytes: 15

evaluate:
  samples: 1
  max_new_tokens: 12288
