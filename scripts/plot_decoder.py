"""Draws the README's plot from the table of speeds in docs/decoder.md."""

import io
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from kernelloop.core.files import read_text, write_atomic

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    page = read_text(DOCS / "decoder.md").partition("## Speed")[2]
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) \| (\d+)% \|", page.replace("`", ""), re.MULTILINE)
    names, times, shares = zip(*rows, strict=True)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [*map(int, shares)], color=["#2563a8" if "launch" in name else "#8a8f98" for name in names])
    axes.bar_label(bars, [f"{share}%, {ms} ms" for share, ms in zip(shares, times, strict=True)], padding=4)
    gpu = re.findall(r"On an? (\w+)", page)[0]
    axes.set(xlim=(0, 100), xlabel=f"% of copy bandwidth: one decode step of Llama-3.2-1B on an {gpu}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    write_atomic(DOCS / "decoder.svg", text.getvalue())


if __name__ == "__main__":
    main()
