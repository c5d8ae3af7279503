"""`python sandbox/serve.py --port N` is `kernelloop serve`."""

import sys

from kernelloop.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
