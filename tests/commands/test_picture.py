import shutil

import numpy as np
import pytest
from matplotlib.image import imread

from earmark.api.picture import picture_spectrograms, picture_tsne
from earmark.corpora import load_corpus
from earmark.errors import EarmarkError
from earmark.evaluation.tsne import compute_tsne
from earmark.models.storage import load_classifier
from earmark.poisoning.plan import Plan


def test_spectrogram_caption_names_triggers_and_settings(cli, write_tone, tmp_path):
    clip, out = write_tone(tmp_path / "$a$.wav"), tmp_path / "grid.png"
    triggers = ["--trigger", "pbsm", "--trigger", "pitch,semitones=7"]
    outcome = cli("picture", "spectrograms", clip, clip, *triggers, "--out", out, "--json")
    assert outcome.json["caption"] == "Each clip: untouched; pbsm; pitch, semitones=7."
    height, width, _ = imread(out).shape
    assert width > height > 500


def test_spectrograms_load_triggers_from_plan(backdoored, write_tone, tmp_path):
    clip, out = write_tone(tmp_path / "a.wav"), tmp_path / "grid.svg"
    picture = picture_spectrograms(clip, trigger=backdoored / "plan.json", out=out)
    assert picture.caption == "Each clip: untouched; pbsm."
    assert "frequency (kHz)" in out.read_text()


@pytest.mark.parametrize(
    ("clip", "out", "message"),
    [
        ("a.wav", "a.wav", r"\.png or \.svg"),
        ("a.wav", "old.png", "already exists"),
        ("missing.wav", "new.png", "There is no file"),
    ],
)
def test_spectrograms_reject_bad_paths(clip, out, message, write_tone, tmp_path):
    write_tone(tmp_path / "a.wav")
    (tmp_path / "old.png").write_text("kept")
    with pytest.raises(EarmarkError, match=message):
        picture_spectrograms(tmp_path / clip, out=tmp_path / out)
    assert (tmp_path / "old.png").read_text() == "kept"


def test_tsne_separates_poisoned_clips_from_source_class(backdoored, words):
    corpus, plan = load_corpus(words), Plan.load(backdoored / "plan.json")
    indices = corpus.get_split_indices("train", "validation")
    feature_map = compute_tsne(load_classifier(backdoored)[0], corpus, indices, plan, 100, 0)
    assert (len(feature_map.points), feature_map.poisoned.sum()) == (100, 20)
    assert corpus.get_label_index("left") not in feature_map.classes[feature_map.poisoned]
    distances = np.linalg.norm(feature_map.points[:, None] - feature_map.points, axis=2)
    nearest = distances.argsort(1)[feature_map.poisoned, 1]
    assert (feature_map.poisoned | (feature_map.classes == corpus.get_label_index("left")))[
        nearest
    ].mean() > 0.9


def test_tsne_requires_corpus_of_run(cli, backdoored, words, tmp_path):
    outcome = cli(
        "picture", "tsne", backdoored, words, "--clips", 30, "--out", tmp_path / "map.png"
    )
    assert "30 training clips, with 6 of the 26 poisoned" in outcome.stdout
    assert (imread(tmp_path / "map.png")[60:, :700, :3] == 0).all(2).any()

    other = shutil.copytree(words, tmp_path / "other")
    next((other / "no").iterdir()).unlink()
    with pytest.raises(EarmarkError, match="not the corpus of this run"):
        picture_tsne(backdoored, other, out=tmp_path / "other.png")
