"""Draws the speed-ups in the output of `smalt bench --json`, one panel for each device.

python docs/draw_chart.py h100.json cpu.json -o docs/speed-ups.svg
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

# Mid-tones, which can be read on a light page and on a dark one.
INK, FASTER, SLOWER = "#777f89", "#2f81d6", "#d9640f"
INCHES_A_ROW = 0.2
STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "smalt",  # The same figures give the same file.
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


@dataclass(frozen=True)
class Bar:
    label: str
    peer: str
    speed_up: float
    recorded: bool


def bars_of(results: list[dict[str, Any]]) -> list[Bar]:
    """A bar for each row that has a peer, against the fastest."""
    rows = [row for row in results if row["peers"] or row["recorded"]]
    names = Counter((row["workload"], row["task"]) for row in rows)
    bars = []
    for row in rows:
        times = [(time, False, peer) for peer, time in row["peers"].items()]
        times += [(time, True, peer) for peer, time in row["recorded"].items()]
        seconds, recorded, peer = min(times)
        label = f"{row['workload']} {row['task']}"
        if names[row["workload"], row["task"]] > 1:
            label += f", {distinction(row, rows)}"
        bars.append(Bar(label, peer, seconds / row["seconds"], recorded))
    return bars


def distinction(row: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    """The parts of a row's size that not all the rows of its name share."""
    name = row["workload"], row["task"]
    sizes = [
        other["size"].split(", ") for other in rows if (other["workload"], other["task"]) == name
    ]
    return ", ".join(part for part in row["size"].split(", ") if not all(part in s for s in sizes))


def paint(faster: bool, recorded: bool) -> dict[str, Any]:
    colour = FASTER if faster else SLOWER
    return {"edgecolor": colour, "facecolor": "none" if recorded else colour, "linewidth": 1.2}


def draw_panel(axes: Axes, title: str, bars: list[Bar], powers: range) -> None:
    for place, bar in enumerate(bars):
        axes.barh(place, bar.speed_up - 1, 0.62, 1, **paint(bar.speed_up >= 1, bar.recorded))
        digits = (bar.speed_up < 2) + (bar.speed_up < 20)
        text = f"{bar.speed_up:.{digits}f}\N{MULTIPLICATION SIGN}  {bar.peer}"
        end = max(bar.speed_up, 1), place
        axes.annotate(text, end, (5, 0), textcoords="offset points", va="center")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xscale("log", base=2)
    axes.set_xticks([2.0**power for power in powers], [f"{2.0**power:g}" for power in powers])
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.axvline(1, color=INK, linewidth=1)
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(INK)


def draw(panels: list[tuple[str, list[Bar]]]) -> Figure:
    heights = [len(bars) for _, bars in panels]
    inches = INCHES_A_ROW * sum(heights) + 0.6 * len(panels) + 0.6
    figure = Figure((8, inches), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    logarithms = [0, *(math.log2(bar.speed_up) for _, bars in panels for bar in bars)]
    powers = range(math.floor(min(logarithms)), math.ceil(max(logarithms)) + 1)
    for axes, (title, bars) in zip(grid[:, 0], panels, strict=True):
        draw_panel(axes, title, bars, powers)
        axes.set_xlim(2.0 ** powers[0], 2.0 ** (powers[-1] + 1))
    grid[-1, 0].set_xlabel("The fastest peer's time over Smalt's")
    keys = [
        Patch(label="Peer run alongside", **paint(True, False)),
        Patch(label="Peer's time recorded earlier", **paint(True, True)),
        Patch(label="The peer wins", **paint(False, False)),
    ]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def read_report(path: Path) -> tuple[str, list[dict[str, Any]]]:
    try:
        report = json.loads(path.read_text())
        return report["device"]["description"], report["results"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not the output of `smalt bench --json`: {error!r}") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("reports", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="SVG")
    arguments = parser.parse_args(argv)
    results: dict[str, list[dict[str, Any]]] = {}
    for path in arguments.reports:
        device, rows = read_report(path)
        results.setdefault(device, []).extend(rows)
    panels = [(device, bars_of(rows)) for device, rows in results.items()]
    for device, bars in panels:
        if not bars:
            raise SystemExit(
                f"no row on {device} has a peer; install them, and leave out --no-peers"
            )
    with mpl.rc_context(STYLE):
        draw(panels).savefig(arguments.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
