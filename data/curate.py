"""Curation alone: python data/curate.py --config data/tiny.yaml --output runs/data"""

import typer

from kernelloop.cli.common import run_main
from kernelloop.cli.curate import curate

if __name__ == "__main__":
    run_main(lambda: typer.run(curate))
