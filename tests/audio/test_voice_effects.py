"""Pitch tracking, PSOLA and envelopes, on vowels whose pitch and formants are known."""

import librosa
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.audio.envelope import (
    get_band_centers_hz,
    impose_envelope,
    measure_envelope,
    warp_envelope,
)
from earmark.audio.f0 import MAX_HZ, MIN_HZ, track_f0
from earmark.audio.frames import interpolate_at, smooth_frames, upsample_frames
from earmark.audio.psola import change_pitch

SAMPLE_RATE = 16_000
MIDDLE = slice(10, 40)


def synthesize_vowel(hz, formant_hz=900.0, sample_rate=SAMPLE_RATE):
    """Half a second of harmonics under one resonance; `hz` is a pitch or a glide's two ends."""
    pitch = np.linspace(*np.broadcast_to(hz, 2), sample_rate // 2)
    orders = np.arange(1, int(3900 / pitch.max()))[:, None]
    gains = 1 / (1 + ((orders * pitch - formant_hz) / 250) ** 2) + 0.02
    waveform = (gains * np.cos(2 * np.pi * orders * pitch.cumsum() / sample_rate)).sum(0)
    return torch.tensor(0.5 * waveform / np.abs(waveform).max()).float()[None]


def make_noise():
    return 0.1 * torch.randn(1, SAMPLE_RATE // 2, generator=torch.Generator().manual_seed(0))


def measure_formant_hz(waveform):
    envelope = measure_envelope(waveform, SAMPLE_RATE, track_f0(waveform, SAMPLE_RATE))[
        0, MIDDLE
    ].mean(0)
    top = (envelope > envelope.max() - 6).float()
    hz = get_band_centers_hz(SAMPLE_RATE, waveform.device)[top > 0]
    return float(hz[0] + hz[-1]) / 2


def test_frame_interpolation_clamps_at_ends():
    values = torch.tensor([[0.0, 10.0, 30.0]])
    assert interpolate_at(values, torch.tensor([-1, 0.5, 1.25, 9])).tolist() == [[0, 5, 15, 30]]
    assert upsample_frames(values, 200, 6).tolist() == [[0, 5, 10, 20, 30, 30]]
    assert smooth_frames(values, 1)[0].tolist() == pytest.approx([2.5, 12.5, 25])


@settings(deadline=None, max_examples=25, derandomize=True)
@given(st.floats(70, 450), st.sampled_from([8_000, 16_000, 22_050, 44_100]))
def test_track_f0_finds_steady_pitch_at_any_sample_rate(hz, sample_rate):
    track = track_f0(synthesize_vowel(hz, sample_rate=sample_rate), sample_rate)
    assert track.median_hz.item() == pytest.approx(hz, rel=0.01)
    assert track.voiced[0, MIDDLE].all()


@pytest.mark.parametrize("hz", [119.75, 120, 122, 124.5, 129.5, 132, 134.5, 137.25])
def test_track_f0_makes_no_octave_error_between_grid_points(hz):
    track = track_f0(synthesize_vowel(hz), SAMPLE_RATE)
    assert track.median_hz.item() == pytest.approx(hz, rel=0.01)
    assert track.voiced[0, MIDDLE].all()


def test_track_f0_follows_glide_in_noise_and_hum():
    hum = 0.1 * torch.sin(2 * torch.pi * 50 * torch.arange(SAMPLE_RATE // 2) / SAMPLE_RATE)
    track = track_f0(synthesize_vowel((110, 170)) + 0.3 * make_noise() + hum, SAMPLE_RATE)
    expected = torch.linspace(110, 170, 51)
    torch.testing.assert_close(track.hz[0, MIDDLE], expected[MIDDLE], rtol=0.02, atol=0)


def test_track_f0_marks_noise_and_silence_unvoiced():
    track = track_f0(torch.cat([make_noise(), 0 * make_noise()]), SAMPLE_RATE)
    assert not track.voiced.any()
    assert ((track.hz >= MIN_HZ) & (track.hz <= MAX_HZ)).all()
    assert track.median_hz.tolist() == [150, 150]


@pytest.mark.parametrize(("old", "new"), [(110, 220), (220, 125), (150, 163)])
def test_psola_changes_pitch_and_preserves_formant(old, new):
    waveform = synthesize_vowel(old)
    track = track_f0(waveform, SAMPLE_RATE)
    modified = change_pitch(waveform, SAMPLE_RATE, track, torch.full_like(track.hz, new))
    estimated_hz = librosa.yin(modified[0].numpy(), fmin=80, fmax=300, sr=SAMPLE_RATE)
    assert np.median(estimated_hz) == pytest.approx(new, rel=0.01)
    assert measure_formant_hz(modified) == pytest.approx(900, rel=0.08)


def test_psola_preserves_unvoiced_audio():
    track = track_f0(make_noise(), SAMPLE_RATE)
    assert torch.equal(change_pitch(make_noise(), SAMPLE_RATE, track, 2 * track.hz), make_noise())


def test_envelope_is_independent_of_pitch():
    waveforms = torch.cat([synthesize_vowel(100), synthesize_vowel(190)])
    low, high = measure_envelope(waveforms, SAMPLE_RATE, track_f0(waveforms, SAMPLE_RATE))[
        :, MIDDLE, 8:44
    ].mean(1)
    assert (low - high).std() < 1


@pytest.mark.parametrize("ratio", [0.8, 1.0, 1.25])
def test_warp_envelope_moves_formant_and_preserves_pitch(ratio):
    waveform = synthesize_vowel(120)
    track = track_f0(waveform, SAMPLE_RATE)
    envelope = warp_envelope(
        measure_envelope(waveform, SAMPLE_RATE, track), SAMPLE_RATE, torch.tensor([ratio])
    )
    modified = impose_envelope(waveform, SAMPLE_RATE, track, envelope)
    assert measure_formant_hz(modified) == pytest.approx(900 * ratio, rel=0.05)
    assert track_f0(modified, SAMPLE_RATE).median_hz.item() == pytest.approx(120, rel=0.01)


def test_impose_envelope_with_zero_amount_is_identity():
    track = track_f0(make_noise(), SAMPLE_RATE)
    same = impose_envelope(make_noise(), SAMPLE_RATE, track, torch.zeros(1, 51, 64), amount=0)
    torch.testing.assert_close(same, make_noise())
