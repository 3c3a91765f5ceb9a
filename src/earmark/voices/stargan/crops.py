"""Cached feature extraction for the training speech, and sampling of fixed-length crops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from earmark.audio.envelope import BAND_COUNT
from earmark.audio.frames import interpolate_at
from earmark.cache import compute_content_key, get_or_build, get_package_key
from earmark.voices.candidates import Candidate
from earmark.voices.rendering import SourceFilterAnalysis
from earmark.voices.stargan.features import (
    FEATURE_HOP_SECONDS,
    FEATURE_SIZE,
    SAMPLE_RATE,
    UNIT_DB,
    SpeechFeatures,
)
from earmark.voices.stargan.networks import NOISE_SIZE

CROP_FRAMES = 32

_MIN_SPEECH_DB = -20.0  # Crops are centered near voiced frames that are louder than this.
_PROFILE_CROP_COUNT = 256
_MAX_ATTENUATION_DB = 6.0
_FLOOR_DB = -50.0
_MAX_SHIFT_BANDS = 1.5  # About 7% in the formants.
_EQ_ORDER = 8
_EQ_DEVIATION_DB = 1.5  # The standard deviation of each of the `_EQ_ORDER` DCT coefficients.


def extract_speaker_features(speaker: Candidate, max_seconds: float) -> Tensor:
    """Return the first `max_seconds` of `speaker` as `(frames, FEATURE_SIZE)`, with caching."""

    def write_entry(directory: Path) -> None:
        parts, remaining = [torch.empty(0, FEATURE_SIZE)], round(max_seconds / FEATURE_HOP_SECONDS)
        for segment in speaker.iterate_segments(SAMPLE_RATE):
            analysis = SourceFilterAnalysis.from_waveforms(segment[None], SAMPLE_RATE)
            parts.append(SpeechFeatures.from_analysis(analysis).to_tensor()[0, :remaining])
            if not (remaining := remaining - len(parts[-1])):
                break
        safetensors.torch.save_file({"features": torch.cat(parts).half()}, directory / "features")

    key = compute_content_key(get_package_key(), max_seconds, speaker.fingerprint)
    return get_or_build(
        "envelopes", key, write_entry, lambda e: safetensors.torch.load_file(e / "features")
    )["features"]


def find_speech_frames(features: Tensor) -> Tensor:
    """Return the indices of the loud, voiced frames in `(frames, FEATURE_SIZE)`."""
    speech = SpeechFeatures.from_tensor(features)
    return ((speech.loudness > _MIN_SPEECH_DB / UNIT_DB) & (speech.voiced > 0.5)).nonzero()[:, 0]


class BatchRandomness(NamedTuple):
    """All random values of one step, sampled in advance so the step can be a CUDA graph.

    Attributes:
        voices: The source and target voice index of each crop, `(2, crops)`.
        starts: The start frame of each source and of its two references, `(3, crops)`.
        uniform: Uniform in [0, 1), `(5, crops, 1, 1)`: three levels, a formant shift, a tempo.
        eq_coefficients: Standard normal, `(crops, 1, _EQ_ORDER)`.
        noise: The mapping network's latent codes, `(2, crops, NOISE_SIZE)`.
    """

    voices: Tensor
    starts: Tensor
    uniform: Tensor
    eq_coefficients: Tensor
    noise: Tensor


@dataclass(frozen=True)
class CropSampler:
    """Samples crops from the target voices and from pools of other speakers.

    Attributes:
        features: The voices, then the pools, as `(frames, FEATURE_SIZE)` on the training device.
        center_indices: The frames that a crop may be centered near, in the same order.
        center_counts: The number of `center_indices` in each voice and pool.
        voice_count: The number of target voices.
    """

    features: Tensor
    center_indices: Tensor
    center_counts: Tensor
    voice_count: int

    @classmethod
    def from_features(
        cls, voices: Sequence[Tensor], pools: Iterable[Tensor], device: torch.device
    ) -> Self:
        """Concatenate outputs of `extract_speaker_features`, skipping pools with no speech."""
        parts = [*voices, *(pool for pool in pools if len(find_speech_frames(pool)))]
        features, counts = (
            torch.cat(parts),
            torch.tensor([len(find_speech_frames(part)) for part in parts]),
        )
        return cls(features.to(device), find_speech_frames(features), counts, len(voices))

    def sample_batch(self, batch_size: int, seed: int) -> BatchRandomness:
        """Sample a batch on the CPU. As a source, all voices together weigh as much as one pool."""
        generator = torch.Generator().manual_seed(seed)
        weights = torch.ones(len(self.center_counts))
        weights[: self.voice_count] /= self.voice_count
        sources = weights.multinomial(batch_size, replacement=True, generator=generator)
        targets = torch.randint(self.voice_count, (batch_size,), generator=generator)
        groups = torch.stack([sources, targets, targets])
        offsets = (
            torch.randint(2**62, groups.shape, generator=generator) % self.center_counts[groups]
        )
        centers = self.center_indices[
            (self.center_counts.cumsum(0) - self.center_counts)[groups] + offsets
        ]
        left_context = torch.randint(
            CROP_FRAMES // 4, CROP_FRAMES * 3 // 4, groups.shape, generator=generator
        )
        return BatchRandomness(
            torch.stack([sources.clamp_max(self.voice_count), targets]),
            (centers - left_context).clamp(0, len(self.features) - CROP_FRAMES),
            torch.rand(5, batch_size, 1, 1, generator=generator),
            torch.randn(batch_size, 1, _EQ_ORDER, generator=generator),
            torch.randn(2, batch_size, NOISE_SIZE, generator=generator),
        )

    def extract_batch(
        self, randomness: BatchRandomness
    ) -> tuple[SpeechFeatures, SpeechFeatures, SpeechFeatures]:
        """Return the source crops, and two reference crops in each one's target voice."""
        crops = self._extract_crops(randomness.starts, randomness.uniform[:3])
        source, reference, second_reference = (
            SpeechFeatures(*parts) for parts in zip(*crops, strict=True)
        )
        return self._augment_sources(source, randomness), reference, second_reference

    def extract_voice_crops(self, voice_index: int) -> SpeechFeatures:
        """Return evenly spaced crops of the voice `voice_index`."""
        centers = self.center_indices.split(self.center_counts.tolist())[voice_index]
        starts = (
            centers[torch.linspace(0, len(centers) - 1, _PROFILE_CROP_COUNT).long()]
            - CROP_FRAMES // 2
        )
        return self._extract_crops(
            starts.clamp(0, len(self.features) - CROP_FRAMES).to(self.features.device), 0.5
        )

    def _extract_crops(self, starts: Tensor, attenuation: Tensor | float) -> SpeechFeatures:
        """Return peak-normalized crops, attenuated by `attenuation * _MAX_ATTENUATION_DB`."""
        frame_offsets = torch.arange(CROP_FRAMES, device=starts.device)
        crops = SpeechFeatures.from_tensor(self.features[starts[..., None] + frame_offsets].float())
        peaks = crops.loudness.amax(-2, keepdim=True) + attenuation * (
            _MAX_ATTENUATION_DB / UNIT_DB
        )
        return crops._replace(loudness=(crops.loudness - peaks).clamp_min(_FLOOR_DB / UNIT_DB))

    def _augment_sources(
        self, source: SpeechFeatures, randomness: BatchRandomness
    ) -> SpeechFeatures:
        """Apply a random formant shift and EQ curve to the sources that come from a pool."""
        bands = torch.arange(BAND_COUNT, device=self.features.device)
        shifted = interpolate_at(
            source.shape, bands + (2 * randomness.uniform[3] - 1) * _MAX_SHIFT_BANDS
        )
        cosines = (bands[1 : _EQ_ORDER + 1, None] * (bands + 0.5) * (torch.pi / BAND_COUNT)).cos()
        residual = (
            shifted
            - source.shape
            + randomness.eq_coefficients @ cosines * (_EQ_DEVIATION_DB / UNIT_DB)
        )
        is_from_pool = (randomness.voices[0] == self.voice_count)[:, None, None]
        return source._replace(shape=source.add_to_envelope(residual * is_from_pool).shape)
