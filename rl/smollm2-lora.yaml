# Goes on training the adapter that sft/smollm2-lora.yaml wrote, on the same tasks.
model: runs/smollm2-sft
data: runs/smollm2-sft/data
output_dir: runs/smollm2-grpo

max_steps: 2
num_generations: 4
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
max_completion_length: 448
temperature: 0.8
learning_rate: 5e-5
save_seconds: 60
