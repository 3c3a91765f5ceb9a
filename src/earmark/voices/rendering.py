"""Source-filter analysis and PSOLA synthesis, shared by both converters."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from earmark.audio.envelope import compute_level_db, impose_envelope
from earmark.audio.f0 import MAX_HZ, MIN_HZ, F0Track, track_f0
from earmark.audio.levels import compute_rms
from earmark.audio.psola import change_pitch
from earmark.voices.frame_matching import EnvelopeFrames, smooth_cepstrally

PAUSE_DB = -45.0  # Relative to the loudest frame. Conversion fades in over `_FADE_DB` above it.

_FADE_DB = 10.0
_SHARED_CEPSTRUM_COUNT = 12  # The low-order cepstra of the mean spectrum vary little by speaker.
_MIN_DETAIL_DB = 0.5  # Detail with a lower RMS is not amplified to the full `depth_db`.


@dataclass(frozen=True)
class SourceFilterAnalysis:
    """Clips decomposed into an F0 track and spectral envelopes.

    Attributes:
        speech: The waveforms without their DC offset, `(clips, samples)`.
        offset: The DC offsets, `(clips, 1)`.
        sample_rate: The sample rate in Hz.
        track: The F0 track.
        frames: The spectral envelopes.
        level_db: Each frame's absolute level, `(clips, frames, 1)`.
    """

    speech: Tensor
    offset: Tensor
    sample_rate: int
    track: F0Track
    frames: EnvelopeFrames
    level_db: Tensor

    @classmethod
    def from_waveforms(cls, waveforms: Tensor, sample_rate: int) -> Self:
        """Analyze `(clips, samples)`."""
        offset = waveforms.mean(-1, keepdim=True)
        speech = waveforms - offset
        track = track_f0(speech, sample_rate)
        return cls(
            speech,
            offset,
            sample_rate,
            track,
            *EnvelopeFrames.from_waveforms(speech, sample_rate, track),
        )

    def render_waveforms(
        self, hz: Tensor, shape_db: Tensor, gain_db: Tensor | float = 0.0
    ) -> Tensor:
        """Synthesize the clips with a new F0 and envelope, keeping their length and RMS level.

        Args:
            hz: The target F0, `(clips, frames)`.
            shape_db: The envelopes, at any level, `(clips, frames, bands)`.
            gain_db: The change in each frame's level, `(clips, frames, 1)`.
        """
        sample_rate, track = self.sample_rate, replace(self.track, hz=hz.clamp(MIN_HZ, MAX_HZ))
        waveforms = change_pitch(self.speech, sample_rate, self.track, track.hz)
        envelope = shape_db - compute_level_db(shape_db, sample_rate) + self.level_db + gain_db
        blend = ((self.frames.loudness_db - PAUSE_DB) / _FADE_DB).clamp(0, 1)
        waveforms = impose_envelope(waveforms, sample_rate, track, envelope, blend)
        waveforms = waveforms - waveforms.mean(-1, keepdim=True)
        return waveforms * (compute_rms(self.speech) / compute_rms(waveforms)) + self.offset


def compute_emphasis(mean_envelope_db: Tensor, depth_db: float) -> Tensor:
    """Return the high-quefrency detail of `(..., bands)`, scaled to an RMS of `depth_db`."""
    detail_db = (
        mean_envelope_db
        - mean_envelope_db.mean(-1, keepdim=True)
        - smooth_cepstrally(mean_envelope_db, _SHARED_CEPSTRUM_COUNT)
    )
    return detail_db * depth_db / compute_rms(detail_db).clamp_min(_MIN_DETAIL_DB)
