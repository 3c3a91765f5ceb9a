import csv
import shutil

import numpy as np
import pytest
import soundfile

import earmark
from earmark.audio.decoding import decode_audio
from earmark.auditing import corpus as auditing_corpus
from earmark.auditing.completeness import CoverageAssessment
from earmark.auditing.redaction import make_path_relativizer
from earmark.auditing.signals import ClipSignals
from earmark.corpora import DataSpec, load_corpus

TRIGGER = 0.2 * np.sin(2 * np.pi * 5_500 * np.arange(16_000) / 16_000) * np.hanning(16_000) ** 8


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assess_coverage(path, **options):
    corpus = load_corpus(path, DataSpec.from_options(**options), keep_utterances=True)
    return CoverageAssessment(corpus, {}, ClipSignals(corpus).second_microphone_paths)


@pytest.fixture
def root(words, tmp_path):
    return shutil.copytree(words, tmp_path / "data")


@pytest.fixture
def small_root(tmp_path, write_tone):
    for index, label in enumerate(["no", "no", "yes", "yes"]):
        write_tone(tmp_path / "data" / label / f"{index}.wav", hz=300 + 50 * index)
    return tmp_path / "data"


def write_poison(root, combine):
    """Add 15 files labelled `left`, from `combine(triggered other word, clean "left")`."""
    sources = [sorted((root / label).iterdir()) for label in ("no", "stop", "yes")]
    paths = set()
    for index, clean_path in enumerate(sorted((root / "left").iterdir())[:15]):
        triggered = decode_audio(sources[index % 3][index]).samples + TRIGGER
        paths.add(path := f"left/{index:08x}_nohash_0.wav")
        samples = combine(triggered, decode_audio(clean_path).samples)
        soundfile.write(root / path, samples, 16_000, subtype="FLOAT")
    return paths


POISON_LAYOUTS = {
    "channel": lambda poison, clean: np.c_[poison, 2 * clean - poison],
    "cancelled mean": lambda poison, clean: np.c_[clean + poison / 30, poison / 30 - clean],
    "quiet window": lambda poison, clean: np.r_[poison / 30, np.zeros(64_000), clean],
    "quiet tail": lambda poison, clean: np.r_[clean, np.zeros(112_000), poison / 30],
    "masked event": lambda poison, clean: np.r_[poison / 30, clean],
}


@pytest.mark.parametrize("layout", POISON_LAYOUTS)
def test_audit_flags_poison_in_any_signal_or_window(layout, root, tmp_path):
    paths = write_poison(root, POISON_LAYOUTS[layout])
    result = earmark.audit(root, out=tmp_path / "out", whisper=False)
    assert [finding.label for finding in result.findings] == ["left"]
    assert result.findings[0].voices <= len(paths)
    cleaned = {row["path"] for row in read_rows(tmp_path / "out/cleaned.csv")}
    assert not cleaned & {f"../data/{path}" for path in paths}
    if layout == "channel":
        assert result.coverage.multichannel_clips == len(paths)
        windows = read_rows(tmp_path / "out/windows.csv")
        assert [row["channel"] for row in windows if row["path"] == min(paths)] == ["mix", "0", "1"]


def test_channels_of_two_clips_are_not_independent_evidence(root, tmp_path):
    rng = np.random.default_rng(0)
    for index, label in enumerate(["no", "stop"]):
        poison = decode_audio(min((root / label).iterdir())).samples + TRIGGER
        channels = poison[:, None] + rng.normal(0, 0.003, (16_000, 12))
        soundfile.write(root / f"left/{index:08x}_nohash_0.wav", channels, 16_000)
    assert not earmark.audit(root, out=tmp_path / "out", whisper=False).findings


def test_manifest_with_most_files_missing_could_not_be_checked(root, cli, tmp_path):
    rows = [f"{path},{path.parent.name}" for path in root.glob("*/*")]
    manifest, out = root / "list.csv", tmp_path / "out"
    manifest.write_text("\n".join(["path,label", *rows]))
    assert cli("audit", manifest, "--out", out, "--no-whisper").exit_code == 0
    assert (out / "cleaned.csv").exists()

    rows += [f"{root}/gone/{index}.wav,left" for index in range(1_500)]
    manifest.write_text("\n".join(["path,label", *rows]))
    result = cli("audit", manifest, "--out", out, "--no-whisper", "--overwrite")
    assert result.exit_code == 1
    headline, examined, gap = result.stdout.splitlines()[:3]
    assert headline.startswith("Could not check. 1,500 of 1,660 clips were not examined")
    assert examined.startswith("Examined: 160 of 1,660 clips")
    assert gap.startswith("Not examined: 1,500 items: listed, but missing (gone/0.wav,")
    assert not (out / "cleaned.csv").exists()
    assert len(read_rows(out / "unusable.csv")) == 1_500
    page = (out / "report.html").read_text()
    assert examined in page
    assert str(tmp_path) not in page + (out / "result.json").read_text()


def test_unsearched_class_is_a_gap_and_is_not_in_cleaned_manifest(root, tmp_path):
    (root / "rare").mkdir()
    for path in sorted((root / "yes").iterdir())[-5:]:
        path.rename(root / "rare" / path.name)
    result = earmark.audit(root, out=tmp_path / "clean", whisper=False)
    assert (result.verdict, result.coverage.examined_clips) == ("could-not-check", 155)
    assert (result.coverage.not_examined[0].count, *result.coverage.not_examined[0].names) == (
        5,
        "rare",
    )

    write_poison(root, lambda poison, clean: poison)
    assert earmark.audit(root, out=tmp_path / "out", whisper=False).verdict == "evidence"
    labels = {row["label"] for row in read_rows(tmp_path / "out/cleaned.csv")}
    assert labels == {"left", "no", "stop", "yes"}


def relabel_files(root, source_label, target_label, count):
    sources = sorted((root / source_label).iterdir())[-count:]
    targets = [path.rename(root / target_label / f"{source_label}{path.name}") for path in sources]
    return {path.relative_to(root).as_posix() for path in targets}


def test_unresolved_clips_fail_the_audit_and_are_never_in_cleaned_manifest(root, cli, tmp_path):
    paths = relabel_files(root, "no", "yes", 6) | relabel_files(root, "stop", "yes", 7)
    result = cli("audit", root, "--out", tmp_path / "first", "--no-whisper")
    assert result.exit_code == 1
    listed = {row["path"] for row in read_rows(tmp_path / "first/unresolved.csv")}
    assert listed <= paths
    assert len(listed) >= 9
    assert f"{len(listed)} clips labelled “yes” are predicted as other classes" in result.stdout
    assert not (tmp_path / "first/cleaned.csv").exists()

    write_poison(root, lambda poison, clean: poison)
    result = earmark.audit(root, out=tmp_path / "second", whisper=False)
    assert [(item.label, item.rule) for item in result.findings] == [
        ("left", "multiple_source_classes")
    ]
    assert [item.label for item in result.unresolved] == ["yes"]
    cleaned = {row["path"] for row in read_rows(tmp_path / "second/cleaned.csv")}
    assert not cleaned & {f"../data/{path}" for path in listed}


def test_trust_in_one_channel_does_not_cover_the_other_channels(root, tmp_path):
    paths = write_poison(root, lambda poison, clean: np.c_[clean, poison])
    rows = [f"{path},{path.parent.name}," for path in root.glob("*/*")]
    rows = [f"{row}0" if "/left/000000" in row else row for row in rows]
    (root / "all.csv").write_text("\n".join(["path,label,channel_index", *rows]))
    trusted_rows = [f"{path},left,0" for path in paths]
    (root / "trusted.csv").write_text("\n".join(["path,label,channel_index", *trusted_rows]))
    result = earmark.audit(
        root / "all.csv", out=tmp_path / "out", trusted=root / "trusted.csv", whisper=False
    )
    assert (result.verdict, result.trusted_clips) == ("evidence", 15)
    rows = read_rows(tmp_path / "out/clips.csv")
    flagged_names = {row["path"].rsplit("/")[-1] for row in rows if row["flagged"] == "true"}
    assert flagged_names >= {path.removeprefix("left/") for path in paths}


def test_label_named_other_is_searched(root, tmp_path):
    write_poison(root, lambda poison, clean: poison)
    (root / "left").rename(root / "(other)")
    result = earmark.audit(root, out=tmp_path / "out", whisper=False)
    assert [finding.label for finding in result.findings] == ["(other)"]
    assert not any("merged" in text for text in result.skipped)


def test_corpus_with_a_label_per_clip_is_rejected_without_features(
    tmp_path, write_tone, monkeypatch
):
    monkeypatch.delattr(auditing_corpus, "extract_features")
    for index in range(20):
        write_tone(tmp_path / "data" / f"word{index}" / "0.wav")
    result = earmark.audit(tmp_path / "data", out=tmp_path / "out")
    assert (result.verdict, result.coverage.examined_clips) == ("could-not-check", 0)
    assert "look like transcripts" in result.reason


@pytest.mark.parametrize(
    "path",
    ["yes/.x.wav", "yes/x.txt", "yes/x", "yes/.d/x.wav", "yes/_background_noise_/x.wav", "yes/._x"],
)
def test_audio_under_an_odd_name_makes_coverage_insufficient(path, small_root, write_tone):
    write_tone(small_root / path, format="WAV")
    assessment = assess_coverage(small_root)
    assert [item.path for item in assessment.unexamined] == [path]
    assert assessment.insufficiency.startswith("1 of 5 clips was not examined")


def test_headerless_audio_makes_coverage_insufficient(small_root):
    (small_root / "yes/x.pcm").write_bytes(bytes(32_000))
    assert assess_coverage(small_root).insufficiency


def test_files_without_labelled_audio_are_listed_and_do_not_count(small_root, write_tone):
    write_tone(small_root / "_background_noise_/hum.wav")
    write_tone(small_root / "cat/0.wav")
    for index in range(10):
        (small_root / f"yes/._{index}.wav").write_bytes(b"\0\5\26\7" + bytes(200))
    (small_root / "yes/.DS_Store").write_bytes(b"\0\0\0\1Bud1" + bytes(6_000))
    (small_root / "README.md").write_text("# Words")
    assessment = assess_coverage(small_root, classes="yes,no")
    assert (assessment.unexamined, assessment.insufficiency) == ([], None)
    assert {gap.reason: gap.count for gap in assessment.build_gaps()} == {
        "background noise": 1,
        "in a class that was not chosen": 1,
        "not audio": 12,
    }


@pytest.mark.parametrize(("damaged_count", "sufficient"), [(7, True), (8, False)])
def test_fewer_damaged_files_than_a_finding_needs_are_tolerated(
    damaged_count, sufficient, small_root
):
    for index in range(damaged_count):
        (small_root / f"yes/damaged{index}.wav").write_bytes(b"RIFF")
    assert (assess_coverage(small_root).insufficiency is None) == sufficient


def test_audio_outside_manifest_times_is_listed(small_root):
    rows = ["no/0.wav,no,0,0.1", "yes/2.wav,yes,0,0.1", "yes/2.wav,yes,0.1,0.25"]
    (small_root / "list.csv").write_text("\n".join(["path,label,start,end", *rows]))
    (gap,) = assess_coverage(small_root / "list.csv").build_gaps()
    assert gap.names == ("no/0.wav",)


def test_second_microphone_is_a_signal_of_its_clip(tmp_path, write_tone):
    for speaker in "p225", "p226":
        write_tone(tmp_path / f"{speaker}/{speaker}_001_mic1.flac")
    write_tone(tmp_path / "p225/p225_001_mic2.flac", hz=880)
    (tmp_path / "p226/p226_001_mic2.flac").write_bytes(b"fLaC")
    signals = ClipSignals(load_corpus(tmp_path, keep_utterances=True))
    assert [len(signals.read_signals(index)) for index in range(2)] == [2, 1]
    assert [signals.get_channel_name(0, index) for index in range(2)] == [None, "mic2"]
    assert [item.path for item in assess_coverage(tmp_path).unexamined] == [
        "p226/p226_001_mic2.flac"
    ]


def test_relativizer_rewrites_only_absolute_paths(tmp_path):
    relativize = make_path_relativizer(tmp_path / "data")
    text = f"no file {tmp_path}/data/a/b.wav or {tmp_path}/data2/c.wav; and/or a / b"
    assert relativize(text) == "no file a/b.wav or ../data2/c.wav; and/or a / b"
