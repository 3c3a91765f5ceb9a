import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earmark.corpora import DataSpec, load_corpus
from earmark.corpora.manifests import format_manifest
from earmark.corpora.tables import format_csv, read_table
from earmark.errors import EarmarkError


@pytest.fixture
def write_manifest(tmp_path, write_tone):
    for name in "a", "b":
        write_tone(tmp_path / "audio" / f"{name}.wav", seconds=1)

    def write(text, name="list.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "path,label,split\naudio/a.wav,007,train\naudio/b.wav,NA,test\n"),
        (
            "m.csv",
            "\ufeffMy clips;;\r\n;;\r\nPath;LABEL;Split\r\n"
            ".\\audio\\a.wav;007;Train\r\n;;\r\n./audio/b.wav; NA ;test",
        ),
        ("m.tsv", "File name\tClass\tsplit\naudio/a.wav\t007\ttrain\naudio/b.wav\tNA\ttest\n"),
        (
            "m.jsonl",
            '{"audio_filepath": "audio/a.wav", "label": "007", "duration": 0.99}\n\n'
            '{"audio_filepath": "audio/b.wav", "label": "NA", "split": "test"}\n',
        ),
    ],
)
def test_manifest_dialects_give_same_clips(write_manifest, name, text):
    corpus = load_corpus(write_manifest(text, name))
    assert [(clip.id, clip.label, clip.split) for clip in corpus.clips] == [
        ("audio/a.wav", "007", "train"),
        ("audio/b.wav", "NA", "test"),
    ]


def test_audiofolder_metadata_overrides_directory_names(write_manifest):
    corpus = load_corpus(
        write_manifest("file_name,label\naudio/a.wav,yes\n", "metadata.csv").parent
    )
    assert corpus.labels == ("yes",)
    assert "audio/b.wav: not in the metadata" in map(str, corpus.skipped)


def test_missing_file_is_reported_with_line_number(write_manifest):
    path = write_manifest("path,label\naudio/a.wav,yes\naudio/c.wav,no\n")
    (missing,) = load_corpus(path).unusable
    assert missing.reason == "list.csv, line 3: there is no file audio/c.wav"


def test_blank_cell_makes_row_unusable_and_keeps_task(write_manifest):
    keywords = load_corpus(
        write_manifest("path,speaker,label\naudio/a.wav,ann,yes\naudio/b.wav,bo\n")
    )
    assert (keywords.task, keywords.labels, len(keywords.unusable)) == ("keyword", ("yes",), 1)
    text = "path,speaker,label\naudio/a.wav,ann,yes\naudio/b.wav,,no\n"
    speakers = load_corpus(write_manifest(text), DataSpec(task="speaker"))
    assert (speakers.labels, len(speakers.unusable)) == (("ann",), 1)


def test_speakers_are_labels_without_label_column(write_manifest):
    corpus = load_corpus(write_manifest("path,speaker_id,mood\naudio/a.wav,ann,calm\n"))
    assert corpus.labels == ("ann",)
    assert corpus.reading_notes == (
        "list.csv has no label column, so its speakers are the labels.",
        "list.csv has unused columns: mood.",
    )


def test_rows_with_times_give_spans(write_manifest):
    text = "path,label,start,end\naudio/a.wav,x,0,0.25\naudio/a.wav,y,0.5,-1\naudio/a.wav,y,2,3\n"
    corpus = load_corpus(write_manifest(text))
    assert [audio.duration_s for audio in corpus.get_audio_sequence(range(len(corpus)))] == [
        0.25,
        0.5,
    ]
    assert len(corpus.unusable) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("audio/a.wav,yes\n", "no header row"),
        ("path,mood\naudio/a.wav,calm\n", "no column named label"),
        ("path,label\naudio/a.wav,yes\naudio/a.wav,no\n", "line 3.*than line 2"),
        ("path,label\naudio/a.wav,yes,please\n", "more cells"),
        ("path;label;start\naudio/a.wav;yes;1,250\n", "decimal point"),
        ('path,label\naudio/a.wav,"yes\naudio/b.wav,no\n', "line 2.*quote left open"),
        ("p\0a\0t\0h\0", "not UTF-8"),
        ("path,label,split\naudio/a.wav,yes,tset\n", "Unknown split 'tset'"),
    ],
)
def test_ambiguous_manifest_is_rejected(write_manifest, text, message):
    with pytest.raises(EarmarkError, match=message):
        load_corpus(write_manifest(text))


def test_format_manifest_round_trips_from_another_directory(words, tmp_path):
    corpus = load_corpus(words)
    (tmp_path / "m.csv").write_text(format_manifest(corpus.clips, words, tmp_path))
    reloaded = load_corpus(tmp_path / "m.csv")
    assert [clip[1:] for clip in reloaded.clips] == [clip[1:] for clip in corpus.clips]
    assert reloaded.store.digest == corpus.store.digest


@given(st.text("'=+-@1a,\";é", min_size=1, max_size=6))
def test_format_csv_escapes_formulas_and_round_trips(tmp_path_factory, label):
    text = format_csv(["path", "label"], [["a.wav", label]])
    assert list(csv.reader(text.splitlines()))[1][1][0] not in "=+-@"
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text(text, "utf-8")
    assert read_table(path, ["path"]) == [(2, {"path": "a.wav", "label": label})]


def test_format_csv_quotes_line_terminators():
    assert format_csv(["a\r=1+1", "b\n=1+1"], []) == '"a\r=1+1","b\n=1+1"\n'


def test_transcripts_are_labels_without_label_or_speaker_column(write_manifest):
    corpus = load_corpus(
        write_manifest('{"audio_filepath": "audio/a.wav", "text": "go"}', "m.json")
    )
    assert (corpus.labels, "transcripts are the labels" in corpus.notes[0]) == (("go",), True)


def test_repeated_header_row_is_ignored(write_manifest):
    corpus = load_corpus(write_manifest("path,label\naudio/a.wav,x\nPath,Label\naudio/b.wav,y\n"))
    assert (corpus.labels, corpus.unusable) == (("x", "y"), ())


@pytest.mark.parametrize(
    "labels",
    [
        ("Yes", "yes"),
        ("cafe\u0301", "caf\xe9"),
        ("a b", "a\xa0b"),
        ("1", "1.0"),
        ("go", "go\u200b"),
    ],
)
def test_similar_labels_stay_distinct_with_note(write_manifest, labels):
    corpus = load_corpus(
        write_manifest("path,label\naudio/a.wav,{}\naudio/b.wav,{}".format(*labels))
    )
    assert corpus.labels == labels
    assert f"{labels[0]!a} and {labels[1]!a} look alike" in corpus.reading_notes[-1]


def test_file_in_two_audiofolder_splits_is_rejected(write_manifest, tmp_path):
    for split in "train", "test":
        (tmp_path / split).mkdir()
        write_manifest("file_name,label\n../audio/a.wav,yes\n", f"{split}/Metadata.CSV")
    with pytest.raises(EarmarkError, match="another label or split than test/"):
        load_corpus(tmp_path)


@pytest.mark.parametrize(
    ("name", "hint"), [("c.tar.gz", "Unpack it"), ("m.xlsx", "Save it as CSV")]
)
def test_archive_and_workbook_are_rejected_with_hint(write_manifest, name, hint):
    with pytest.raises(EarmarkError, match=hint):
        load_corpus(write_manifest("", name))


def test_title_row_with_column_name_is_skipped(write_manifest):
    path = write_manifest("Audio, March\npath;label\naudio/a.wav;yes\naudio/b.wav;no\n")
    assert load_corpus(path).labels == ("no", "yes")


def test_stray_quotes_spanning_rows_are_rejected(write_manifest):
    path = write_manifest('path\tsentence\naudio/a.wav\t"yes\naudio/b.wav\tno"\n')
    with pytest.raises(EarmarkError, match=r"line 2: .* up to line 3\. Is a quote left open"):
        load_corpus(path)
    assert load_corpus(write_manifest('path,label\naudio/a.wav,"yes\nor, no"')).labels == (
        "yes\nor, no",
    )


def test_keyword_task_uses_transcripts_over_speakers(write_manifest):
    path = write_manifest("path,speaker,text\naudio/a.wav,ann,yes\naudio/b.wav,bo,\n")
    assert load_corpus(path).labels == ("ann", "bo")
    words = load_corpus(path, DataSpec(task="keyword"))
    assert words.labels == ("yes",)
    assert [*map(str, words.unusable)] == ["audio/b.wav: it has no transcript"]
    assert not any("speakers are" in note for note in words.notes)
