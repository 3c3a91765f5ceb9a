"""Property tests: all dialects give the same clips, and bad input raises only `EarmarkError`."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.corpora import Clip
from earmark.corpora.manifests import format_manifest
from earmark.corpora.reading import read_listing
from earmark.corpora.splitting import assign_splits
from earmark.errors import EarmarkError

FILES = ["audio/a.wav", "audio/b, c.wav", "=d;é.wav", "test/train.wav"]
TEXT = st.text("a0'=+@\",;\t\n <é语", min_size=1, max_size=6).filter(lambda t: t == t.strip())
CLIPS = st.lists(
    st.builds(
        Clip,
        st.sampled_from(FILES),
        TEXT.filter(lambda label: not label.startswith("'")),
        st.sampled_from([None, "ann", "007"]),
        st.none(),
        split=st.sampled_from([None, "train", "validation", "test"]),
        start_s=st.sampled_from([0.0, 0.25]),
        end_s=st.sampled_from([None, 1.5]),
        channel=st.none(),
    ),
    min_size=1,
    unique_by=lambda clip: clip.id,
)
KEYS = st.sampled_from(
    [
        *("id", "path", "label", "split", "start", "end", "offset", "duration", "speaker", "text"),
        *("custom", "supervisions", "recording", "recording_id", "sources", "source", "type"),
    ]
)
JSON = st.recursive(
    st.none() | st.floats() | st.sampled_from([*FILES, "file", "\ud800", "\0", -1, 0, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("readers")
    for name in FILES:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


@given(
    clips=CLIPS,
    separator=st.sampled_from(",;\t"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\ufeff", "\ufeffClips, 2026\n\n", "sep=;\n"]),
    case=st.sampled_from([str.lower, str.upper, " {} ".format]),
    order=st.permutations(range(6)),
    windows=st.booleans(),
)
def test_csv_dialects_give_same_clips(
    root, clips, separator, line_terminator, quoting, preamble, case, order, windows
):
    rows = [[*map(case, ("path", "label", "speaker", "split", "start", "end"))]]
    for clip in clips:
        path = ".\\" + clip.path.replace("/", "\\") if windows else clip.path
        times = [f"{time}".replace(".", ".,"[windows]) if time else "" for time in clip[5:7]]
        rows += [[path, clip.label, clip.speaker, clip.split, *times], [""] * 6]
    writer = csv.writer(
        text := io.StringIO(), delimiter=separator, lineterminator=line_terminator, quoting=quoting
    )
    writer.writerows([row[column] for column in order] for row in rows)
    (root / "m.csv").write_bytes((preamble + text.getvalue()).encode())
    assert read_listing(root / "m.csv").clips == clips


@given(CLIPS, st.booleans())
def test_json_lines_and_array_give_same_clips(root, clips, array):
    keys = ("audio_filepath", "label", "speaker", "recording", "split", "start", "end")
    rows = [dict(zip(keys, clip[:7], strict=True)) for clip in clips]
    text = json.dumps(rows, indent=1) if array else "\n".join(map(json.dumps, rows))
    (root / "m.json").write_text(text)
    assert read_listing(root / "m.json").clips == clips


@given(CLIPS)
def test_format_manifest_round_trips(root, clips):
    (root / "m.csv").write_bytes(format_manifest(clips, root, root).encode())
    assert read_listing(root / "m.csv").clips == clips


def assert_read_or_rejected(path):
    with suppress(EarmarkError):
        listing = read_listing(path)
        for clip in listing.clips:
            assert (listing.root / clip.path).is_file()
            assert clip.label.encode()
            assert 0 <= clip.start_s < 1e8
        assert repr(listing.unusable).encode()


@settings(max_examples=60)
@given(st.lists(st.dictionaries(KEYS, JSON), max_size=2))
def test_arbitrary_json_is_read_or_rejected(root, records):
    (root / "m.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert_read_or_rejected(root / "m.jsonl")


@settings(max_examples=100)
@given(
    st.sampled_from(["m.csv", "m.csv.gz", "wav.scp", "segments", "text"]),
    st.lists(st.sampled_from([*FILES, *' ,;"\n\r\t\0|a1', "-1", "nan", "x" * 300]) | st.text()),
)
def test_arbitrary_text_is_read_or_rejected(root, name, fragments):
    start = {"wav.scp": "a audio/a.wav\n", "segments": "u a 0 1\n", "text": "u no\n"}
    for file, text in {
        **start,
        name: start.get(name, "path,label,end\n") + "".join(fragments),
    }.items():
        (root / file).write_bytes(text.encode())
    assert_read_or_rejected(root / ("wav.scp" if name in start else name))


@given(CLIPS, st.sampled_from(["utterance", "random", "recording"]), st.integers(0, 9))
def test_generated_split_keeps_all_clips_and_trains_every_class(clips, rule, seed):
    split, _ = assign_splits(clips, rule, "keyword", seed)
    assert [clip._replace(split=None) for clip in split] == [c._replace(split=None) for c in clips]
    assert all(clip.split for clip in split)
    assert {clip.label for clip in split if clip.split == "train"} == {c.label for c in clips}
