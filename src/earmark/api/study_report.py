"""Rendering a study's plots, and writing its reports."""

from functools import partial
from pathlib import Path

import torch

from earmark.corpora import Corpus, load_corpus
from earmark.devices import resolve_device
from earmark.errors import EarmarkError
from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.evaluation.tsne import compute_tsne
from earmark.files import PathLike, replace_written_files
from earmark.models.storage import load_classifier
from earmark.output_files import find_written_files
from earmark.poisoning.plan import Plan, TriggerSpec
from earmark.progress import log_info
from earmark.reports import feature_plots, summaries
from earmark.reports.study import render_study_files
from earmark.reports.study.footnotes import list_warnings
from earmark.reports.study.page import (
    PLOTS_DIRECTORY,
    SPECTROGRAMS_PATH,
    is_inside_directory,
    select_plotted_runs,
)
from earmark.reports.study.tables import format_dimension_name
from earmark.seeds import derive_seed
from earmark.studies.results import GridCell, StudyResult

_PREFERRED_LABELS = ("left", "right")  # as in the TIFS paper's figures
_TSNE_CLIP_COUNT = 2500


def write_study_reports(
    record: StudyResult, directory: Path, *, data: PathLike, device: str
) -> None:
    """Write a study's plots and reports into `directory`, replacing earlier ones.

    Args:
        record: The study, finished or not.
        directory: The study's directory, which contains its runs' directories.
        data: The corpus that pictures are drawn from.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
    """
    if not is_inside_directory(directory, PLOTS_DIRECTORY):
        raise EarmarkError(
            f"{directory / PLOTS_DIRECTORY} is a link out of the study's directory. Remove it."
        )
    existing_plots = [
        name for name in find_written_files(directory) if name.startswith(f"{PLOTS_DIRECTORY}/")
    ]
    replace_written_files(directory, dict.fromkeys(existing_plots))

    cells = select_plotted_runs(record)
    torch_device = resolve_device(device)
    note = " ".join(list_warnings(record))
    renderers = {}
    if "spectrograms" in record.report.pictures and cells:
        renderers[SPECTROGRAMS_PATH] = partial(_render_spectrograms, record, [*cells.values()])
    if "tsne" in record.report.pictures:
        renderers |= {name: partial(_render_tsne, cell) for name, cell in cells.items()}
    for name, render in renderers.items():
        try:
            replace_written_files(directory, {name: render(directory, data, torch_device, note)})
        except EarmarkError as error:  # the other reports are written, and the page marks the gap
            log_info(f"{name} could not be drawn: {error}")
    replace_written_files(directory, render_study_files(record, directory))


def _render_spectrograms(
    record: StudyResult,
    cells: list[GridCell],
    directory: Path,
    data: PathLike,
    device: torch.device,
    note: str,
) -> bytes:
    plans = [Plan.load(directory / cell.folder / "plan.json") for cell in cells]
    corpus = load_corpus(data, plans[0].data)
    indices = _select_example_indices(corpus)
    clean = corpus.get_audio_sequence(indices)
    seeds = [derive_seed("test", corpus.clips[index].id) for index in indices]
    versions = {"untouched": clean}
    for cell, plan in zip(cells, plans, strict=True):
        for backdoor in plan.backdoors:
            title = _format_panel_title(record, cell, backdoor.trigger)
            versions[title] = backdoor.restore_trigger().apply_to_audio(clean, seeds, device)
    labels = [f"“{corpus.clips[index].label}”" for index in indices]
    audio_grid = [*zip(*versions.values(), strict=True)]
    return feature_plots.plot_spectrograms(labels, [*versions], audio_grid, "png", note)


def _render_tsne(
    cell: GridCell, directory: Path, data: PathLike, device: torch.device, note: str
) -> bytes:
    plan = Plan.load(directory / cell.folder / "plan.json")
    victim, _ = load_classifier(directory / cell.folder)
    corpus = load_corpus(data, plan.data)
    indices = corpus.get_training_indices(
        RunResult.load(directory / cell.folder / RESULT_FILENAME).training.options.tuning
    )
    feature_map = compute_tsne(
        victim.to(device), corpus, indices, plan, _TSNE_CLIP_COUNT, plan.seed
    )
    title = f"{cell.name}: {len(feature_map.points):,} training clips"
    return feature_plots.plot_feature_map(feature_map, title, "png", note)


def _format_panel_title(record: StudyResult, cell: GridCell, trigger: TriggerSpec) -> str:
    """Return the trigger's name, with the axis values that distinguish its run."""
    varying = {
        axis: value for axis, value in cell.at.items() if axis != "seed" and record.axes[axis][1:]
    }
    name, _, settings = varying.get("trigger", "").partition(",")
    if name == trigger.name:
        del varying["trigger"]
    others = (f"{format_dimension_name(axis)} {value}" for axis, value in varying.items())
    return ", ".join(filter(None, [summaries.format_trigger_name(trigger), settings, *others]))


def _select_example_indices(corpus: Corpus) -> list[int]:
    """Select a test clip for each of two labels: the most energetic of its first twenty."""
    indices_by_label: dict[str, list[int]] = {}
    for index in corpus.get_split_indices("test") or range(len(corpus)):
        indices_by_label.setdefault(corpus.clips[index].label, []).append(index)
    labels = sorted(indices_by_label, key=lambda label: label not in _PREFERRED_LABELS)[:2]
    return [
        max(
            indices_by_label[label][:20],
            key=lambda index: float((corpus.read_audio(index).samples ** 2).sum()),
        )
        for label in labels
    ]
