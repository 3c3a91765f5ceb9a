"""Matplotlib rendering in a shared style."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

from earmark.reports.media import encode_data_uri

ATTACK_COLOR, CLEAN_COLOR = "#c2410c", "#2563eb"

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]

_NOTE_CHARACTERS_PER_INCH, _NOTE_LINE_INCHES = 15, 0.14

_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=[ATTACK_COLOR, CLEAN_COLOR, "#15803d", "#7e22ce", "#57534e"]),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "legend.frameon": False,
    "svg.hashsalt": "earmark",
    "text.parse_math": False,  # a label such as $x$ stays text
}


def render_plot(
    draw: Callable[[Figure], object],
    size: tuple[float, float],
    image_format: str = "svg",
    note: str = "",
) -> bytes:
    """Call `draw` on a figure of `size` inches, add `note` below, and return the image file."""
    buffer = io.BytesIO()
    lines = textwrap.wrap(note, round(_NOTE_CHARACTERS_PER_INCH * size[0]))
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(size[0], size[1] + _NOTE_LINE_INCHES * len(lines)))
        draw(figure)
        if lines:
            figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=8, color="#57534e")
        figure.savefig(buffer, format=image_format, dpi=130, metadata={"Date": None})
    return buffer.getvalue()


def plot_curves_to_uri(
    curves: Curves, x_label: str, y_label: str, *, as_percent: bool = False
) -> str:
    """Plot named (x, y) lines as an SVG data URI. `as_percent` formats y as percentages."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for name, (xs, ys) in curves.items():
            axes.plot(xs, ys, label=name, marker="o" if len(xs) <= 20 else None, markersize=3)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        if as_percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        axes.legend()

    return encode_data_uri(render_plot(draw, (4.8, 2.9)), "image/svg+xml")
