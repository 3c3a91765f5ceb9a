import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.errors import EarmarkError, UsageError
from earmark.reports.voices import plot_distance_matrix
from earmark.voices.candidates import Candidate, read_candidates
from earmark.voices.selection import (
    SelectionRecord,
    select_at_random,
    select_by_threshold,
    select_farthest_first,
    select_voices,
)
from earmark.voices.xvector import load_card, load_embedder, save_embedder

SAMPLE_RATE = 16_000
POINT_LISTS = st.lists(st.integers(0, 20), min_size=2, max_size=10)


def compute_line_distances(points):
    points = torch.tensor(points).float()
    return (points[:, None] - points).abs()


@pytest.fixture
def candidates(tmp_path):
    """Two voices, other sentences by the first, one second of speech, and silence."""
    first, second = (
        voice.concatenate_utterances(SAMPLE_RATE).numpy() for voice in read_candidates(None)[:2]
    )
    audio = {
        "ada": first[: 7 * SAMPLE_RATE],
        "ada again": first[-7 * SAMPLE_RATE :],
        "bo": second[: 7 * SAMPLE_RATE],
        "brief": np.pad(second[:SAMPLE_RATE], 5 * SAMPLE_RATE),
        "mute": np.zeros(5 * SAMPLE_RATE),
    }
    for name, samples in audio.items():
        (tmp_path / "voices" / name).mkdir(parents=True)
        soundfile.write(tmp_path / "voices" / name / "0.wav", samples, SAMPLE_RATE)
    return read_candidates(tmp_path / "voices")


def test_farthest_first_maximizes_minimum_distance():
    assert select_farthest_first(compute_line_distances([4, 0, 9, 10, 7]), 5) == [1, 3, 0, 4, 2]


@given(POINT_LISTS)
def test_farthest_first_selections_are_distinct_prefixes(points):
    distances = compute_line_distances(points)
    order = select_farthest_first(distances, len(points))
    assert sorted(order) == list(range(len(points)))
    assert distances[order[0], order[1]] == max(points) - min(points)
    for count in range(1, len(points)):
        assert select_farthest_first(distances, count) == order[:count]


def test_select_by_threshold_requires_strictly_greater_distance():
    distances = compute_line_distances([4, 6, 0, 1, 9])
    assert select_by_threshold(distances, 3, 2) == [0, 2, 4]
    with pytest.raises(EarmarkError, match="only 3 of the 4"):
        select_by_threshold(distances, 4, 2)


@given(st.integers(1, 30), st.integers(0, 2**32))
def test_select_at_random_is_seeded_and_distinct(candidates, seed):
    order = select_at_random(candidates, candidates, seed)
    assert sorted(order) == list(range(candidates))
    assert select_at_random(candidates, 1, seed) == order[:1]


@pytest.mark.parametrize("rule", ["greedy", "threshold"])
def test_select_voices_avoids_duplicate_speaker(candidates, rule):
    threshold = 0.7 if rule == "threshold" else None
    selection = select_voices(candidates, 2, rule=rule, threshold=threshold)
    assert selection.names == ("ada", "ada again", "bo")
    assert selection.chosen[1].name == "bo"
    assert selection.distances[0, 1] < 0.7 < selection.smallest_distance
    assert torch.equal(selection.distances, selection.distances.T)
    assert not selection.distances.diagonal().any()


def test_threshold_rule_defaults_to_median_and_samples_single_voice():
    voices = read_candidates(None)
    selection = select_voices(voices, 2, rule="threshold")
    first, second = torch.triu_indices(len(voices), len(voices), 1)
    assert selection.threshold == pytest.approx(float(selection.distances[first, second].median()))
    sampled = {select_voices(voices, 1, rule="threshold", seed=seed).chosen for seed in range(6)}
    assert len(sampled) > 1


def test_select_voices_excludes_short_candidates_with_reason(candidates):
    reasons = {item.name: item.reason for item in select_voices(candidates, 1).left_out}
    assert reasons.keys() == {"brief", "mute"}
    assert reasons["brief"].startswith("too little speech")
    assert reasons["mute"] == "silence"
    assert "brief" in select_voices(candidates, 1, min_seconds=0).names
    with pytest.raises(EarmarkError, match=r"\(4\).*usable candidates \(3\).*mute \(silence\)"):
        select_voices(candidates, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"count": 0}, "at least 1"),
        ({"rule": "gredy"}, "Did you mean 'greedy'"),
        ({"threshold": 1.0}, "--rule threshold"),
        ({"rule": "threshold", "threshold": float("nan")}, "from 0"),
        ({"min_seconds": float("inf")}, "seconds"),
    ],
)
def test_select_voices_rejects_invalid_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        select_voices([], **{"count": 2} | settings)


def test_embeddings_are_cached_per_embedder(candidates, tmp_path, monkeypatch):
    bundled = select_voices(candidates, 2)
    network = load_embedder()
    network.project[1].bias.data += 1
    save_embedder(network, load_card(), tmp_path / "other")
    other = select_voices(candidates, 2, embedder=tmp_path / "other")
    assert not torch.allclose(other.distances, bundled.distances)
    monkeypatch.delattr(Candidate, "iterate_utterances")
    assert select_voices(candidates, 2).to_record() == bundled.to_record()


@pytest.mark.parametrize(("candidates", "count"), [(1, 1), (60, 3)])
def test_distance_plot_accepts_any_names_and_count(candidates, count):
    names = [f"$\\{index}^$ {'long ' * 20}" for index in range(candidates)]
    record = SelectionRecord(
        rule="greedy",
        threshold=None,
        seed=0,
        embedder_sha256="",
        chosen=names[:count],
        smallest_distance=None,
        left_out=(),
        candidates=names,
        distances=(compute_line_distances(range(candidates)) / 40).tolist(),
    )
    assert plot_distance_matrix(record).startswith(b"\x89PNG")
