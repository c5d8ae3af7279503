# Ours: correct x (1 + speed_weight x log(speedup) / log(max_speedup)), and on a decoder task
# + bandwidth_weight x its share of bandwidth. The same keys go under `reward:` in a GRPO recipe.
preset: ours
speed_weight: 0.9
max_speedup: 8
step: 0.1
bandwidth_weight: 0.5
