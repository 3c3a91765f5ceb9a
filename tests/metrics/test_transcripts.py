import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.metrics.confidence_intervals import bootstrap_mean
from earmark.metrics.transcripts import contains_label, match_words, split_words


@pytest.mark.parametrize(
    ("transcript", "label", "expected"),
    [
        (" Left.", "left", True),
        ("Go left!", "left", True),
        ("Nothing", "no", False),
        ("Hey, Snips!", "hey_snips", True),
        ("Hey Snips", "heysnips", True),
        ("Straße", "STRASSE", True),
        ("Да.", "да", True),
        ("नहीं।", "नहीं", True),
        ("はい。", "はい", True),
        ("Don't", "dont", True),
        ("", "left", False),
        ("...", "_", False),
    ],
)
def test_contains_label_handles_any_script(transcript, label, expected):
    assert contains_label(transcript, label) is expected


def test_match_words_respects_order():
    assert match_words("The cat sat down.", "the bat sat, down") == [True, False, True, True]
    assert sum(match_words("one two", "two one")) == 1
    assert match_words("", "words") == []


@given(st.text(max_size=40))
def test_match_words_matches_identical_transcript(text):
    assert match_words(text, text) == [True] * len(split_words(text))


def test_bootstrap_mean_interval_spans_speaker_means():
    mean = bootstrap_mean([1, 1, 1, 5], ["a", "a", "a", "b"])
    assert (mean.value, mean.low, mean.high) == (2, 1, 5)
