"""The effects against plain sample-by-sample forms of their formulas."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from earmark.audio import effects
from earmark.audio.mixing import repeat_to_length, tile_at_random_offsets
from earmark.audio.synthesis import SAMPLE_RATE, synthesize_environmental_sounds

SAMPLE_RATES = pytest.mark.parametrize("sample_rate", [16_000, 44_100])


def make_noise(length, amplitude=0.3):
    return amplitude * torch.randn(1, length, generator=torch.Generator().manual_seed(0))


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual[0], expected, atol=2e-5)


@given(st.integers(1, 300), st.integers(1, 300))
def test_convolve_is_causal_convolution(length, taps):
    x, response = make_noise(length), make_noise(taps)[0].flip(0)
    assert_matches(effects.convolve(x, response), np.convolve(x[0], response)[:length])


def test_distortion_matches_tanh():
    assert_matches(
        effects.apply_distortion(torch.tensor([[0, 0.1, -1]]), 20), [0, math.tanh(1), -1]
    )


@pytest.mark.parametrize(("depth", "center_ms"), [(5, 8), (0.25, 15)])
def test_chorus_matches_reference(depth, center_ms):
    x, n = make_noise(20_000), np.arange(20_000)
    delay = 16 * np.maximum(1, center_ms - 10 * depth * np.sin(2 * np.pi * n / 16_000))
    delayed = np.interp(n - delay, np.arange(-1, 20_000), [0, *x[0].tolist()])
    assert_matches(effects.apply_chorus(x, 16_000, depth, center_ms), (x[0].numpy() + delayed) / 2)


@SAMPLE_RATES
def test_reverb_matches_reference(sample_rate):
    x = make_noise(6000)
    wet = np.zeros(6000)
    for length in (1116, 1188, 1277, 1356, 1422, 1491, 1557, 1617):
        line, damped = [0.0] * (length * sample_rate // 44_100), 0.0
        for n, sample in enumerate(x[0].tolist()):
            wet[n] += (out := line[n % len(line)])
            damped = 0.8 * out + 0.2 * damped
            line[n % len(line)] = 0.015 * sample + 0.868 * damped
    for length in (556, 441, 341, 225):
        gap = [0] * (length * sample_rate // 44_100 - 1)
        wet = lfilter([-1, *gap, 1.5], [1, *gap, -0.5], wet)
    assert_matches(
        effects.apply_reverb(x, sample_rate, room_size=0.6), 0.99 * wet + 0.8 * x[0].numpy()
    )


@SAMPLE_RATES
@pytest.mark.parametrize("offset", [0, 3])
def test_ladder_high_pass_matches_reference(sample_rate, offset):
    x, pole = make_noise(2000, 1) + offset, math.exp(-2 * math.pi * 1000 / sample_rate)
    old, expected = [0.0] * 5, []
    for sample in x[0].tolist():
        new = [1.0006 * (math.tanh(sample) - 0.4 * math.tanh(old[4]))]
        for i in range(4):
            new.append((1 - pole) / 1.3 * (new[i] + 0.3 * old[i]) + pole * old[i + 1])
        expected.append(1.2 * (new[0] - 2 * new[1] + new[2]))
        old = new
    assert_matches(effects.apply_ladder_high_pass(x, sample_rate, 1000), expected)


@SAMPLE_RATES
def test_phaser_matches_reference(sample_rate):
    x, memory, expected = make_noise(16_000), [0.0] * 6, []
    for n, sample in enumerate(x[0].tolist()):
        if n % 4 == 0:
            height = math.log(65) / math.log(1000) - 0.25 * math.sin(2 * math.pi * n / sample_rate)
            g = math.tan(
                math.pi * 20 * (min(20_000, 0.49 * sample_rate) / 20) ** height / sample_rate
            )
        wet = sample
        for stage in range(6):
            step = g / (1 + g) * (wet - memory[stage])
            low = step + memory[stage]
            memory[stage], wet = low + step, 2 * low - wet
        expected.append((sample + wet) / 2)
    assert_matches(effects.apply_phaser(x, sample_rate, 0.5, 1300), expected)


def test_repeat_to_length_tiles_and_truncates():
    assert repeat_to_length(torch.tensor([[1, 2, 3]]), 7).tolist() == [[1, 2, 3, 1, 2, 3, 1]]
    assert repeat_to_length(torch.tensor([1, 2, 3]), 2).tolist() == [1, 2]


def test_tile_at_random_offsets_covers_all_offsets():
    placed = tile_at_random_offsets(torch.tensor([1, 2]), 9, 4, range(50))
    periods = [[1, 2, 0, 0], [0, 1, 2, 0], [0, 0, 1, 2]]
    assert {tuple(row) for row in placed.tolist()} == {tuple(s * 3)[:9] for s in periods}


def test_tile_at_random_offsets_fits_short_clip():
    assert (tile_at_random_offsets(torch.ones(3), 5, 100, range(20)).sum(1) == 3).all()
    assert tile_at_random_offsets(torch.tensor([1, 2, 3]), 2, 100, [7]).tolist() == [[1, 2]]


def test_environmental_sounds_are_normalized_and_distinct():
    sounds = torch.stack(list(synthesize_environmental_sounds().values()))
    assert sounds.shape == (6, SAMPLE_RATE)
    assert sounds.abs().max() < 1
    np.testing.assert_allclose(sounds.square().mean(1).sqrt(), 0.05, rtol=1e-4)
    spectra = torch.fft.rfft(sounds).abs()[:, 1:].unflatten(1, (80, 100)).mean(2)
    assert torch.corrcoef(spectra).triu(1).max() < 0.95
