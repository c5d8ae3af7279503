"""What SFT and GRPO share. Only `config`, `inputs`, `launch`, `options` and `output` can be imported without torch."""

import os

# TRL reports each trainer's start to the hub, which reads this variable once, when it is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
