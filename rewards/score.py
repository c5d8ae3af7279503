"""kernelloop judge --batch FILE.jsonl --json | python rewards/score.py [--config rewards/default.yaml]"""

from kernelloop.cli.train import score

if __name__ == "__main__":
    score()
