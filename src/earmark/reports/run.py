"""The HTML report of a run or of a training."""

from collections.abc import Sequence
from pathlib import Path

from earmark.audio.decoding import Audio, decode_audio, encode_wav
from earmark.evaluation.results import ExamplePrediction, RunResult, TrainResult
from earmark.files import write_atomically
from earmark.reports import defenses
from earmark.reports.page import render_template


def save_examples(pairs: Sequence[tuple[Audio, Audio]], directory: Path) -> None:
    """Write each example's clean and triggered audio, so that the report can be rebuilt."""
    for index, pair in enumerate(pairs):
        for path, audio in zip(_get_example_paths(directory, index), pair, strict=True):
            write_atomically(path, encode_wav(audio))


def load_examples(
    result: RunResult, directory: Path
) -> list[tuple[ExamplePrediction, Audio, Audio]]:
    """Return each example with its clean and triggered audio, leaving out any that was deleted."""
    stored = ((e, _get_example_paths(directory, index)) for index, e in enumerate(result.examples))
    return [
        (example, decode_audio(clean), decode_audio(triggered))
        for example, (clean, triggered) in stored
        if clean.exists() and triggered.exists()
    ]


def render_run_page(result: TrainResult, directory: Path) -> str:
    """Render `result`, with the example clips in `directory`."""
    from earmark.reports.plots import plot_curves_to_uri

    histories = {"model": result.training.history}
    examples = []
    if isinstance(result, RunResult):
        histories = {"victim": result.training.history, "clean twin": result.twin_history}
        examples = load_examples(result, directory)

    def plot_history(field: str) -> str:
        lines = {
            name: (range(1, len(history) + 1), [getattr(epoch, field) for epoch in history])
            for name, history in histories.items()
        }
        return plot_curves_to_uri(
            lines, "epoch", f"training {field}", as_percent=field == "accuracy"
        )

    is_run = isinstance(result, RunResult)
    plots = {field: plot_history(field) for field in ("loss", "accuracy")}
    return render_template(
        "run.html", result=result, is_run=is_run, examples=examples, plots=plots, defenses=defenses
    )


def _get_example_paths(directory: Path, index: int) -> list[Path]:
    return [directory / "examples" / f"{index + 1}-{kind}.wav" for kind in ("clean", "triggered")]
