import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.audio.f0 import track_f0
from earmark.audio.levels import compute_rms
from earmark.audio.resampling import resample
from earmark.errors import EarmarkError
from earmark.voices.candidates import read_candidates
from earmark.voices.frame_matching import EnvelopeFrames
from earmark.voices.source_filter import SourceFilterConverter

SAMPLE_RATE = 16_000
CONVERTER = SourceFilterConverter(emphasis_db=2.5)


@pytest.fixture(scope="module")
def voices():
    """The bundled synthetic voices as (speech, profile), from the lowest to the highest."""
    pairs = [
        (voice.concatenate_utterances(SAMPLE_RATE), CONVERTER.enroll_voice(voice))
        for voice in read_candidates(None)
    ]
    return sorted(pairs, key=lambda pair: pair[1]["pitch_hz"])


def convert(waveforms, profile, sample_rate=SAMPLE_RATE):
    return CONVERTER.convert(waveforms, sample_rate, profile, [0] * len(waveforms))


def extract_frames(waveforms):
    return EnvelopeFrames.from_waveforms(waveforms, SAMPLE_RATE, track_f0(waveforms, SAMPLE_RATE))[
        0
    ]


def compute_mean_spectrum(waveforms):
    frames = extract_frames(waveforms)
    return frames.average_by_loudness(frames.shape_db).flatten()


def make_noise(samples):
    return 0.05 * torch.randn(1, samples, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("source", "target"), [(0, -1), (-1, 0)])
def test_convert_moves_pitch_and_spectrum_to_target(voices, source, target):
    speech, (target_speech, profile) = voices[source][0][None, : 4 * SAMPLE_RATE], voices[target]
    converted = convert(speech, profile)
    pitch = track_f0(converted, SAMPLE_RATE).median_hz
    torch.testing.assert_close(pitch, profile["pitch_hz"], rtol=0.03, atol=0)
    target_spectrum = compute_mean_spectrum(target_speech[None, : 10 * SAMPLE_RATE])
    unemphasized = SourceFilterConverter(emphasis_db=0).convert(speech, SAMPLE_RATE, profile, [0])
    assert (compute_mean_spectrum(unemphasized) - target_spectrum).std() < 0.6 * (
        compute_mean_spectrum(speech) - target_spectrum
    ).std()
    assert (
        compute_mean_spectrum(converted) - compute_mean_spectrum(unemphasized)
    ).std() == pytest.approx(2.5, rel=0.3)


def test_convert_preserves_timing_and_loudness(voices):
    speech = voices[0][0][None, : 3 * SAMPLE_RATE]
    converted = convert(speech, voices[-1][1])
    torch.testing.assert_close(compute_rms(converted), compute_rms(speech))
    contours = [
        extract_frames(waveforms).loudness_db.flatten() for waveforms in (speech, converted)
    ]
    assert np.corrcoef(contours)[0, 1] > 0.97


def test_resynthesize_changes_waveform_but_keeps_voice(voices):
    speech = voices[0][0][None, : 3 * SAMPLE_RATE]
    resynthesized = CONVERTER.resynthesise(speech, SAMPLE_RATE, [0])
    assert compute_rms(resynthesized - speech) > 0.3 * compute_rms(speech)
    pitches = [track_f0(waveforms, SAMPLE_RATE).median_hz for waveforms in (resynthesized, speech)]
    torch.testing.assert_close(*pitches, rtol=0.03, atol=0)
    changes = [
        compute_mean_spectrum(w) - compute_mean_spectrum(speech)
        for w in (resynthesized, convert(speech, voices[-1][1]))
    ]
    assert changes[0].std() < changes[1].std()


def test_convert_is_independent_of_batch(voices):
    clips, profile = voices[1][0][: 18 * SAMPLE_RATE].view(18, SAMPLE_RATE), voices[-1][1]
    for run in (
        lambda x: convert(x, profile),
        lambda x: CONVERTER.resynthesise(x, SAMPLE_RATE, []),
    ):
        torch.testing.assert_close(run(clips)[[3, 17]], run(clips[[3, 17]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sample_rate", [8_000, 22_050, 44_100])
def test_convert_reaches_target_pitch_at_other_sample_rates(voices, sample_rate):
    speech, profile = (
        resample(voices[0][0][None, : 2 * SAMPLE_RATE], SAMPLE_RATE, sample_rate),
        voices[-1][1],
    )
    pitch = track_f0(convert(speech, profile, sample_rate), sample_rate).median_hz
    torch.testing.assert_close(pitch, profile["pitch_hz"], rtol=0.03, atol=0)


def test_convert_processes_end_of_long_recording(voices):
    speech, profile = voices[0][0][: 10 * SAMPLE_RATE].repeat(1, 9), voices[-1][1]
    pitch = track_f0(convert(speech, profile)[:, -10 * SAMPLE_RATE :], SAMPLE_RATE).median_hz
    torch.testing.assert_close(pitch, profile["pitch_hz"], rtol=0.03, atol=0)


@settings(deadline=None, max_examples=20, derandomize=True)
@given(st.integers(1, 2000), st.sampled_from([4_000, 11_025, 16_000, 48_000]))
def test_convert_keeps_degenerate_clips_finite_and_silence_silent(voices, samples, sample_rate):
    click = torch.eye(1, samples)
    degenerate = torch.cat(
        [0 * click, click, 1 + 0 * click, make_noise(samples), 1e-20 * make_noise(samples)]
    )
    for result in (
        convert(degenerate, voices[0][1], sample_rate),
        CONVERTER.resynthesise(degenerate, sample_rate, []),
    ):
        assert result.shape == degenerate.shape
        assert result.isfinite().all()
        assert not result[0].any()


def test_convert_keeps_unvoiced_input_unvoiced(voices):
    converted = convert(make_noise(SAMPLE_RATE), voices[0][1])
    assert track_f0(converted, SAMPLE_RATE).voiced.float().mean() < 0.1
    torch.testing.assert_close(compute_rms(converted), compute_rms(make_noise(SAMPLE_RATE)))


def test_enroll_voice_rejects_too_little_speech(voices, tmp_path):
    speech = voices[0][0].numpy()
    audio = {
        "brief": np.pad(speech[: 4 * SAMPLE_RATE], 4 * SAMPLE_RATE),
        "enough": speech[: 12 * SAMPLE_RATE],
        "hiss": make_noise(12 * SAMPLE_RATE)[0].numpy(),
    }
    for name, samples in audio.items():
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "take.wav", samples, SAMPLE_RATE)
    brief, enough, hiss = read_candidates(tmp_path)
    assert len(CONVERTER.enroll_voice(enough)["examples"]) >= 400
    for candidate in (brief, hiss):
        with pytest.raises(EarmarkError, match=f"'{candidate.name}' has too little speech"):
            CONVERTER.enroll_voice(candidate)


@pytest.mark.parametrize(
    "corruption",
    [
        {"pitch_hz": torch.tensor([torch.nan])},
        {"examples": torch.zeros(5, 3)},
        {"examples": torch.zeros(0, 66)},
        {"examples": torch.full((5, 66), torch.inf)},
    ],
)
def test_convert_rejects_damaged_profile(voices, corruption):
    with pytest.raises(EarmarkError, match="damaged"):
        convert(make_noise(SAMPLE_RATE), {**voices[0][1], **corruption})
