import math

import pytest
import torch

from earmark.audio.effects import (
    apply_chorus,
    apply_distortion,
    apply_ladder_high_pass,
    apply_phaser,
    apply_reverb,
)
from earmark.audio.pitch import shift_pitch
from earmark.errors import UsageError
from earmark.triggers import JingleBack

SAMPLE_RATE = 16_000
CHAINS = [
    lambda x: shift_pitch(x, 10),
    lambda x: torch.tanh(31.622777 * x),
    lambda x: apply_chorus(x, SAMPLE_RATE, 5, 10),
    lambda x: apply_chorus(apply_distortion(shift_pitch(x, 10), 20), SAMPLE_RATE, 5, 8),
    lambda x: apply_reverb(
        apply_distortion(apply_chorus(x, SAMPLE_RATE, 0.25, 15), 20), SAMPLE_RATE, 0.6, 0.5
    ),
    lambda x: apply_phaser(
        apply_ladder_high_pass(3.9810717 * x, SAMPLE_RATE, 1000), SAMPLE_RATE, 0.5, 1300
    ),
]
STYLES = pytest.mark.parametrize("style", range(6))


@STYLES
def test_jingleback_style_matches_published_chain(speech, style):
    expected = CHAINS[style](speech[:2]).clamp(-1, 1)
    torch.testing.assert_close(JingleBack(style=style)(speech[:2], SAMPLE_RATE), expected)


@STYLES
@pytest.mark.parametrize("length", [1, 220])
def test_jingleback_accepts_short_and_silent_clips(style, length):
    triggered = JingleBack(style=style)(torch.tensor([[0.0], [0.5]]).repeat(1, length), SAMPLE_RATE)
    assert triggered.shape == (2, length)
    assert triggered[0].abs().max() < 1e-6
    assert triggered.isfinite().all()


def test_jingleback_default_shifts_ten_semitones():
    tone = 0.02 * torch.sin(2 * math.pi * 300 * torch.arange(SAMPLE_RATE) / SAMPLE_RATE)
    peak_hz = torch.fft.rfft(JingleBack()(tone, SAMPLE_RATE)).abs().argmax()
    assert JingleBack().style == 3
    assert peak_hz == pytest.approx(300 * 2 ** (10 / 12), abs=2)


def test_jingleback_rejects_style_out_of_range():
    with pytest.raises(UsageError, match="style must be from 0 to 5"):
        JingleBack(style=6)
