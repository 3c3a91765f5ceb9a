import librosa
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.resampling import resample
from earmark.audio.spectra import istft, stft

SAMPLE_RATES = st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000])


def make_tone(hz, sample_rate):
    return torch.sin(
        2 * torch.pi * hz * torch.arange(sample_rate, dtype=torch.float64) / sample_rate
    ).float()


@pytest.mark.parametrize("sample_rate", [8000, 22_050, 44_100])
def test_resample_matches_librosa(speech, sample_rate):
    expected = librosa.resample(speech.numpy(), orig_sr=16_000, target_sr=sample_rate)
    error = resample(speech, 16_000, sample_rate).numpy() - expected
    assert np.square(error).sum() < 1e-4 * np.square(expected).sum()


@given(SAMPLE_RATES, SAMPLE_RATES)
def test_resample_preserves_phase_and_level(source_rate, target_rate):
    middle = slice(target_rate // 4, target_rate // 2)
    resampled = resample(make_tone(1000, source_rate), source_rate, target_rate)
    torch.testing.assert_close(
        resampled[middle], make_tone(1000, target_rate)[middle], atol=1e-3, rtol=0
    )


@given(SAMPLE_RATES, SAMPLE_RATES, st.integers(1, 3000))
def test_resample_preserves_duration(source_rate, target_rate, length):
    assert resample(torch.ones(2, length), source_rate, target_rate).shape == (
        2,
        -(-length * target_rate // source_rate),
    )


def test_resample_does_not_alias():
    assert resample(make_tone(21_000, 44_100), 44_100, 16_000)[2000:-2000].abs().max() < 1e-4


def test_resample_has_no_circular_wraparound():
    click = torch.zeros(16_000)
    click[-1] = 1
    assert resample(click, 16_000, 22_050)[:100].abs().max() < 1e-4


@given(st.integers(1, 5000))
def test_istft_inverts_stft(length):
    noise = torch.randn(2, length, generator=torch.Generator().manual_seed(length))
    torch.testing.assert_close(
        istft(stft(noise, 512, 128), 512, 128, length), noise, atol=1e-5, rtol=0
    )
