# GRPO alone, with no download. A model from scratch writes no code yet, so every reward is 0:
# for real rewards, run sft/smoke.yaml first and add `--model runs/sft-smoke`.
model: {layers: 2, width: 64, heads: 2, context: 1024}
data:
  tasks: 4
  test_tasks: 1
  surface: plain
  families: [pointwise]
  length: [1, 2]
  schedules: [1, 1]
  select: all
output_dir: runs/rl-smoke

max_steps: 2
per_device_train_batch_size: 8
num_generations: 4
max_completion_length: 256
temperature: 0.7
learning_rate: 1e-4
