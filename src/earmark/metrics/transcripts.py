"""Comparing transcripts, in any script."""

import unicodedata
from difflib import SequenceMatcher
from itertools import combinations


def split_words(text: str) -> list[str]:
    """Split text into words, without case or punctuation. An underscore separates words."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    folded = folded.replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded).split()


def contains_label(transcript: str, label: str) -> bool:
    """Return whether consecutive words of `transcript` spell `label`, ignoring spaces."""
    words, expected = split_words(transcript), "".join(split_words(label))
    spans = combinations(range(len(words) + 1), 2)
    return any("".join(words[start:end]) == expected for start, end in spans)


def match_words(first: str, second: str) -> list[bool]:
    """Return, for each word of `first`, whether it is aligned with an equal word of `second`."""
    words = split_words(first)
    is_matched = [False] * len(words)
    matcher = SequenceMatcher(None, words, split_words(second), autojunk=False)
    for start, _, size in matcher.get_matching_blocks():
        is_matched[start : start + size] = [True] * size
    return is_matched
