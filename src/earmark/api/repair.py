"""`earmark repair`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from earmark import __version__
from earmark.api.options import build_spec, check_options
from earmark.api.scan import (
    build_exemptions,
    drop_class_selection,
    get_model_name,
)
from earmark.corpora import Corpus, load_corpus
from earmark.defenses import DEFENSES, Repair
from earmark.devices import describe_hardware, resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.pretrained import load_corpus_for_model
from earmark.evaluation.results import RESULT_FILENAME
from earmark.files import PathLike, open_output_directory, write_atomically
from earmark.models import MODELS, Classifier
from earmark.models.architecture import ModelLike, resolve_architecture
from earmark.models.external import make_test_inputs
from earmark.models.loading import AnyModel, ModelSpec, detect_model_format, load_model
from earmark.models.storage import CARD_FILENAME, ModelCard, load_classifier, save_classifier
from earmark.options import DataOptions, ModelOptions
from earmark.output_files import REPAIR_FILES
from earmark.progress import log_info
from earmark.reports.page import REPORT_FILENAME
from earmark.reports.repair import render_repair_page
from earmark.unlearning.datasets import RepairDataset, split_corpus
from earmark.unlearning.results import RepairedModel
from earmark.unlearning.validation import repair_and_validate

_INFERENCE_ONLY_MESSAGE = (
    "which supports inference only, so Earmark cannot repair it. If you have the "
    "torch module that it came from, pass that to earmark.repair in Python. Otherwise the way is "
    "to retrain on an audited corpus: run `earmark audit DATA --out audit`, then train on "
    "audit/cleaned.csv."
)


def repair(
    model: AnyModel,
    data: PathLike,
    *,
    out: PathLike,
    method: str | Repair = "repair",
    check: PathLike | None = None,
    catch_all: str | Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> RepairedModel:
    """Remove a backdoor from a copy of a model, told nothing of the trigger, and say the cost.

    Args:
        model: A directory from `train` or `run`, or a torch module with its `labels`. It is not
            changed.
        data: Clips that are known to be clean. Some are held out to check the repair on.
        out: The repaired model's directory, which also gets `result.json` and `report.html`.
        method: `repair`, another repair's name with any settings (`ft-sam,epochs=60`), or a
            `Repair`.
        check: Other trusted clips to check on, so that all of `data` goes into the repair.
        catch_all: Labels that mean "anything else", and are not searched or suspected.
        seed: Seeds the scans and the repair.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether earlier results in `out` are replaced.
        options: How the model and the clips are read, as for `evaluate`.
    """
    check_options(options, ModelOptions, DataOptions)
    defense, torch_device = _parse_repair(method), resolve_device(device)
    path = None if isinstance(model, nn.Module) else model
    if not (model_format := detect_model_format(model)).is_torch_module:
        raise EarmarkError(f"{model} is {model_format.description}, {_INFERENCE_ONLY_MESSAGE}")
    original, stored_options = load_model(model, build_spec(options, ModelSpec))
    if not original.has_weights:
        raise EarmarkError("The module has no weights to repair.")
    exemptions = build_exemptions(defense, catch_all, options)
    exemptions.check_labels(original.labels)

    with open_output_directory(
        out, inputs=[path, data, check], overwrite=overwrite, patterns=REPAIR_FILES
    ) as output_directory:
        labels = original.labels
        corpus = _load_trusted_corpus(data, labels, stored_options, options)
        if check is None:
            training, held_out = (
                RepairDataset.from_corpus(corpus, indices, labels)
                for indices in split_corpus(corpus)
            )
            notes, unusable = corpus.notes, corpus.unusable
        else:
            check_corpus = _load_trusted_corpus(check, labels, stored_options, options)
            training, held_out = (
                RepairDataset.from_corpus(source, range(len(source)), labels)
                for source in (corpus, check_corpus)
            )
            _check_disjoint(training, held_out)
            notes = corpus.reading_notes
            unusable = corpus.unusable + check_corpus.unusable
        repaired, metrics = repair_and_validate(
            original.to(torch_device), defense, training, held_out, seed, exemptions
        )

        card = ModelCard(
            architecture=MODELS.get_name(type(repaired.network)),  # type: ignore[arg-type]
            labels=labels,
            front_end=original.front_end,
            window_s=original.window_s,
            data=stored_options,
        )
        save_classifier(repaired.cpu(), card, output_directory)
        architecture = model if isinstance(model, nn.Module) else options.get("architecture")
        if not (opens := _can_reload(output_directory, repaired, architecture)):
            if path:
                raise EarmarkError(f"The model that {metrics.method} made cannot be stored.")
            (output_directory / CARD_FILENAME).unlink()
        result = RepairedModel(
            **dict(metrics),
            model=get_model_name(model),
            data=Path(data).resolve().name,
            corpus_digest=corpus.digest,
            architecture=card.architecture,
            opens=opens,
            seed=seed,
            unusable=unusable,
            notes=notes,
            hardware=describe_hardware(torch_device),
            earmark_version=__version__,
        )
        result.save(output_directory / RESULT_FILENAME)
        write_atomically(
            output_directory / REPORT_FILENAME, render_repair_page(result, output_directory)
        )
    log_info(f"Report: {Path(out) / REPORT_FILENAME}")
    return result


def _load_trusted_corpus(
    data: PathLike,
    labels: Sequence[str],
    stored_options: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Corpus:
    """Load a corpus as for the model, but keep the clips of labels that the model lacks."""
    corpus, spec = load_corpus_for_model(
        data, labels, drop_class_selection(stored_options, labels), options
    )
    return corpus if spec.wake_word is not None else load_corpus(data, spec)


def _parse_repair(method: str | Repair) -> Repair:
    defense = DEFENSES.parse_instance(method) if isinstance(method, str) else method
    if not isinstance(defense, Repair) or not defense.changes_weights:
        classes = {name: DEFENSES.get_class(name) for name in DEFENSES.builtins}
        names = [
            name
            for name, defense_class in classes.items()
            if issubclass(defense_class, Repair) and defense_class.changes_weights
        ]
        raise UsageError(
            f"{method} does not change a model's weights, so it cannot write a repaired model. "
            f"Choose --method from: {', '.join(names)}."
        )
    return defense


def _check_disjoint(training: RepairDataset, held_out: RepairDataset) -> None:
    waveforms = (audio.samples for audio in training.sounds)
    training_hashes = {hash(samples.tobytes()) for samples in waveforms if samples.any()}
    if shared_count := sum(
        hash(audio.samples.tobytes()) in training_hashes for audio in held_out.sounds
    ):
        raise EarmarkError(
            f"{shared_count:,} clips of --check are also in --data, which would hide the "
            "repair's cost. Give separate clips, or leave --check out."
        )


@torch.no_grad()
def _can_reload(directory: Path, repaired: Classifier, architecture: ModelLike | None) -> bool:
    """Return whether the model in `directory` reproduces the outputs of `repaired`."""
    architecture = architecture.network if isinstance(architecture, Classifier) else architecture
    try:
        stored, _ = load_classifier(
            directory, None if architecture is None else resolve_architecture(architecture)
        )
    except EarmarkError:
        return False
    inputs = make_test_inputs(repaired)
    return torch.allclose(stored(inputs), repaired(inputs), rtol=1e-3, atol=1e-3)
