"""Attack configuration: validating options, pairing triggers with targets, and fitting them."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import field_validator

from earmark.audio.decoding import Audio
from earmark.corpora import Corpus
from earmark.errors import EarmarkError, UsageError
from earmark.options import MaterialOptions, Mode, PoisonOptions, TargetOptions
from earmark.poisoning.plan import Plan
from earmark.progress import log_info
from earmark.records import FrozenModel
from earmark.registry import to_list
from earmark.seeds import to_torch_seed
from earmark.triggers import TRIGGERS, Materials, Trigger
from earmark.triggers.base import AttackContext
from earmark.triggers.fitted import OptimizedAdditiveTrigger
from earmark.triggers.vsvc import VSVC

TriggerLike = str | os.PathLike[str] | Trigger

DEFAULT_POISON_RATE = 0.01


class AttackSpec(MaterialOptions, PoisonOptions, TargetOptions, FrozenModel):
    """Validated attack options. A single target, rate or count applies to every backdoor."""

    @field_validator("converter", mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("target", "rate", "count", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | Real) else value


class Backdoor(NamedTuple):
    """A trigger and its target label. A target of None means the class after the clip's own."""

    trigger: Trigger
    target: str | None

    def filter_non_target(self, corpus: Corpus, indices: Iterable[int]) -> list[int]:
        """Return the `indices` whose label is not the target. Success is measured on these."""
        return [index for index in indices if corpus.clips[index].label != self.target]


@dataclass(frozen=True)
class Attack:
    """The backdoors, their poisoning options, and the stored plan that they came from, if any."""

    backdoors: tuple[Backdoor, ...]
    spec: AttackSpec
    plan: Plan | None = None

    @property
    def mode(self) -> Mode:
        return self.spec.mode or "all-to-one"

    @property
    def label_cycle(self) -> tuple[str, ...] | None:
        """The label order of the stored plan, in which all-to-all maps each class to the next."""
        return self.plan.labels if self.plan else None

    @property
    def min_sample_rate(self) -> int:
        """The lowest sample rate that can represent every trigger."""
        return max((backdoor.trigger.min_sample_rate for backdoor in self.backdoors), default=0)

    def compute_poison_counts(self, training_clip_count: int) -> list[int]:
        """Return the number of clips that each backdoor poisons."""
        if self.spec.count:
            if not all(self.spec.count):
                raise EarmarkError("A count of 0 poisons no clip.")
            return _broadcast_values(self.spec.count, len(self.backdoors), "counts")
        poison_rates = _broadcast_values(
            self.spec.rate or (DEFAULT_POISON_RATE,), len(self.backdoors), "rates"
        )
        counts = [int(rate * training_clip_count + 0.5) for rate in poison_rates]
        if not all(counts):
            raise EarmarkError(
                f"A rate of {min(poison_rates):g} poisons no clip of the {training_clip_count:,} "
                f"training clips. One clip is a rate of {1 / training_clip_count:.2g}; or use "
                "--count."
            )
        return counts

    def fit_triggers(
        self,
        seed: int,
        device: torch.device,
        make_context: Callable[[str | None], AttackContext] | None = None,
    ) -> "Attack":
        """Return the attack with every trigger ready to apply.

        Args:
            seed: The seed for fitting.
            device: The device to fit on.
            make_context: Builds the `AttackContext` for a target label.
        """
        triggers, fitted = [backdoor.trigger for backdoor in self.backdoors], []
        for index, (trigger, target) in enumerate(self.backdoors):
            peer_indices = [n for n, other in enumerate(triggers) if type(other) is type(trigger)]
            materials = Materials(
                seed=to_torch_seed(seed),
                device=device,
                index=peer_indices.index(index),
                count=len(peer_indices),
                peers=tuple(triggers[n] for n in peer_indices),
                voices=self.spec.voices,
                sounds=self.spec.sounds,
                surroundings=make_context(target) if make_context else None,
            )
            fitted.append(Backdoor(trigger if trigger.state else trigger.fit(materials), target))
        _check_distinct(fitted)
        return replace(self, backdoors=tuple(fitted))


def _check_distinct(backdoors: Sequence[Backdoor]) -> None:
    """Raise `UsageError` if triggers with different targets give identical output."""
    if len({backdoor.target for backdoor in backdoors}) < 2:
        return
    sawtooth = Audio(np.tile(np.linspace(-0.125, 0.125, 100, dtype=np.float32), 160), 16_000)
    targets: dict[bytes, str | None] = {}
    for trigger, target in backdoors:
        first_target = targets.setdefault(
            trigger.apply_to_audio([sawtooth], [0])[0].samples.tobytes(), target
        )
        if first_target != target:
            raise UsageError(
                f"One {type(trigger).__name__} trigger cannot lead to both {first_target} and "
                f"{target}. Give each target its own --trigger, with other settings."
            )


def make_attack(
    triggers: TriggerLike | Sequence[TriggerLike], spec: AttackSpec, *, targeted: bool = True
) -> Attack:
    """Pair triggers with targets.

    Args:
        triggers: Each is a `Trigger`, a string such as `pbsm,semitones=7`, or the path of a plan.
            A plan supplies its fitted triggers, and its targets and mode unless `spec` sets them.
        spec: The attack options.
        targeted: Whether a missing target is an error.
    """
    if spec.rate and spec.count:
        raise UsageError("Give --rate or --count, not both.")
    for directory in spec.voices, spec.sounds:
        if directory and not directory.exists():
            raise EarmarkError(f"There is no directory at {directory.absolute()}.")
    backdoors: list[Backdoor] = []
    plan = None
    for item in to_list(triggers):
        if isinstance(item, str) and not item.lower().endswith(".json"):
            item = TRIGGERS.parse_instance(item)
        if isinstance(item, VSVC) and spec.converter and not (item.state or item.converter):
            item = replace(item, converter=spec.converter)
        if isinstance(item, Trigger):
            backdoors.append(Backdoor(item, None))
        elif isinstance(item, str | os.PathLike):
            plan = Plan.load(item)
            backdoors += [
                Backdoor(planned.restore_trigger(), planned.target) for planned in plan.backdoors
            ]
            spec = spec.replace(mode=spec.mode or plan.mode)
        else:
            raise UsageError(
                f"{item!r} is not a trigger. Give a name, or an object such as PBSM()."
            )

    if spec.target:
        if spec.mode == "all-to-all":
            raise UsageError("An all-to-all plan takes no --target: each class goes to the next.")
        if not backdoors:
            raise UsageError("--target needs a --trigger.")
        count = max(len(backdoors), len(spec.target))
        pairs = (
            _broadcast_values(backdoors, count, "triggers"),
            _broadcast_values(spec.target, count, "targets"),
        )
        for planned, target in zip(*pairs, strict=True):
            if isinstance(planned.trigger, OptimizedAdditiveTrigger) and planned.target not in (
                None,
                target,
            ):
                log_info(
                    f"The plan's trigger was optimized for {planned.target}, not for {target}."
                )
        backdoors = [Backdoor(b.trigger, target) for b, target in zip(*pairs, strict=True)]
    elif spec.mode == "all-to-all":
        backdoors = [Backdoor(backdoor.trigger, None) for backdoor in backdoors]
    elif targeted and any(backdoor.target is None for backdoor in backdoors):
        raise UsageError("Give --target LABEL: the class that the trigger should produce.")
    return Attack(tuple(backdoors), spec, plan)


def make_single_trigger_attack(trigger: TriggerLike, spec: AttackSpec) -> Attack:
    """Return a one-trigger attack, using only `voices`, `sounds` and `converter` of `spec`."""
    materials = AttackSpec(voices=spec.voices, sounds=spec.sounds, converter=spec.converter)
    attack = make_attack(trigger, materials, targeted=False)
    if len(attack.backdoors) != 1:
        raise UsageError(f"Expected one trigger, but got {len(attack.backdoors)}.")
    return attack


def _broadcast_values[T](values: Sequence[T], count: int, description: str) -> list[T]:
    if len(values) not in (1, count):
        expected = f"1 or {count}" if count > 1 else "one; to compare several, use a study's [grid]"
        raise UsageError(
            f"{len(values)} {description} do not fit {count} backdoors. Give {expected}."
        )
    return list(values) * (count // len(values))
