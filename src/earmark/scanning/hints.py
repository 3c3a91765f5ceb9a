"""Hints: initial perturbations from a suspect recording, or from clips that an audit flagged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from earmark.audio.batching import find_loudest_window, resample_clips
from earmark.audio.decoding import Audio
from earmark.audio.f0 import track_f0
from earmark.audio.frames import interpolate_at, smooth_frames
from earmark.audio.levels import compute_rms
from earmark.audio.spectra import compute_power, istft, stft
from earmark.models import Classifier
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES
from earmark.scanning.perturbations.effects import compute_curve_frequencies

_HOP_S = 0.008
_LEVELS_DB = (-20.0, -10.0, 0.0)
_SMOOTHING_POINTS = 6  # Broader spectral features come from the speech content.


def build_audio_hints(audio: Audio, model: Classifier) -> list[Perturbation]:
    """Add the loudest window of `audio` at several levels and, if it is short, positions."""
    length = round(model.window_s * model.sample_rate)
    samples = find_loudest_window(resample_clips([audio], model.sample_rate)[0].samples, length)
    return _build_additive_hints(
        torch.tensor(samples), (0.0, 0.5, 1.0) if len(samples) < length else (0.0,)
    )


def build_audit_hints(
    flagged: Sequence[Audio], baseline: Tensor, model: Classifier
) -> list[Perturbation]:
    """Estimate the additive signal, equalizer curve and pitch that `flagged` clips share.

    Args:
        flagged: Clips that are suspected of containing the same trigger.
        baseline: Clean waveforms for comparison, `(clips, samples)`.
        model: Provides the sample rate and the window length.
    """
    sample_rate, waveforms = model.sample_rate, model.stack_windows(flagged)
    hop = round(_HOP_S * sample_rate)
    spectra = stft(waveforms, 4 * hop, hop)
    # The speech differs between clips, so the minimum in each bin estimates the shared signal.
    minimum_spectrum = spectra.gather(0, compute_power(spectra).argmin(0, keepdim=True))
    shared = istft(minimum_spectrum, 4 * hop, hop, waveforms.shape[-1])[0]

    excess = _compute_mean_spectrum(spectra, sample_rate) - _compute_mean_spectrum(
        stft(baseline, 4 * hop, hop), sample_rate
    )
    excess = excess - smooth_frames(excess[None], _SMOOTHING_POINTS)[0]
    curve = excess / compute_rms(excess) * TRANSFORM_TYPES["equaliser"].curve_db
    equalizer = Transform(type_name="equaliser").replace_curve(curve.tolist())
    pitch_hz = round(float(track_f0(waveforms, sample_rate).median_hz.median()))
    voice = Transform(
        type_name="voice", parameters={"pitch_hz": pitch_hz, "intonation": 0.5, "formants": 1}
    )
    return [
        *_build_additive_hints(shared, (0.0,)),
        Perturbation.from_transforms(equalizer),
        Perturbation.from_transforms(voice, equalizer),
    ]


def _build_additive_hints(samples: Tensor, positions: Sequence[float]) -> list[Perturbation]:
    scaled = samples.cpu().double() / samples.abs().max().clamp_min(1e-10).cpu()
    curve = tuple(scaled.round(decimals=4).tolist())
    return [
        Perturbation.from_transforms(
            Transform(
                type_name="recording",
                parameters={"level_db": level_db, "position": position},
                curve=curve,
            )
        )
        for level_db in _LEVELS_DB
        for position in positions
    ]


def _compute_mean_spectrum(spectra: Tensor, sample_rate: int) -> Tensor:
    """Return the amplitude-weighted mean spectrum, in dB, at a curve's points."""
    powers = compute_power(spectra)
    weights = powers.sum(-1, keepdim=True).sqrt() + 1e-10
    decibels = (10 * (powers + 1e-10).log10() * weights).sum(1) / weights.sum(1)
    positions = compute_curve_frequencies(SPECTRUM_POINTS, sample_rate).to(spectra.device) / (
        sample_rate / 2
    )
    return interpolate_at(decibels.mean(0), positions * (powers.shape[-1] - 1))
