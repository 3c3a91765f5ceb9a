import os

import numpy as np
import pytest
from pydantic import TypeAdapter

from earmark.corpora import SkipKind, SkippedItem, load_corpus
from earmark.corpora.discovery import MAX_DIRECTORY_DEPTH, MAX_DIRECTORY_VISITS, discover_files

needs_symlinks = pytest.mark.skipif(os.name == "nt", reason="symlinks need privileges")


def test_renamed_audio_is_loaded_or_has_a_kind_that_may_hold_audio(tmp_path, write_tone):
    content = write_tone(tmp_path / "yes/a.wav").read_bytes()
    write_tone(tmp_path / "no/a.wav")
    expected = {
        "yes/.x.wav": SkipKind.HIDDEN_AUDIO,
        "yes/._x.wav": SkipKind.HIDDEN_AUDIO,
        "yes/.cache/x": SkipKind.HIDDEN_AUDIO,
        "yes/__MACOSX/x.wav": SkipKind.HIDDEN_AUDIO,
        ".git/x.wav": SkipKind.HIDDEN_AUDIO,
        "yes/x.txt": SkipKind.UNKNOWN_SUFFIX,
        "yes/x": SkipKind.UNKNOWN_SUFFIX,
        "yes/_background_noise_/x.wav": SkipKind.BACKGROUND_NOISE,
    }
    for path in *expected, "yes/x.aac", ".git/lfs/objects/ab12":
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    for path in "yes/._a.wav", ".DS_Store", "yes/a.npy", "LICENSE":
        (tmp_path / path).write_bytes(np.random.default_rng(0).bytes(4096))
    corpus = load_corpus(tmp_path)
    assert [clip.path for clip in corpus.clips] == ["no/a.wav", "yes/a.wav", "yes/x.aac"]
    assert {s.path: s.kind for s in corpus.skipped if s.kind.may_hold_audio} == expected


def test_skipped_without_a_stored_kind_opens_as_unspecified():
    stored = TypeAdapter(SkippedItem).validate_python({"path": "a.wav", "reason": "damaged"})
    assert stored.kind is SkipKind.UNSPECIFIED


@needs_symlinks
def test_discover_files_names_symlink_loops_and_continues(tmp_path, write_tone):
    write_tone(tmp_path / "yes/a.wav")
    (tmp_path / "yes/b.wav").symlink_to("b.wav")
    (tmp_path / "yes/parent").symlink_to(tmp_path)
    audio_paths, skipped = discover_files(tmp_path)
    assert (audio_paths, [s.kind for s in skipped]) == (["yes/a.wav"], [SkipKind.SYMLINK_LOOP] * 2)


def test_discover_files_names_a_directory_past_the_depth_limit(tmp_path, write_tone):
    write_tone(tmp_path / "yes/a.wav")
    write_tone(tmp_path / ("d/" * (MAX_DIRECTORY_DEPTH + 9)) / "a.wav")
    audio_paths, (skipped,) = discover_files(tmp_path)
    assert (audio_paths, skipped.kind) == (["yes/a.wav"], SkipKind.UNREADABLE)


@needs_symlinks
def test_discover_files_bounds_exponential_symlink_paths(tmp_path, write_tone):
    write_tone(tmp_path / "30/a.wav")
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    audio_paths, skipped = discover_files(tmp_path / "0")
    assert len(audio_paths) == MAX_DIRECTORY_VISITS
    assert {item.kind for item in skipped} == {SkipKind.UNREADABLE}
