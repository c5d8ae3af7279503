"""Write the keys of the installed TRL into the package. Run it when the lock moves TRL or transformers."""

import json

from kernelloop.core.files import write_atomic
from kernelloop.training.options import KNOWN_KEYS, installed_keys, installed_versions

keys = {trainer: installed_keys(trainer) for trainer in ("sft", "grpo")}
write_atomic(KNOWN_KEYS, json.dumps({"versions": installed_versions()} | keys, indent=1) + "\n")
