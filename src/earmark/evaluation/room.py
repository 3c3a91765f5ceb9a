"""A simulated over-the-air channel: loudspeaker, room and microphone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from earmark.audio import rooms
from earmark.audio.decoding import decode_audio
from earmark.audio.indexing import group_indices
from earmark.audio.levels import compute_rms
from earmark.audio.resampling import resample
from earmark.corpora.discovery import discover_files
from earmark.errors import EarmarkError, UsageError
from earmark.registry import build_from_settings, check_range, split_settings
from earmark.seeds import derive_seed
from earmark.triggers import Trigger

_DEFAULTS = {"distance_m": 0.5, "reverb_s": 0.4}
_MAX_RESPONSE_DURATION_S = 20


@dataclass(frozen=True, kw_only=True)
class Room(Trigger):
    """Plays each clip in a simulated room, and records it at its original level and timing.

    Attributes:
        distance_m: The distance from loudspeaker to microphone; 0.5 by default.
        reverb_s: The reverberation time (RT60); 0.4 by default.
        impulses: A measured impulse response, or a directory of them, instead of those two.
        snr_db: The ratio of the whole clip's level to that of the added pink noise.
        low_hz: The low cutoff frequency of the loudspeaker and microphone.
        high_hz: Their high cutoff frequency.
    """

    distance_m: float | None = None
    reverb_s: float | None = None
    impulses: str | None = None
    snr_db: float = 30.0
    low_hz: float = 150.0
    high_hz: float = 16_000.0

    def __post_init__(self) -> None:
        check_range(
            self,
            distance_m=(0.05, rooms.MAX_DISTANCE_M),
            reverb_s=(0.15, 0.8),
            snr_db=(-20, 200),
            low_hz=(0, 2_000),
            high_hz=(2_000, 96_000),
        )
        if self.impulses is None:
            for key, default in _DEFAULTS.items():
                object.__setattr__(self, key, getattr(self, key) or default)
        elif self.distance_m or self.reverb_s:
            raise UsageError("Impulse responses fix distance_m and reverb_s. Leave those out.")
        else:
            object.__setattr__(self, "impulses", str(self.impulses))
            object.__setattr__(self, "state", self.state or _read_responses(Path(self.impulses)))

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        responses = [*self.state.values()] or rooms.simulate_impulse_responses(
            self.distance_m, self.reverb_s
        )
        seeds = [derive_seed("room", seed) for seed in seeds]  # independent of the trigger's seeds
        reverberant = torch.empty_like(waveforms)
        for response_index, indices in group_indices(
            seed % len(responses) for seed in seeds
        ).items():
            reverberant[indices] = rooms.apply_impulse_response(
                waveforms[indices], sample_rate, responses[response_index]
            )
        noise = rooms.generate_pink_noise(waveforms.shape[1], seeds, waveforms.device)
        # Normalize after band-limiting, so an out-of-band tone cannot raise the speech level.
        stacked = torch.stack([waveforms, reverberant, noise])
        band_limited = rooms.apply_band_pass(stacked, sample_rate, self.low_hz, self.high_hz)
        _, reverberant, noise = band_limited / compute_rms(band_limited)
        return compute_rms(band_limited[0]) * (reverberant + noise * 10 ** (-self.snr_db / 20))


def parse_room(value: Room | str | None) -> Room | None:
    """Build a room from `default`, or from settings such as `distance_m=1,snr_db=20`."""
    if value is None or isinstance(value, Room):
        return value
    text = str(value).removeprefix("default").lstrip(",")
    if text and "=" not in text:
        raise UsageError(
            f"A room is `default`, or settings such as distance_m=1,snr_db=20 or impulses=DIR; "
            f"not {value!r}."
        )
    return build_from_settings(Room, split_settings(f"a room,{text}".rstrip(","))[1])


def _read_responses(source: Path) -> dict[str, Tensor]:
    files = [source] if source.is_file() else [source / name for name in discover_files(source)[0]]
    if not files:
        raise EarmarkError(f"There are no impulse responses at {source}. Name their directory.")
    responses = {}
    for index, file in enumerate(files):
        audio = decode_audio(file)
        if not audio.samples.any() or audio.duration_s > _MAX_RESPONSE_DURATION_S:
            raise EarmarkError(
                f"{file} is no impulse response: it is silent, or over "
                f"{_MAX_RESPONSE_DURATION_S} s."
            )
        samples = torch.tensor(audio.samples)
        samples = torch.nn.functional.pad(samples / samples.abs().max(), (64, 64))  # for ringing
        responses[str(index)] = resample(samples, audio.sample_rate, rooms.RESPONSE_SAMPLE_RATE)
    return responses
