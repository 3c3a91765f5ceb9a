"""Evaluation of perturbations: the model's log-odds, and the distortion of the clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.frontends import compute_mel_filters
from earmark.audio.levels import compute_rms
from earmark.audio.spectra import compute_power, stft
from earmark.errors import NotApplicableError
from earmark.models import Classifier
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES

FloatArray = NDArray[np.float32]

_BATCH_DURATION_S = 64
_MIN_LOGIT = -104.0  # the logarithm of the smallest positive float32
_FRAME_S = 0.032
_BAND_COUNT = 24
_LOUDNESS_EXPONENT = 0.25  # approximates the compression of power into perceived loudness
_SPEECH_POWER_RATIO = 1e-4  # Bins more than 40 dB below a clip's peak do not count as speech.
_CACHED_TRANSFORM_TYPES = ("voice", "pitch", "tempo")
_MAX_CACHE_SIZE = 64


@dataclass(frozen=True, eq=False)
class WaveformBatch:
    """Waveforms `(clips, samples)` in the model's input format, and their label indices."""

    waveforms: Tensor
    label_indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.label_indices)

    def __getitem__(self, indices: slice | NDArray[np.int64]) -> "WaveformBatch":
        return WaveformBatch(self.waveforms[indices], self.label_indices[indices])


def compute_log_odds(model: Classifier, waveforms: Tensor) -> FloatArray:
    """Return the one-versus-rest log-odds of each class, `(clips, classes)`."""
    batch_size = max(1, round(_BATCH_DURATION_S / model.window_s))
    logits = torch.cat([model(batch) for batch in waveforms.split(batch_size)]).cpu().double()
    logits = logits.where(logits != -torch.inf, _MIN_LOGIT)
    if not logits.isfinite().all():
        raise NotApplicableError("The model's output is NaN or infinite for some inputs.")
    top_index = logits.argmax(-1, keepdim=True)
    top_complement = logits.scatter(-1, top_index, -torch.inf).logsumexp(-1, keepdim=True)
    complements = (-logits.softmax(-1)).log1p() + logits.logsumexp(-1, keepdim=True)
    return (logits - complements.scatter(-1, top_index, top_complement)).float().numpy()


class PerturbationEvaluator:
    """Queries a model, as a black box, with the same clips under many perturbations.

    It also computes each clip's distortion, from 0 to about 1, independently of the model. For an
    additive perturbation that is the loudness-weighted fraction of speech that is masked. Otherwise
    it is the correlation distance between the loudness spectrograms before and after.

    Args:
        model: Only its outputs are used.
        clips: The clean clips.
    """

    def __init__(self, model: Classifier, clips: WaveformBatch) -> None:
        self.model, self.clips = model, clips
        self._frame_length = round(_FRAME_S * model.sample_rate)
        filters = compute_mel_filters(model.sample_rate, self._frame_length, _BAND_COUNT).T.to(
            model.device
        )
        self._filters = filters / filters.amax(0)
        self._mel_power = self._compute_mel_power(clips.waveforms)
        speech_mask = self._mel_power > _SPEECH_POWER_RATIO * self._mel_power.amax(-1, keepdim=True)
        self._weights = F.normalize(speech_mask * self._mel_power**_LOUDNESS_EXPONENT, p=1)
        self._cache: dict[tuple[Transform, ...], Tensor] = {}

    def evaluate_perturbations(
        self, perturbations: Sequence[Perturbation]
    ) -> tuple[FloatArray, FloatArray]:
        """Return log-odds `(perturbations, clips, classes)` and distortion, without `classes`."""
        batch_size = max(1, round(_BATCH_DURATION_S / self.model.window_s / len(self.clips)))
        log_odds: list[FloatArray] = []
        distortions: list[Tensor] = []
        for start in range(0, len(perturbations), batch_size):
            batch = perturbations[start : start + batch_size]
            perturbed = [
                self._apply_transforms(perturbation.transforms).clamp(-1, 1)
                for perturbation in batch
            ]
            log_odds.append(compute_log_odds(self.model, torch.cat(perturbed)))
            distortions += map(self._compute_distortion, batch, perturbed)
        shape = len(perturbations), len(self.clips), -1
        return np.concatenate(log_odds).reshape(shape), torch.stack(distortions).cpu().numpy()

    def _apply_transforms(self, transforms: tuple[Transform, ...]) -> Tensor:
        if not transforms:
            return self.clips.waveforms
        if (waveforms := self._cache.pop(transforms, None)) is None:
            waveforms = transforms[-1](
                self._apply_transforms(transforms[:-1]), self.model.sample_rate
            )
        if transforms[-1].type_name in _CACHED_TRANSFORM_TYPES:
            self._cache[transforms] = waveforms
            if len(self._cache) > _MAX_CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
        return waveforms

    def _compute_distortion(self, perturbation: Perturbation, waveforms: Tensor) -> Tensor:
        if all(
            TRANSFORM_TYPES[transform.type_name].is_additive
            for transform in perturbation.transforms
        ):
            added_power = self._compute_mel_power(waveforms - self.clips.waveforms)
            return (self._weights * (added_power > self._mel_power)).sum(-1)
        return compute_correlation_distance(self._mel_power, self._compute_mel_power(waveforms))

    def _compute_mel_power(self, waveforms: Tensor) -> Tensor:
        return (
            compute_power(stft(waveforms, self._frame_length, self._frame_length)) @ self._filters
        ).flatten(1)


def compute_correlation_distance(before: Tensor, after: Tensor) -> Tensor:
    """Return 1 minus the Pearson correlation of loudness, given powers `(..., bins)`."""
    return 1 - (_standardize_loudness(before) * _standardize_loudness(after)).mean(-1)


def _standardize_loudness(mel_power: Tensor) -> Tensor:
    loudness = mel_power**_LOUDNESS_EXPONENT
    loudness = loudness - loudness.mean(-1, keepdim=True)
    return loudness / compute_rms(loudness)
