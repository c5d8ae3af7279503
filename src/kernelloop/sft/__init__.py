"""Supervised fine-tuning on TRL's SFTTrainer. Input is checked before torch is imported."""

from kernelloop.sft.config import SftConfig
from kernelloop.sft.train import train_sft

__all__ = ["SftConfig", "train_sft"]
