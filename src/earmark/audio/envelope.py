"""Spectral envelopes: estimation by pitch-adaptive smoothing, frequency warping and filtering."""

import math

import torch
from torch import Tensor

from earmark.audio.f0 import F0Track
from earmark.audio.frames import get_hop_length, interpolate_at
from earmark.audio.spectra import compute_power, istft, stft

BAND_COUNT = 64
MAX_BAND_HZ = 8000.0

_WINDOW_FRAMES = 3
_KNEE_HZ = 700.0  # Mel-like spacing: linear below this, and logarithmic above.
_BAND_STEP = math.log1p(MAX_BAND_HZ / _KNEE_HZ) / BAND_COUNT
_FLOOR_DB = -120.0
_MIN_FRAME_POWER = 1e-12  # keeps a silent frame's scale finite
_MAX_BOOST_DB = 40.0
_UNVOICED_WIDTH_HZ = 100.0
_RUMBLE_GAIN_DB = -20.0
_RUMBLE_EDGE = (0.4, 0.75)  # As fractions of F0: where that gain ends, and the envelope's begins.


def get_band_centers_hz(sample_rate: int, device: torch.device) -> Tensor:
    """Return the centers of the bands below the Nyquist frequency: all 64 from 16 kHz up."""
    # Counted here and not by a mask, which would synchronize and so cannot be in a CUDA graph.
    count = math.ceil(math.log1p(sample_rate / 2 / _KNEE_HZ) / _BAND_STEP - 0.5)
    centers = _KNEE_HZ * torch.expm1((torch.arange(BAND_COUNT, device=device) + 0.5) * _BAND_STEP)
    return centers[:count]


def measure_envelope(waveforms: Tensor, sample_rate: int, track: F0Track) -> Tensor:
    """Return the envelope in decibels, `(clips, frames, bands)`, of `(clips, samples)`.

    Each band averages the power over at least one harmonic spacing, which takes out the ripple
    of the harmonics and leaves the resonances of the vocal tract.
    """
    hop = get_hop_length(sample_rate)
    return _compute_envelope(stft(waveforms, _WINDOW_FRAMES * hop, hop), sample_rate, track)


def warp_envelope(envelope_db: Tensor, sample_rate: int, ratio: Tensor) -> Tensor:
    """Multiply the formant frequencies of `(clips, frames, bands)` by `ratio`, `(clips,)`."""
    source_hz = get_band_centers_hz(sample_rate, envelope_db.device) / ratio[:, None, None]
    return interpolate_at(envelope_db, hz_to_band_index(source_hz))


def impose_envelope(
    waveforms: Tensor,
    sample_rate: int,
    track: F0Track,
    envelope_db: Tensor,
    amount: Tensor | float = 1.0,
) -> Tensor:
    """Filter speech so that it has another envelope.

    The harmonics, the noise between them and the phase are the input's own. Sound above the
    highest band takes that band's gain. Rumble below the fundamental is lowered, since it would
    otherwise rise with the first harmonic.

    Args:
        waveforms: `(clips, samples)`.
        sample_rate: In hertz.
        track: The pitch of `waveforms`.
        envelope_db: The target envelope, `(clips, frames, bands)`.
        amount: From 0, which leaves a frame as it is, to 1; `(clips, frames, 1)` or one number.

    Returns:
        `(clips, samples)`.
    """
    hop = get_hop_length(sample_rate)
    size = _WINDOW_FRAMES * hop
    spectra = stft(waveforms, size, hop)
    bin_hz = torch.fft.rfftfreq(size, 1 / sample_rate, device=waveforms.device)
    gain_db = (envelope_db - _compute_envelope(spectra, sample_rate, track)).clamp_max(
        _MAX_BOOST_DB
    )
    gain_db = interpolate_at(gain_db, hz_to_band_index(bin_hz))
    start, end = _RUMBLE_EDGE
    rumble = ((end - bin_hz / _get_harmonic_spacing_hz(track)) / (end - start)).clamp(0, 1)
    gain_db = gain_db.lerp(gain_db.clamp_max(0) + _RUMBLE_GAIN_DB, rumble)
    gain = (gain_db * (amount * math.log(10) / 20)).exp()
    return istft(spectra * gain, size, hop, waveforms.shape[-1])


def compute_level_db(envelope_db: Tensor, sample_rate: int) -> Tensor:
    """Return the power under each envelope of `(..., bands)`, in decibels, as `(..., 1)`."""
    widths = _get_band_width_hz(get_band_centers_hz(sample_rate, envelope_db.device))
    band_powers = envelope_db.mul(math.log(10) / 10).exp() * (widths / MAX_BAND_HZ)
    return 10 * band_powers.sum(-1, keepdim=True).log10()


def hz_to_band_index(hz: Tensor) -> Tensor:
    """Convert frequencies to fractional band indices."""
    return torch.log1p(hz / _KNEE_HZ) / _BAND_STEP - 0.5


def _get_band_width_hz(hz: Tensor) -> Tensor:
    return (hz + _KNEE_HZ) * _BAND_STEP


def _get_harmonic_spacing_hz(track: F0Track) -> Tensor:
    return track.hz.where(track.voiced, _UNVOICED_WIDTH_HZ)[..., None]


def _compute_envelope(spectra: Tensor, sample_rate: int, track: F0Track) -> Tensor:
    size = _WINDOW_FRAMES * get_hop_length(sample_rate)
    centers, spacing = (
        get_band_centers_hz(sample_rate, spectra.device),
        _get_harmonic_spacing_hz(track),
    )
    widths = torch.maximum(spacing, _get_band_width_hz(centers))
    # Below the first harmonic a voice has no envelope to measure: hold the value there.
    centers = torch.maximum(spacing, centers)
    low, high = ((centers + side * widths) * size / sample_rate - 0.5 for side in (-0.5, 0.5))
    high = high.clamp_max(size // 2)
    mean = _sum_bands(compute_power(spectra), low, high) / ((high - low) * size**2)
    return 10 * mean.clamp_min(10 ** (_FLOOR_DB / 10)).log10()


def _sum_bands(powers: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Sum `(..., bins)` between the fractional indices `low` and `high`, each `(..., bands)`.

    A band's power can be 100 dB below its frame's, where a difference of float32 cumulative sums
    is all rounding error. So each frame is scaled to a total of 2**62 and summed in int64.
    """
    unit = powers.sum(-1, keepdim=True).clamp_min(_MIN_FRAME_POWER) * 2.0**-62
    scaled = powers / unit
    cumulative = scaled.cumsum(-1, dtype=torch.int64)
    last_index = powers.shape[-1] - 1

    def interpolate_cumulative(positions: Tensor) -> Tensor:
        indices = positions.long().clamp(0, last_index - 1)
        partial_bin = scaled.gather(-1, indices + 1) * (positions - indices).clamp(0, 1)
        return cumulative.gather(-1, indices) + partial_bin.long()

    return (interpolate_cumulative(high) - interpolate_cumulative(low)) * unit
