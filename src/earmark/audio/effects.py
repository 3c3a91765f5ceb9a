"""Studio effects on `(clips, samples)`, with the formulas and defaults of JUCE's."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

_DECAY_THRESHOLD = 1e-7  # where a decaying response is cut off
_FREEVERB_SAMPLE_RATE = 44_100
_COMB_DELAYS = (1116, 1188, 1277, 1356, 1422, 1491, 1557, 1617)
_ALL_PASS_DELAYS = (556, 441, 341, 225)
_LADDER_ITERATIONS = 14


def convolve(waveforms: Tensor, response: Tensor) -> Tensor:
    """Filter `(..., samples)` with an impulse response `(..., taps)`, keeping their length."""
    length = waveforms.shape[-1]
    response = response[..., :length]
    size = next_fast_len(length + response.shape[-1] - 1, real=True)
    spectrum = torch.fft.rfft(waveforms, size) * torch.fft.rfft(response, size)
    return torch.fft.irfft(spectrum, size)[..., :length]


def apply_distortion(waveforms: Tensor, drive_db: float) -> Tensor:
    """Amplify, then saturate softly."""
    return torch.tanh(waveforms * math.pow(10, drive_db / 20))


def apply_chorus(waveforms: Tensor, sample_rate: int, depth: float, center_ms: float) -> Tensor:
    """Mix in an equal copy delayed by `center_ms`, modulated by `10 * depth` ms at 1 Hz."""
    steps = torch.arange(waveforms.shape[1], dtype=torch.float64)
    delay_ms = (center_ms - 10 * depth * torch.sin(2 * math.pi * steps / sample_rate)).clamp_min(1)
    # Position 0 is the silence before the clip.
    positions = (steps + 1 - delay_ms * sample_rate / 1000).clamp_min(0)
    padded, left_indices = F.pad(waveforms, (1, 1)), positions.long().to(waveforms.device)
    weights = positions.frac().float().to(waveforms.device)
    delayed = padded[:, left_indices].lerp(padded[:, left_indices + 1], weights)
    return (waveforms + delayed) / 2


def apply_reverb(
    waveforms: Tensor, sample_rate: int, room_size: float, damping: float = 0.5
) -> Tensor:
    """Add Freeverb's reverberation. `room_size` and `damping` run from 0 to 1."""
    response = _compute_freeverb_response(sample_rate, room_size, damping).to(waveforms.device)
    return 0.8 * waveforms + 0.99 * convolve(waveforms, response)


def apply_ladder_high_pass(waveforms: Tensor, sample_rate: int, cutoff_hz: float) -> Tensor:
    """Apply a saturating Moog ladder as a 12 dB/octave high-pass, at minimum resonance."""
    pole = math.exp(-2 * math.pi * cutoff_hz / sample_rate)
    delay = _compute_unit_delay(_count_decay_steps(pole) * 4)
    stage = (1 - pole) / 1.3 * (1 + 0.3 * delay) / (1 - pole * delay)
    transfers = torch.stack([stage**4 * delay, 1.2 * (1 - stage) ** 2])
    feedback, output = torch.fft.irfft(transfers).float().to(waveforms.device)

    # The loop gain is at most 0.4, so fixed-point iteration over the clip converges quickly.
    driven = loop_input = 1.0006 * torch.tanh(waveforms)
    for _ in range(_LADDER_ITERATIONS):
        loop_input = driven - 1.0006 * 0.4 * torch.tanh(convolve(loop_input, feedback))
    return convolve(loop_input, output)


def apply_phaser(waveforms: Tensor, sample_rate: int, depth: float, center_hz: float) -> Tensor:
    """Mix in an equal copy from six all-pass filters whose frequency is modulated at 1 Hz."""
    steps = torch.arange(waveforms.shape[1], dtype=torch.float64)
    lfo = torch.sin(2 * math.pi * (steps - steps % 4) / sample_rate)
    log_frequency = (math.log(center_hz / 20, 1000) - depth / 2 * lfo).clamp(0, 1)
    hz = 20 * (min(20_000, 0.49 * sample_rate) / 20) ** log_frequency
    tangent = torch.tan(math.pi * hz / sample_rate)
    gain = (tangent / (1 + tangent)).float().to(waveforms.device)

    wet = waveforms
    for _ in range(6):
        state = F.pad(_solve_recurrence(1 - 2 * gain, 2 * gain * wet), (1, -1))
        wet = 2 * state.lerp(wet, gain) - wet
    return (waveforms + wet) / 2


def _solve_recurrence(decay: Tensor, drive: Tensor) -> Tensor:
    """Solve `s[n] = decay[n] * s[n - 1] + drive[n]` by a parallel prefix scan."""
    stride = 1
    while stride < len(decay) and decay.abs().max() > _DECAY_THRESHOLD:
        drive = drive.addcmul(decay, F.pad(drive, (stride, -stride)))
        decay = decay * F.pad(decay, (stride, -stride))
        stride *= 2
    return drive


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _compute_freeverb_response(sample_rate: int, room_size: float, damping: float) -> Tensor:
    combs, diffusers = (
        [length * sample_rate // _FREEVERB_SAMPLE_RATE for length in lengths]
        for lengths in (_COMB_DELAYS, _ALL_PASS_DELAYS)
    )
    loop_gain, pole = 0.7 + 0.28 * room_size, 0.4 * damping
    delay = _compute_unit_delay(_count_decay_steps(loop_gain) * max(combs))
    loop = loop_gain * (1 - pole) / (1 - pole * delay)
    transfer = 0.015 * torch.stack([1 / (delay**-length - loop) for length in combs]).sum(0)
    for length in diffusers:
        transfer *= (1.5 * delay**length - 1) / (1 - 0.5 * delay**length)
    return torch.fft.irfft(transfer).float()


def _count_decay_steps(factor: float) -> int:
    return math.ceil(math.log(_DECAY_THRESHOLD, factor))


def _compute_unit_delay(taps: int) -> Tensor:
    """Return 1/z at enough frequencies to give an impulse response of at least `taps` samples."""
    size = 2 * next_fast_len(taps // 2 + 1, real=True)
    return torch.exp(-2j * math.pi * torch.fft.rfftfreq(size, dtype=torch.float64))
