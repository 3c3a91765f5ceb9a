"""`earmark poison`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, build_trainer, check_options, list_material_paths
from earmark.audio.frontends import FRONT_ENDS
from earmark.files import PathLike, open_output_directory
from earmark.models.architecture import ModelLike
from earmark.options import ATTACK_OPTIONS, DataOptions, TrainOptions
from earmark.poisoning.attack import AttackSpec, TriggerLike, make_attack
from earmark.poisoning.export import MANIFEST_FILENAME, write_poisoned_copy
from earmark.poisoning.injection import poison_corpus
from earmark.poisoning.results import InjectedBackdoor, PoisonResult


def poison(
    data: PathLike,
    out: PathLike,
    *,
    trigger: TriggerLike | Sequence[TriggerLike],
    model: ModelLike = "tcresnet",
    seed: int = 0,
    device: str = "auto",
    **options: Any,
) -> PoisonResult:
    """Write a poisoned copy of a corpus, with a manifest of the poisoned clips.

    It poisons the clips that `run` would with the same settings, and leaves test clips alone.

    Args:
        data: The corpus: a directory or a manifest.
        out: A new directory for the copy.
        trigger: A name, text such as `pbsm,semitones=7`, a `Trigger` or a plan's path; or several.
        model: The surrogate's architecture, for a trigger that is fitted on one.
        seed: Seeds the choice of poisoned clips.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        options: `target`, `rate` and the command's other options, under the same names.
    """
    check_options(options, *ATTACK_OPTIONS, TrainOptions, DataOptions)
    attack = make_attack(trigger, build_spec(options, AttackSpec))
    inputs = [data, *list_material_paths(options)]
    with open_output_directory(out, inputs=inputs) as directory:
        trainer = build_trainer(data, model, device, options, attack.min_sample_rate)
        injection = poison_corpus(attack, trainer, seed)
        plan = write_poisoned_copy(trainer.corpus, injection, directory)

    notes = list(trainer.corpus.notes)
    if trainer.corpus.task == "speaker":
        notes.append("The copy holds one-second pieces. Read it with --task speaker.")
    if len(trainer.corpus.sample_rates) > 1:
        notes.append("The clips had several sample rates, and were all brought to one.")
    if attack.min_sample_rate > FRONT_ENDS["fast"].sample_rate:
        notes.append("Train on the copy with --front-end wide: a narrower one erases the trigger.")
    return PoisonResult(
        out=Path(out),
        manifest=Path(out) / MANIFEST_FILENAME,
        clips=len(trainer.corpus),
        poisoned_clips=len(injection.replacements),
        mode=plan.mode,
        backdoors=tuple(
            InjectedBackdoor(trigger=backdoor.trigger, target=backdoor.target, dose=statistics)
            for backdoor, statistics in zip(plan.backdoors, injection.statistics, strict=True)
        ),
        unusable=trainer.corpus.unusable,
        notes=tuple(notes),
    )
