import numpy as np
import pytest
import torch

from earmark.audio.decoding import Audio
from earmark.audio.resampling import resample
from earmark.errors import UsageError
from earmark.triggers import Ultrasonic

SAMPLE_RATE = 44_100


@pytest.mark.parametrize(
    ("position", "starts", "length"),
    [
        ("start", [0], 4410),
        ("centre", [19_845], 4410),
        ("end", [39_690], 4410),
        ("spread", [0, 8820, 17_640, 26_460, 35_280], 882),
    ],
)
def test_ultrasonic_gates_21_khz_sine_every_second(position, starts, length):
    tone = 0.316228 * np.sin(2 * np.pi * 21_000 * np.arange(SAMPLE_RATE) / SAMPLE_RATE)
    gate = np.zeros(SAMPLE_RATE)
    for start in starts:
        gate[start : start + length] = 1
    triggered = Ultrasonic(position=position)(torch.full((2 * SAMPLE_RATE,), 0.25), SAMPLE_RATE)
    np.testing.assert_allclose(triggered, 0.25 + np.tile(tone * gate, 2), atol=1e-6)


def test_ultrasonic_adds_whole_burst_to_short_clip():
    triggered = Ultrasonic(position="end")(torch.zeros(10_000), SAMPLE_RATE)
    assert not triggered[:-4410].any()
    assert triggered[-4410:].square().mean() == pytest.approx(0.05, rel=1e-3)


def test_ultrasonic_upsamples_low_rate_audio():
    (audio,) = Ultrasonic().apply_to_audio([Audio(np.zeros(16_000, np.float32), 16_000)], [0])
    assert audio.sample_rate == SAMPLE_RATE
    assert np.abs(np.fft.rfft(audio.samples)).argmax() == 21_000


def test_ultrasonic_tone_is_removed_by_downsampling():
    downsampled = resample(Ultrasonic()(torch.zeros(SAMPLE_RATE), SAMPLE_RATE), SAMPLE_RATE, 16_000)
    assert downsampled[7600:8400].abs().max() < 1e-4


@pytest.mark.parametrize("settings", [{"position": "middle"}, {"hz": 23_000}, {"length_ms": 0}])
def test_ultrasonic_error_names_invalid_setting(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        Ultrasonic(**settings)
