"""The configuration of one run, validated as far as possible without loading its corpus."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from earmark.corpora import Corpus, DataSpec
from earmark.defenses import Defense
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.defense_metrics import make_defenses
from earmark.evaluation.filter_metrics import check_filter_layers
from earmark.evaluation.room import Room, parse_room
from earmark.evaluation.stealth import make_stealth_metrics
from earmark.models.architecture import Architecture, resolve_architecture
from earmark.models.stealth_models import StealthModel
from earmark.poisoning.attack import Attack, AttackSpec, make_attack, make_single_trigger_attack
from earmark.training.trainer import Trainer, TrainSpec
from earmark.triggers.vsvc import VSVC

DEFAULT_MODEL = "tcresnet"


@contextmanager
def add_setting_context(key: str) -> Iterator[None]:
    """Add the setting's name `key` as a note to any `EarmarkError` raised in the block."""
    try:
        yield
    except EarmarkError as error:
        error.add_note(key)
        raise


@dataclass(frozen=True)
class RunConfig:
    """The keywords of `earmark.run`, parsed into objects.

    Attributes:
        data: The options for loading the corpus.
        architecture: The network to train.
        training: The training options.
        attack: The backdoors to inject; none for training on the unpoisoned corpus.
        test_attack: If given, its single trigger replaces the injected ones on the test clips.
        room: The simulated room that every test clip passes through.
        defenses: The defenses to evaluate on the victim.
        judges: The models that measure stealth.
        seed: Seeds the selection of poisoned clips, the initial weights and the batch order.
    """

    data: DataSpec
    architecture: Architecture
    training: TrainSpec
    attack: Attack
    test_attack: Attack | None
    room: Room | None
    defenses: list[Defense]
    judges: list[StealthModel]
    seed: int

    @classmethod
    def from_options(cls, settings: Mapping[str, Any]) -> Self:
        """Build from a user's settings. Omitted settings take their defaults."""
        attack_options, data, training = (
            {key: value for key, value in settings.items() if key in spec.model_fields}
            for spec in (AttackSpec, DataSpec, TrainSpec)
        )
        spec, test_attack = AttackSpec.from_options(**attack_options), None
        with add_setting_context("trigger"):
            attack = make_attack(settings.get("trigger", ()), spec)
        with add_setting_context("defense"):
            defenses = make_defenses(settings.get("defense", ()), attack)
        with add_setting_context("judge"):
            judges = make_stealth_metrics(settings.get("judge", ()))
        with add_setting_context("room"):
            room = parse_room(settings.get("room"))
        with add_setting_context("test_trigger"):
            if (test_trigger := settings.get("test_trigger")) is not None:
                test_attack = make_single_trigger_attack(test_trigger, attack.spec)
        backdoors = [*attack.backdoors, *(test_attack.backdoors if test_attack else ())]
        if spec.converter and not any(isinstance(trigger, VSVC) for trigger, _ in backdoors):
            raise UsageError("Only the trigger vsvc has a converter. Leave out --converter.")
        with add_setting_context("model"):
            architecture = resolve_architecture(settings.get("model", DEFAULT_MODEL))
        return cls(
            data=DataSpec.from_options(**data),
            architecture=architecture,
            training=TrainSpec.from_options(**training),
            attack=attack,
            test_attack=test_attack,
            room=room,
            defenses=defenses,
            judges=judges,
            seed=settings.get("seed", 0),
        )

    @property
    def channel(self) -> list[Room]:
        """The effects applied last to every test clip."""
        return [self.room] if self.room else []

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that the run reads besides the corpus."""
        spec = self.attack.spec
        paths = spec.voices, spec.sounds, spec.converter, self.room and self.room.impulses
        return [Path(path) for path in paths if path and Path(path).exists()]

    def build_trainer(self, corpus: Corpus, device: torch.device) -> Trainer:
        """Return a trainer for `corpus`, after validating the corpus and the filters' layers."""
        min_sample_rate = self.attack.min_sample_rate
        trainer = Trainer(
            corpus, self.data, self.architecture, self.training, device, min_sample_rate
        )
        trainer.check_corpus()
        check_filter_layers(self.defenses, trainer)
        return trainer
