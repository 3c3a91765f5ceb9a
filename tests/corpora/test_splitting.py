from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.corpora import Clip
from earmark.corpora.splitting import assign_splits
from earmark.errors import EarmarkError


def make_clips(speaker_count, named=True):
    return [
        Clip(f"{label}/{n}.wav", label, str(n) if named else None)
        for label in "abc"
        for n in range(speaker_count)
    ]


@given(st.integers(3, 60), st.integers(0, 99))
def test_speaker_split_is_disjoint_and_order_independent(speaker_count, seed):
    clips, _ = assign_splits(make_clips(speaker_count), "auto", "keyword", seed)
    assert len({(clip.speaker, clip.split) for clip in clips}) == speaker_count
    assert {clip.split for clip in clips} == {"train", "validation", "test"}
    assert assign_splits(make_clips(speaker_count)[::-1], "auto", "keyword", seed)[0] == clips[::-1]


def test_random_split_is_nine_to_one():
    clips, notes = assign_splits(make_clips(100), "random", "keyword", 0)
    assert Counter(clip.split for clip in clips) == {"train": 270, "test": 30}
    assert "flatters" in notes[0]
    assert assign_splits(make_clips(100), "random", "keyword", 1)[0] != clips


def test_split_without_speakers_is_stratified():
    clips, _ = assign_splits(make_clips(5, named=False), "auto", "keyword", 0)
    assert len({(clip.label, clip.split) for clip in clips}) == 9
    with pytest.raises(EarmarkError, match="names its speakers"):
        assign_splits(make_clips(5, named=False), "speaker", "keyword", 0)


def test_validation_replaces_missing_test_split():
    input_clips = [Clip("a", "x", split="train"), Clip("b", "x", split="validation")]
    assert [clip.split for clip in assign_splits(input_clips, "auto", "keyword", 0)[0]] == [
        "train",
        "test",
    ]


def test_spans_of_single_file_are_split_by_clip():
    input_clips = [Clip("long.wav", "ab"[n % 2], start_s=n, end_s=n + 1) for n in range(20)]
    clips, notes = assign_splits(input_clips, "auto", "keyword", 0)
    assert Counter(clip.split for clip in clips) == {"train": 16, "validation": 2, "test": 2}
    assert "by clip" in notes[0]
