"""The level of an additive trigger relative to the speech that masks it."""

import torch
from torch import Tensor

from earmark.audio.levels import SILENCE_RMS, amplitude_to_db, compute_rms
from earmark.audio.spectra import split_frames

_FRAME_S = 0.008
_ACTIVE_AMPLITUDE_RATIO = 0.1  # frames within 20 dB of the trigger's loudest count as part of it
_MIN_SPEECH_RMS = 1e-6  # -120 dBFS: above the rounding error that an FFT leaves in digital silence


def compute_added_levels_db(speech: Tensor, triggered: Tensor, sample_rate: int) -> Tensor:
    """Return the trigger-to-speech ratio in dB: over the clip, and over its active frames.

    Args:
        speech: `(clips, samples)` without the trigger.
        triggered: The same with it. The speech in it may have been scaled.
        sample_rate: Of both.

    Returns:
        `(clips, 2)`. Above zero, the trigger is the louder. A level is NaN if the whole clip
        is silent, -inf if nothing was added, and +inf if the speech is silent wherever the added
        sound is active.
    """
    scale = (triggered * speech).mean(1, keepdim=True) / compute_rms(speech).square()
    # Chance correlation with a loud trigger must not be mistaken for a gain on the speech.
    scale = torch.where((scale - 1).abs() < 0.2, 1.0, scale)
    masker, added = scale * speech, triggered - scale * speech
    frame_length = round(_FRAME_S * sample_rate)
    masker_frames, added_frames = (
        compute_rms(split_frames(x, frame_length, frame_length))[..., 0] for x in (masker, added)
    )
    active_mask = added_frames >= _ACTIVE_AMPLITUDE_RATIO * added_frames.amax(1, keepdim=True)
    active_ratio = compute_rms(added_frames * active_mask) / compute_rms(
        masker_frames * active_mask
    )
    is_masked = (masker_frames * active_mask).amax(1, keepdim=True) >= _MIN_SPEECH_RMS
    ratios = torch.cat(
        [compute_rms(added) / compute_rms(masker), active_ratio.where(is_masked, torch.inf)], dim=1
    )
    ratios = ratios.where(compute_rms(added) > 2 * SILENCE_RMS, 0)
    return amplitude_to_db(ratios).where(compute_rms(speech) >= _MIN_SPEECH_RMS, torch.nan)
