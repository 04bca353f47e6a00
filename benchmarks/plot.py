"""Draw the README's plot from recorded/drawn.csv, which has each drawn shape's ratio to its peer.

Needs matplotlib. The ratios are those of drawn.py, attention.py and decode.py.
"""

import csv
import random
import statistics
from pathlib import Path

HERE = Path(__file__).parent
RATIOS = HERE / "recorded/drawn.csv"
TICKS = [0.75, 1, 1.5, 2, 3, 5, 8]


def read_dots():
    with RATIOS.open(newline="") as file:
        return list(csv.DictReader(file))


def replace_line(work, ratios):
    """Give a line of the plot new pairs of a shape and a ratio. It keeps its place and its peer."""
    dots = read_dots()
    start = [dot["work"] for dot in dots].index(work)
    new = [{**dots[start], "shape": shape, "ratio": f"{ratio:.3f}"} for shape, ratio in ratios]
    later = [dot for dot in dots[start:] if dot["work"] != work]
    with RATIOS.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dots[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows([*dots[:start], *new, *later])


def main():
    import matplotlib.pyplot as plt  # Nothing else needs it, so it is not installed with kbuild.

    ratios = {}
    for dot in read_dots():
        ratios.setdefault(f"{dot['work']}  ({dot['peer']})", []).append(float(dot["ratio"]))

    figure, axes = plt.subplots(figsize=(8.5, 4.4), layout="constrained")
    jitter = random.Random(0)
    for line, own in enumerate(ratios.values()):
        heights = [line + jitter.uniform(-0.22, 0.22) for _ in own]
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in own]
        axes.scatter(own, heights, s=9, c=colours, alpha=0.7, linewidths=0)
        axes.vlines(statistics.geometric_mean(own), line - 0.36, line + 0.36, color="black")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(ratios)), ratios)
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over kbuild's, on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs/images/drawn.png", dpi=110)


if __name__ == "__main__":
    main()
