"""Reports on voice selection, its distance matrix, and the embedder's equal error rate."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from earmark.reports import summaries, terminal
from earmark.reports.plots import ATTACK_COLOR, render_plot
from earmark.voices.selection import SelectionRecord
from earmark.voices.xvector import XVectorCard

_MAX_ANNOTATED_ROWS = 12  # above this, the distances do not fit in the cells
_MAX_TICK_LABELS = 45
_MAX_NAME_LENGTH = 22
_MAX_LISTED_EXCLUSIONS = 5


@terminal.print_result.register
def _print_selection(record: SelectionRecord) -> None:
    terminal.print_line(_format_headline(record), "bold")
    indices = [record.candidates.index(name) for name in record.chosen]
    lines = []
    for rank, index in enumerate(indices, 1):
        others = [(record.distances[index][o], record.candidates[o]) for o in indices if o != index]
        nearest = [min(others)[1], f"{min(others)[0]:.2f}"] if others else []
        lines.append([str(rank), record.candidates[index], *nearest])
    terminal.print_table(
        ["#", "Voice", "Nearest chosen", "Distance"][: len(lines[0])], lines, text_column_count=3
    )
    if len(pairs := squareform(np.array(record.distances))):
        terminal.print_line(
            f"Between all candidates, distances run from {pairs.min():.2f} to {pairs.max():.2f}; "
            f"the median is {np.median(pairs):.2f}."
        )
    notes = [
        f"Left out {item.name}: {item.reason}." for item in record.left_out[:_MAX_LISTED_EXCLUSIONS]
    ]
    if len(notes) < len(record.left_out):
        notes.append(f"{len(record.left_out):,} left out in all; --json lists each one.")
    terminal.print_notes(notes)


@terminal.print_result.register
def _print_embedder(card: XVectorCard) -> None:
    held_out = card.held_out
    terminal.print_line(
        f"The equal error rate is {summaries.format_percent(held_out.equal_error_rate)} on "
        f"{len(held_out.speakers):,} speakers that the embedder was not trained on.",
        "bold",
    )
    terminal.print_line(
        f"Trained for {card.steps:,} steps on {card.speech_seconds / 60:,.0f} minutes of speech "
        f"by {card.speakers:,} speakers."
    )
    terminal.print_line(f"Held out: {', '.join(held_out.speakers)}")
    terminal.print_notes(
        [
            f"Trials: {held_out.same_speaker_trials:,} pairs of utterances by one speaker and "
            f"{held_out.different_speaker_trials:,} by two.",
            "Where a speaker's utterances share one recording session, the rate is optimistic.",
        ]
    )


def plot_distance_matrix(record: SelectionRecord) -> bytes:
    """Plot the distance matrix as a PNG, in hierarchical-clustering order, with the selection."""
    distances = np.array(record.distances)
    order = leaves_list(linkage(squareform(distances), "average")) if len(distances) > 1 else [0]
    has_inset = len(distances) > _MAX_ANNOTATED_ROWS and len(record.chosen) > 1

    def draw(figure: Figure) -> None:
        panels = figure.subplots(
            1, 1 + has_inset, squeeze=False, width_ratios=[2, 1][: 1 + has_inset]
        )[0]
        image = _draw_matrix(panels[0], record, [int(index) for index in order])
        _mark_chosen(panels[0], record, [record.candidates[index] for index in order])
        panels[0].set_title("All candidates, alike voices together; the chosen are outlined")
        if has_inset:
            _draw_matrix(panels[1], record, [record.candidates.index(n) for n in record.chosen])
            panels[1].set_title("The chosen voices")
        figure.colorbar(
            image, ax=panels, shrink=0.7, label="L2 distance between speaker embeddings"
        )
        figure.suptitle(_format_headline(record), fontweight="bold")

    return render_plot(draw, (13, 8) if has_inset else (8.4, 8), "png")


def _format_headline(record: SelectionRecord) -> str:
    threshold_text = (
        "" if record.threshold is None else f" (more than {record.threshold:.3g} apart)"
    )
    voices = f"{len(record.chosen):,} of {len(record.candidates):,} voices"
    return f"{voices}, by the {record.rule} rule{threshold_text}"


def _draw_matrix(axes: Axes, record: SelectionRecord, indices: Sequence[int]) -> AxesImage:
    all_distances = np.array(record.distances)
    nonzero = all_distances[all_distances > 0]
    low, high = (nonzero.min() - 0.05, nonzero.max()) if nonzero.size else (0, 2)
    distances = all_distances[np.ix_(indices, indices)]
    axes.spines[:].set_visible(False)
    image = axes.imshow(distances, cmap="Blues", vmin=low, vmax=high, interpolation="nearest")
    if len(indices) <= _MAX_ANNOTATED_ROWS:
        for (y, x), distance in np.ndenumerate(distances):
            color = "white" if distance > low + 0.6 * (high - low) else "black"
            text = f"{distance:.2f}" if x != y else ""
            size = 10 if len(indices) <= 6 else 7
            axes.text(x, y, text, ha="center", va="center", color=color, fontsize=size)

    names = [record.candidates[index] for index in indices]
    ticks = [
        n
        for n, name in enumerate(names)
        if len(indices) <= _MAX_TICK_LABELS or name in record.chosen
    ]
    ticks = _thin_ticks(ticks, len(indices) / _MAX_TICK_LABELS)
    labels = [_format_tick_label(record, names[tick]) for tick in ticks]
    size = 10 if len(ticks) <= _MAX_ANNOTATED_ROWS and len(indices) <= _MAX_TICK_LABELS else 8
    axes.set_xticks(ticks, labels, rotation=90, fontsize=size)
    axes.set_yticks(ticks, labels, fontsize=size)
    for tick_labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        for tick, label in zip(ticks, tick_labels, strict=True):
            if names[tick] in record.chosen:
                label.set(color=ATTACK_COLOR, fontweight="bold")
    return image


def _thin_ticks(ticks: list[int], min_spacing: float) -> list[int]:
    """Drop each tick that is closer than `min_spacing` to the previous one."""
    selected = ticks[:1]
    for tick in ticks[1:]:
        if tick - selected[-1] >= min_spacing:
            selected.append(tick)
    return selected


def _format_tick_label(record: SelectionRecord, name: str) -> str:
    short = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
    return f"{short} (#{record.chosen.index(name) + 1})" if name in record.chosen else short


def _mark_chosen(axes: Axes, record: SelectionRecord, names: list[str]) -> None:
    indices = [names.index(name) for name in record.chosen]
    side = max(1, len(names) / 60)
    # With many voices, mark only the diagonal: outlines for every pair would hide the matrix.
    marks_pairs = 1 < len(indices) <= _MAX_ANNOTATED_ROWS
    for x, y in permutations(indices, 2) if marks_pairs else zip(indices, indices, strict=True):
        box = Rectangle((x - side / 2, y - side / 2), side, side, fill=False, clip_on=False)
        box.set(edgecolor=ATTACK_COLOR, linewidth=2)
        axes.add_patch(box)
