"""Finds what a reader would see wrong with a figure: text that overlaps, is cut off or is tiny, and squashed axes."""

from unittest import mock

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

SMALLEST_FONT = 6.5
SMALLEST_PANEL = 0.35  # In inches, either way.
# In pixels at 100 dots per inch. A text's box is a little larger than its letters.
SLACK = 1


def drawn_texts(figure):
    """Returns each text that drawing the figure puts on the page, with its box. Unused ticks have texts too."""
    drawn = {}
    draw = Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            # An annotation's own box includes its arrow.
            drawn[text] = Text.get_window_extent(text, renderer)

    with mock.patch.object(Text, "draw", record):
        FigureCanvasAgg(figure).draw()
    return drawn


def faults(figure):
    texts = drawn_texts(figure)
    page = figure.bbox.padded(SLACK)
    found = []
    for text, box in texts.items():
        if not (page.contains(*box.min) and page.contains(*box.max)):
            found.append(f"cut off: {text.get_text()!r}")
        if text.get_fontsize() < SMALLEST_FONT:
            found.append(f"tiny: {text.get_text()!r}")
    # Each row is a box's left, bottom, right and top.
    boxes = np.array([box.padded(-SLACK / 2).extents for box in texts.values()])
    starts_before_other_ends = (boxes[:, None, :2] < boxes[None, :, 2:]).all(axis=-1)
    words = [text.get_text() for text in texts]
    for one, other in np.argwhere(np.triu(starts_before_other_ends & starts_before_other_ends.T, 1)):
        found.append(f"overlap: {words[one]!r} and {words[other]!r}")
    for axes in figure.axes:
        is_colour_bar = axes.get_label() == "<colorbar>"
        if not is_colour_bar and min(axes.bbox.size) < SMALLEST_PANEL * figure.dpi:
            found.append(f"squashed: {axes.get_title()!r}, to {(axes.bbox.size / figure.dpi).round(2)} inches")
        if any(legend.get_window_extent().padded(-SLACK).overlaps(axes.bbox) for legend in figure.legends):
            found.append("the legend covers a panel")
        found += _axes_without_a_scale(axes, texts)
    return found


def _axes_without_a_scale(axes, texts):
    """One number alone does not say how large a distance is. It is enough only where the data have one value."""
    for axis in (axes.xaxis, axes.yaxis):
        labels = [tick.label1 for tick in axis.majorTicks if tick.label1 in texts]
        if len(labels) == 1 and axis.get_scale() == "log" and np.ptp(axis.get_data_interval()) > 0:
            yield f"one tick only: {labels[0].get_text()!r}"
