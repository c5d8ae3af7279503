# After `make run`: its SFT model on chains of up to 6 operators, twice what it learned. Compare --sampler uniform.
model: runs/quickstart/sft
data:
  tasks: 64
  test_tasks: 1
  surface: plain
  families: [pointwise]
  ops: [relu, sigmoid, tanh, gelu, abs, neg, add, multiply]
  length: [1, 6]
  constants: 2
  schedules: [1, 1]
  select: all
output_dir: runs/pass-rate

sampler: pass_rate
max_steps: 48
num_generations: 8
per_device_train_batch_size: 64
max_completion_length: 256
learning_rate: 1e-4
