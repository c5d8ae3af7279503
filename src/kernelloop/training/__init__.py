"""What SFT and GRPO share. `loop`, `models` and what they use import torch; the rest do not."""

import os

# TRL reports each trainer's start to the hub, which reads this variable once, when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
