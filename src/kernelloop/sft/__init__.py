"""Supervised fine-tuning on TRL's SFTTrainer. Input is checked before torch is imported."""

from kernelloop.sft.train import SftConfig, train_sft

__all__ = ["SftConfig", "train_sft"]
