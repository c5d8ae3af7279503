"""Draws the README's plot from the table of generation's speeds in docs/measurements.md."""

import io
import re
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from kernelloop.core.files import read_text, write_atomic

DOCS = Path(__file__).parents[1] / "docs"
ROWS = 3
"""The first ones, which all have the same load."""


def main() -> None:
    page = read_text(DOCS / "measurements.md").partition("## Generating text")[2]
    rows = re.findall(r"^\| ([^|]+) \| ([\d,]+) \|", page.replace("`", ""), re.MULTILINE)[:ROWS]
    names, rates = [textwrap.fill(name, 36) for name, _ in rows], [rate for _, rate in rows]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure = Figure(figsize=(7, 2), layout="constrained")
    axes = figure.subplots()
    colours = ["#8a8f98" if "transformers" in name else "#2563a8" for name in names]
    axes.bar_label(axes.barh(names, [int(rate.replace(",", "")) for rate in rates], color=colours), rates, padding=4)
    gpu = re.findall(r"On an? (\w+)", page)[0]
    axes.set(xlabel=f"tokens a second: Llama-3.2-1B on an {gpu}")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    write_atomic(DOCS / "decoder.svg", text.getvalue())


if __name__ == "__main__":
    main()
