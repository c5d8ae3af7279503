"""`python eval/run.py --suite ... --model ... --output ...` is `kernelloop eval`."""

import sys

from kernelloop.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "eval")
    main()
