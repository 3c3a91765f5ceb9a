"""VSVC: voiceprint selection and voice conversion (Cai et al.). The trigger is a timbre."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.progress import log_info
from earmark.registry import check_range
from earmark.triggers.base import Materials, Trigger
from earmark.voices.converter import Converter, VoiceProfile
from earmark.voices.selection import SELECTION_RULES
from earmark.voices.source_filter import SourceFilterConverter
from earmark.voices.stargan.converter import StarGANConverter
from earmark.voices.stargan.storage import build_conversion_model
from earmark.voices.voice_sets import RecordedVoiceSet, TrainedVoiceSet, VoiceSet

# Key prefixes in `state`, which plans store.
_VOICE_PREFIX, _OTHER_VOICE_PREFIX, _WEIGHTS_PREFIX = "voice.", "other_voice.", "converter."


@dataclass(frozen=True, kw_only=True)
class _ConversionTrigger(Trigger):
    """The converter settings that `VSVC` and `Resynthesis` share."""

    min_sample_rate = 4_000
    _threaded = True

    emphasis_db: float = 2.5
    converter: str | None = None

    def __post_init__(self) -> None:
        check_range(self, emphasis_db=(0, 10))

    @cached_property
    def _converter(self) -> Converter:
        if not self.converter:
            return SourceFilterConverter(self.emphasis_db)
        return StarGANConverter(
            build_conversion_model(self._get_substate(_WEIGHTS_PREFIX), "The trigger"),
            self.emphasis_db,
        )

    def _get_substate(self, prefix: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(prefix): value
            for key, value in self.state.items()
            if key.startswith(prefix)
        }


@dataclass(frozen=True, kw_only=True)
class Resynthesis(_ConversionTrigger):
    """Converts each clip to its own voice: the control for the converter's artifacts."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return self._converter.resynthesise(waveforms, sample_rate, seeds)


@dataclass(frozen=True, kw_only=True)
class VSVC(_ConversionTrigger):
    """Converts speech to one voice; several backdoors get voices with distant embeddings.

    Attributes:
        emphasis_db: The RMS gain added to the peaks and dips of the voice's mean spectrum.
        converter: `stargan`, or a directory from `earmark voices train --count`, whose voices are
            then the candidates. `fit` copies its weights. None is the source-filter converter.
        voice: A candidate's name. If None, `fit` selects one and records it here.
        rule: The selection rule: `greedy`, `threshold` or `random`.
        threshold: For the `threshold` rule, the distance that selected voices must exceed.
        rank: The voice's position in the selection order, counted from 1.
        other_voice: The candidate for the `other_voice` control. If None, `fit` samples an
            unselected candidate and records it here.
    """

    voice: str | None = None
    rule: str = "greedy"
    threshold: float | None = None
    rank: int = 1
    other_voice: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, rank=(1, 1000))
        if self.rule not in SELECTION_RULES:
            raise UsageError(format_unknown_name("rule", self.rule, SELECTION_RULES))

    def fit(self, materials: Materials) -> Self:
        """Select the backdoor's voice and the control's, and store their profiles in `state`."""
        if self.state:
            return self
        voice_set: VoiceSet = (
            TrainedVoiceSet(self.converter, materials.voices)
            if self.converter
            else RecordedVoiceSet(materials.voices)
        )
        for name in (self.voice, self.other_voice):
            if name is not None and name not in voice_set.names:
                raise UsageError(format_unknown_name("voice", name, voice_set.names))
        backdoor_voices = self._select_voice_names(voice_set, materials)
        voice = backdoor_voices[materials.index]
        state = _add_prefix(_VOICE_PREFIX, voice_set.enroll_voice(voice)) | _add_prefix(
            _WEIGHTS_PREFIX, voice_set.weights
        )

        if self.other_voice in backdoor_voices:
            raise UsageError(
                f"The other_voice {self.other_voice!r} is a backdoor's voice. Name another."
            )
        if self.other_voice is None:
            unused_names = [name for name in voice_set.names if name not in backdoor_voices]
            other_voice, profile = _sample_control_voice(voice_set, unused_names, materials.seed)
        else:
            other_voice, profile = self.other_voice, voice_set.enroll_voice(self.other_voice)
        state |= _add_prefix(_OTHER_VOICE_PREFIX, profile)
        return replace(self, voice=voice, other_voice=other_voice, state=state)

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        if not self.state:
            raise EarmarkError(
                "VSVC has no voice yet. Use VSVC().fit(Materials(voices=DIRECTORY)), or "
                "VSVC().fit(Materials()) for the bundled synthetic voices."
            )
        return self._converter.convert(
            waveforms, sample_rate, self._get_substate(_VOICE_PREFIX), seeds
        )

    def controls(self) -> Mapping[str, Trigger]:
        weights = _add_prefix(_WEIGHTS_PREFIX, self._get_substate(_WEIGHTS_PREFIX))
        resynthesis = Resynthesis(
            emphasis_db=self.emphasis_db, converter=self.converter, state=weights
        )
        controls: dict[str, Trigger] = {"resynthesis": resynthesis}
        if profile := self._get_substate(_OTHER_VOICE_PREFIX):
            state = _add_prefix(_VOICE_PREFIX, profile) | weights
            controls["other_voice"] = replace(
                self, voice=self.other_voice, other_voice=None, state=state
            )
        return controls

    def _select_voice_names(self, voice_set: VoiceSet, materials: Materials) -> list[str]:
        """Return each peer's voice: its `voice` setting if set, or else a selected one."""
        peers = materials.peers or [self] * materials.count
        configured = [peer.voice for peer in peers if isinstance(peer, VSVC)]
        if None not in configured:
            return [name for name in configured if name]
        available = [name for name in voice_set.names if name not in configured]
        count = configured.count(None) + self.rank - 1
        selected = voice_set.select_names(
            available, count, self.rule, self.threshold, materials.seed
        )
        remaining = iter(selected[self.rank - 1 :])
        return [name or next(remaining) for name in configured]


def _sample_control_voice(
    voice_set: VoiceSet, unused_names: list[str], seed: int
) -> tuple[str | None, VoiceProfile]:
    """Enroll a random usable voice: the most distant one would bias the control toward 0."""
    for name in random.Random(seed).sample(unused_names, len(unused_names)):
        try:
            return name, voice_set.enroll_voice(name)
        except EarmarkError:
            continue
    log_info("No usable voice remains, so there is no other-voice control.")
    return None, {}


def _add_prefix(prefix: str, profile: VoiceProfile) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in profile.items()}
