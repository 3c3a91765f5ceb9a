"""Spectrogram grids, and t-SNE plots of penultimate embeddings."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from earmark.audio.decoding import Audio
from earmark.evaluation.tsne import TsneProjection
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel
from earmark.registry import get_settings
from earmark.reports import summaries, terminal
from earmark.reports.media import compute_spectrogram_db
from earmark.reports.plots import render_plot
from earmark.triggers import Trigger

_MAX_COLUMN_COUNT = 5
_MAX_LEGEND_LABELS = 20
_RANGE_DB = 75


class PlotResult(FrozenModel):
    """An image file that was written.

    Attributes:
        out: The path of the file.
        caption: A description of the plot.
    """

    out: Path
    caption: str


@terminal.print_result.register
def _print_plot(result: PlotResult) -> None:
    terminal.print_line(f"Wrote {result.out}", "bold")
    terminal.print_line(result.caption)


def format_trigger_title(trigger: Trigger) -> str:
    """Format a trigger's name, with its voice and non-default settings."""
    spec, defaults = TriggerSpec.from_trigger(trigger), get_settings(type(trigger))
    changed = [
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in spec.settings.items()
        if value != defaults[key] and not key.endswith("voice")
    ]
    return ", ".join([summaries.format_trigger_name(spec), *changed])


def plot_spectrograms(
    names: Sequence[str],
    titles: Sequence[str],
    audio_clips: Sequence[Sequence[Audio]],
    image_format: str,
    note: str = "",
) -> bytes:
    """Plot `audio_clips[clip][version]` on a shared frequency axis, wrapping long rows."""
    rows_per_clip = math.ceil(len(titles) / _MAX_COLUMN_COUNT)
    column_count = math.ceil(len(titles) / rows_per_clip)
    max_khz = max(audio.sample_rate for versions in audio_clips for audio in versions) / 2000

    def draw(figure: Figure) -> None:
        grid = figure.subplots(len(names) * rows_per_clip, column_count, sharey=True, squeeze=False)
        for name, versions, panels in zip(
            names, audio_clips, np.split(grid, len(names)), strict=True
        ):
            for title, audio, axes in zip(titles, versions, panels.flat, strict=False):
                image = axes.imshow(
                    compute_spectrogram_db(audio).numpy(),
                    "magma",
                    aspect="auto",
                    origin="lower",
                    extent=(0, audio.duration_s, 0, audio.sample_rate / 2000),
                    clim=(-_RANGE_DB, 0),
                )
                axes.set(ylim=(0, max_khz), facecolor="#e7e5e4")
                axes.set_title(textwrap.fill(title, 28), fontsize=10)
            for axes in panels.flat[len(titles) :]:
                axes.set_axis_off()
            for axes in panels[:, 0]:
                axes.set_ylabel(f"{_truncate_name(name)}\nfrequency (kHz)")
        for axes in grid.flat[-rows_per_clip * column_count :][: len(titles)][-column_count:]:
            axes.set_xlabel("time (s)")
        label = "dB below each panel's loudest point"
        figure.colorbar(image, ax=grid, label=label, aspect=20 * len(grid), pad=0.02)

    return render_plot(
        draw, (1.6 + 2.4 * column_count, 0.7 + 2.3 * len(names) * rows_per_clip), image_format, note
    )


def plot_feature_map(
    projection: TsneProjection, title: str, image_format: str, note: str = ""
) -> bytes:
    """Plot clean clips colored by class, and poisoned clips in black."""
    class_count = len(projection.labels)
    colormap = colormaps["tab10" if class_count <= 10 else "tab20"]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        class_masks = [
            (projection.classes == index) & ~projection.poisoned for index in range(class_count)
        ]
        colors = [colormap(index % colormap.N) for index in range(class_count)]
        *handles, poison_handle = (
            axes.scatter(
                projection.points[mask, 0],
                projection.points[mask, 1],
                10,
                color=color,
                linewidths=0,
            )
            for mask, color in zip(
                [*class_masks, projection.poisoned], [*colors, "black"], strict=True
            )
        )
        legend_count = class_count if class_count <= _MAX_LEGEND_LABELS else 0
        names = [*map(_truncate_name, projection.labels[:legend_count]), "poisoned"]
        figure.legend(
            [*handles[:legend_count], poison_handle],
            names,
            loc="outside right center",
            markerscale=2,
        )
        axes.set_title(textwrap.fill(title, 70), fontsize=11)
        axes.set_axis_off()

    return render_plot(draw, (7.5, 6), image_format, note)


def _truncate_name(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:23]}…"
