# A 1M-parameter Llama from scratch, on every family but the decoder's. It takes about two hours on 2 cores.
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
  max_steps: 4000

grpo:
  max_steps: 8
