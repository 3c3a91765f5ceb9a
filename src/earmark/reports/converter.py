"""Reports on a converter's training: progress, loss curves and sample conversions."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from earmark.reports import summaries, terminal
from earmark.reports.media import encode_data_uri
from earmark.reports.page import render_template
from earmark.reports.plots import ATTACK_COLOR, CLEAN_COLOR, render_plot
from earmark.voices.stargan.session import ConversionSample
from earmark.voices.stargan.storage import ConverterCard

_LOSS_TITLES = {
    "adversarial": "Adversarial",
    "style": "Style",
    "diversity": "Diversity (should rise)",
    "cycle": "Cycle",
    "energy": "Energy",
    "content": "Content",
    "f0": "F0 contour",
    "f0_style": "Mean F0, in Hz",
    "classifier": "Classifier",
    "discriminator": "Discriminator's own",
    "source_classifier": "Source classifier's own",
}
_MAX_SAMPLE_COUNT = 3


def format_progress(card: ConverterCard) -> str:
    """Format the step count, elapsed time and latest validation check on one line."""
    text = f"Step {card.steps:,} of {card.planned_steps:,}"
    text += f", after {card.training_seconds / 60:,.1f} minutes."
    for check in card.checks[-1:]:
        text += (
            f" Trial conversions nearest to the intended voice: "
            f"{summaries.format_percent(check.intended_voice)}; mean cosine {check.similarity:.2f}."
        )
    return text


def render_converter_page(card: ConverterCard, samples: Sequence[ConversionSample]) -> str:
    """Render the HTML report of a converter's training."""
    return render_template(
        "converter.html",
        card=card,
        progress=format_progress(card),
        curves=encode_data_uri(plot_training_curves(card), "image/png"),
        samples=samples[:: -(-len(samples) // _MAX_SAMPLE_COUNT) or 1],
    )


def plot_training_curves(card: ConverterCard) -> bytes:
    """Plot each loss, and the cosine similarity to the target voice, as a PNG."""

    def draw(figure: Figure) -> None:
        *panels, last = figure.subplots(3, 4, sharex=True).flat
        for axes, (name, title) in zip(panels, _LOSS_TITLES.items(), strict=True):
            points = [(p.step, p.losses[name]) for p in card.curve if name in p.losses]
            _plot_line(axes, points, title, ATTACK_COLOR)
        similarities = [(check.step, check.similarity) for check in card.checks]
        _plot_line(last, similarities, "Cosine with the intended voice", CLEAN_COLOR)
        figure.supxlabel("Step", fontsize=10)

    return render_plot(draw, (11, 6.2), "png")


def _plot_line(axes: Axes, points: Sequence[tuple[int, float]], title: str, color: str) -> None:
    marker = "o" if len(points) <= 20 else None
    axes.plot(*zip(*points, strict=True), color=color, linewidth=1, marker=marker, markersize=3)
    axes.set_title(title, fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)


@terminal.print_result.register
def _print_converter(card: ConverterCard) -> None:
    terminal.print_line(f"A converter of {card.channels} channels. {format_progress(card)}", "bold")
    rows = zip(card.voices, card.voice_seconds, strict=False)
    terminal.print_table(
        ["Voice", "Minutes of speech"], ([name, f"{s / 60:.1f}"] for name, s in rows)
    )
    notes = ["It makes test signals for your own classifiers. Use voices that you may use."]
    if card.steps < card.planned_steps:
        notes.append("Steps are left: run the same command with --resume.")
    terminal.print_notes(notes)
