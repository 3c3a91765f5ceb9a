"""The target voices that each converter supports, with their selection and enrollment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from earmark.errors import EarmarkError, UsageError
from earmark.progress import log_info
from earmark.voices.candidates import read_candidates
from earmark.voices.converter import VoiceProfile
from earmark.voices.selection import select_at_random, select_voices
from earmark.voices.source_filter import MIN_SECONDS, SourceFilterConverter
from earmark.voices.stargan.storage import load_converter


class VoiceSet(Protocol):
    """A converter's target voices.

    Attributes:
        names: The names of all available voices.
        weights: The converter's model weights; empty if it has none.
    """

    names: Sequence[str]
    weights: Mapping[str, Tensor]

    def select_names(
        self, names: Sequence[str], count: int, rule: str, threshold: float | None, seed: int
    ) -> list[str]:
        """Select `count` of `names` by `rule`, one of `SELECTION_RULES`."""

    def enroll_voice(self, name: str) -> VoiceProfile:
        """Return the profile of `name`, or raise `EarmarkError` if it has too little speech."""


class RecordedVoiceSet(VoiceSet):
    """The source-filter converter's voices: the speakers in `directory`, or the bundled ones."""

    def __init__(self, directory: Path | None) -> None:
        self._candidates = {voice.name: voice for voice in read_candidates(directory)}
        self.names, self.weights = list(self._candidates), {}

    def select_names(
        self, names: Sequence[str], count: int, rule: str, threshold: float | None, seed: int
    ) -> list[str]:
        candidates = [self._candidates[name] for name in names]
        selection = select_voices(
            candidates, count, rule=rule, threshold=threshold, seed=seed, min_seconds=MIN_SECONDS
        )
        return [voice.name for voice in selection.chosen]

    def enroll_voice(self, name: str) -> VoiceProfile:
        return SourceFilterConverter(0).enroll_voice(self._candidates[name])


class TrainedVoiceSet(VoiceSet):
    """The voices that a StarGANv2-VC model was trained on, in selection order."""

    def __init__(self, converter: str, ignored_directory: Path | None) -> None:
        self._stored = load_converter(converter)
        self.names, self.weights = self._stored.card.voices, self._stored.weights
        if ignored_directory:
            log_info(
                f"The converter {converter} has its own voices, so {ignored_directory} is not read."
            )

    def select_names(
        self, names: Sequence[str], count: int, rule: str, threshold: float | None, seed: int
    ) -> list[str]:
        if rule == "threshold" or threshold is not None:
            raise UsageError(
                "A trained converter's voices are selected already, so it takes no threshold. "
                "Use the rule greedy or random, or name a voice."
            )
        if count > len(names):
            raise EarmarkError(
                f"More voices were asked for ({count}) than the converter has free ({len(names)}). "
                "Train one with a larger --count, or inject fewer backdoors."
            )
        indices = select_at_random(len(names), count, seed) if rule == "random" else range(count)
        return [names[index] for index in indices]

    def enroll_voice(self, name: str) -> VoiceProfile:
        return self._stored.profiles[name]
