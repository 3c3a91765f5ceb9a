"""Checks that a corpus's labels are classes."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from statistics import median

from earmark.audio.indexing import group_indices
from earmark.corpora.listing import Clip
from earmark.errors import EarmarkError

_MAX_KEYWORD_WORDS = 3
_MIN_TRANSCRIBED_CLIPS = 20  # in a smaller sample, keywords may be mostly distinct too
_MAX_LOOKALIKE_NOTES = 5
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces between words.
_UNSPACED_CHARACTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_NUMBER = re.compile(r"([+-]?)0*(\d+?)(?:[.,](\d*?)0*)?")
_MISSING_VALUE = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|NUM|NULL|DIV/0)!)|<NA>|nan|NaN|N/A|NULL")


def are_sentences(texts: Sequence[str]) -> bool:
    """Return whether most `texts` are distinct and longer than a spoken command."""
    return (
        2 * len(set(texts)) > len(texts)
        and median(len(text.split()) for text in texts) > _MAX_KEYWORD_WORDS
    )


def check_not_transcribed(clips: Sequence[Clip], *, labels_are_transcripts: bool) -> None:
    """Refuse a speech recognition corpus, in which nearly every clip would be its own class."""
    labels = [clip.label for clip in clips]
    if len(labels) < _MIN_TRANSCRIBED_CLIPS or 2 * len(set(labels)) <= len(labels):
        return
    if (labels_are_transcripts and median(map(_estimate_word_count, labels)) > 1) or are_sentences(
        labels
    ):
        raise EarmarkError(
            f"This is a transcribed corpus: its {len(labels):,} clips have {len(set(labels)):,} "
            f"different transcripts, such as {labels[0][:60]!r}. Earmark tests classifiers, not "
            "speech recognizers. Add a label column, or name the speakers and pass --task speaker."
        )


def describe_suspect_labels(labels: Sequence[str]) -> list[str]:
    """Return notes on labels that look alike, or look like a missing value."""
    groups = [
        indices for indices in group_indices(map(_normalize_label, labels)).values() if indices[1:]
    ]
    notes = [
        f"The labels {' and '.join(ascii(labels[index]) for index in indices)} look alike, "
        "and are kept apart. Spell them in one way if they are one class."
        for indices in groups[:_MAX_LOOKALIKE_NOTES]
    ]
    if extra_groups := groups[_MAX_LOOKALIKE_NOTES:]:
        notes.append(f"{len(extra_groups):,} more groups of labels look alike.")
    return notes + _describe_missing_values(labels)


def _estimate_word_count(text: str) -> int:
    return max(len(text.split()), len(_UNSPACED_CHARACTER.findall(text)) // 2)


def _describe_missing_values(labels: Collection[str]) -> list[str]:
    return [
        f"The label {label!a} looks like a missing value, and is kept as a class."
        for label in labels
        if _MISSING_VALUE.fullmatch(label) or not _normalize_label(label)
    ]


def _normalize_label(label: str) -> str:
    """Remove differences in case, spacing, Unicode form, invisible characters and number format."""
    visible = "".join(char for char in label if unicodedata.category(char) != "Cf")
    text = " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
    number = _NUMBER.fullmatch(text) if len(text) <= 40 else None
    return f"{number[1].strip('+')}{number[2]}.{number[3] or ''}" if number else text
