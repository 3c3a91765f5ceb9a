"""A training-free voice converter: PSOLA pitch shifting, then spectral envelope mapping."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from earmark.audio.envelope import BAND_COUNT, compute_level_db, get_band_centers_hz, warp_envelope
from earmark.audio.f0 import MAX_HZ, MIN_HZ, track_f0
from earmark.audio.frames import FRAME_SECONDS, smooth_frames
from earmark.errors import EarmarkError
from earmark.voices.candidates import Candidate
from earmark.voices.converter import VoiceProfile
from earmark.voices.frame_matching import (
    EXAMPLE_STRIDE,
    MAX_EXAMPLES,
    EnvelopeFrames,
    match_frames,
    smooth_cepstrally,
)
from earmark.voices.rendering import PAUSE_DB, SourceFilterAnalysis, compute_emphasis

MIN_SECONDS = 8.0

_ENROLLMENT_SAMPLE_RATE = 16_000
_MIN_VOICED_FRACTION = 0.1  # A segment with less is silence, noise or whispering.

_INTONATION_WEIGHT = 0.5  # The fraction of the source's log-F0 deviation that is kept.
_MAX_EXCURSION = 0.35  # In natural logarithms: six semitones from the voice's median.
_FORMANT_EXPONENT = 0.2  # Formants rise about 15% from a man to a woman, whose pitch is double.
_MAX_FORMANT_RATIO = 1.22
_MEAN_SHIFT_WEIGHT = 0.4  # Below 1, because one word's mean envelope is dominated by its vowel.
_RESIDUAL_WEIGHT = 0.4  # The fraction of the frame-matching residual that is added back.
_MAX_PROFILE_DB = 200.0


@dataclass(frozen=True)
class SourceFilterConverter:
    """Source-filter voice conversion that keeps the source speaker's excitation.

    No vocoder is used, so there are few artifacts that a model could learn instead of the voice.
    Conversion is deterministic and ignores `seeds`.

    Attributes:
        emphasis_db: The RMS gain added to the narrow peaks and dips of the voice's mean spectrum.
            0 disables it.
        min_seconds: The minimum duration of speech, without pauses, that `enroll_voice` accepts.
    """

    emphasis_db: float
    min_seconds: float = MIN_SECONDS

    def enroll_voice(self, candidate: Candidate) -> VoiceProfile:
        """Return the median F0 of `candidate`, and example frames from up to 41 s of speech."""
        examples, pitches = torch.empty(0, BAND_COUNT + 2), []
        for raw_segment in candidate.iterate_segments(_ENROLLMENT_SAMPLE_RATE):
            segment = raw_segment[None] - raw_segment.mean()
            track = track_f0(segment, _ENROLLMENT_SAMPLE_RATE)
            if track.voiced.float().mean() < _MIN_VOICED_FRACTION:
                continue
            frames, _ = EnvelopeFrames.from_waveforms(segment, _ENROLLMENT_SAMPLE_RATE, track)
            frames = frames.subsample_examples()
            features = torch.cat([frames.shape_db, frames.loudness_db, frames.voiced], -1)
            examples = torch.cat([examples, features[frames.loudness_db[..., 0] > PAUSE_DB]])
            pitches.append(track.hz[track.voiced])
            if len(examples) >= MAX_EXAMPLES:
                break
        if (seconds := len(examples) * EXAMPLE_STRIDE * FRAME_SECONDS) < self.min_seconds:
            raise EarmarkError(
                f"The voice {candidate.name!r} has too little speech to convert to: {seconds:.1f} s"
                f" once pauses, noise and whispers are left out, where {self.min_seconds:g} s are "
                "needed. Add recordings (a minute is ample), or choose another voice."
            )
        return {
            "pitch_hz": torch.cat(pitches).median()[None],
            "examples": examples[:MAX_EXAMPLES].half(),
        }

    def convert(
        self, waveforms: Tensor, sample_rate: int, profile: VoiceProfile, seeds: Sequence[int]
    ) -> Tensor:
        voice = _read_profile(profile, sample_rate, waveforms.device)
        return self._convert_to_voice(waveforms, sample_rate, voice)

    def resynthesise(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return self._convert_to_voice(waveforms, sample_rate, None)

    def _convert_to_voice(
        self, waveforms: Tensor, sample_rate: int, voice: tuple[Tensor, EnvelopeFrames] | None
    ) -> Tensor:
        """Convert to `voice`, a median F0 and example frames; None uses each clip's own."""
        analysis = SourceFilterAnalysis.from_waveforms(waveforms, sample_rate)
        track, source = analysis.track, analysis.frames
        source_hz = track.median_hz
        pitch_hz, examples = voice or (source_hz, source.subsample_examples())

        log_deviation = _INTONATION_WEIGHT * smooth_frames((track.hz / source_hz[:, None]).log(), 1)
        target_hz = pitch_hz[:, None] * log_deviation.clamp(-_MAX_EXCURSION, _MAX_EXCURSION).exp()
        ratio = (pitch_hz / source_hz) ** _FORMANT_EXPONENT
        ratio = ratio.clamp(1 / _MAX_FORMANT_RATIO, _MAX_FORMANT_RATIO)
        warped = replace(source, shape_db=warp_envelope(source.shape_db, sample_rate, ratio))
        return analysis.render_waveforms(target_hz, self._map_shapes(warped, examples))

    def _map_shapes(self, source: EnvelopeFrames, examples: EnvelopeFrames) -> Tensor:
        """Map the envelope shapes of `source` to the voice of `examples`."""
        mean_envelope = examples.average_by_loudness(examples.shape_db)
        shift = _MEAN_SHIFT_WEIGHT * smooth_cepstrally(
            mean_envelope - source.average_by_loudness(source.shape_db)
        )
        source = replace(source, shape_db=source.shape_db + shift)
        matched = match_frames(source, examples)
        residual = source.shape_db - matched
        smoothed_residual = smooth_cepstrally(residual - source.average_by_loudness(residual))
        return (
            smooth_frames(matched, 1)
            + _RESIDUAL_WEIGHT * smoothed_residual
            + compute_emphasis(mean_envelope, self.emphasis_db)
        )


def _read_profile(
    profile: VoiceProfile, sample_rate: int, device: torch.device
) -> tuple[Tensor, EnvelopeFrames]:
    """Validate an untrusted `profile`, and truncate it to the bands that `sample_rate` has."""
    pitch_hz, examples = (
        profile.get(name, torch.empty(0)).to(device, torch.float32)
        for name in ("pitch_hz", "examples")
    )
    if not (
        pitch_hz.shape == (1,)
        and MIN_HZ <= pitch_hz <= MAX_HZ
        and examples.shape[1:] == (BAND_COUNT + 2,)
        and 0 < len(examples) <= MAX_EXAMPLES
        and examples.abs().max() < _MAX_PROFILE_DB
    ):
        raise EarmarkError("The stored voice profile is damaged. Fit the trigger again.")
    shape_db, loudness_db, voiced = examples[None].split([BAND_COUNT, 1, 1], -1)
    shape_db = shape_db[..., : len(get_band_centers_hz(sample_rate, device))]
    return pitch_hz, EnvelopeFrames(
        shape_db - compute_level_db(shape_db, sample_rate), loudness_db, voiced
    )
