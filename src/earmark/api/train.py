"""`earmark train`."""

from pathlib import Path
from typing import Any

from earmark.api.options import build_trainer, check_options
from earmark.evaluation.attack_run import train_and_evaluate
from earmark.evaluation.results import RESULT_FILENAME, TrainResult
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.models.architecture import ModelLike
from earmark.models.storage import save_classifier
from earmark.options import DataOptions, TrainOptions
from earmark.output_files import TRAINING_FILES
from earmark.progress import log_info
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.run import render_run_page


def train(
    data: PathLike,
    *,
    out: PathLike,
    model: ModelLike = "tcresnet",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> TrainResult:
    """Train a classifier on a corpus as it is, and measure its accuracy.

    Args:
        data: The corpus: a directory or a manifest.
        out: The model's directory, which also gets `result.json` and `report.html`.
        model: Its architecture.
        seed: Seeds the initial weights and the batch order.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
        options: `recipe`, `classes` and the command's other options, under the same names.
    """
    check_options(options, TrainOptions, DataOptions)
    with open_output_directory(
        out, inputs=[data], overwrite=overwrite, patterns=TRAINING_FILES
    ) as directory:
        trainer = build_trainer(data, model, device, options)
        result, classifier = train_and_evaluate(trainer, seed)
        save_classifier(classifier, trainer.card, directory)
        result.save(directory / RESULT_FILENAME)
        write_atomically(directory / REPORT_FILENAME, render_run_page(result, directory))
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result
