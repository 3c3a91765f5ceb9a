import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark.audio.resampling import resample
from earmark.errors import EarmarkError
from earmark.voices.candidates import read_candidates
from earmark.voices.verification import compute_equal_error_rate, prepare_trials, split_speakers
from earmark.voices.xvector import (
    MEL_BAND_COUNT,
    collect_speech_features,
    extract_speech_features,
    load_card,
    load_embedder,
    save_embedder,
)
from earmark.voices.xvector_training import TrainingSpeech, prepare_speech, train_xvector

SAMPLE_RATE = 16_000
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def network():
    return load_embedder()


@pytest.fixture
def speakers():
    return read_candidates(None)


def make_noise(seconds):
    return 0.1 * torch.randn(int(seconds * SAMPLE_RATE), generator=torch.Generator().manual_seed(0))


def test_speech_features_drop_pauses_and_silence():
    paused = torch.cat([make_noise(1), torch.zeros(3 * SAMPLE_RATE), make_noise(1)])
    assert len(extract_speech_features(paused, SAMPLE_RATE)) == pytest.approx(200, abs=6)
    for silence in (
        torch.zeros(SAMPLE_RATE),
        torch.full((SAMPLE_RATE,), 0.2),
        1e-4 * make_noise(1),
    ):
        assert extract_speech_features(silence, SAMPLE_RATE).shape == (0, MEL_BAND_COUNT)


def test_collect_speech_features_stops_at_max_seconds():
    utterances = iter([make_noise(1)] * 5)
    assert len(collect_speech_features(utterances, 2.5)) == 250
    assert len(list(utterances)) == 2


def test_embedding_is_invariant_to_level_pauses_and_sample_rate(network, speakers):
    speech, other = (
        speaker.concatenate_utterances(SAMPLE_RATE)[: 6 * SAMPLE_RATE] for speaker in speakers[:2]
    )
    reference = network.compute_embedding(extract_speech_features(speech, SAMPLE_RATE))

    def compute_distance(waveform, sample_rate=SAMPLE_RATE):
        return float(
            (
                network.compute_embedding(extract_speech_features(waveform, sample_rate))
                - reference
            ).norm()
        )

    assert float(reference.norm()) == pytest.approx(1)
    assert compute_distance(0.2 * speech) < 1e-3
    assert compute_distance(torch.cat([torch.zeros(2 * SAMPLE_RATE), speech])) < 0.1
    assert compute_distance(resample(speech, SAMPLE_RATE, 44_100), 44_100) < 0.02
    assert compute_distance(other) > 0.6


def test_embedding_accepts_short_clip_and_rejects_silence(network):
    assert (
        network.compute_embedding(extract_speech_features(make_noise(1)[:220], SAMPLE_RATE))
        .isfinite()
        .all()
    )
    with pytest.raises(EarmarkError, match="Silence"):
        network.compute_embedding(extract_speech_features(torch.zeros(SAMPLE_RATE), SAMPLE_RATE))


def test_bundled_embedder_verifies_unseen_speakers(network, speakers):
    assert prepare_trials(speakers).evaluate_embedder(network).equal_error_rate <= 0.1


def test_bundled_embedder_is_small_and_credited():
    directory = Path(earmark.__file__).parent / "data" / "xvector"
    assert sum(file.stat().st_size for file in directory.iterdir()) <= 4e6
    assert "CC BY 4.0" in load_card().credit


def test_embedder_round_trip_preserves_weights_and_rng_state(network, tmp_path):
    save_embedder(network, load_card(), tmp_path)
    state = torch.get_rng_state()
    assert load_embedder(tmp_path).hash_weights() == network.hash_weights()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"channels": 64}, "does not fit"),
        ({"channels": 10**9}, "1024"),
    ],
)
def test_load_embedder_rejects_invalid_card(network, tmp_path, change, message):
    save_embedder(network, load_card(), tmp_path)
    (tmp_path / "xvector.json").write_text(json.dumps(load_card().model_dump() | change))
    with pytest.raises(EarmarkError, match=message):
        load_embedder(tmp_path)


def test_load_embedder_rejects_missing_damaged_and_nan_weights(network, tmp_path):
    with pytest.raises(EarmarkError, match="earmark voices train"):
        load_embedder(tmp_path)
    load_card().save(tmp_path / "xvector.json")
    weights = tmp_path / "xvector.safetensors"
    with pytest.raises(EarmarkError, match="missing"):
        load_embedder(tmp_path)
    weights.write_bytes(b"not weights")
    with pytest.raises(EarmarkError, match="damaged"):
        load_embedder(tmp_path)
    nan = {name: value * torch.nan for name, value in network.state_dict().items()}
    safetensors.torch.save_file(nan, weights)
    with pytest.raises(EarmarkError, match="NaN"):
        load_embedder(tmp_path)


@pytest.mark.parametrize(
    ("same", "different", "expected"),
    [
        ([1, 2], [3, 4], 0),
        ([3, 4], [1, 2], 1),
        ([1, 2, 3, 6], [4, 7, 8, 9], 0.25),
        ([1, 1], [1, 1, 1], 0.5),
    ],
)
def test_equal_error_rate_matches_known_values(same, different, expected):
    assert compute_equal_error_rate(torch.tensor(same), torch.tensor(different)) == expected


@given(st.lists(st.integers(0, 50), min_size=1, max_size=30))
def test_equal_error_rate_is_half_for_identical_scores(scores):
    scores = torch.tensor(scores)
    assert compute_equal_error_rate(scores, scores) == pytest.approx(0.5)


def test_split_speakers_keeps_held_out_speakers_out_of_training(speakers):
    names = [speaker.name for speaker in speakers]
    training, held_out = split_speakers(speakers, names[1:3], seed=0)
    assert (training, held_out) == ([speakers[0], *speakers[3:]], speakers[1:3])
    training, held_out = split_speakers(speakers, (), seed=0)
    assert len(held_out) == 2
    assert sorted(speaker.name for speaker in training + held_out) == names
    with pytest.raises(EarmarkError, match="Unknown speaker 'nobody'"):
        split_speakers(speakers, ["nobody"], seed=0)


def test_preparation_rejects_too_few_speakers(speakers):
    with pytest.raises(EarmarkError, match="--hold-out"):
        prepare_trials(speakers[:1])
    with pytest.raises(EarmarkError, match="at least 2 speakers"):
        prepare_speech(speakers[:1])


def test_sample_crops_never_mixes_speakers():
    lengths = torch.tensor([60, 400, 151])
    features = torch.arange(3).repeat_interleave(lengths)[:, None].expand(-1, MEL_BAND_COUNT).half()
    crops, labels = TrainingSpeech(features, lengths, 1, 4.0).sample_crops(200)
    assert (crops == labels[:, None, None]).all()


def test_train_xvector_is_seeded_and_reduces_error_rate(speakers):
    speech = prepare_speech(speakers[:3])

    def train(steps, seed=0):
        return train_xvector(speech, channels=16, steps=steps, seed=seed, device=CPU)

    def measure_error_rate(network):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            crops, labels = speech.sample_crops(100)
            distances, same = torch.pdist(network(crops)), torch.pdist(labels[:, None] / 1) == 0
        return compute_equal_error_rate(distances[same], distances[~same])

    assert train(1).hash_weights() == train(1).hash_weights() != train(1, seed=1).hash_weights()
    assert measure_error_rate(train(100)) < 0.6 * measure_error_rate(train(1))
