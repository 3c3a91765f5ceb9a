import gzip
import json

import pytest

from earmark.corpora import Clip, DataSpec, load_corpus
from earmark.corpora.reading import read_listing
from earmark.errors import EarmarkError

SCP = "a audio/a.wav\nb\t./audio/b c.wav\n"


@pytest.fixture
def write_files(tmp_path, write_tone):
    for index, name in enumerate(("a", "b c")):
        write_tone(tmp_path / "audio" / f"{name}.wav", hz=300 + index, seconds=2)

    def write(files, subdirectory="data/train"):
        (tmp_path / subdirectory).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
            pack = gzip.compress if name.endswith(".gz") else bytes
            (tmp_path / subdirectory / name).write_bytes(pack(text.encode()))
        return tmp_path / subdirectory

    return write


def test_kaldi_paths_are_relative_to_recipe_directory(write_files):
    data = write_files({"wav.scp": SCP, "text": "a zoom in\nb 007\n", "utt2spk": "a ann\nb bo\n"})
    for path_argument in data, data / "wav.scp":
        assert read_listing(path_argument).clips == [
            Clip("../../audio/a.wav", "zoom in", "ann"),
            Clip("../../audio/b c.wav", "007", "bo"),
        ]


def test_kaldi_segments_give_spans_or_are_unusable(write_files):
    segments = "u\ta\t0.25\t0.75\nv a 1 -1\nw gone 0 1\nx b 5 6\n"
    data = write_files(
        {"wav.scp": SCP, "segments": segments, "utt2label": "u no\nv on\nw no\nx no\ny no"}
    )
    corpus = load_corpus(data)
    assert corpus.durations_s.tolist() == [0.5, 1]
    assert [item.reason for item in corpus.unusable] == [
        "its span lies far past the file's end; times are read as seconds",
        "wav.scp names no file for gone",
        "segments has no line for y",
    ]


@pytest.mark.parametrize("text", ["", "a the cat sat down\nb and then it slept"])
def test_kaldi_speakers_are_labels_if_transcripts_are_sentences(write_files, text):
    data = write_files({"wav.scp": SCP, "text": text, "utt2spk": "a ann\nb bo"})
    corpus = load_corpus(data)
    assert (corpus.task, corpus.labels) == ("speaker", ("ann", "bo"))
    assert "so the speakers are the labels" in corpus.notes[0]
    if text:
        assert "the cat sat down" in load_corpus(data, DataSpec(task="keyword")).labels


def test_kaldi_identity_utt2spk_gives_no_speakers(write_files):
    data = write_files({"wav.scp": SCP, "text": "a no\nb on", "utt2spk": "a a\nb b"})
    assert [clip.speaker for clip in read_listing(data).clips] == [None, None]


def test_unlabeled_wav_scp_does_not_override_class_directories(write_files):
    assert read_listing(write_files({"wav.scp": SCP}, "")).layout == "a folder for each class"


@pytest.mark.parametrize(
    ("files", "labels", "note"),
    [
        ({"wav.scp": "a no/a.wav", "text": "a NO"}, ["no", "on"], "To read the Kaldi files"),
        ({"wav.scp": "a moved/a.wav", "text": "a no"}, ["no", "on"], "To read the Kaldi files"),
        ({"wav.scp": "a sox no/a.wav - |", "text": "a no"}, ["no", "on"], "never runs one"),
        ({"cuts.json": '{\n"a": 1\n}'}, ["no", "on"], "cuts.json, line 1"),
        ({"wav.scp": "a no/a.wav", "text": "a stop"}, ["stop"], ""),
        ({"wav.scp": "a no/a.wav", "text": "u no", "segments": "u a 0 0.5"}, ["no"], ""),
    ],
)
def test_recipe_overrides_class_directories_only_if_it_differs(
    tmp_path, write_tone, files, labels, note
):
    for label in "no", "on":
        write_tone(tmp_path / label / "a.wav")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    listing = read_listing(tmp_path)
    assert [clip.label for clip in listing.clips] == labels
    assert [note in actual_note for actual_note in listing.notes] == [True] * bool(note)


def test_kaldi_directory_without_split_name_is_reported(write_files):
    data = write_files({"wav.scp": "b audio/b c.wav", "text": "b on"}, "data/test_clean").parent
    with pytest.raises(EarmarkError, match=r"test_clean.wav\.scp lists its clips"):
        read_listing(data)
    write_files({"wav.scp": "a audio/a.wav", "text": "a no"})
    assert [note.partition(",")[0] for note in read_listing(data).notes] == ["test_clean: not read"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav.scp": "a sox a.flac -t wav - | \r\n"}, "line 1, is a command.*never runs"),
        ({"wav.scp": "a raw.ark:17"}, "Kaldi archive"),
        ({"wav.scp": SCP}, "needs one of utt2label, text, utt2spk"),
        ({"wav.scp": SCP, "text": "a no\na on"}, "text, line 2, gives a another value"),
        ({"wav.scp": SCP, "text": "u no", "segments": "u a 1"}, "<start> <end>"),
        ({"wav.scp": SCP, "text": "u no", "segments": "u a x 1"}, "segments, line 1: start is 'x'"),
    ],
)
def test_invalid_kaldi_directory_is_rejected(write_files, files, message):
    with pytest.raises(EarmarkError, match=message):
        read_listing(write_files(files))


def test_clip_in_two_kaldi_splits_is_rejected(write_files):
    for split in "train", "test":
        data = write_files({"wav.scp": SCP, "text": "a no\nb on"}, f"data/{split}")
    with pytest.raises(EarmarkError, match=r"train/wav\.scp, line 1.*split than test/wav\.scp"):
        read_listing(data.parent)


def make_recording(kind="file", **fields):
    sources = [
        {"type": kind, "channels": [channel], "source": f"audio/{name}.wav"}
        for channel, name in enumerate(("a", "b c"))
    ]
    return {"id": "r", "sources": sources, "duration": 2.0, **fields}


def make_supervision(start=0, duration=2, **fields):
    return {"id": "s", "recording_id": "r", "start": start, "duration": duration, **fields}


def make_cut(*supervisions, **fields):
    return {"id": "c", "supervisions": supervisions, "recording": make_recording(), **fields}


def test_lhotse_supervisions_are_offset_and_clamped_to_cut(write_files):
    first, second = (
        make_supervision(-0.25, 0.5, text="no"),
        make_supervision(0.5, 9, channel=1, custom={"label": 7}),
    )
    data = write_files({"cuts.jsonl.gz": [make_cut(first, second, start=0.5, duration=1)]}, "")
    assert read_listing(data).clips == [
        Clip("audio/a.wav", "no", None, "r", None, 0.5, 0.75),
        Clip("audio/b c.wav", "7", None, "r", None, 1, 1.5),
    ]


@pytest.mark.parametrize("path_argument", ["", "recordings.jsonl", "supervisions.jsonl"])
def test_lhotse_manifest_pair_is_found_from_either_file(write_files, path_argument):
    orphan = {**make_supervision(text="on"), "recording_id": "gone"}
    pair = {
        "recordings.jsonl": [make_recording()],
        "supervisions.jsonl": [make_supervision(text="no"), orphan],
    }
    listing = read_listing(write_files(pair, "manifests") / path_argument)
    assert listing.clips == [Clip("../audio/a.wav", "no", None, "r")]
    assert [*map(str, listing.unusable)] == [
        "supervisions.jsonl, line 2: there is no recording gone"
    ]


def test_lhotse_transformed_and_mixed_cuts_are_unusable(write_files):
    recordings = [make_recording(transforms=[{"name": name}]) for name in ("Resample", "Speed")]
    cuts = [
        *(make_cut(make_supervision(text="no"), recording=r) for r in recordings),
        {"id": "m", "tracks": []},
        make_cut(),
    ]
    listing = read_listing(write_files({"cuts.jsonl": cuts}))
    assert (len(listing.clips), [item.path[-1] for item in listing.unusable]) == (1, [*"234"])


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [make_cut(make_supervision(), recording=make_recording("command"))],
            "'command'. Earmark never runs",
        ),
        ([make_cut(make_supervision(), recording=make_recording("url"))], "'url'"),
        ([make_cut(make_supervision(start="soon"))], r"line 1, .*supervisions\.0\.start"),
        ([make_supervision()], "Put its recordings beside it"),
    ],
)
def test_invalid_lhotse_manifest_is_rejected(write_files, records, message):
    with pytest.raises(EarmarkError, match=message):
        read_listing(write_files({"m.jsonl": records}) / "m.jsonl")


def test_plain_manifest_with_lhotse_name_is_read_as_plain(write_files):
    rows = [{"id": 1, "recording_id": 2, "path": "audio/a.wav", "label": "no"}]
    path = write_files({"supervisions.jsonl": rows}, "") / "supervisions.jsonl"
    assert read_listing(path).layout == "manifest"
