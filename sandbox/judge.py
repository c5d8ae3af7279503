"""`python sandbox/judge.py TASK ANSWER` is `kernelloop judge`."""

import sys

from kernelloop.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "judge")
    main()
