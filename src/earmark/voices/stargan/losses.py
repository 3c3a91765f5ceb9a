"""The StarGANv2-VC losses (Li, Zare and Mesgarani, 2021), and the frozen content encoder."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.envelope import BAND_COUNT, hz_to_band_index
from earmark.audio.frames import interpolate_at
from earmark.audio.frontends import compute_mel_edges_hz
from earmark.models.whisper import WhisperEncoder
from earmark.voices.stargan.features import SAMPLE_RATE, STRIDE, UNIT_DB, SpeechFeatures

LOSS_WEIGHTS = {
    "adversarial": 2.0,
    "style": 1.0,
    "diversity": -1.0,
    "cycle": 2.0,
    "energy": 1.0,
    "content": 5.0,
    "f0": 5.0,
    "f0_style": 0.1,
    "classifier": 0.5,
}
"""The weights of the generator's losses. The paper has 5 for cycle and 10 for content."""

_ENERGY_TOLERANCE = 0.5  # In natural logarithms of power.
_MEL_BAND_COUNT = 80
_LEVEL_DB, _FLOOR_DB = -8.0, -70.0  # They map envelopes to Whisper's input range.


class ContentEncoder(nn.Module):
    """Whisper's encoder, with spectral envelopes as input in place of a mel spectrogram."""

    to_mel: Tensor

    def __init__(self, whisper: WhisperEncoder) -> None:
        super().__init__()
        self.whisper = copy.deepcopy(whisper)
        centers = torch.from_numpy(compute_mel_edges_hz(SAMPLE_RATE, _MEL_BAND_COUNT)[1:-1]).float()
        self.register_buffer(
            "to_mel", interpolate_at(torch.eye(BAND_COUNT), hz_to_band_index(centers))
        )

    def forward(self, speech: SpeechFeatures) -> Tensor:
        """Return `(clips, frames, features)`."""
        decibels = (speech.shape_db + speech.loudness * UNIT_DB + _LEVEL_DB).clamp_min(_FLOOR_DB)
        mel = (decibels / 40 + 1) @ self.to_mel
        return self.whisper.encode(mel.repeat_interleave(STRIDE, 1).mT).float()


def compute_adversarial_loss(
    speech: SpeechFeatures, logits: Tensor, voices: Tensor, *, real: bool
) -> Tensor:
    """Return the binary cross-entropy of `logits`, `(clips, frames, voices)`, at `voices`."""
    voice_logits = logits.take_along_dim(voices[:, None, None], -1)
    return speech.average_by_loudness(F.softplus(-voice_logits if real else voice_logits)).mean()


def compute_classifier_loss(speech: SpeechFeatures, logits: Tensor, voices: Tensor) -> Tensor:
    """Return the cross-entropy `(clips,)` of the source classifier's frame-averaged `logits`."""
    return F.cross_entropy(speech.average_by_loudness(logits)[:, 0], voices, reduction="none")


def compute_feature_distance(first: SpeechFeatures, second: SpeechFeatures) -> Tensor:
    """Return the L1 distance between envelopes plus the smooth L1 distance between pitches."""
    envelopes = first.average_by_loudness((first.envelope - second.envelope).abs()).mean()
    pitches = first.average_by_voicing(
        F.smooth_l1_loss(first.pitch, second.pitch, reduction="none")
    ).mean()
    return envelopes + pitches


def compute_energy_loss(source: SpeechFeatures, converted: SpeechFeatures) -> Tensor:
    """Return the norm consistency loss: the squared change in frame level beyond 2.2 dB."""
    change = (converted.loudness - source.loudness).abs() * (UNIT_DB * math.log(10) / 10)
    return F.relu(change - _ENERGY_TOLERANCE).square().mean()


def compute_f0_loss(source: SpeechFeatures, converted: SpeechFeatures) -> Tensor:
    """Return the F0 consistency loss: the L1 distance between mean-normalized F0 contours."""
    before, after = (
        features.hz / source.average_by_voicing(features.hz) for features in (source, converted)
    )
    return source.average_by_voicing((after - before).abs()).mean()


def compute_f0_style_loss(converted: SpeechFeatures, reference: SpeechFeatures) -> Tensor:
    """Return the L1 distance between the mean F0s, in Hz."""
    return F.l1_loss(
        converted.average_by_voicing(converted.hz), reference.average_by_voicing(reference.hz)
    )
