"""`earmark run`: the main job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.api.options import check_options
from earmark.corpora import load_corpus
from earmark.devices import resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.attack_run import run_attack
from earmark.evaluation.defense_metrics import evaluate_defenses
from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.evaluation.run_config import DEFAULT_MODEL, RunConfig
from earmark.evaluation.stealth import evaluate_stealth
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.models.architecture import ModelLike
from earmark.models.storage import save_classifier
from earmark.options import RUN_OPTIONS
from earmark.output_files import RUN_FILES
from earmark.poisoning.attack import TriggerLike
from earmark.poisoning.injection import PoisonedData
from earmark.progress import log_info
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.run import render_run_page, save_examples
from earmark.training.trainer import Trainer


def run(
    data: PathLike,
    *,
    trigger: TriggerLike | Sequence[TriggerLike],
    out: PathLike,
    model: ModelLike = DEFAULT_MODEL,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> RunResult:
    """Poison a corpus in memory, train a victim and a clean model, and evaluate both.

    Args:
        data: The corpus: a directory or a manifest.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path; or several.
        out: The directory for `result.json`, `report.html`, `plan.json`, `model` and `clean-model`.
        model: The victim's architecture.
        seed: Seeds the choice of poisoned clips, the initial weights and the batch order.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
        options: `target`, `rate` and the command's other options, under the same names.
            `defense`, `judge`, `test_trigger` and `room` also take objects instead of names.
    """
    check_options(options, *RUN_OPTIONS)
    config = RunConfig.from_options({**options, "trigger": trigger, "model": model, "seed": seed})
    if not config.attack.backdoors:
        raise UsageError("There is no trigger to plant.")
    with open_output_directory(
        out, inputs=[data, *config.input_paths], overwrite=overwrite, patterns=RUN_FILES
    ) as directory:
        torch_device = resolve_device(device)
        trainer = config.build_trainer(load_corpus(data, config.data), torch_device)
        result, failure = execute_run(config, trainer, directory)
    if failure:
        raise EarmarkError(f"{failure} The results up to there are in {out}.")
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result


def execute_run(
    config: RunConfig, trainer: Trainer, directory: Path, poison: PoisonedData | None = None
) -> tuple[RunResult, EarmarkError | None]:
    """Execute a run, alone or in a study, and write its files into the empty `directory`.

    Returns:
        Its record, and the error of the defense or stealth metric that ended it early, if any.
    """
    seed = config.seed
    attack_run = run_attack(
        config.attack, trainer, seed, config.test_attack, config.channel, poison
    )
    result, failure = attack_run.result, None
    try:
        for defense_result in evaluate_defenses(attack_run, trainer, config.defenses, seed):
            result = result.replace(defenses=(*result.defenses, defense_result))
        result = result.replace(judges=evaluate_stealth(attack_run, config.judges, seed))
    except EarmarkError as error:  # the models and results so far are still saved
        result, failure = result.replace(notes=(*result.notes, f"Cut short: {error}")), error
    result.save(directory / RESULT_FILENAME)
    attack_run.poison.plan.save(directory / "plan.json")
    save_classifier(attack_run.victim, trainer.card, directory / "model")
    save_classifier(attack_run.clean_model, trainer.card, directory / "clean-model")
    save_examples(attack_run.example_audio, directory)
    write_atomically(directory / REPORT_FILENAME, render_run_page(result, directory))
    return result, failure
