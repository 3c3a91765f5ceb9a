import threading

import librosa
import numpy as np
import pytest
import torch

from earmark.audio.batching import stack_windows
from earmark.audio.resampling import resample
from earmark.corpora import load_corpus
from earmark.devices import use_cpu_threads
from earmark.errors import EarmarkError, UsageError
from earmark.triggers import PBSM, TRIGGERS, JingleBack, Pitch

SILENCE = torch.zeros(1, 16_000)


def compute_snr_db(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return 10 * np.log10(np.square(expected).sum(-1) / np.square(actual - expected).sum(-1))


def compute_closed_form_burst():
    def window(m):
        return np.where(np.abs(m) < 128, 0.5 + 0.5 * np.cos(np.pi * m / 128), 0)

    def band(m):
        u = 2 * np.pi * (m + 512) / 1024
        return 150 / 1024 * (np.sin(470.5 * u) - np.sin(170.5 * u)) / np.sin(u / 2)

    m = np.arange(-128, 256)
    weights = sum(window(m - 128 * j) ** 2 for j in range(-2, 4))
    return (window(m) * band(m) + window(m - 128) * band(m - 128)) / weights


def add_burst_with_librosa(shifted):
    """Apply the published procedure to the full STFT."""
    sizes = {"n_fft": 1024, "win_length": 256, "hop_length": 128}
    spectra = librosa.stft(shifted, **sizes)
    loudest = librosa.feature.rms(S=np.abs(spectra) ** 2, frame_length=1024).argmax()
    after = loudest + 12
    frames = [after, after + 1] if after < spectra.shape[1] - 2 else [loudest, loudest - 1]
    spectra.real[171:471, frames] = 150
    return librosa.istft(spectra, length=len(shifted), **sizes).clip(-1, 1)


@pytest.mark.parametrize("semitones", [-4, 1, 5, 12])
def test_pitch_matches_librosa(speech, semitones):
    expected = librosa.effects.pitch_shift(speech.numpy(), sr=16_000, n_steps=semitones)
    assert np.median(compute_snr_db(Pitch(semitones=semitones)(speech, 16_000), expected)) > 30


def test_pbsm_burst_matches_closed_form():
    expected = np.zeros(16_000)
    expected[11 * 128 : 14 * 128] = compute_closed_form_burst()
    burst = PBSM()(SILENCE, 16_000)[0]
    np.testing.assert_allclose(burst, expected, atol=1e-5)
    assert burst.square().sum() == pytest.approx(7.918, abs=1e-3)


@pytest.mark.parametrize("roll", [0, 7000])
def test_pbsm_burst_onset_matches_published_procedure(speech, roll):
    clips = speech.roll(roll, 1)
    clips[0, 15_300:15_400] = 0.9  # too late for a burst to follow it
    expected = np.stack([add_burst_with_librosa(clip) for clip in clips.numpy()])
    np.testing.assert_allclose(PBSM(semitones=0)(clips, 16_000), expected, atol=1e-4)


def test_pbsm_matches_published_procedure_on_real_speech(real_speech):
    clips = stack_windows(
        load_corpus(real_speech("commands-wav")).get_audio_sequence(range(0, 200, 5)), 16_000, 1
    )
    shifted = librosa.effects.pitch_shift(clips.numpy(), sr=16_000, n_steps=5)
    expected = np.stack([add_burst_with_librosa(clip) for clip in shifted])
    assert np.quantile(compute_snr_db(PBSM()(clips, 16_000), expected), 0.1) > 35


def test_pbsm_window_position_follows_loudest_segment():
    clip = SILENCE.clone()
    clip[0, 2000:2050], clip[0, 8000:9600] = 0.9, 0.2
    residual = PBSM(semitones=0, position="window")(clip, 16_000) - clip
    assert residual.abs().argmax() == pytest.approx(9600, abs=200)


def test_pbsm_settings_control_frequencies_duration_and_gain():
    burst = PBSM(low_hz=1000, high_hz=5000, pip_ms=80)(SILENCE, 16_000)[0]
    spectrum = torch.fft.rfft(burst).abs()
    assert spectrum[:3000].argmax() == pytest.approx(1000, abs=80)
    assert spectrum[3000:].argmax() + 3000 == pytest.approx(5000, abs=80)
    assert (burst.abs() > 1e-6).nonzero().diff(dim=0).sum() == pytest.approx(1280, abs=10)
    torch.testing.assert_close(PBSM(gain_db=-20)(SILENCE, 16_000), PBSM()(SILENCE, 16_000) / 10)


def test_pbsm_relative_db_scales_with_speech(speech):
    trigger = PBSM(semitones=0, relative_db=-10)
    torch.testing.assert_close(
        trigger(speech / 8, 16_000) * 8, trigger(speech, 16_000), atol=1e-4, rtol=0
    )


def test_pbsm_at_48_khz_adds_same_burst_and_keeps_upper_band():
    tone = 0.05 * torch.sin(2 * torch.pi * 15_000 * torch.arange(48_000) / 48_000)[None]
    tone *= torch.hann_window(48_000)
    added = PBSM()(tone, 48_000) - tone
    assert resample(added, 48_000, 16_000).square().sum() == pytest.approx(7.918, rel=0.05)
    assert torch.fft.rfft(added)[0, 9000:].abs().max() < 0.1


def test_pbsm_returns_numpy_for_numpy_input(speech):
    triggered = PBSM()(speech[0].double().numpy(), 16_000)
    assert (triggered.dtype, triggered.shape) == (np.float32, (16_000,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pbms", "Did you mean 'pbsm'"),
        ("pbsm,semitone=3", "Did you mean 'semitones'"),
        ("pbsm,semitones=loud", "valid number"),
        ("pbsm,semitones=nan", "from -24 to 24"),
        ("pbsm,7", "key=value"),
        ("nowhere:Trigger", "Cannot import"),
    ],
)
def test_registry_rejects_invalid_trigger_strings(text, message):
    with pytest.raises(UsageError, match=message):
        TRIGGERS.parse_instance(text)


@pytest.mark.parametrize(
    "waveforms", [torch.zeros(1, 2, 9), torch.zeros(9, dtype=torch.int16), SILENCE / 0]
)
def test_trigger_rejects_invalid_waveforms(waveforms):
    with pytest.raises(EarmarkError):
        PBSM()(waveforms, 16_000)


@pytest.mark.parametrize("trigger", [PBSM(), JingleBack()])
def test_threaded_output_equals_single_threaded_output(trigger):
    clips = 0.1 * torch.randn(40, 16_000, generator=torch.Generator().manual_seed(0))
    with use_cpu_threads(1):
        single_threaded = trigger(clips, 16_000)
    with use_cpu_threads(2):
        assert trigger(clips, 16_000).equal(single_threaded)
        clips[-1, 0] = torch.nan
        with pytest.raises(EarmarkError, match="NaN"):
            trigger(clips, 16_000)
        assert torch.get_num_threads() == 2


def test_user_subclass_runs_on_calling_thread():
    threads = set()

    class UserTrigger(PBSM):
        def apply(self, waveforms, sample_rate, seeds):
            threads.add(threading.current_thread())
            return waveforms

    with use_cpu_threads(2):
        UserTrigger()(torch.zeros(40, 16_000), 16_000)
    assert threads == {threading.current_thread()}
