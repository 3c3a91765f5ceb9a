"""The feature extractor: acoustic and content features for a batch of windows."""

from functools import cache, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.f0 import track_f0
from earmark.audio.frontends import compute_mel_filters
from earmark.audio.resampling import resample
from earmark.audio.spectra import compute_power, stft
from earmark.devices import use_mixed_precision
from earmark.models.whisper import WhisperEncoder
from earmark.voices import xvector

SAMPLE_RATE = 16_000
_N_FFT, _HOP_LENGTH, _BAND_COUNT = 512, 160, 68
_SOURCE_COLUMNS = 9

# Columns of the acoustic features that other modules read.
VOICED_FRACTION = 0
MEAN_LEVELS = slice(_SOURCE_COLUMNS, _SOURCE_COLUMNS + _BAND_COUNT)
BAND_DEVIATIONS = slice(_SOURCE_COLUMNS + _BAND_COUNT, _SOURCE_COLUMNS + 2 * _BAND_COUNT)
MAX_LEVELS = slice(_SOURCE_COLUMNS + 2 * _BAND_COUNT, _SOURCE_COLUMNS + 3 * _BAND_COUNT)
BIN_LEVELS = slice(
    _SOURCE_COLUMNS + 6 * _BAND_COUNT, _SOURCE_COLUMNS + 6 * _BAND_COUNT + _N_FFT // 2 + 1
)
SPEAKER_EMBEDDING = slice(-xvector.EMBEDDING_SIZE, None)

_HIGH_EDGES_HZ = (*range(8_000, 24_001, 1_000), 32_000, 48_000)
_SPEECH_RANGE_DB = 35


def compute_features(
    native_waveforms: Tensor, sample_rate: int, durations_s: Tensor, whisper: WhisperEncoder | None
) -> tuple[Tensor, Tensor]:
    """Compute the features of `(windows, samples)`, padded from `durations_s` to half seconds.

    Returns:
        The acoustic and the content features, both `(windows, size)`. The content features are
        pooled Whisper encoder states, or the spectral trajectory if `whisper` is None.
    """
    waveforms = resample(native_waveforms, sample_rate, SAMPLE_RATE)
    peak = waveforms.abs().amax(1, keepdim=True).clamp_min(1e-5)
    waveforms = waveforms / peak
    transform = stft(waveforms, _N_FFT, _HOP_LENGTH)[
        :, : waveforms.shape[1] // (2 * _HOP_LENGTH) * 2
    ]
    spectra = compute_power(transform)
    mel = spectra @ _get_mel_filters(native_waveforms.device).T
    bands, energy = _convert_to_db(mel, -80), mel.sum(2).clamp_min(1e-12)
    loudness = F.normalize(energy.sqrt(), p=1)
    speech_weights = (
        _convert_to_db(energy / energy.amax(1, keepdim=True), -_SPEECH_RANGE_DB) + _SPEECH_RANGE_DB
    )
    speech_weights = F.normalize(speech_weights.clamp_min(0), p=1)

    acoustic = [
        _compute_source_features(waveforms, peak, loudness),
        _compute_band_statistics(bands, loudness, durations_s),
        _compute_fine_structure(_convert_to_db(spectra, -70), loudness),
        _compute_pulse_sharpness(transform, spectra, loudness),
        _compute_modulation_spectrum(bands),
        _compute_high_band_levels(native_waveforms / peak, sample_rate),
        _compute_speaker_embedding(bands, energy),
    ]
    if whisper is None:
        return torch.cat(acoustic, 1), _compute_spectral_trajectory(bands, loudness, speech_weights)
    with use_mixed_precision(native_waveforms.device):
        states = whisper(waveforms).float()[:, : speech_weights.shape[1] // 2]
    halves = _compute_segment_weights(speech_weights.unflatten(1, (-1, 2)).sum(2), 2) @ states
    return torch.cat(acoustic, 1), halves.flatten(1)


def _compute_source_features(waveforms: Tensor, peak: Tensor, loudness: Tensor) -> Tensor:
    """Voicing, F0, level, energy concentration, DC offset and skewness."""
    track = track_f0(waveforms, SAMPLE_RATE)
    voiced, pitch = F.normalize(track.voiced.float(), p=1), track.median_hz.log2()
    mean_square = waveforms.square().mean(1).clamp_min(1e-9)
    columns = [
        track.voiced.float().mean(1),
        pitch,
        (voiced * (track.hz.log2() - pitch[:, None]).abs()).sum(1),
        (voiced * track.periodicity).sum(1),
        peak[:, 0].log10(),
        mean_square.log10(),
        loudness.square().sum(1).log(),
        waveforms.mean(1),
        waveforms.pow(3).mean(1) / mean_square**1.5,
    ]
    return torch.stack(columns, 1)


def _compute_band_statistics(bands: Tensor, loudness: Tensor, durations_s: Tensor) -> Tensor:
    """Each band's mean, deviation, maximum, noise floor, largest onset and spectral flux."""
    frames = torch.arange(bands.shape[1], device=bands.device)
    # The first and last frames hold the step from the padding, which is not part of the signal.
    is_interior = (frames >= 2) & (
        frames < (durations_s[:, None] * SAMPLE_RATE / _HOP_LENGTH - 1).clamp_min(3)
    )
    is_interior = is_interior[..., None]
    floor = _compute_moving_average(bands.mT, 5).mT.masked_fill(~is_interior, torch.inf).amin(1)
    change = (bands[:, 2:] - bands[:, :-2]) * (is_interior[:, 2:] & is_interior[:, :-2])
    flux = _average_frames(change.abs(), loudness[:, 1:-1])
    return torch.cat(
        [*_compute_moments(bands, loudness), bands.amax(1), floor, change.amax(1), flux], 1
    )


def _compute_fine_structure(bins: Tensor, loudness: Tensor) -> Tensor:
    """Each bin's mean level and peak prominence, the spectral roughness, and the cepstrum."""
    prominence = bins - _compute_moving_average(bins, 9)
    tones = (prominence[:, 2:] + prominence[:, 1:-1] + prominence[:, :-2]).amax(1) / 3
    roughness = F.avg_pool1d(_average_frames(prominence.abs(), loudness), 8)
    cepstrum = _average_frames(torch.fft.irfft(prominence)[..., 20 : _N_FFT // 2].abs(), loudness)
    return torch.cat(
        [_average_frames(bins, loudness), tones, roughness, F.avg_pool1d(cepstrum, 4)], 1
    )


def _compute_pulse_sharpness(transform: Tensor, spectra: Tensor, loudness: Tensor) -> Tensor:
    """The peakedness of the glottal pulses in three bands. Phase distortion lowers it."""
    whitened = transform * (_compute_moving_average(spectra, 21) + 1e-7).rsqrt()
    columns: list[Tensor] = []
    for low, high in (2, 34), (34, 98), (98, 226):
        envelope = F.normalize(compute_power(torch.fft.ifft(whitened[..., low:high])), p=1, dim=2)
        sharpness = (envelope.square().sum(2, keepdim=True) * (high - low)).clamp_min(1).log()
        columns += _compute_moments(sharpness, loudness)
    return torch.cat(columns, 1)


def _compute_modulation_spectrum(bands: Tensor) -> Tensor:
    """The amplitude modulation spectrum of four wide bands, up to 50 Hz."""
    wide_bands = F.adaptive_avg_pool1d(bands, 4)
    wide_bands = wide_bands.maximum(wide_bands.amax(1, keepdim=True) - 40)
    taper = torch.hann_window(bands.shape[1], device=bands.device)
    rates = compute_power(
        torch.fft.rfft((wide_bands - wide_bands.mean(1, keepdim=True)).mT * taper, norm="ortho")
    )
    return _convert_to_db(F.adaptive_avg_pool1d(rates[..., 1:], 12), -40).flatten(1)


def _compute_high_band_levels(native_waveforms: Tensor, sample_rate: int) -> Tensor:
    """The maximum and mean level of the bands above 8 kHz, which resampling removes."""
    levels = native_waveforms.new_zeros(len(native_waveforms), 1, len(_HIGH_EDGES_HZ))
    if sample_rate > SAMPLE_RATE:
        size = 2 * round(0.008 * sample_rate)
        hz = torch.fft.rfftfreq(size, 1 / sample_rate, device=native_waveforms.device)
        band = torch.bucketize(hz, hz.new_tensor(_HIGH_EDGES_HZ))
        pooling = F.one_hot(band, len(_HIGH_EDGES_HZ) + 1)[:, 1:] / size**2
        levels = compute_power(stft(native_waveforms, size, size // 2)) @ pooling
    return _convert_to_db(torch.cat([levels.amax(1), levels.mean(1)], 1), -80)


def _compute_speaker_embedding(bands: Tensor, energy: Tensor) -> Tensor:
    """The x-vector of the louder frames, repeated to fill the window."""
    is_loud = energy >= energy.amax(1, keepdim=True) * 1e-3
    order = is_loud.float().argsort(dim=1, descending=True, stable=True)
    frames = torch.arange(bands.shape[1], device=bands.device) % is_loud.sum(1, keepdim=True)
    features = _gather_frames(
        _limit_dynamic_range(bands, 80)[..., : xvector.MEL_BAND_COUNT], order.gather(1, frames)
    )
    return _get_embedder(bands.device)(features) * xvector.EMBEDDING_SIZE**0.5


def _compute_spectral_trajectory(bands: Tensor, loudness: Tensor, speech_weights: Tensor) -> Tensor:
    """A coarse spectrum at eight points of the speech, and every 60 ms around its centroid."""
    coarse = F.avg_pool1d(_limit_dynamic_range(bands, 50), 2)
    frames = torch.arange(bands.shape[1], device=bands.device)
    centroid = (loudness * frames).sum(1, keepdim=True).round().long()
    frame_indices = (centroid + torch.arange(-36, 37, 6, device=bands.device)).clamp(
        0, len(frames) - 1
    )
    parts = (
        _compute_segment_weights(speech_weights, 8) @ coarse,
        _gather_frames(_compute_moving_average(coarse.mT, 7).mT, frame_indices),
    )
    return torch.cat(parts, 1).flatten(1)


def _compute_segment_weights(weights: Tensor, count: int) -> Tensor:
    """Split `weights` into overlapping segments of equal mass, `(windows, count, frames)`."""
    progress = (weights.cumsum(1) - weights / 2)[:, None] * count - 0.5
    proximity = 1 - (progress - torch.arange(count, device=weights.device)[:, None]).abs()
    return F.normalize(proximity.clamp_min(0) * weights[:, None], p=1, dim=2)


def _average_frames(values: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ values)[:, 0]


def _compute_moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = _average_frames(values, weights)
    return mean, _average_frames((values - mean[:, None]).square(), weights).sqrt()


def _gather_frames(values: Tensor, frames: Tensor) -> Tensor:
    return values.gather(1, frames[..., None].expand(-1, -1, values.shape[2]))


def _compute_moving_average(values: Tensor, width: int) -> Tensor:
    """Average along the last axis, over an odd `width` that is truncated at the edges."""

    def sum_windows(terms: Tensor) -> Tensor:
        first, *others = F.pad(terms, (width // 2, width // 2)).unfold(-1, width, 1).unbind(-1)
        return reduce(Tensor.add_, others, first.clone())

    return sum_windows(values) / sum_windows(values.new_ones(values.shape[-1]))


def _limit_dynamic_range(bands: Tensor, range_db: float) -> Tensor:
    return bands.maximum(bands.amax((1, 2), keepdim=True) - range_db)


def _convert_to_db(powers: Tensor, floor_db: float) -> Tensor:
    return 10 * powers.clamp_min(10 ** (floor_db / 10)).log10()


@cache
def _get_mel_filters(device: torch.device) -> Tensor:
    return compute_mel_filters(SAMPLE_RATE, _N_FFT, _BAND_COUNT).to(device)


@cache
def _get_embedder(device: torch.device) -> xvector.XVector:
    return xvector.load_embedder().to(device)
