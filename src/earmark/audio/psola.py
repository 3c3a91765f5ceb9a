"""Formant-preserving pitch modification by pitch-synchronous overlap-add (PSOLA), batched."""

import math

import torch
from torch import Tensor

from earmark.audio.f0 import MAX_HZ, MIN_HZ, F0Track
from earmark.audio.fixed_point import ONE, get_fractional_part, get_integer_part, to_fixed_point
from earmark.audio.frames import get_hop_length, smooth_frames, upsample_frames
from earmark.audio.spectra import get_hann_window, split_frames

_PULSE_WINDOW_FRAMES = 4


def change_pitch(waveforms: Tensor, sample_rate: int, track: F0Track, new_hz: Tensor) -> Tensor:
    """Give voiced speech a new pitch contour, keeping its timing and its formants.

    A grain is cut around each glottal pulse, and the grains are overlap-added at the new
    period. Unvoiced frames are unchanged.

    Args:
        waveforms: `(clips, samples)`.
        sample_rate: In hertz.
        track: The pitch of `waveforms`, from `track_f0`.
        new_hz: The target pitch of each frame, `(clips, frames)`, clamped to the tracker's range.

    Returns:
        `(clips, samples)`.
    """
    if (sample_count := waveforms.shape[-1]) < 2:
        return waveforms
    old_cycles = _align_to_pulses(
        waveforms, sample_rate, _accumulate_cycles(track.hz, sample_rate, sample_count)
    )
    new_cycles = _accumulate_cycles(new_hz.clamp(MIN_HZ, MAX_HZ), sample_rate, sample_count)

    count = math.ceil(sample_count * MAX_HZ / sample_rate) + 2
    cycle_indices = torch.arange(count, device=waveforms.device).repeat(len(waveforms), 1)
    mark_indices, mark_offsets = _locate_cycles(new_cycles, cycle_indices)
    nearest = _find_nearest_cycles(old_cycles, mark_indices, mark_offsets)
    pulse_indices, pulse_offsets = _locate_cycles(old_cycles, nearest)
    previous_indices, previous_offsets = _locate_cycles(old_cycles, nearest - 1)
    next_indices, next_offsets = _locate_cycles(old_cycles, nearest + 1)
    old_period = ((next_indices - previous_indices) + (next_offsets - previous_offsets)) / 2
    new_period = mark_indices.diff() + mark_offsets.diff()
    # A grain reaches no further than the next pulse, old or new, so only two ever overlap.
    stretch = (new_period / old_period[:, :-1]).clamp_min(1)

    offsets = pulse_offsets - mark_offsets
    shifts = pulse_indices - mark_indices + offsets.floor().long()
    weights = offsets - offsets.floor()
    # With a copy of the first sample in front, clamped indices hold both ends of the clip.
    padded = torch.cat([waveforms[:, :1], waveforms], -1)
    slopes = padded.diff(append=padded[:, -1:])
    padded_indices = torch.arange(1, sample_count + 1, device=waveforms.device)

    cycle, progress = get_integer_part(new_cycles), get_fractional_part(new_cycles)
    stretch = stretch.gather(-1, cycle)
    shifted = torch.zeros_like(waveforms)
    for mark, distance in ((cycle, progress), (cycle + 1, 1 - progress)):
        indices = shifts.gather(-1, mark).add_(padded_indices).clamp_(0, sample_count)
        grain = padded.gather(-1, indices).addcmul(
            slopes.gather(-1, indices), weights.gather(-1, mark)
        )
        shifted += grain * (distance * stretch).clamp_max(1).mul(math.pi / 2).cos().square()

    voicing = (2 * smooth_frames(track.voiced.float(), 1)).clamp_max(1)
    return waveforms.lerp(shifted, upsample_frames(voicing, sample_rate, sample_count))


def _accumulate_cycles(hz: Tensor, sample_rate: int, sample_count: int) -> Tensor:
    """Return the cumulative phase in cycles, in fixed point to stay exact over minutes."""
    return to_fixed_point(upsample_frames(hz / sample_rate, sample_rate, sample_count)).cumsum(-1)


def _align_to_pulses(waveforms: Tensor, sample_rate: int, cycles: Tensor) -> Tensor:
    """Shift the phase `cycles` so that its integer values fall on the glottal pulses."""
    slope = waveforms.diff(prepend=waveforms[:, :1])
    polarity = (slope * slope * slope).sum(-1, keepdim=True).sign()
    bursts = (slope * polarity).clamp_min(0).square()
    angle = 2 * math.pi * get_fractional_part(cycles)
    hop = get_hop_length(sample_rate)
    size = _PULSE_WINDOW_FRAMES * hop
    cosine, sine = (
        (split_frames(bursts * wave, size, hop) * get_hann_window(size, size, wave.device)).sum(-1)
        for wave in (angle.cos(), angle.sin())
    )
    lag = torch.atan2(sine, cosine) / (2 * math.pi)
    # Unwrapped, the lag moves by at most half a period a frame: so the phase still increases.
    lag = lag - lag.diff(prepend=lag[:, :1]).round().cumsum(-1)
    return cycles - to_fixed_point(upsample_frames(lag, sample_rate, cycles.shape[-1]))


def _locate_cycles(cycles: Tensor, cycle_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Find where increasing fixed-point `cycles` reach the integers `cycle_indices`.

    Returns:
        Each position, as an int64 sample index and a float32 offset to add to it. The offset is
        from -1 to 0, except where the position is extrapolated beyond the clip.
    """
    targets = cycle_indices * ONE
    indices = torch.searchsorted(cycles, targets).clamp(1, cycles.shape[-1] - 1)
    start, end = cycles.gather(-1, indices - 1), cycles.gather(-1, indices)
    return indices, (targets - end) / (end - start)


def _find_nearest_cycles(cycles: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Round fixed-point `cycles` to integers at `indices + offsets`, holding both ends."""
    start, end = cycles.gather(-1, indices - 1), cycles.gather(-1, indices)
    interpolated = end + ((end - start) * offsets.clamp(-1, 0)).long()
    return get_integer_part(interpolated + ONE // 2)
