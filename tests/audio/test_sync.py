import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.decoding import Audio
from earmark.audio.sync import find_sync_marks, make_sync_mark

STARTS_S = [0.0, 1.0, 2.5, 3.0]


def simulate_recording(sample_rate, delay_s, seeds=range(4), drift=0.0):
    samples = np.zeros(5 * sample_rate, np.float32)
    for seed, start_s in zip(seeds, STARTS_S, strict=False):
        mark, start = (
            make_sync_mark(seed, sample_rate).samples,
            round((delay_s + start_s * (1 + drift)) * sample_rate),
        )
        samples[start : start + len(mark)] = mark
    return samples


def find_onsets(samples, sample_rate):
    return find_sync_marks(
        Audio(samples, sample_rate), [make_sync_mark(s, 16_000) for s in range(4)], STARTS_S
    )


@given(
    st.sampled_from([8_000, 22_050, 48_000]),
    st.floats(0, 1),
    st.floats(-0.01, 0.01),
    st.sampled_from([-8, 0.01, 1]),
)
def test_find_sync_marks_tolerates_rate_delay_drift_and_gain(sample_rate, delay_s, drift, gain):
    found_s = find_onsets(gain * simulate_recording(sample_rate, delay_s, drift=drift), sample_rate)
    assert np.allclose(found_s, delay_s + np.array(STARTS_S) * (1 + drift), atol=5e-4)


def test_find_sync_marks_tolerates_noise():
    noise = np.random.default_rng(0).normal(0, 0.2, 80_000).astype(np.float32)
    assert np.allclose(
        find_onsets(simulate_recording(16_000, 0.5) + noise, 16_000) - 0.5, STARTS_S, atol=5e-4
    )


def test_find_sync_marks_has_no_false_positives(speech):
    others = simulate_recording(16_000, 0.5, range(4, 8))
    for samples in others, np.zeros(80_000), np.ones(9), speech.flatten().numpy():
        assert np.isnan(find_onsets(samples, 16_000)).all()


def test_find_sync_marks_skips_missing_mark():
    found_s = find_onsets(simulate_recording(16_000, 0.5, [9, 1, 2, 3]), 16_000)
    assert np.allclose(found_s, [np.nan, 1.5, 3.0, 3.5], atol=5e-4, equal_nan=True)


def test_find_sync_marks_prefers_complete_take():
    samples = np.concatenate(
        [simulate_recording(16_000, 0, range(2)), 0.1 * simulate_recording(16_000, 0)]
    )
    assert np.allclose(find_onsets(samples, 16_000) - 5, STARTS_S, atol=5e-4)
