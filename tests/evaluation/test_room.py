import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.levels import amplitude_to_db, compute_rms
from earmark.audio.rooms import RESPONSE_SAMPLE_RATE, apply_band_pass, simulate_impulse_responses
from earmark.corpora import load_corpus
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.room import Room, parse_room
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.poisoning.plan import TriggerSpec

SMALL = {"reverb_s": 0.2}
FLAT = {"low_hz": 0, "high_hz": 96_000, "snr_db": 200}


def write_response(directory, taps, rate=16_000):
    directory.mkdir(exist_ok=True)
    response = np.zeros(rate // 4)
    response[list(taps)] = list(taps.values())
    soundfile.write(directory / "hall.wav", response, rate, "FLOAT")
    return str(directory)


def make_tone(hz, rate):
    return 0.1 * torch.sin(2 * torch.pi * hz * torch.arange(rate, dtype=torch.float64) / rate)


@pytest.mark.parametrize("rate", [8_000, 16_000, 22_050, 44_100, 96_000])
def test_room_preserves_onset_and_level_and_adds_reverberation(rate):
    click = torch.zeros(4, rate // 2)
    click[:, rate // 10] = 0.5
    recorded = Room(**SMALL, snr_db=200)(click, rate, range(4))
    assert (recorded.abs().argmax(1) - rate // 10).abs().max() <= 2
    assert torch.allclose(
        compute_rms(recorded), compute_rms(apply_band_pass(click, rate, 150, 16_000)), rtol=1e-3
    )
    assert recorded[:, rate // 8 :].square().sum() > 0.01 * recorded.square().sum()


def test_direct_path_falls_6_db_per_distance_doubling():
    def measure_direct_db(distance_m):
        response = simulate_impulse_responses(distance_m, 0.2)[0]
        peak = int(response.abs().argmax())
        return amplitude_to_db(
            response[
                peak - RESPONSE_SAMPLE_RATE // 2000 : peak + RESPONSE_SAMPLE_RATE // 2000
            ].norm()
        )

    assert measure_direct_db(0.25) - measure_direct_db(0.5) == pytest.approx(6, abs=0.3)


def test_measured_response_drops_delay_and_keeps_echo(tmp_path):
    room = Room(impulses=write_response(tmp_path, {700: 0.2, 1500: 0.08}), **FLAT)
    burst = (make_tone(440, 16_000) * torch.hann_window(16_000)).float()
    expected = burst.clone()
    expected[800:] += 0.4 * burst[:-800]
    expected *= compute_rms(burst) / compute_rms(expected)
    assert (
        amplitude_to_db(compute_rms(room(burst, 16_000) - expected) / compute_rms(expected)) < -20
    )


def test_noise_matches_snr_and_is_seeded(speech):
    quiet, noisy = Room(**SMALL, snr_db=200), Room(**SMALL, snr_db=20)
    speech, seeds = speech / 4, range(len(speech))
    recorded = noisy(speech, 16_000, seeds)
    noiseless = quiet(speech, 16_000, seeds)
    ratios = amplitude_to_db(compute_rms(noiseless) / compute_rms(recorded - noiseless))
    assert torch.allclose(ratios, torch.tensor(20.0), atol=0.01)
    assert torch.allclose(noisy(speech[3], 16_000, [3]), recorded[3], atol=1e-5)
    assert not torch.allclose(noisy(speech[3], 16_000, [4]), recorded[3], atol=1e-3)


@pytest.mark.parametrize(("hz", "loss_db"), [(75, 12.3), (150, 3), (16_000, 3), (21_000, 19)])
def test_band_limit_matches_cutoffs(tmp_path, hz, loss_db):
    room = Room(impulses=write_response(tmp_path, {0: 1}, 48_000), snr_db=200)
    spectrum = torch.fft.rfft(room(make_tone(1000, 48_000) + make_tone(hz, 48_000), 48_000)).abs()
    assert amplitude_to_db(spectrum[1000] / spectrum[hz]) == pytest.approx(loss_db, abs=0.3)


@given(st.integers(1, 3000), st.sampled_from([1000, 11_025, 48_000]), st.sampled_from([0, 1.0]))
def test_output_is_finite_and_silence_is_preserved(length, rate, level):
    recorded = Room(**SMALL)(torch.full((2, length), level, dtype=torch.float32), rate, [0, 1])
    assert recorded.shape == (2, length)
    assert recorded.abs().max() <= level + 1e-8


def test_cache_key_depends_on_impulse_response_content(words, tmp_path):
    corpus = load_corpus(words)

    def record_clip(taps):
        room = parse_room(f"impulses={write_response(tmp_path, taps)}")
        builder = EvaluationSetBuilder(corpus, [0, 1], corpus.labels, torch.device("cpu"), [room])
        return builder.build_clean().sounds[0].samples

    assert not np.allclose(record_clip({0: 1}), record_clip({0: 1, 900: 0.4}), atol=0.01)


def test_parse_room_reads_settings(tmp_path):
    assert parse_room(None) is None
    assert parse_room("default") == parse_room(Room()) == Room(distance_m=0.5)
    assert parse_room("distance_m=1, snr_db=20") == Room(distance_m=1, snr_db=20)
    write_response(tmp_path, {0: 1})
    settings = TriggerSpec.from_trigger(Room(impulses=tmp_path)).settings
    assert (settings["impulses"], settings["distance_m"]) == (str(tmp_path), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kitchen", "A room is `default`"),
        ("distance=1", "Did you mean 'distance_m'"),
        ("distance_m=9", "from 0.05 to 3.5"),
        ("snr_db=nan", "snr_db"),
        ("impulses=x,distance_m=1", "Leave those out"),
    ],
)
def test_parse_room_rejects_invalid_settings(text, message):
    with pytest.raises(UsageError, match=message):
        parse_room(text)


def test_missing_or_silent_responses_are_rejected(tmp_path):
    with pytest.raises(EarmarkError, match="no impulse responses"):
        Room(impulses=str(tmp_path / "missing"))
    with pytest.raises(EarmarkError, match="silent"):
        Room(impulses=write_response(tmp_path, {0: 0}))
