import io

import numpy as np
import pytest
import soundfile
import torch

from earmark.audio.decoding import Audio
from earmark.auditing import duplicates
from earmark.auditing.describing import describe
from earmark.auditing.duplicates import find_originals
from earmark.corpora import load_corpus
from earmark.corpora.bundled import unpack_demo_words

CLIP_COUNT = 30


@pytest.fixture(scope="module")
def sounds():
    corpus = load_corpus(unpack_demo_words())
    return list(
        corpus.get_audio_sequence(np.flatnonzero(corpus.label_indices == 0)[:CLIP_COUNT].tolist())
    )


def encode_as_vorbis(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 16_000, format="OGG", subtype="VORBIS")
    file.seek(0)
    return soundfile.read(file, dtype="float32")[0]


@pytest.mark.parametrize(
    "transform",
    [lambda x: np.roll(x, 1111), lambda x: 0.1 * x, encode_as_vorbis],
    ids=["shift", "gain", "codec"],
)
def test_find_originals_matches_each_copy_to_its_source(sounds, transform):
    copies = [Audio(transform(sound.samples), sound.sample_rate) for sound in sounds]
    features = describe(sounds + copies).acoustic_features
    originals = find_originals(features, torch.zeros(len(features), dtype=torch.long))
    assert originals[:CLIP_COUNT].equal(originals[CLIP_COUNT:])
    assert len(originals.unique()) == CLIP_COUNT


def test_find_originals_keeps_labels_apart(sounds):
    features = describe(sounds[:1]).acoustic_features.repeat(4, 1)
    assert find_originals(features, torch.tensor([0, 1, 0, 1])).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("copy_count", [2, 100])
def test_find_originals_merges_duplicates_across_leaves(copy_count, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_LEAF_SIZE", 64)
    generator, source_count = torch.Generator().manual_seed(0), 1000 // copy_count
    features = 5 * torch.randn(source_count, 700, generator=generator).repeat(copy_count, 1)
    features += 0.3 * torch.randn(features.shape, generator=generator)
    originals = find_originals(features, torch.zeros(1000, dtype=torch.long))
    assert len(originals.unique()) == source_count
    assert (originals % source_count).equal(torch.arange(1000) % source_count)


def test_find_originals_does_not_merge_a_chain_of_similar_windows():
    direction = torch.randn(700, generator=torch.Generator().manual_seed(0))
    features = 0.5 * torch.arange(100)[:, None] * direction / 2
    assert len(find_originals(features, torch.zeros(100, dtype=torch.long)).unique()) >= 8
