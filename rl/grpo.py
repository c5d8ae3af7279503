"""python rl/grpo.py --config rl/smoke.yaml"""

from kernelloop.cli.train import grpo

if __name__ == "__main__":
    grpo()
