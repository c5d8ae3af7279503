# The default reward. The same keys go under `reward:` in a GRPO recipe.
speed_weight: 0.9
max_speedup: 8
step: 0.1
