import os
import shutil

import pytest
import soundfile

import earmark
from earmark.corpora import DataSpec, SkipKind, load_corpus
from earmark.corpora.class_directories import compute_official_split
from earmark.errors import EarmarkError


@pytest.fixture
def write_corpus(tmp_path, write_tone):
    def write(*paths, **options):
        for index, path in enumerate(paths):
            write_tone(tmp_path / path, hz=200 + index, **options)
        return tmp_path

    return write


def get_splits(corpus):
    return {clip.path: clip.split for clip in corpus.clips}


def test_inspect_accounts_for_every_file(write_corpus):
    root = write_corpus(
        "yes/a.wav", "yes/b.WAV", "no/a.wav", "_background_noise_/n.wav", "loose.wav"
    )
    write_corpus("__MACOSX/yes/a.wav", "yes/._a.wav")
    (root / "no/notes.txt").write_text("hello")
    (root / "no/broken.wav").write_bytes(b"RIFF")
    inventory = earmark.inspect(root)
    assert inventory.classes == {"no": 1, "yes": 2}
    assert {item.path: item.reason.split(" (")[0] for item in inventory.skipped} == {
        "__MACOSX/yes/a.wav": "macOS metadata",
        "_background_noise_/n.wav": "background noise",
        "loose.wav": "not in a class's folder",
        "no/broken.wav": "damaged or not audio",
        "no/notes.txt": "unused side file",
        "yes/._a.wav": "hidden",
    }


def test_labels_are_kept_verbatim(write_corpus):
    labels = ["007", "NA", "None", "no", "on", "zoom in", "مرحبا"]
    assert load_corpus(write_corpus(*(f"{label}/a.wav" for label in labels))).labels == tuple(
        labels
    )


@pytest.mark.parametrize("prefix", ["", "unpacked/corpus/"])
def test_only_exact_directory_names_are_splits(write_corpus, prefix):
    expected = {
        "train/up/test_1.wav": "train",
        "Test/up/train.wav": "test",
        "dev/go/a.wav": "validation",
    }
    expected = {prefix + path: split for path, split in expected.items()}
    corpus = load_corpus(write_corpus(*expected))
    assert (get_splits(corpus), corpus.labels) == (expected, ("go", "up"))


def test_class_named_train_is_not_a_split(write_corpus):
    assert load_corpus(write_corpus("train/a.wav", "bus/a.wav")).labels == ("bus", "train")


@pytest.mark.parametrize(
    "paths", [("train/a.wav", "test/a.wav"), ("train/up/a.wav", "new/up/a.wav")]
)
def test_ambiguous_split_directories_are_rejected(write_corpus, paths):
    with pytest.raises(EarmarkError, match="splits or classes"):
        load_corpus(write_corpus(*paths))


def test_unrelated_directory_beside_splits_is_skipped(write_corpus):
    corpus = load_corpus(write_corpus("train/up/a.wav", "test/up/a.wav", "docs/demo/a.wav"))
    assert corpus.labels == ("up",)
    assert list(map(str, corpus.skipped)) == [
        "docs/demo/a.wav: not in a train, validation or test folder"
    ]


@pytest.mark.parametrize(
    "entry", ["up/b_nohash_0.wav", "./up/b_nohash_0.wav\r", "up\\b_nohash_0.flac"]
)
def test_split_lists_accept_path_variants(write_corpus, entry):
    root = write_corpus("up/a_nohash_0.wav", "up/b_nohash_0.wav", "go/c_nohash_0.wav")
    (root / "testing_list.txt").write_text(f"\ufeff{entry}\n\nup/gone.wav\n", "utf-8")
    corpus = load_corpus(root)
    assert [corpus.clips[index].path for index in corpus.get_split_indices("test")] == [
        "up/b_nohash_0.wav"
    ]
    assert "1 of the 2 entries of testing_list.txt match no file" in corpus.notes[0]


def test_overlapping_split_lists_are_rejected(write_corpus):
    root = write_corpus("up/a.wav", "go/a.wav")
    for name in "testing_list.txt", "validation_list.txt":
        (root / name).write_text("up/a.wav")
    with pytest.raises(EarmarkError, match=r"up/a\.wav is in both"):
        load_corpus(root)


def test_speech_commands_without_lists_uses_official_split(write_corpus):
    expected = {"a69b9b3e": "validation", "bb05582b": "test", "0a7c2a8d": "train"}
    assert {speaker: compute_official_split(speaker) for speaker in expected} == expected
    corpus = load_corpus(write_corpus(*(f"up/{speaker}_nohash_0.wav" for speaker in expected)))
    assert {clip.speaker: clip.split for clip in corpus.clips} == expected
    assert any("rule split the speakers" in note for note in corpus.split_notes)


def test_classes_option_selects_and_orders_labels(words):
    corpus = load_corpus(words, DataSpec(classes="yes, no"))
    assert (corpus.labels, len(corpus)) == (("yes", "no"), 80)
    assert sum(item.kind is SkipKind.CLASS_NOT_CHOSEN for item in corpus.skipped) == 80
    with pytest.raises(EarmarkError, match=r"'up'.*left, no, stop, yes.*Also missing: down"):
        load_corpus(words, DataSpec(classes="SCD-10"))
    assert len(DataSpec(classes="scd30").classes) == 30


def test_wake_word_option_merges_other_labels(words):
    assert earmark.inspect(words, wake_word="stop").classes == {"(other)": 120, "stop": 40}


def test_librispeech_is_segmented_and_split_by_chapter(write_corpus):
    chapters = [(84, 1), (84, 2), (174, 3), (174, 4), (251, 5)]
    root = write_corpus(
        *(f"dev/{s}/{c}/{s}-{c}-000{n}.flac" for s, c in chapters for n in (0, 1)), seconds=2.5
    )
    corpus = load_corpus(root)
    assert (corpus.layout, corpus.task, len(corpus)) == ("LibriSpeech", "speaker", 20)
    assert set(corpus.durations_s) == {1}
    assert len({(clip.recording, clip.split) for clip in corpus.clips}) == len(chapters)
    assert {corpus.clips[index].label for index in corpus.get_split_indices("test")} == {
        "84",
        "174",
    }
    assert "1 speakers have only one recording" in corpus.notes[-1]

    paper_corpus = load_corpus(root, DataSpec(split="utterance", pieces=1, top_classes=2))
    assert (len(paper_corpus), paper_corpus.labels) == (8, ("174", "84"))


def test_vctk_keeps_one_microphone(write_corpus):
    names = ["p225/p225_001_mic1", "p225/p225_001_mic2", "p315/p315_001_mic1", "s5/s5_002_mic2"]
    inventory = earmark.inspect(
        write_corpus(*(f"wav48_silence_trimmed/{name}.flac" for name in names))
    )
    assert (inventory.layout, inventory.classes) == ("VCTK", {"p225": 1, "p315": 1, "s5": 1})


def test_voxceleb_uses_identification_split(write_corpus):
    expected = {
        "id10001/_YimahVgI1A/00001.wav": 1,
        "id10001/b/00001.wav": 3,
        "id10002/c/00002.wav": 1,
    }
    root = write_corpus(*(f"wav/{path}" for path in expected))
    (root / "iden_split.txt").write_text("".join(f"{n} {path}\r\n" for path, n in expected.items()))
    assert list(get_splits(load_corpus(root)).values()) == ["train", "test", "train"]


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_symlink_to_root_is_not_followed(write_corpus):
    root = write_corpus("up/a.wav", "go/a.wav")
    (root / "up/loop").symlink_to(root)
    assert len(load_corpus(root)) == 2


def test_missing_and_empty_directories_are_rejected(tmp_path):
    with pytest.raises(EarmarkError, match=r"no directory or manifest at .*absent"):
        load_corpus(tmp_path / "absent")
    with pytest.raises(EarmarkError, match="no usable clips"):
        load_corpus(tmp_path)


def test_digest_is_independent_of_root(words, tmp_path):
    assert load_corpus(shutil.copytree(words, tmp_path / "x")).digest == load_corpus(words).digest


@pytest.mark.slow
def test_real_speech_commands_has_its_official_split(real_speech):
    inventory = earmark.inspect(real_speech("commands"))
    assert inventory.splits == {"train": 13_223, "validation": 1811, "test": 2433}
    assert inventory.speakers == 1889


def test_iden_split_is_found_in_any_case_under_wrapper_directory(write_corpus):
    root = write_corpus(*(f"vox/wav/id10001/{video}/00001.wav" for video in "abc"))
    lines = [f"{n} id10001/{video}/00001.wav\n" for n, video in zip("331", "abc", strict=True)]
    (root / "vox/Iden_Split.TXT").write_text("".join(lines))
    assert list(get_splits(load_corpus(root)).values()) == ["test", "test", "train"]


def test_flat_directory_error_names_its_manifest(write_corpus):
    (write_corpus("a.wav", "b.wav") / "labels.csv").touch()
    with pytest.raises(EarmarkError, match=r"labels\.csv lists its clips, give that file"):
        load_corpus(write_corpus())


def test_same_samples_in_another_format_are_duplicates(write_corpus):
    root = write_corpus("train/up/a.wav", "test/up/b.wav", "train/go/a.wav")
    assert not load_corpus(root).notes
    soundfile.write(
        root / "test/up/c.flac", *soundfile.read(root / "train/up/a.wav", dtype="int16")
    )
    assert "such as test/up/c.flac and train/up/a.wav" in load_corpus(root).notes[0]
