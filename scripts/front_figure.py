"""The README's figure: Block's multiplier against compute, in our studies and in the published tables that we refit."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

import analysis
from analysis.fits.estimates import Estimate
from analysis.report.figures import intervals, ticks
from analysis.report.figures.style import PrintFigure, marks_by_place, print_style

RESULTS = Path(__file__).parents[1] / "experiments/results"
FILE = RESULTS / "block_multiplier.png"
SOURCES: dict[str, str | Path] = {
    "Our modern: bytes of English, every FLOP counted": RESULTS / "modern",
    "Our ladder: bytes of code, every FLOP counted": RESULTS / "ladder",
    "DepthBench's losses: 6ND with embeddings": "depthbench",
    "The paper's losses: 6ND of active parameters": "paper",
}
# The figure holds its numbers under this key, since the bytes of an image differ between machines.
_KEY = "Description"


def numbers() -> dict[str, Any]:
    """Returns each source's pooled multiplier, and its FLOPs and multiplier at each size, to four digits."""
    found = {}
    for label, source in SOURCES.items():
        result = analysis.fit(source, baseline="prenorm")
        block = result.to_dict()["multipliers"]["block"]
        flops = result.runs[result.runs.variant == "block"].groupby("size").flops.mean()
        sizes = [[flops[one["size"]], one["value"], one["low"], one["high"]] for one in block["per_size"]]
        rows = [[block["value"], block["low"], block["high"]], *sizes]
        found[label] = [[number and float(f"{number:.4g}") for number in row] for row in rows]
    return found


def is_current() -> bool:
    with Image.open(FILE) as image:
        return json.loads(image.info[_KEY]) == numbers()


def draw() -> None:
    found = numbers()
    with print_style():
        figure = PrintFigure(figsize=(6.75, 3.2), layout="constrained")
        axes = figure.add_subplot()
        for place, (label, ((value, low, high), *sizes)) in enumerate(found.items(), start=1):
            marks = marks_by_place(place)
            flops = [size[0] for size in sizes]
            span = [min(flops) / 1.3, max(flops) * 1.3]
            axes.fill_between(span, low, high, color=marks["color"], alpha=0.18, linewidth=0)
            axes.plot(span, [value, value], color=marks["color"])
            estimates = [Estimate(*(number or float("nan") for number in size[1:])) for size in sizes]
            intervals.draw_estimates(axes, flops, estimates, linestyle="", label=label, **marks)
        intervals.draw_level(axes, 1)
        ticks.log_x(axes)
        axes.set(xlabel="Training FLOPs, as each source counts them", ylabel="Block's multiplier over PreNorm")
        axes.set_title("Each size, and the pooled value with its 95% interval. Sizes of one seed have no bars.")
        axes.legend(loc="upper center")
        figure.savefig(FILE, dpi=150, metadata={_KEY: json.dumps(found)})
