"""Draws the README's chart: `python -m benchmarks.chart RESULTS.json docs/speed.svg`.

`python -m benchmarks.speed --json RESULTS.json` writes the times.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.workloads import LARGE

# For each epilogue, each contender's time as a multiple of the plain GEMM's.
Ratios = Mapping[str, Mapping[str, float]]

OUR_COLOURS = {"evt": "#0b62c4", "evt, tuned": "#6db3f2"}
PEER_COLOURS = ("#e69f00", "#8c8c8c", "#009e73", "#cc79a7", "#d55e00")
GAP = 0.9  # Between two epilogues, in bars.
STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "evt",  # Otherwise the ids are random.
}


def ratios_at(rows: Sequence[Mapping[str, Any]], shape: Sequence[int]) -> Ratios:
    return {
        row["title"]: {
            name: time / row["times"]["baseline"]
            for name, time in row["times"].items()
            if name != "baseline"
        }
        for row in rows
        if tuple(row["shape"]) == tuple(shape)
    }


def colours_of(panels: Sequence[Ratios]) -> dict[str, str]:
    names = dict.fromkeys(name for panel in panels for bars in panel.values() for name in bars)
    ours = {name: colour for name, colour in OUR_COLOURS.items() if name in names}
    peers = [name for name in names if name not in ours]
    return ours | dict(zip(peers, PEER_COLOURS[: len(peers)], strict=True))


def place_bars(panels: Sequence[Ratios], names: Sequence[str]) -> dict[str, dict[str, float]]:
    """The same place in every panel, for the epilogues that were timed at all the shapes."""
    places, y = {}, 0.0
    for title in (title for title in panels[0] if all(title in panel for panel in panels)):
        timed = [name for name in names if any(name in panel[title] for panel in panels)]
        places[title] = {name: y + index for index, name in enumerate(timed)}
        y += len(timed) + GAP
    return places


def draw_panel(
    axes: Axes, panel: Ratios, places: Mapping[str, Mapping[str, float]], colours: Mapping[str, str]
) -> None:
    for title, place in places.items():
        for name, ratio in panel[title].items():
            axes.barh(place[name], ratio, height=0.9, color=colours[name])
            weight = "bold" if name in OUR_COLOURS else "normal"
            # Labels keep clear of the line at 1.
            x = max(ratio, 1) + 0.03
            axes.text(x, place[name], f"{ratio:.2f}", va="center", size=7.5, weight=weight)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.16, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(results: Mapping[str, Any]) -> Figure:
    panels = [ratios_at(results["rows"], shape) for shape in LARGE]
    colours = colours_of(panels)
    places = place_bars(panels, list(colours))
    if not places:
        raise SystemExit("no epilogue in these results was timed at all the large shapes")
    height = sum(len(place) + GAP for place in places.values())

    # Its own white ground makes it read the same on a dark page.
    figure = Figure((9.5, 1.3 + 0.15 * height), layout="constrained", facecolor="white")
    all_axes = figure.subplots(1, len(LARGE), sharex=True, sharey=True)
    for axes, shape, panel in zip(all_axes, LARGE, panels, strict=True):
        draw_panel(axes, panel, places, colours)
        axes.set_title(" × ".join(map(str, shape)), size=10)
    middles = [sum(place.values()) / len(place) for place in places.values()]
    all_axes[0].set_yticks(middles, list(places))
    all_axes[0].invert_yaxis()

    keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    caption = "Time ÷ that of the plain GEMM, at m × n × k. At 1.0 the epilogue is free."
    figure.supxlabel(f"{caption}\n{results['card']}", size=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what benchmarks.speed --json wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = draw(json.loads(options.results.read_text("utf-8")))
        figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
