"""`earmark picture`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, check_options
from earmark.audio.decoding import decode_audio
from earmark.corpora import load_corpus
from earmark.devices import resolve_device
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.evaluation.tsne import compute_tsne
from earmark.files import PathLike, check_output_file, write_atomically
from earmark.models.architecture import ModelLike, resolve_architecture
from earmark.models.storage import load_classifier
from earmark.options import MaterialOptions
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_attack
from earmark.poisoning.plan import Plan
from earmark.registry import to_list
from earmark.reports import feature_plots, summaries
from earmark.reports.feature_plots import PlotResult
from earmark.seeds import derive_seed

_IMAGE_FORMATS = ("png", "svg")
_MAX_PANEL_COUNT = 100
_MIN_POINT_COUNT = 10


def picture_spectrograms(
    clips: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    trigger: TriggerLike | Sequence[TriggerLike] = (),
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> PlotResult:
    """Plot each clip's spectrogram, clean and with each trigger.

    Args:
        clips: An audio file, or several.
        out: A `.png` or `.svg` file.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path; or several.
        seed: Seeds a stochastic trigger.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether an existing file `out` is replaced.
        options: `voices` and the command's other options, under the same names.
    """
    check_options(options, MaterialOptions)
    paths = [Path(file) for file in to_list(clips)]
    out, image_format, torch_device = Path(out), _get_image_format(out), resolve_device(device)
    attack_spec = build_spec(options, AttackSpec)
    attack = make_attack(trigger, attack_spec, targeted=False)
    if not 0 < (panel_count := len(paths) * (1 + len(attack.backdoors))) <= _MAX_PANEL_COUNT:
        raise UsageError(
            f"A picture holds 1 to {_MAX_PANEL_COUNT} spectrograms, not {panel_count:,}."
        )
    for path in paths:
        if not path.is_file():
            raise EarmarkError(f"There is no file at {path.absolute()}. Name an audio file.")
    check_output_file(out, inputs=paths, overwrite=overwrite)

    clean, seeds = [*map(decode_audio, paths)], [derive_seed(seed, path.name) for path in paths]
    triggers = [backdoor.trigger for backdoor in attack.fit_triggers(seed, torch_device).backdoors]
    versions = [
        clean,
        *(fitted_trigger.apply_to_audio(clean, seeds, torch_device) for fitted_trigger in triggers),
    ]
    titles = ["untouched", *map(feature_plots.format_trigger_title, triggers)]
    names = [Path(*path.absolute().parts[-2:]).as_posix() for path in paths]
    write_atomically(
        out,
        feature_plots.plot_spectrograms(
            names, titles, [*zip(*versions, strict=True)], image_format
        ),
    )
    return PlotResult(out=out, caption=f"Each clip: {'; '.join(titles)}.")


def picture_tsne(
    run: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    clips: int = 2500,
    architecture: ModelLike | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> PlotResult:
    """Plot t-SNE of a victim's embeddings of its training clips, the poisoned ones in black.

    Args:
        run: A directory from `run`.
        data: The clean corpus that the run was given.
        out: A `.png` or `.svg` file.
        clips: How many are plotted. The poisoned ones come first, up to a fifth of them.
        architecture: The victim's code, if it is not registered: `module:Class`, or the class.
        seed: For the sample and the layout.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        overwrite: Whether an existing file `out` is replaced.
    """
    run = Path(run)
    out = Path(out)
    image_format = _get_image_format(out)
    torch_device = resolve_device(device)
    if clips < _MIN_POINT_COUNT:
        raise UsageError(f"A map needs at least {_MIN_POINT_COUNT} clips, not {clips}.")
    check_output_file(out, overwrite=overwrite)
    result, plan = RunResult.load(run / RESULT_FILENAME), Plan.load(run / "plan.json")
    victim, _ = load_classifier(
        run, None if architecture is None else resolve_architecture(architecture)
    )
    corpus = load_corpus(data, result.corpus.options)
    indices = corpus.get_training_indices(result.training.options.tuning)

    feature_map = compute_tsne(victim.to(torch_device), corpus, indices, plan, clips, seed)
    attacks = ", ".join(
        f"{summaries.format_trigger_name(backdoor.trigger)} to "
        f"{summaries.format_target(backdoor.target)}"
        for backdoor in plan.backdoors
    )
    title = f"Hidden features of {result.training.model} after {attacks}"
    write_atomically(out, feature_plots.plot_feature_map(feature_map, title, image_format))
    return PlotResult(
        out=out,
        caption=f"{title}: t-SNE of {len(feature_map.points):,} training clips, with "
        f"{feature_map.poisoned.sum():,} of the {result.poisoned_clips:,} poisoned ones in black.",
    )


def _get_image_format(out: PathLike) -> str:
    if (image_format := Path(out).suffix.lower().removeprefix(".")) not in _IMAGE_FORMATS:
        raise UsageError(f"Name the picture .png or .svg, not {Path(out).name}.")
    return image_format
