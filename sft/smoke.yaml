# SFT alone, with no download: a tiny Llama from scratch, on a few pairs that are curated first.
model: {layers: 2, width: 64, heads: 2, context: 1024}
data:
  tasks: 8
  test_tasks: 1
  surface: plain
  families: [pointwise]
  length: [1, 2]
  schedules: [1, 1]
  select: all
output_dir: runs/sft-smoke

max_steps: 160
per_device_train_batch_size: 4
learning_rate: 8e-3
warmup_steps: 5
muon: true
