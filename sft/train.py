"""accelerate launch sft/train.py --config sft/smoke.yaml"""

from kernelloop.cli.train import sft

if __name__ == "__main__":
    sft()
