"""Draws the plots of the README and of docs/measurements.md, from that page's tables."""

import io
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelloop.core.files import read_text, write_atomic

DOCS = Path(__file__).parents[1] / "docs"
BLUE, GREY = "#2563a8", "#8a8f98"


def rows(section: str) -> list[list[str]]:
    """The cells of every table under this heading."""
    text = read_text(DOCS / "measurements.md").partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", text.replace("`", ""), re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


def bars(figures: Mapping[str, str], label: str) -> Axes:
    axes = Figure(figsize=(7, 0.7 + 0.33 * len(figures)), layout="constrained").subplots()
    colours = [GREY if "transformers" in name else BLUE for name in figures]
    lengths = [float(figure.replace(",", "")) for figure in figures.values()]
    axes.bar_label(axes.barh([*figures], lengths, color=colours), [*figures.values()], padding=4)
    axes.set(xlabel=label)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Axes, name: str) -> None:
    axes.figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    write_atomic(DOCS / name, text.getvalue())


def speedups() -> Axes:
    """Without the tasks that algebra collapses, and the models whose traced mask flatters them."""
    figures = {f"optimize: {row[0]}": row[4] for row in rows("Optimized models")[2:6]}
    figures |= {f"the writer: KernelBench's {row[1]}": row[-1].split(",")[0] for row in rows("The writer")[2:5]}
    figures["looped decoder kernels"] = next(row[4] for row in rows("The looped kernel") if row[0] == "looped")
    axes = bars(figures, "times as fast as torch.compile, on an H100")
    axes.axvline(1, color=GREY, linestyle="--")
    return axes


def generation() -> Axes:
    """The table's first rows, which all have the same load."""
    figures = {textwrap.fill(row[0], 44): row[1] for row in rows("Generating text")[2:5]}
    return bars(figures, "tokens a second: Llama-3.2-1B on an H100")


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    save(speedups(), "speedups.svg")
    save(generation(), "decoder.svg")
