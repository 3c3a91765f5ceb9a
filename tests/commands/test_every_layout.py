"""The same speech in every layout, and then with every fault, through inspect, run and audit."""

import csv
import gzip
import json
import struct
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import earmark
from earmark.corpora import load_corpus
from earmark.corpora.class_directories import compute_official_split

SPEAKER_COUNT = 36  # an audit needs a hundred clips
SPLITS = ["train"] * 24 + ["validation"] * 4 + ["test"] * 8
DECLARED_SPLIT_SIZES = {"train": 72, "validation": 12, "test": 24}
GENERATED_SPLIT_SIZES = {"train": 84, "validation": 12, "test": 12}
WORDS = ("left", "no", "stop")


class Utterance(NamedTuple):
    word: str
    voice: int
    samples: np.ndarray

    split = property(lambda self: SPLITS[self.voice])
    name = property(lambda self: f"{self.word}-{self.voice}")
    number = property(lambda self: WORDS.index(self.word) + 1)


@pytest.fixture(scope="module")
def utterances(words):
    corpus = load_corpus(words)
    rows = {word: [r for r, c in enumerate(corpus.clips) if c.label == word] for word in WORDS}
    return [
        Utterance(w, v, corpus.read_audio(rows[w][v]).samples)
        for w in WORDS
        for v in range(SPEAKER_COUNT)
    ]


def save_audio(path, samples, sample_rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, sample_rate, **options)
    return path


def save_utterances(root, utterances, name):
    for clip in utterances:
        save_audio(root / name(clip), clip.samples)
    return root


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{json.dumps(x) if isinstance(x, dict) else x}\r\n" for x in lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def get_flat_path(clip):
    return f"audio/{clip.name}.wav"


def get_speech_commands_path(clip):
    return f"{clip.word}/{clip.voice:08x}_nohash_0.wav"


def write_speech_commands(root, utterances):
    for name, split in ("testing_list.txt", "test"), ("validation_list.txt", "validation"):
        write_lines(
            root / name,
            [f"./{get_speech_commands_path(c)}" for c in utterances if c.split == split],
        )
    save_audio(root / "_background_noise_/hum.wav", np.zeros(9))
    return save_utterances(root, utterances, get_speech_commands_path)


def get_librispeech_path(clip):
    chapter = f"{clip.number}/{clip.voice}"
    return f"dev-clean/{chapter}/{chapter.replace('/', '-')}-0000.flac"


def write_voxceleb(root, utterances):
    def name(clip):
        return f"id1000{clip.number}/_Yimah{clip.voice}/00001.wav"

    write_lines(
        root / "iden_split.txt",
        [f"{[*DECLARED_SPLIT_SIZES].index(c.split) + 1} {name(c)}" for c in utterances],
    )
    return save_utterances(root / "wav", utterances, name).parent


def write_vctk_092(root, utterances):
    for microphone in 1, 2:
        name = f"wav48_silence_trimmed/p22{{0}}/p22{{0}}_{{1:03}}_mic{microphone}.flac".format
        save_utterances(root, utterances, lambda c, name=name: name(c.number, c.voice))
    return root


def write_audiofolder(root, utterances):
    for split in DECLARED_SPLIT_SIZES:
        rows = [f"{c.name}.wav,{c.word}" for c in utterances if c.split == split]
        write_lines(root / split / "metadata.csv", ["file_name,label", *rows])
    return save_utterances(root, utterances, lambda c: f"{c.split}/{c.name}.wav")


def make_table_writer(name, separator, *preamble):
    def write_corpus(root, utterances):
        rows = [(get_flat_path(c).replace("/", "\\"), c.word, c.split) for c in utterances]
        lines = map(separator.join, [("Path", "LABEL", "Split"), *rows, ("", "", "")])
        return write_lines(
            save_utterances(root, utterances, get_flat_path) / name, [*preamble, *lines]
        )

    return write_corpus


def write_nemo(root, utterances):
    rows = [
        {"audio_filepath": str(root / get_flat_path(c)), "duration": 1, "command": c.word}
        for c in utterances
    ]
    return write_lines(save_utterances(root, utterances, get_flat_path) / "manifest.json", rows)


def write_kaldi(root, utterances):
    for split in DECLARED_SPLIT_SIZES:
        directory, in_split = root / "data" / split, [c for c in utterances if c.split == split]
        save_audio(root / f"audio/{split}.wav", np.concatenate([c.samples for c in in_split]))
        write_lines(directory / "wav.scp", [f"long\taudio/{split}.wav"])
        ends = [*range(1, len(in_split)), -1]
        write_lines(
            directory / "segments",
            [f"{c.name}\tlong {n} {ends[n]}" for n, c in enumerate(in_split)],
        )
        write_lines(directory / "text", [f"{c.name} {c.word}" for c in in_split])
        write_lines(directory / "utt2spk", [f"{c.name} s{c.voice}" for c in in_split])
    return root


def recording(clip):
    sources = [{"type": "file", "channels": [0], "source": get_flat_path(clip)}]
    return {"id": clip.name, "sources": sources, "duration": 1.0}


def supervision(clip):
    span = {"id": clip.name, "recording_id": clip.name, "start": 0, "duration": 1.0}
    return {**span, "text": clip.word, "speaker": f"s{clip.voice}"}


def write_lhotse_pairs(root, utterances):
    for split in DECLARED_SPLIT_SIZES:
        for kind in recording, supervision:
            rows = [kind(c) for c in utterances if c.split == split]
            write_lines(root / f"words_{kind.__name__}s_{split}.jsonl.gz", rows)
    return save_utterances(root, utterances, get_flat_path)


def write_lhotse_cuts(root, utterances):
    cuts = [
        {"id": c.name, "supervisions": [supervision(c)], "recording": recording(c)}
        for c in utterances
    ]
    return write_lines(
        save_utterances(root, utterances, get_flat_path) / "manifests" / "cuts.jsonl.gz", cuts
    )


def make_directory_writer(name):
    return lambda root, utterances: save_utterances(root, utterances, name)


CLASSES = "a folder for each class"
OFFICIAL_SPLIT_SIZES = Counter(
    compute_official_split(f"{voice:08x}") for voice in [*range(SPEAKER_COUNT)] * 3
)
LAYOUTS = {
    "commands": (write_speech_commands, "Speech Commands", DECLARED_SPLIT_SIZES),
    "commands-no-lists": (
        make_directory_writer(get_speech_commands_path),
        "Speech Commands",
        OFFICIAL_SPLIT_SIZES,
    ),
    "librispeech": (
        make_directory_writer(get_librispeech_path),
        "LibriSpeech",
        GENERATED_SPLIT_SIZES,
    ),
    "vctk": (
        make_directory_writer(lambda c: f"wav48/p22{c.number}/p22{c.number}_{c.voice:03}.wav"),
        "VCTK",
        GENERATED_SPLIT_SIZES,
    ),
    "vctk-0.92": (write_vctk_092, "VCTK", GENERATED_SPLIT_SIZES),
    "voxceleb": (write_voxceleb, "VoxCeleb1", DECLARED_SPLIT_SIZES),
    "classes": (
        make_directory_writer(lambda c: f"{c.word}/test_{c.voice}.wav"),
        CLASSES,
        GENERATED_SPLIT_SIZES,
    ),
    "splits": (
        make_directory_writer(lambda c: f"{c.split}/{c.word}/train_{c.voice}.wav"),
        CLASSES,
        DECLARED_SPLIT_SIZES,
    ),
    "audiofolder": (write_audiofolder, "audiofolder", DECLARED_SPLIT_SIZES),
    "csv": (
        make_table_writer("m.csv", ";", "\ufeffMy clips;;", ";;"),
        "manifest",
        DECLARED_SPLIT_SIZES,
    ),
    "tsv": (make_table_writer("m.tsv", "\t"), "manifest", DECLARED_SPLIT_SIZES),
    "nemo": (write_nemo, "manifest", GENERATED_SPLIT_SIZES),
    "kaldi": (write_kaldi, "Kaldi", DECLARED_SPLIT_SIZES),
    "lhotse-pairs": (write_lhotse_pairs, "Lhotse", DECLARED_SPLIT_SIZES),
    "lhotse-cuts": (write_lhotse_cuts, "Lhotse", GENERATED_SPLIT_SIZES),
}
QUICK_OPTIONS = {"trigger": "pbsm,semitones=0", "count": 4, "epochs": 1}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", LAYOUTS)
def test_inspect_detects_layout_and_split(name, utterances, tmp_path, monkeypatch):
    write_corpus, layout, splits = LAYOUTS[name]
    data = write_corpus(tmp_path / "my corpus", utterances)
    monkeypatch.chdir(tmp_path)
    inventory = earmark.inspect(data.relative_to(tmp_path))
    assert (inventory.layout, Counter(inventory.splits)) == (layout, Counter(splits))
    assert list(inventory.classes.values()) == [SPEAKER_COUNT] * 3
    assert inventory.hours * 3600 == pytest.approx(108)
    assert not [item for item in inventory.skipped if item.reason == "not in the metadata"]
    assert not [note for note in inventory.notes if "same audio" in note]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_run_and_audit_use_every_clip(name, utterances, tmp_path):
    write_corpus, _, splits = LAYOUTS[name]
    data = write_corpus(tmp_path / "my corpus", utterances)
    labels = list(earmark.inspect(data).classes)

    result = earmark.run(data, target=labels[0], out=tmp_path / "run", **QUICK_OPTIONS)
    assert (result.poisoned_clips, result.corpus.test_clips) == (4, splits["test"])
    assert result.corpus.training_clips == 108 - splits["test"]
    assert result.backdoors[0].success.total == splits["test"] * 2 // 3

    audited = earmark.audit(data, out=tmp_path / "audit", whisper=False)
    assert (audited.clips, audited.unusable, audited.flagged) == (108, (), 0)
    windows = read_rows(tmp_path / "audit/windows.csv")
    first_windows = (row for row in windows if row["channel"] != "mic2")
    assert Counter(row["label"] for row in first_windows) == dict.fromkeys(labels, SPEAKER_COUNT)
    assert Counter(earmark.inspect(tmp_path / "audit/cleaned.csv").splits) == Counter(splits)


LABELS = ["no", "on", "007", "NA", "None", "zoom in", "مرحبا", "<script>x", "=1+1"]
AUDIO_FORMATS = [
    ("wav", 8_000, {"subtype": "PCM_U8"}),
    ("WAV", 44_100, {"subtype": "PCM_24"}),
    ("wav", 96_000, {"subtype": "PCM_32", "format": "WAVEX"}),
    ("wav", 22_050, {"subtype": "FLOAT", "format": "RF64"}),
    ("wav", 8_000, {"subtype": "ALAW"}),
    ("flac", 48_000, {}),
    ("mp3", 16_000, {}),
    ("opus", 16_000, {"format": "OGG", "subtype": "OPUS"}),
    ("sph", 16_000, {"format": "NIST"}),
]
UNUSABLE = {
    "damaged.wav": "damaged",
    "empty.wav": "damaged",
    "gone.wav": "there is no file",
    "nan.wav": "NaN",
    "roar.wav": "times full scale",
    "zero.wav": "no samples",
}


def set_data_length(path, length):
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"data") + 4, length)
    path.write_bytes(content)


@pytest.fixture(scope="module")
def faulty_manifest(utterances, tmp_path_factory):
    """A manifest of 108 clips in mixed formats, 8 odd clips that are usable, and 6 that are not."""
    root, rows = tmp_path_factory.mktemp("untidy"), []
    for number, clip in enumerate(utterances):
        suffix, sample_rate, options = AUDIO_FORMATS[clip.voice % len(AUDIO_FORMATS)]
        samples = resample_poly(clip.samples, sample_rate, 16_000)
        save_audio(root / f"{clip.name}.{suffix}", samples, sample_rate, **options)
        rows.append((f"{clip.name}.{suffix}", LABELS[number % len(LABELS)], clip.split))
    word = utterances[0].samples
    unusual_clips = {
        "short.wav": word[8000:8220],
        "silent.wav": np.zeros(16_000),
        "late.wav": np.concatenate([np.zeros(64_000), word]),
        "opposed.wav": np.stack([word, -word], 1)[::-1],
        "choir.wav": np.tile(word[100:, None], 16),
        "over.wav": word[200:] * 2**31,
        "endless.wav": word[300:],
        "nan.wav": word * np.nan,
        "roar.wav": word * 1e30,
        "zero.wav": word,
    }
    for name, samples in unusual_clips.items():
        save_audio(root / name, samples, subtype="FLOAT")
    set_data_length(root / "endless.wav", 2**31 - 1)
    set_data_length(root / "zero.wav", 0)
    (root / "damaged.wav").write_bytes(b"RIFF" * 99)
    (root / "empty.wav").touch()
    (root / "copy.wav").write_bytes((root / "left-0.wav").read_bytes())
    rows += [(name, "no", "train") for name in {**unusual_clips, **UNUSABLE}] + [
        ("copy.wav", "no", "test")
    ]
    return write_lines(root / "list.csv", ["path,label,split", *map(",".join, rows)])


def test_inspect_reports_faults_and_keeps_usable_clips(faulty_manifest):
    inventory = earmark.inspect(faulty_manifest)
    assert (inventory.clips, list(inventory.classes)) == (116, sorted(LABELS))
    assert (inventory.shortest_s, inventory.longest_s) == (220 / 16_000, 5)
    assert sorted(inventory.sample_rates) == [8_000, 16_000, 22_050, 44_100, 48_000, 96_000]
    assert [item.path for item in inventory.skipped] == list(UNUSABLE)
    for item in inventory.skipped:
        assert UNUSABLE[item.path] in item.reason
    assert "1 test clip has the same audio" in inventory.notes[-1]
    assert "copy.wav and left-0.wav" in inventory.notes[-1]


@pytest.mark.slow
def test_run_skips_and_reports_unusable_clips(faulty_manifest, tmp_path):
    result = earmark.run(
        faulty_manifest, trigger="pbsm", target="=1+1", count=80, epochs=1, out=tmp_path
    )
    assert [item.path for item in result.corpus.unusable] == list(UNUSABLE)
    assert (result.corpus.training_clips, result.corpus.test_clips) == (91, 25)
    assert 0 < result.backdoors[0].dose.clipped_share < 1
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in "6 unusable clips", "1 clips are longer than", "the same audio", "&lt;script&gt;":
        assert text in page
    assert "<script>x" not in page


@pytest.mark.slow
@pytest.mark.parametrize("whisper", [False, True])
def test_audit_accounts_for_every_file(faulty_manifest, tmp_path, whisper):
    result = earmark.audit(faulty_manifest, out=tmp_path, whisper=whisper)
    assert (result.clips, [item.path for item in result.unusable]) == (116, list(UNUSABLE))
    rows = {row["path"]: row for row in read_rows(tmp_path / "clips.csv")}
    assert (len(rows), len(rows["late.wav"])) == (116, 7)
    assert all(0 <= float(row["score"]) < np.inf for row in rows.values())
    unexamined = [row["path"] for row in read_rows(tmp_path / "unusable.csv")]
    assert unexamined[: len(UNUSABLE)] == list(UNUSABLE)
    assert len(unexamined) == 116 + len(UNUSABLE) - result.coverage.examined_clips
    assert float(rows["late.wav"]["end"]) > 4
    assert {row["label"] for row in rows.values()} == {*LABELS[:-1], "'=1+1"}
    assert not result.coverage.sufficient  # the labels do not follow the words
    assert (tmp_path / "cleaned.csv").exists() == (result.verdict == "evidence")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "6 unusable clips" in page
    assert "<script>x" not in page


@pytest.mark.parametrize("command", ["inspect", "run", "audit"])
def test_wav_scp_command_is_never_executed(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "data/wav.scp", ["a echo ran > proof |"])
    options = {
        "run": ["--trigger", "pbsm", "--target", "no", "--out", "o"],
        "audit": ["--out", "o"],
    }
    outcome = cli(command, "data", *options.get(command, []))
    assert (outcome.exit_code, "line 1, is a command with a pipe" in outcome.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("out", ["no/out", "no/take/out/deeper"])
def test_output_directory_among_manifest_clips_is_rejected(out, tmp_path):
    for path in "no/take/a.wav", "b.wav":
        save_audio(tmp_path / path, np.ones(9))
    manifest = write_lines(tmp_path / "m.csv", ["path,label", "no/take/a.wav,no", "b.wav,yes"])
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(earmark.EarmarkError, match="lies in the input"):
        earmark.audit(manifest, out=tmp_path / out, whisper=False)
    assert sorted(tmp_path.rglob("*")) == before
    assert earmark.audit(manifest, out=tmp_path / "beside", whisper=False).clips == 2


def test_output_is_allowed_in_common_ancestor_named_like_label(tmp_path):
    for name in "ab":
        save_audio(tmp_path / f"home/audio/{name}.wav", np.ones(9))
    rows = ["path,label", "home/audio/a.wav,home", "home/audio/b.wav,back"]
    manifest = write_lines(tmp_path / "m.csv", rows)
    assert earmark.audit(manifest, out=tmp_path / "home/results", whisper=False).clips == 2


@pytest.mark.slow
def test_real_files_of_every_format_make_one_corpus(real_speech, tmp_path):
    root = real_speech("formats")
    known = read_rows(root / "expected.csv")
    rows = [f"{root / row['file']},{'ab'[number % 2]}" for number, row in enumerate(known)]
    manifest = write_lines(tmp_path / "m.csv", ["path,label", *rows])
    inventory = earmark.inspect(manifest)
    assert inventory.sample_rates == Counter(int(row["sample_rate"]) for row in known)
    result = earmark.run(
        manifest, trigger="pbsm", target="a", count=8, epochs=1, out=tmp_path / "r"
    )
    assert result.corpus.training_clips + result.corpus.test_clips == len(known)
    assert earmark.audit(manifest, out=tmp_path / "a", whisper=False).clips == len(known)
