"""Each column of a manifest is used, named as unused, or refused."""

import gzip
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark.corpora import Clip, DataSpec, SkipKind, load_corpus
from earmark.corpora.reading import read_listing
from earmark.errors import EarmarkError


@pytest.fixture
def write_manifest(tmp_path, write_tone):
    for index, name in enumerate("abcd"):
        write_tone(tmp_path / f"{name}.wav", hz=300 + index, seconds=2)

    def write(*rows, name="m.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        path.write_text("\n".join(lines), "utf-8")
        return path

    return write


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("onset,offset", "0.5,1.5"),
        ("start_time,end_time", "0.5,1.5"),
        ("startTime,endTime", "0.5,1.5"),
        ("Start (s),Stop (s)", "0.5,1.5"),
        ("begin,end", "0.5,1.5"),
        ("clipStart,clipEnd", "0.5,1.5"),
        ("start_ms,end_ms", "500,1500"),
        ("offset_ms,duration", "500,1"),
        ("start,start_ms,end", "0.5,500,1.5"),
    ],
)
def test_time_columns_give_the_span(write_manifest, columns, values):
    corpus = load_corpus(write_manifest(f"path,label,{columns}", f"a.wav,yes,{values}"))
    assert corpus.clips[0].id == "a.wav#t=0.500,1.500"
    assert corpus.reading_notes == ()


@pytest.mark.parametrize(
    ("columns", "values", "message"),
    [
        ("start_sample", "8000", "start_sample looks like a time"),
        ("tmin,tmax", "0.5,1", "tmin looks like a time"),
        ("from,to", "0:01,0:02", "from looks like a time"),
        ("start,offset", "0.5,1.5", "start and offset both give the clip's start"),
        ("start,end", "0,1500", "columns start, end: 1 of 1 spans.*milliseconds"),
        ("start,stop", "8000,24000", "columns start, stop.*samples"),
        ("start", "0:01", "start is '0:01'"),
        ("fold", "1", "fold looks like a split"),
        ("is_test", "true", "is_test looks like a split"),
        ("subset", "holdout", "subset looks like a split"),
        ("set,subset", "train,test", "set and subset disagree"),
        ("start,length", "1,0.5", "length looks like a time"),
        ("offset,duration_samples", "1,4000", "duration_samples looks like a time"),
        ("startOffset,endOffset", "1,1.5", "startoffset looks like a time"),
        ("wordStart,wordEnd", "1,1.5", "wordstart looks like a time"),
        ("time", "1.5", "time looks like a time"),
        ("segments", '"[[0, 1]]"', "segments holds regions"),
        ("channel_index", "left", "the channel is 'left'"),
    ],
)
def test_ambiguous_column_is_refused_by_name(write_manifest, columns, values, message):
    with pytest.raises(EarmarkError, match=message):
        load_corpus(write_manifest(f"path,label,{columns}", f"a.wav,yes,{values}"))


def test_explicit_split_rule_overrides_an_unread_fold(write_manifest):
    path = write_manifest("path,label,fold", "a.wav,yes,1")
    assert "unused columns: fold." in load_corpus(path, DataSpec(split="utterance")).notes[0]


def test_unused_columns_are_named(write_manifest):
    path = write_manifest("path,label,timestamp,gender,,duration", "a.wav,x,1767225600,f,7,9")
    expected = "m.csv has unused columns: timestamp, gender, column_5, duration."
    assert load_corpus(path).reading_notes == (expected,)


@pytest.mark.parametrize("column", ["subset", "category", "usage"])
def test_column_of_split_names_is_the_split(write_manifest, column):
    path = write_manifest(f"path,{column},label", "a.wav,Testing,x", "b.wav,training,x", "c.wav,,x")
    corpus = load_corpus(path)
    assert [clip.split for clip in corpus.clips] == ["test", "train", "train"]
    assert corpus.notes == (
        f"m.csv: the column {column} is read as the split.",
        "Clips without a split are used for training: 1.",
    )


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("note", ["test", ""], [None, None]),
        ("noise", ["train", "car"], [None, None]),
        ("use", ["train", "test"], ["train", "test"]),
        ("split,original_split", ["train,train", "test,train"], ["train", "test"]),
        ("noise,split", [",train", "train,test"], ["train", "test"]),
    ],
)
def test_split_column_is_selected_by_name_or_full_content(write_manifest, columns, cells, expected):
    path = write_manifest(f"path,label,{columns}", f"a.wav,x,{cells[0]}", f"b.wav,x,{cells[1]}")
    listing = read_listing(path)
    assert ([clip.split for clip in listing.clips], listing.split_error) == (expected, None)


@pytest.mark.parametrize(("column", "value"), [("stage", "holdout"), ("use", "PublicTest")])
def test_split_column_with_unknown_value_is_refused(write_manifest, column, value):
    path = write_manifest(f"path,label,{column}", "a.wav,x,train", f"b.wav,x,{value}")
    with pytest.raises(EarmarkError, match=f"{column} looks like a split"):
        load_corpus(path)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("emotion", ["sad", "calm", "sad", "calm"]),
        ("position", "0120"),
        ("time", ["14:30:00", "00:10:00", "09:15:00", "14:31:00"]),
        ("go,stop", ["0,1", "0,1", "1,0", "1,0"]),
        ("start", "0011"),
    ],
)
def test_attribute_and_one_hot_columns_are_unused(write_manifest, columns, cells):
    paths, labels = [f"{name}.wav" for name in "abcd"], ["stop", "stop", "start", "start"]
    rows = map(",".join, zip(paths, labels, cells, strict=True))
    corpus = load_corpus(write_manifest(f"path,label,{columns}", *rows))
    assert [clip.id for clip in corpus.clips] == paths
    assert corpus.reading_notes == (f"m.csv has unused columns: {columns.replace(',', ', ')}.",)


def test_nested_json_objects_are_flattened(write_manifest):
    row = {"file": "a.wav", "label": "x", "audio": {"sampling_rate": 8000, "channels": 1}}
    row |= {"segment": {"start": 1, "end": 1.5}, "meta": {"split": "test"}, "speaker": {"snr": 3}}
    listing = read_listing(write_manifest(row, name="m.jsonl"))
    assert listing.clips == [Clip("a.wav", "x", None, None, "test", 1, 1.5)]
    assert "audio.sampling_rate, audio.channels, speaker.snr." in listing.notes[-1]


def test_target_column_beside_speakers_is_named_as_the_label(write_manifest):
    corpus = load_corpus(write_manifest("path,speaker,target", "a.wav,ann,1"))
    assert corpus.reading_notes == ("m.csv: the column target is read as the label.",)


def test_distinct_one_word_transcripts_are_keywords(write_manifest):
    rows = [f"a.wav,word{index},{index / 100}" for index in range(30)]
    assert len(load_corpus(write_manifest("path,text,start", *rows)).labels) == 30


def test_few_spans_past_the_end_are_named(write_manifest):
    rows = "a.wav,x,0,1", "b.wav,x,0,1", "c.wav,x,1,2.5", "d.wav,x,0,1500"
    corpus = load_corpus(write_manifest("path,label,start,end", *rows))
    assert corpus.durations_s.tolist() == [1, 1, 1]
    assert "1, such as c.wav#t=1.000,2.500" in corpus.reading_notes[0]
    assert [item.path for item in corpus.unusable] == ["d.wav#t=0.000,1500.000"]


def test_json_nan_is_refused_as_a_time_and_missing_as_a_label(write_manifest):
    row = {"path": "a.wav", "label": "yes"}
    with pytest.raises(EarmarkError, match="line 1: start is 'NaN'"):
        load_corpus(write_manifest({**row, "start": float("nan")}, name="m.jsonl"))
    path = write_manifest(row, {"path": "b.wav", "label": float("nan")}, name="m.jsonl")
    assert [item.kind for item in load_corpus(path).skipped] == [SkipKind.UNLABELLED]


@pytest.mark.parametrize(
    ("second_labels", "is_refused"),
    [("0011", False), ("0000", False), ("yynn", True), ("nyyy", True)],
)
def test_second_label_column_is_refused_if_it_disagrees(write_manifest, second_labels, is_refused):
    rows = map(",".join, zip([f"{n}.wav" for n in "abcd"], "nnyy", second_labels, strict=True))
    path = write_manifest("path,label,true_label", *rows)
    if is_refused:
        with pytest.raises(EarmarkError, match="label and true_label both look like labels"):
            load_corpus(path)
    else:
        assert load_corpus(path).reading_notes == ("m.csv has unused columns: true_label.",)


def test_label_like_column_precedes_the_speakers(write_manifest):
    corpus = load_corpus(write_manifest("path,spk_id,emotion", "a.wav,ann,calm"))
    assert (corpus.task, corpus.labels, corpus.clips[0].speaker) == ("keyword", ("calm",), "ann")


def test_spreadsheet_error_value_is_named(write_manifest):
    corpus = load_corpus(write_manifest("path,label", "a.wav,#N/A", "b.wav,NA", "c.wav,None"))
    (note,) = corpus.reading_notes
    assert "'#N/A' looks like a missing value" in note


def test_nemo_manifests_follow_nemo(write_manifest, tmp_path_factory, monkeypatch):
    rows = [
        {"audio_filename": f"{name}.wav", "target": name, "duration": duration_s}
        for name, duration_s in (("a", 0.5), ("b", 1.99), ("c", 10))
    ]
    path = write_manifest(*rows, name="m.json")
    monkeypatch.chdir(path.parent)
    corpus = load_corpus(path.rename(tmp_path_factory.mktemp("manifests") / "m.json"))
    assert (corpus.labels, corpus.durations_s.tolist()) == (("a", "b", "c"), [0.5, 2, 2])
    assert [clip.end_s for clip in corpus.clips] == [0.5, None, None]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("m.txt", ["File name\tLabel", "a.wav\t0", "b.wav\t-1"]),
        ("data.list", [{"key": "u", "wav": "a.wav", "txt": 0}, {"wav": "b.wav", "txt": -1}]),
        ("metadata.csv", ["audio_file_name,label", "a.wav,0", "b.wav,-1"]),
    ],
)
def test_other_suffixes_and_column_names_are_read(write_manifest, name, rows):
    assert load_corpus(write_manifest(*rows, name=name)).labels == ("-1", "0")


def test_common_voice_tables_have_no_quoting_and_clips_in_a_subdirectory(
    write_manifest, write_tone
):
    rows = "client_id\tpath\tsentence\tup_votes", 'c\tx.wav\t"Not today\t2'
    path = write_manifest(*rows, name="cv/validated.tsv")
    write_tone(path.parent / "clips/x.wav")
    assert read_listing(path).clips == [Clip("clips/x.wav", '"Not today', "c")]
    with pytest.raises(EarmarkError, match=r"Common Voice.*validated\.tsv"):
        read_listing(path.parent)


def test_quote_left_open_in_the_last_row_is_refused(write_manifest):
    with pytest.raises(EarmarkError, match=r"line 3.*quote left open"):
        load_corpus(write_manifest("path,label,age", "a.wav,no,1", 'b.wav,"yes,2'))


def test_nul_character_in_json_is_refused(write_manifest):
    with pytest.raises(EarmarkError, match="line 1, holds a NUL"):
        load_corpus(write_manifest({"path": "a.wav", "label": "yes\0"}, name="m.jsonl"))


def test_missing_absolute_path_is_reported_as_relative(write_manifest, tmp_path):
    path = write_manifest(
        "path,label", "a.wav,no", f"{tmp_path / 'gone/x.wav'},yes", f"{tmp_path / 'b.wav'},"
    )
    unlabelled, missing = load_corpus(path).unusable
    assert unlabelled.path == "b.wav"
    assert str(missing) == "gone/x.wav: m.csv, line 3: there is no file gone/x.wav"


@given(st.tuples(*[st.sampled_from(["NFC", "NFD"])] * 4))
def test_paths_match_in_any_unicode_form(tmp_path_factory, forms):
    directory, name, *written = (unicodedata.normalize(form, "é") for form in forms)
    root = tmp_path_factory.mktemp("unicode")
    (root / directory).mkdir()
    (root / directory / f"{name}.wav").touch()
    (root / "m.csv").write_text(f"path,label\n{'/'.join(written)}.wav,x", "utf-8")
    (clip,) = read_listing(root / "m.csv").clips
    assert (root / clip.path).is_file()


@pytest.mark.parametrize(
    ("column", "text"), [("text", "这是第{}个句子"), ("label", "this is sentence {}")]
)
def test_transcribed_corpus_is_refused_before_decoding(
    write_manifest, tmp_path, monkeypatch, column, text
):
    monkeypatch.setattr("earmark.corpora.loading.open_store", None)
    rows = [f"a.wav,{text.format(index)},{index / 100}" for index in range(20)]
    path = write_manifest(f"path,{column},start", *rows)
    with pytest.raises(EarmarkError, match="transcribed corpus: its 20 clips have 20"):
        earmark.inspect(path)
    with pytest.raises(EarmarkError, match="transcribed corpus"):
        earmark.audit(path, out=tmp_path / "out", whisper=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n" + b"a,b\n" * 2**22, "limit of .* bytes"),
        (b"path,label\n" + b"a,b\n" * 2**18, "limit of 65,536 lines"),
        (b"path,label" + b"," * 2**20, "limit of 4,096 columns"),
    ],
    ids=["bytes", "lines", "columns"],
)
def test_small_gzipped_table_cannot_expand_without_bound(tmp_path, content, message):
    (tmp_path / "m.csv.gz").write_bytes(gzip.compress(content))
    with pytest.raises(EarmarkError, match=message):
        read_listing(tmp_path / "m.csv.gz")


def test_clip_repr_keeps_the_text_that_stored_digests_hashed():
    assert repr(Clip("a.wav", "yes", split="test")) == (
        "Clip(path='a.wav', label='yes', speaker=None, recording=None, split='test', "
        "start_s=0.0, end_s=None)"
    )
    assert repr(Clip("a.wav", "yes", channel=0)).endswith("end_s=None, channel=0)")
