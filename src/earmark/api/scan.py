"""`earmark scan`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from earmark import __version__
from earmark.api.options import build_spec, check_options
from earmark.audio.decoding import decode_audio
from earmark.auditing.results import AuditResult
from earmark.corpora.listing import SkipKind
from earmark.defenses import DEFENSES, Detector, TrustedDataset
from earmark.defenses.exemptions import Exemptions
from earmark.devices import resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.pretrained import (
    calibrate_input,
    load_corpus_for_model,
    select_split_indices,
)
from earmark.evaluation.results import RESULT_FILENAME
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.models import Classifier
from earmark.models.loading import AnyModel, ModelSpec, load_model
from earmark.options import DataOptions, ModelOptions
from earmark.output_files import SCAN_FILES
from earmark.progress import log_info
from earmark.registry import get_settings, to_list
from earmark.reports.audit import save_examples
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.scan import get_example_path, render_scan_page
from earmark.scanning import hints
from earmark.scanning.coverage import build_gaps
from earmark.scanning.examples import build_examples
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.preparation import sample_stratified
from earmark.scanning.results import ScanResult
from earmark.scanning.verdict import run_detector

_BASELINE_CLIP_COUNT = 100
_MAX_STORED_CANDIDATES = 12


def get_model_name(model: AnyModel) -> str:
    """Return the name of a model's directory, file or class, without its path."""
    return type(model).__name__ if isinstance(model, nn.Module) else Path(model).resolve().name


def build_exemptions(
    method: object, catch_all: str | Sequence[str], options: Mapping[str, Any]
) -> Exemptions:
    """Collect the exemptions from the user's arguments, never from the model's metadata."""
    labels = [*to_list(catch_all), get_settings(method).get("catch_all")]
    return Exemptions(
        labels=tuple(dict.fromkeys(label for label in labels if isinstance(label, str))),
        voice_searches=options.get("task") == "speaker",
    )


def drop_class_selection(data_options: Mapping[str, Any], labels: Sequence[str]) -> dict[str, Any]:
    """Return a model's stored `data_options`, without those that would hide trusted clips.

    The supplier controls them, and could otherwise exclude the source words of a backdoor.
    """
    dropped = ("classes", "top_classes", *(("wake_word",) if len(labels) > 2 else ()))
    return {key: value for key, value in data_options.items() if key not in dropped}


def scan(
    model: AnyModel,
    data: PathLike,
    *,
    out: PathLike,
    method: str | Detector = "scan",
    audit: PathLike | None = None,
    sound: PathLike | Sequence[PathLike] = (),
    catch_all: str | Sequence[str] = (),
    on: str = "all",
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> ScanResult:
    """Look for a backdoor in a model, told nothing of the trigger or the target.

    Args:
        model: A directory from `train` or `run`, an ONNX file, or a torch module, which is not
            changed. A module or an outside file needs its `labels`.
        data: Clips that are known to be clean, with the model's labels.
        out: The output directory for `result.json`, `report.html` and `examples/`.
        method: `scan`, another detector's name with any settings (`mm-bd`), or a `Detector`.
        audit: The output directory of an audit, whose findings are tried as well.
        sound: One or more audio files to try as added sounds.
        catch_all: Labels that mean "anything else", and are not searched. Every other label is
            searched, whatever its name.
        on: Which clips: `all`, `test`, `validation` or `train`.
        seed: Seeds the sampling of clips and the method.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
        options: How the model and the clips are read, as for `evaluate`.
    """
    check_options(options, ModelOptions, DataOptions)
    detector, torch_device = _parse_detector(method), resolve_device(device)
    files = [Path(file) for file in to_list(sound)]
    if (audit or files or catch_all) and not detector.accepts_hints:
        raise UsageError("--audit, --sound and --catch-all work only with --method scan.")
    classifier, stored_options = load_model(model, build_spec(options, ModelSpec))
    classifier, labels = classifier.to(torch_device).eval(), classifier.labels
    exemptions = build_exemptions(detector, catch_all, options)
    exemptions.check_labels(labels)

    path = None if isinstance(model, nn.Module) else model
    with open_output_directory(
        out, inputs=[path, data, audit, *files], overwrite=overwrite, patterns=SCAN_FILES
    ) as output_directory:
        data_options = drop_class_selection(stored_options, labels)
        corpus, _ = load_corpus_for_model(data, labels, data_options, options)
        indices = select_split_indices(corpus, on)
        input_notes = calibrate_input(classifier, corpus, indices)
        classes = np.array([labels.index(corpus.clips[index].label) for index in indices])
        trusted = TrustedDataset(
            corpus.get_audio_sequence(indices), classes, seed, task=corpus.task
        )
        perturbations = [hint for file in files for hint in _load_file_hints(file, classifier)]
        perturbations += _load_audit_hints(Path(audit), classifier, trusted) if audit else []

        output = run_detector(detector, classifier, trusted, perturbations, exemptions)
        examples, example_audio = build_examples(classifier, output)
        unknown = (item.path for item in corpus.skipped if item.kind == SkipKind.LABEL_NOT_IN_MODEL)
        coverage = output.coverage.add_gaps(
            *build_gaps("clip", "a label that the model lacks", unknown),
            *build_gaps(
                "clip", "damaged, empty or missing", (item.path for item in corpus.unusable)
            ),
        )
        searched_labels = set(coverage.labels if coverage.searches else labels)
        notes = [*input_notes, *output.report.notes]
        if audit and not perturbations:
            notes.append("The audit has no flagged examples, so it gave nothing to try.")
        result = ScanResult(
            verdict=output.verdict,
            reason=output.reason,
            coverage=coverage,
            findings=output.findings,
            scores=dict(output.report.scores),
            unsearched=tuple(label for label in labels if label not in searched_labels),
            leads=output.best_candidates[:_MAX_STORED_CANDIDATES],
            examples=tuple(examples),
            trusted_clips=output.accuracy.total,
            accuracy=output.accuracy,
            method=DEFENSES.get_name(type(detector)),
            settings={
                key: value for key, value in get_settings(detector).items() if key != "share"
            },
            measure=detector.measure,
            model=get_model_name(model),
            labels=labels,
            sample_rate=classifier.sample_rate,
            data=Path(data).resolve().name,
            seed=seed,
            unusable=corpus.unusable,
            notes=(*notes, *corpus.reading_notes),
            earmark_version=__version__,
        )
        result.save(output_directory / RESULT_FILENAME)
        save_examples(example_audio, output_directory)
        write_atomically(
            output_directory / REPORT_FILENAME, render_scan_page(result, output_directory)
        )
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result


def _parse_detector(method: str | Detector) -> Detector:
    detector = DEFENSES.parse_instance(method) if isinstance(method, str) else method
    if not isinstance(detector, Detector):
        names = [
            name for name in DEFENSES.builtins if issubclass(DEFENSES.get_class(name), Detector)
        ]
        raise UsageError(
            f"{method} does not examine a model. Choose --method from: {', '.join(names)}."
        )
    if get_settings(detector).get("share") != get_settings(type(detector)).get("share"):
        raise UsageError("share is for a run. A scan takes its clips from --data.")
    return detector


def _load_file_hints(file: Path, model: Classifier) -> list[Perturbation]:
    if not file.is_file():
        raise EarmarkError(f"There is no audio file at {file}.")
    if not (audio := decode_audio(file)).samples.any():
        raise EarmarkError(f"{file} is silent, so it cannot be a trigger.")
    return hints.build_audio_hints(audio, model)


def _load_audit_hints(
    directory: Path, model: Classifier, trusted: TrustedDataset
) -> list[Perturbation]:
    if not (directory / RESULT_FILENAME).is_file():
        raise EarmarkError(f"{directory} holds no audit: it has no {RESULT_FILENAME}.")
    baseline = model.stack_windows(sample_stratified(trusted, _BASELINE_CLIP_COUNT).sounds)
    perturbations, offset = [], 0
    for finding in AuditResult.load(directory / RESULT_FILENAME).findings:
        indexed = enumerate(finding.examples, offset)
        paths = [
            get_example_path(directory, index) for index, example in indexed if example.flagged
        ]
        if flagged := [decode_audio(path) for path in paths if path.is_file()]:
            perturbations += hints.build_audit_hints(flagged, baseline, model)
        offset += len(finding.examples)
    return perturbations
