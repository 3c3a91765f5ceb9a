"""Corpus (dataset) loading: format detection, splitting and cached decoding."""

from earmark.corpora.corpus import Corpus
from earmark.corpora.listing import Clip, SkipKind, SkippedItem
from earmark.corpora.loading import DataSpec, load_corpus

__all__ = ["Clip", "Corpus", "DataSpec", "SkipKind", "SkippedItem", "load_corpus"]
