"""Room impulse responses (RIRs): image-source simulation, convolution, and channel effects."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from earmark.audio.resampling import fix_length, resample

RESPONSE_SAMPLE_RATE = 48_000
MAX_DISTANCE_M = 3.5

_ROOM_SIZE_M = (5.3, 4.1, 2.7)
# The microphone's position, and the loudspeaker's bearing from it in degrees.
_PLACEMENTS = (
    ((0.9, 1.1, 0.8), 25),
    ((4.4, 0.8, 1.2), 140),
    ((4.2, 3.2, 1.0), 205),
    ((1.3, 3.0, 1.4), 335),
)
_PRE_DELAY_S = 0.005  # the part of a response that is kept before the direct path


@lru_cache(maxsize=4)
def simulate_impulse_responses(distance_m: float, reverb_s: float) -> tuple[Tensor, ...]:
    """Return image-source RIRs of four placements in one room, at `RESPONSE_SAMPLE_RATE`.

    Args:
        distance_m: From loudspeaker to microphone, at most `MAX_DISTANCE_M`.
        reverb_s: The reverberation time (RT60), by Sabine's formula.
    """
    import pyroomacoustics

    absorption, order = pyroomacoustics.inverse_sabine(reverb_s, _ROOM_SIZE_M)
    walls = pyroomacoustics.Material(absorption)
    responses = []
    for microphone, degrees in _PLACEMENTS:
        bearing = np.array([math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), 0])
        room = pyroomacoustics.ShoeBox(
            _ROOM_SIZE_M, RESPONSE_SAMPLE_RATE, materials=walls, max_order=order
        )
        room.add_source(microphone + distance_m * bearing).add_microphone(microphone).compute_rir()
        responses.append(torch.from_numpy(room.rir[0][0]).float())
    return tuple(responses)


def apply_impulse_response(waveforms: Tensor, sample_rate: int, response: Tensor) -> Tensor:
    """Convolve `(clips, samples)` with an RIR at `RESPONSE_SAMPLE_RATE`, less its direct delay."""
    magnitude = response.abs()
    direct_index = int((magnitude >= 0.5 * magnitude.max()).int().argmax())
    pre_delay = round(_PRE_DELAY_S * RESPONSE_SAMPLE_RATE)
    response = torch.cat([response.new_zeros(pre_delay), response])[direct_index:]
    response = resample(response.to(waveforms.device), RESPONSE_SAMPLE_RATE, sample_rate)

    start, length = round(_PRE_DELAY_S * sample_rate), waveforms.shape[-1]
    response = response[: start + length]
    size = next_fast_len(start + length + len(response), real=True)
    spectrum = torch.fft.rfft(waveforms, size) * torch.fft.rfft(response, size)
    return torch.fft.irfft(spectrum, size)[..., start : start + length]


def apply_band_pass(waveforms: Tensor, sample_rate: int, low_hz: float, high_hz: float) -> Tensor:
    """Roll `(..., samples)` off by 12 dB an octave below a band, and by 48 dB above it."""
    length = waveforms.shape[-1]
    size = next_fast_len(length + sample_rate // 20, real=True)
    hz = torch.fft.rfftfreq(size, 1 / sample_rate, device=waveforms.device).clamp_min(1)
    gain = (1 + (low_hz / hz) ** 4).rsqrt() * (1 + (hz / high_hz) ** 16).rsqrt()
    return fix_length(torch.fft.irfft(torch.fft.rfft(waveforms, size) * gain, size), length)


def generate_pink_noise(length: int, seeds: Sequence[int], device: torch.device) -> Tensor:
    """Return `(len(seeds), length)` of noise with equal power in each octave, at any level."""
    size = next_fast_len(length, real=True)
    white = np.stack([np.random.default_rng(s).standard_normal(size, np.float32) for s in seeds])
    spectrum = torch.fft.rfft(torch.from_numpy(white).to(device))
    slope = torch.arange(1, spectrum.shape[-1] + 1, device=device).rsqrt()
    return torch.fft.irfft(spectrum * slope, size)[:, :length]
