"""Each side file and directory of a corpus is used, named as unused, or refused."""

import json

import pytest

from earmark.corpora import DataSpec, SkipKind, load_corpus
from earmark.errors import EarmarkError

CLASSES = ("no/a.wav", "no/b.wav", "yes/c.wav", "yes/d.wav")
METADATA = "file_name,label\nno/a.wav,no\nyes/c.wav,yes"
REGIONS = [{"audio": "upload/a.wav", "label": [{"start": 0, "end": 1, "labels": ["yes"]}]}]


@pytest.fixture
def write_corpus(tmp_path, write_tone):
    def write(audio_paths, side_files=None):
        for index, path in enumerate(audio_paths):
            write_tone(tmp_path / path, hz=200 + index)
        for path, text in (side_files or {}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text, "utf-8")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("audio_paths", "side_files", "message"),
    [
        (["a.wav"], {"a.txt": "0.000000\t1.000000\tyes\n"}, "a.txt is a label track.*Audacity"),
        (CLASSES, {"no/a.TextGrid": ""}, "Praat TextGrid"),
        (["training/a.wav", "testing/b.wav"], {"info.labels": "{}"}, "Edge Impulse"),
        ([], {"data/train-00000.parquet": "PAR1"}, "is Parquet.*out as files"),
        (CLASSES, {"metadata.parquet": "PAR1"}, "Save it as metadata.csv"),
        (CLASSES, {"labels.xlsx": ""}, "labels.xlsx looks like a table of labels"),
        (CLASSES, {"t.csv": "path,label\nno/a.wav,x\nno/b.wav,y"}, "t.csv lists the clips"),
        (CLASSES, {"t.csv": "path,label,start\nno/a.wav,no,0.1"}, "t.csv lists the clips"),
        (CLASSES, {"labels.txt": "no/a.wav calm"}, "labels.txt lists the clips"),
        (["upload/a.wav"], {"export.json": json.dumps(REGIONS)}, "export.json lists the clips"),
        (CLASSES, {"test.txt": "no/a.wav"}, "test.txt looks like a split"),
        (CLASSES, {"t.csv": "path,label,split\nno/a.wav,no,test"}, "t.csv looks like a split"),
        (["train/no/a.wav", "test/no/a.wav", "holdout/no/a.wav"], {}, "directory holdout"),
        (["train/no/a.wav", "test/no/a.wav", "no/a.wav"], {}, "directory no looks like"),
        (["train_set/no/a.wav", "test_set/no/a.wav"], {}, "splits or classes"),
        (["no/test/a.wav", "no/b.wav", "yes/c.wav"], {}, "<label>/test/"),
        ([*CLASSES, "holdout/no/e.wav", "holdout/yes/f.wav"], {}, "directory holdout contains"),
        (CLASSES, {"yes/metadata.csv": "file_name,speaker_id\nc.wav,s"}, "covers no/a.wav"),
        (CLASSES, {"t.csv": "path,split\nno/a.wav,test"}, "t.csv looks like a split"),
        (CLASSES, {"t.csv": "path,start,end\nno/a.wav,0,0.1"}, "t.csv lists the clips"),
        (CLASSES, {"t.csv": "path,start_sample\nno/a.wav,80"}, "t.csv lists the clips"),
        (CLASSES, {"t.csv": "filename,class\na.wav,x\nb.wav,y"}, "t.csv lists the clips"),
        (CLASSES, {"t.csv": "filename,class\na.wav,yes\nc.wav,no"}, "t.csv lists the clips"),
        (CLASSES, {"metadata.csv": METADATA, "test.txt": "no/a.wav"}, "test.txt looks like"),
        (["Actor_01/03-01.wav", "Actor_02/03-02.wav"], {}, "look like speakers"),
    ],
)
def test_unread_labels_times_and_splits_are_refused(write_corpus, audio_paths, side_files, message):
    with pytest.raises(EarmarkError, match=message):
        load_corpus(write_corpus(audio_paths, side_files))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("export.json", json.dumps(REGIONS, indent=1), "Label Studio"),
        ("export.csv", 'audio,label\na.wav,"[{""start"": 0}]"', "Label Studio"),
        ("keyed.json", json.dumps({"u": {"wav": "a.wav"}}, indent=1), "SpeechBrain"),
        ("keyed.json", json.dumps({"u": {"wav": "a.wav"}}), "SpeechBrain"),
        ("take.txt", "0.5\t1.5\tyes", "Audacity"),
        ("train.parquet", "PAR1", "Parquet"),
    ],
)
def test_file_of_an_unread_format_is_refused_by_name(write_corpus, name, text, message):
    with pytest.raises(EarmarkError, match=message):
        load_corpus(write_corpus([], {name: text}) / name)


def test_only_unused_side_files_are_listed_as_skipped(write_corpus):
    unused = {"labels.txt": "no\nyes", "no/a.txt": "no", "t.csv": "path,label\nno/a.wav,0"}
    root = write_corpus(CLASSES, {**unused, "testing_list.txt": "no/a.wav", "README.txt": "a.wav"})
    expected = dict.fromkeys(unused, SkipKind.UNUSED_SIDE_FILE) | {"README.txt": SkipKind.NOT_AUDIO}
    assert {item.path: item.kind for item in load_corpus(root).skipped} == expected


@pytest.mark.parametrize(
    "side_files",
    [
        {"data.csv": "filename,label\na.wav,no\nc.wav,yes"},
        {"speaker_metadata.csv": "path,age\nno/a.wav,30"},
        {"_background_noise_/metadata.csv": "file_name,category\nn.wav,rain"},
        {
            "no/metadata.csv": "file_name,speaker_id\na.wav,ann",
            "yes/metadata.csv": "file_name,speaker_id\nc.wav,bo",
        },
    ],
)
def test_class_directories_are_read_beside_compatible_tables(write_corpus, side_files):
    corpus = load_corpus(write_corpus([*CLASSES, "_background_noise_/n.wav"], side_files))
    assert (corpus.labels, len(corpus)) == (("no", "yes"), 4)


def test_split_lists_apply_to_audiofolder_metadata(write_corpus):
    root = write_corpus(CLASSES, {"metadata.csv": METADATA, "testing_list.txt": "yes/c.wav"})
    assert [clip.split for clip in load_corpus(root).clips] == ["train", "test"]
    (root / "metadata.csv").write_text("file_name,label,split\nyes/c.wav,yes,train")
    with pytest.raises(EarmarkError, match="split lists disagree"):
        load_corpus(root)


def test_explicit_options_override_deferred_refusals(write_corpus):
    root = write_corpus(["Actor_01/a.wav", "Actor_02/b.wav"], {"test.txt": "a.wav"})
    assert len(load_corpus(root, DataSpec(task="speaker", split="utterance"))) == 2


@pytest.mark.parametrize(
    "expected",
    [
        {"no/a.wav": "train", "test/no/a.wav": "test", "yes/a.wav": "train"},
        {"no/x/a.wav": "train", "test/no/a.wav": "test", "up/a.wav": "train", "yes/a.wav": "train"},
        {"no/test/a.wav": "test", "no/train/a.wav": "train", "yes/train/a.wav": "train"},
    ],
)
def test_splits_beside_or_inside_classes_are_read(write_corpus, expected):
    corpus = load_corpus(write_corpus(expected))
    assert {clip.path: clip.split for clip in corpus.clips} == expected
    assert {"no", "yes"} <= set(corpus.labels) <= {"no", "up", "yes"}


def test_audiofolder_metadata_is_found_below_data(write_corpus):
    metadata = {f"data/{s}/metadata.csv": "file_name,label\na.wav,yes" for s in ("test", "train")}
    corpus = load_corpus(write_corpus(["data/test/a.wav", "data/train/a.wav"], metadata))
    assert [(clip.label, clip.split) for clip in corpus.clips] == [
        ("yes", "test"),
        ("yes", "train"),
    ]


def test_unread_kaldi_test_directory_is_refused(write_corpus):
    files = {}
    for directory, name in ("train", "a"), ("test_clean", "b"):
        files |= {
            f"data/{directory}/wav.scp": f"u wav/{name}.wav",
            f"data/{directory}/text": "u no",
        }
    with pytest.raises(EarmarkError, match="test_clean looks like a split"):
        load_corpus(write_corpus(["wav/a.wav", "wav/b.wav"], files))


def test_classes_named_as_splits_are_read_if_lists_give_the_split(write_corpus):
    root = write_corpus(["train/a.wav", "test/a.wav"], {"testing_list.txt": "test/a.wav"})
    assert load_corpus(root).labels == ("test", "train")


def test_nfc_split_list_matches_nfd_names(write_corpus):
    root = write_corpus(["e\u0301/a.wav", "e\u0301/b.wav"], {"testing_list.txt": "\xe9/b.wav"})
    assert [clip.split for clip in load_corpus(root).clips] == ["train", "test"]


def test_single_class_corpus_has_a_note(write_corpus):
    (note,) = load_corpus(write_corpus(["recordings/0_ann_0.wav"])).reading_notes
    assert "only one class, the directory recordings" in note


def test_speakers_on_both_sides_of_a_given_split_are_counted(write_corpus):
    paths = ["no/a_nohash_0.wav", "yes/a_nohash_0.wav", "yes/b_nohash_0.wav"]
    corpus = load_corpus(write_corpus(paths, {"testing_list.txt": "\n".join(paths[1:])}))
    assert corpus.split_notes[0].startswith("1 of the 2 test speakers also speak")


def test_truncated_wav_file_is_read_and_named(write_corpus):
    path = write_corpus(CLASSES) / "no/a.wav"
    path.write_bytes(path.read_bytes()[:-4000])
    corpus = load_corpus(path.parents[1])
    assert len(corpus.read_audio(0).samples) == 2000
    (note,) = corpus.reading_notes
    assert (note.split()[0], note.split()[-1]) == ("Truncated", "no/a.wav.")
