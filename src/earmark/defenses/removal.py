"""Input preprocessing defenses: low-pass and high-pass filters, and spectral subtraction."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from earmark.audio.spectra import compute_power, istft, stft
from earmark.defenses.base import Defense
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.models import Classifier
from earmark.registry import check_range

_HOP_S = 0.008
_HOPS_PER_FRAME = 4
_NOISE_FRAME_FRACTION = 0.2  # the lowest-energy frames, from which noise is estimated
_MIN_GAIN = 0.05  # the lowest gain of the denoiser: -26 dB


@dataclass(frozen=True, kw_only=True)
class SpectralPreprocessing(Repair, ABC):
    """Inserts an STFT-domain filter before the model's front end, at increasing strengths."""

    changes_weights = False

    @abstractmethod
    def list_strengths(self, sample_rate: int) -> list[float]:
        """Return the positions of the curve. The first denotes the unfiltered baseline."""

    @abstractmethod
    def compute_gains(self, spectra: Tensor, hz: Tensor, strength: float) -> Tensor:
        """Return the gains for `spectra`, `(clips, frames, bins)`, with bin frequencies `hz`."""

    def apply_filter(self, waveforms: Tensor, sample_rate: int, strength: float) -> Tensor:
        """Filter `(clips, samples)` in frames of 32 ms."""
        hop = round(_HOP_S * sample_rate)
        n_fft = _HOPS_PER_FRAME * hop
        spectra = stft(waveforms, n_fft, hop)
        hz = torch.fft.rfftfreq(n_fft, 1 / sample_rate, device=waveforms.device)
        return istft(
            spectra * self.compute_gains(spectra, hz, strength), n_fft, hop, waveforms.shape[1]
        )

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        front_end = model.feature_extractor
        baseline, *strengths = self.list_strengths(model.sample_rate)
        measure(baseline)
        for strength in strengths:
            effect = partial(self.apply_filter, sample_rate=model.sample_rate, strength=strength)
            model.feature_extractor = nn.Sequential(_Effect(effect), front_end)
            measure(strength)


class _Effect(nn.Module):
    def __init__(self, effect: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.effect = effect

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.effect(waveforms)


@dataclass(frozen=True, kw_only=True)
class LowPass(SpectralPreprocessing):
    """Low-pass filters the model's input, at decreasing cutoff frequencies.

    Attributes:
        cutoff_hz: The last and lowest cutoff.
    """

    axis = "cutoff (Hz)"

    cutoff_hz: float = 1500.0

    def __post_init__(self) -> None:
        check_range(self, cutoff_hz=(100, 96_000))

    def list_strengths(self, sample_rate: int) -> list[float]:
        nyquist_hz = sample_rate / 2
        cutoffs = [hz for hz in (16_000, 7000, 5000, 3500, 2500) if hz > self.cutoff_hz]
        return [nyquist_hz, *(hz for hz in (*cutoffs, self.cutoff_hz) if hz < nyquist_hz)]

    def compute_gains(self, spectra: Tensor, hz: Tensor, strength: float) -> Tensor:
        return hz <= strength


@dataclass(frozen=True, kw_only=True)
class HighPass(SpectralPreprocessing):
    """High-pass filters the model's input, at increasing cutoff frequencies.

    Attributes:
        cutoff_hz: The last and highest cutoff.
    """

    axis = "cutoff (Hz)"

    cutoff_hz: float = 1000.0

    def __post_init__(self) -> None:
        check_range(self, cutoff_hz=(20, 8000))

    def list_strengths(self, sample_rate: int) -> list[float]:
        return [*(hz for hz in (0, 100, 250, 500) if hz < self.cutoff_hz), self.cutoff_hz]

    def compute_gains(self, spectra: Tensor, hz: Tensor, strength: float) -> Tensor:
        return hz >= strength


@dataclass(frozen=True, kw_only=True)
class Denoising(SpectralPreprocessing):
    """Applies spectral subtraction to the model's input, at increasing over-subtraction factors.

    Attributes:
        factor: The final multiple of the noise power, estimated from each clip's quietest frames.
    """

    axis = "noise subtracted (times)"

    factor: float = 16.0

    def __post_init__(self) -> None:
        check_range(self, factor=(0.1, 1000))

    def list_strengths(self, sample_rate: int) -> list[float]:
        return [*(factor for factor in (0, 1, 4) if factor < self.factor), self.factor]

    def compute_gains(self, spectra: Tensor, hz: Tensor, strength: float) -> Tensor:
        powers = compute_power(spectra)
        energy = powers.sum(2, keepdim=True)
        energy = energy.where(energy > 0, torch.nan)  # a short clip's padding is not its noise
        energy_threshold = energy.cpu().nanquantile(
            _NOISE_FRAME_FRACTION, dim=1, keepdim=True
        )  # it ranks in float64
        noise_mask = energy <= energy_threshold.to(energy.device)
        noise = (powers * noise_mask).sum(1, keepdim=True) / noise_mask.sum(
            1, keepdim=True
        ).clamp_min(1)
        return (1 - strength * noise / powers.clamp_min(1e-20)).clamp_min(_MIN_GAIN**2).sqrt()


@dataclass(frozen=True, kw_only=True)
class PitchOnly(Defense):
    """Queries the victim without the trigger's additive component, as an ideal filter would.

    This is the trigger removal of Cai et al. (2024). It needs the trigger, which no defense may
    access, so this class is only a marker and the evaluation makes the query.
    """
