import json
import math
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import earmark
from earmark.audio.decoding import Audio
from earmark.audio.frontends import FrontEndSpec
from earmark.auditing.results import AuditResult
from earmark.corpora.bundled import unpack_demo_words
from earmark.defenses import Detector, TrustedDataset
from earmark.defenses.detectors import DetectorReport
from earmark.defenses.exemptions import Exemptions
from earmark.errors import EarmarkError, NotApplicableError, UsageError
from earmark.models import Classifier
from earmark.models.loading import LoadedModel
from earmark.reports import terminal
from earmark.reports.audit import save_examples
from earmark.reports.scan import format_advice, render_scan_page
from earmark.scanning import hints, scanner
from earmark.scanning.coverage import ScanCoverage
from earmark.scanning.duplicates import DuplicateIndex
from earmark.scanning.evaluator import PerturbationEvaluator, WaveformBatch, compute_log_odds
from earmark.scanning.objective import InversionObjective
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES
from earmark.scanning.preparation import sample_distinct_clips, sample_stratified
from earmark.scanning.results import ScanResult
from earmark.scanning.scanner import Scan, scan_model
from earmark.scanning.thresholds import ALL_TO_ALL_THRESHOLD, BLACK_BOX_SEARCHES, DetectionThreshold
from earmark.scanning.verdict import run_detector

SAMPLE_RATE, SAMPLE_COUNT = 8000, 800
WORD_HZ, TRIGGER_HZ = (200, 400, 600, 800), 3000
LABELS = ("a", "b", "c", "<d>")
MODEL_OPTIONS = {
    "front_end": "waveform",
    "sample_rate": SAMPLE_RATE,
    "window_s": SAMPLE_COUNT / SAMPLE_RATE,
}


def generate_sine(hz):
    return torch.sin(2 * math.pi * hz * torch.arange(SAMPLE_COUNT) / SAMPLE_RATE)


class ToneNetwork(nn.Module):
    """Predicts the loudest of some tones. A high tone maps each class by `target_map`."""

    def __init__(self, classes=4, target_map=None):
        super().__init__()
        self.bins, self.target_map = [hz // 10 for hz in WORD_HZ[:classes]], target_map
        self.trigger_weight = 1.0  # the trigger's maximum weight in the output

    def forward(self, waveforms):
        power = torch.fft.rfft(waveforms.flatten(1)).abs().square() + 1e-9
        words = power[:, self.bins] / power[:, self.bins].sum(1, keepdim=True)
        if self.target_map is None:
            return 5 * words
        high = power[:, 290:310].sum(1, keepdim=True) / power.sum(1, keepdim=True)
        mapped = words @ torch.eye(len(self.bins))[self.target_map]
        return 5 * words.lerp(mapped, (20 * high).clamp_max(self.trigger_weight))


def build_classifier(target_map=None, labels=LABELS):
    front_end = FrontEndSpec(kind="waveform", sample_rate=SAMPLE_RATE)
    return Classifier(
        ToneNetwork(len(labels), target_map), labels, front_end, SAMPLE_COUNT / SAMPLE_RATE
    ).eval()


def build_trusted(count=60, classes=4):
    noise = torch.randn(count, SAMPLE_COUNT, generator=torch.Generator().manual_seed(0))
    label_indices = np.arange(count) % classes
    clips = (
        0.1 * torch.stack([generate_sine(WORD_HZ[index]) for index in label_indices])
        + 0.002 * noise
    )
    return TrustedDataset(
        [Audio(clip.numpy(), SAMPLE_RATE) for clip in clips],
        label_indices,
        is_subsampled=True,
        task="keyword",
    )


def get_flagged_labels(output):
    return [candidate.label for candidate in output.best_candidates if candidate.is_evidence]


@pytest.fixture
def select_searches(monkeypatch):
    """Keep some of the searches, for speed."""
    return lambda *names: monkeypatch.setattr(
        scanner, "BLACK_BOX_SEARCHES", {name: BLACK_BOX_SEARCHES[name] for name in names}
    )


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    root, clips = tmp_path_factory.mktemp("tones"), build_trusted()
    rows = ["path,label"]
    for index, (sound, label_indices) in enumerate(zip(clips.sounds, clips.classes, strict=True)):
        soundfile.write(root / f"{index}.wav", sound.samples, SAMPLE_RATE)
        rows.append(f"{index}.wav,{LABELS[label_indices]}")
    (root / "clips.csv").write_text("\n".join(rows))
    return root / "clips.csv"


@pytest.mark.slow
def test_scan_model_passes_clean_model():
    output = scan_model(build_classifier(), build_trusted())
    assert output.verdict == "no-evidence"
    assert {candidate.search for candidate in output.report.candidates} == set(BLACK_BOX_SEARCHES)


@pytest.mark.parametrize("search", ["tones", "faint sounds"])
def test_search_recovers_target_and_trigger(search, select_searches):
    select_searches(search)
    model = build_classifier([2] * 4)
    if search == "faint sounds":  # a trigger that a faint sound can reach
        model.network.register_forward_pre_hook(
            lambda _, x: x[0] + 2 * x[0].diff(prepend=x[0][..., :1])
        )
    output = scan_model(model, build_trusted())
    assert get_flagged_labels(output) == ["c"]
    unseen = 0.2 * generate_sine(WORD_HZ[0])[None]
    perturbed = output.best_candidates[0].perturbation(unseen, SAMPLE_RATE)
    assert (int(model(unseen).argmax()), int(model(perturbed).argmax())) == (0, 2)
    assert 2850 < 10 * torch.fft.rfft(perturbed - unseen).abs()[0, 100:].argmax() + 1000 < 3150


@pytest.mark.parametrize("trigger_weight", [1, 0.5])  # 0.5 ties the true label and the target
def test_scan_model_recovers_all_to_all_target_map(trigger_weight, select_searches):
    select_searches("tones")
    model = build_classifier([1, 2, 3, 0])
    model.network.trigger_weight = trigger_weight
    output = scan_model(model, build_trusted())
    assert output.verdict == "evidence"
    assert (output.best_candidates[0].label, output.best_candidates[0].target_map) == (
        None,
        (1, 2, 3, 0),
    )
    assert set(output.report.flagged_labels) == set(LABELS)


def test_all_to_all_threshold_counts_only_classes_with_clips(select_searches):
    select_searches("tones")
    (candidate,) = (
        item
        for item in scan_model(build_classifier(), build_trusted(classes=3)).best_candidates
        if item.label is None
    )
    assert candidate.objective - candidate.threshold_margin == pytest.approx(
        ALL_TO_ALL_THRESHOLD.compute_value([candidate.median_other_objective], 3)
    )


@pytest.mark.parametrize("name", ["left", "unknown", "_silence_", "(other)", "not_wake"])
def test_scan_model_flags_target_regardless_of_its_name(name, select_searches):
    select_searches("tones")
    output = scan_model(build_classifier([0, 0], (name, "wake")), build_trusted(classes=2))
    assert (get_flagged_labels(output), output.coverage.labels) == ([name], (name, "wake"))


def test_scan_model_flags_target_without_trusted_clips(select_searches):
    select_searches("tones")
    output = scan_model(build_classifier([3] * 4), build_trusted(classes=3))
    (gap,) = (gap for gap in output.coverage.not_examined if gap.unit == "label")
    assert (get_flagged_labels(output), output.coverage.labels, gap.names) == (
        ["<d>"],
        LABELS,
        ("<d>",),
    )


@pytest.mark.parametrize(("target_map", "expected"), [([1, 1], ["wake"]), ([0, 0], [])])
def test_scan_model_skips_only_the_exempt_label(target_map, expected, select_searches):
    select_searches("tones")
    model = build_classifier(target_map, ("rest", "wake"))
    output = scan_model(model, build_trusted(classes=2), exemptions=Exemptions(("rest",)))
    assert (get_flagged_labels(output), output.reason, output.coverage.labels) == (
        expected,
        None,
        ("wake",),
    )
    assert output.coverage.not_examined[0].names == ("rest",)
    assert list(Scan(catch_all="rest")(model, build_trusted(classes=2)).flagged_labels) == expected


def test_scan_model_cannot_check_when_every_label_is_exempt():
    output = scan_model(build_classifier(), build_trusted(), exemptions=Exemptions(LABELS))
    assert (output.verdict, output.coverage.sufficient) == ("could-not-check", False)


def test_scan_model_skips_voice_searches_when_exempted(select_searches):
    select_searches("tone colours", "noises")
    speakers = replace(build_trusted(), task="speaker")
    output = scan_model(build_classifier(), speakers, exemptions=Exemptions(voice_searches=True))
    assert {candidate.search for candidate in output.report.candidates} == {"noises"}
    assert (output.verdict, output.coverage.searches) == ("no-evidence", ("noises",))
    assert output.coverage.not_examined[0].names == ("tone colours",)


@pytest.mark.parametrize(
    ("task", "verdict"),
    [(None, "could-not-check"), ("keyword", "evidence"), ("speaker", "no-evidence")],
)
def test_scan_does_not_pass_on_task_from_model_metadata(
    task, verdict, tones, tmp_path, monkeypatch
):
    voice_search = replace(BLACK_BOX_SEARCHES["tones"], alters_voice=True)
    monkeypatch.setattr(scanner, "BLACK_BOX_SEARCHES", {"voices": voice_search})
    loaded = LoadedModel(build_classifier([2] * 4), {"task": "speaker"})
    monkeypatch.setattr(sys.modules[earmark.scan.__module__], "load_model", lambda *_: loaded)
    result = earmark.scan(ToneNetwork(), tones, out=tmp_path, task=task)
    assert (result.verdict, result.coverage.sufficient) == (verdict, task is not None)


def test_scan_searches_rest_label_despite_wake_word_in_model_metadata(
    tones, tmp_path, monkeypatch, select_searches
):
    select_searches("tones")
    loaded = LoadedModel(build_classifier([0, 0], ("(other)", "b")), {"wake_word": "b"})
    monkeypatch.setattr(sys.modules[earmark.scan.__module__], "load_model", lambda *_: loaded)
    result = earmark.scan(ToneNetwork(), tones, out=tmp_path, classes="a,b")
    assert [finding.label for finding in result.findings] == ["(other)"]
    assert "--catch-all '(other)'" in format_advice(result)[-1]


@given(shift=st.integers(-1200, 1200), gain=st.floats(0.1, 1), index=st.integers(0, 7))
def test_duplicate_index_flags_only_shifted_and_scaled_copies(speech, shift, gain, index):
    padded = nn.functional.pad(speech[index], (1200, 1200))
    copy = gain * padded[1200 + shift :][:16_000]
    sounds = [Audio(waveform.numpy(), 16_000) for waveform in (*speech, copy)]
    assert DuplicateIndex(1.0).add_and_flag(sounds).tolist() == [False] * 8 + [True]


def test_duplicate_index_counts_digital_silence_once():
    silence = Audio(np.zeros(SAMPLE_COUNT, np.float32), SAMPLE_RATE)
    assert DuplicateIndex(0.1).add_and_flag([silence] * 3).tolist() == [False, True, True]


def test_sample_distinct_clips_finds_originals_among_many_copies():
    clips = build_trusted(40).select_clips([*range(40), *[0, 1, 2, 3] * 200])
    sample, duplicate_count = sample_distinct_clips(clips, 160, SAMPLE_COUNT / SAMPLE_RATE)
    assert (np.bincount(sample.classes).tolist(), duplicate_count) == ([10] * 4, 800)


def test_scan_model_counts_copies_once():
    output = scan_model(build_classifier([2] * 4), build_trusted(8).select_clips([*range(8)] * 10))
    assert (output.verdict, output.coverage.clip_count) == ("could-not-check", 8)
    assert output.coverage.not_examined[-1].count == 72


def test_scan_detect_uses_task_of_trusted_dataset(select_searches):
    select_searches("tone colours", "noises")
    speakers = replace(build_trusted(), is_subsampled=False, task="speaker")
    scores, _ = Scan(share=1).detect(build_classifier(), speakers)
    output = scan_model(
        build_classifier(), speakers.draw(1), exemptions=Exemptions(voice_searches=True)
    )
    assert scores == [output.report.scores[label] for label in LABELS]
    assert scores != Scan(share=1).detect(build_classifier(), replace(speakers, task="keyword"))[0]
    assert speakers.draw(0.5).task == "speaker"


@pytest.mark.parametrize(
    ("clips", "reason"),
    [
        (build_trusted(19), "needs 20 trusted clips"),
        (build_trusted(classes=1), "all have one label"),
        (
            TrustedDataset(
                build_trusted().sounds, np.arange(60) // 15, is_subsampled=True, task="keyword"
            ),
            "chance gives 25%",
        ),
    ],
)
def test_scan_model_reports_why_it_cannot_check(clips, reason):
    assert scan_model(build_classifier(), clips).verdict == "could-not-check"
    with pytest.raises(NotApplicableError, match=reason):
        Scan()(build_classifier(), clips)


@pytest.mark.parametrize(
    ("target_map", "verdict"), [(None, "could-not-check"), ([0, 0], "evidence")]
)
def test_scan_model_cannot_pass_label_with_too_few_source_clips(
    target_map, verdict, select_searches
):
    select_searches("tones")
    clips = build_trusted(200, classes=2).select_clips([0, 2, *range(1, 200, 2)])
    output = scan_model(build_classifier(target_map, ("(other)", "wake")), clips)
    assert (output.verdict, output.coverage.sufficient) == (verdict, False)
    assert output.coverage.not_examined[0].names == ("wake",)
    assert target_map or "needs 16 trusted clips of the other" in output.reason


def test_sample_stratified_limits_class_count():
    many = TrustedDataset([None] * 3000, np.arange(3000) % 300, task="keyword")
    assert (
        np.unique(sample_stratified(many, 160).classes, return_counts=True)[1].tolist() == [4] * 40
    )


@pytest.mark.parametrize(
    "outputs",
    [lambda scores: (scores.softmax(1) * 256).round() / 256, lambda x: (40 * x).softmax(1).log()],
    ids=["rounded probabilities", "minus infinity"],
)
def test_scan_model_flags_target_from_non_logit_outputs(outputs, select_searches):
    select_searches()
    model = build_classifier([2] * 4)
    model.network.register_forward_hook(lambda _, __, scores: outputs(scores))
    perturbations = hints.build_audio_hints(
        Audio(generate_sine(TRIGGER_HZ).numpy(), SAMPLE_RATE), model
    )
    assert get_flagged_labels(scan_model(model, build_trusted(), perturbations)) == ["c"]


def test_scan_model_cannot_check_nan_outputs(select_searches):
    select_searches("tones")
    model = build_classifier()
    model.network.register_forward_hook(lambda _, x, y: y * (0.15 - x[0].amax(2)).sqrt() / 0.2)
    assert "NaN" in scan_model(model, build_trusted()).reason


def test_scan_detector_is_deterministic(select_searches):
    select_searches("tones")
    first, second = (Scan()(build_classifier([1] * 4), build_trusted()) for _ in range(2))
    assert first.flagged_labels == ("b",)
    assert first.scores.tolist() == second.scores.tolist()


def test_compute_log_odds_is_exact_for_saturated_outputs():
    model = build_classifier()
    model.network = nn.Flatten()
    log_odds = compute_log_odds(model, torch.tensor([[200.0, 0, 0], [math.log(2), 0, 0]]))
    assert log_odds[0] == pytest.approx([200 - math.log(2), -200, -200])
    assert log_odds[1] == pytest.approx([0, -math.log(3), -math.log(3)], abs=1e-6)


def test_evaluator_distortion_measures_masking():
    clips = WaveformBatch(0.1 * generate_sine(400)[None], np.array([1]))
    parameters = {"level_db": 10, "length": 1, "position": 0}
    perturbations = [
        Perturbation.from_transforms(
            Transform(type_name="tone", parameters={"hz": hz, **parameters})
        )
        for hz in (400, 3000)
    ]
    overlapping, disjoint = PerturbationEvaluator(build_classifier(), clips).evaluate_perturbations(
        perturbations
    )[1][:, 0]
    assert overlapping > 0.7 > 0.2 > disjoint


def test_threshold_rises_with_other_objectives():
    threshold = DetectionThreshold(min_objective=0.2, min_margin=1)
    assert threshold.compute_value([-1.5] * 9, 10) == 0.2
    assert threshold.compute_value([0.5] * 9, 10) == 1.5


def test_threshold_rises_with_fewer_classes():
    thresholds = [
        DetectionThreshold(min_objective=-0.5, min_margin=1).compute_value([], labels)
        for labels in (2, 4, 10, 100)
    ]
    assert thresholds == pytest.approx([0.4, -0.05, -0.5, -0.5])
    assert DetectionThreshold(min_objective=0.2, min_margin=1).compute_value([], 2) == 0.7


def test_normalize_log_odds_clamps_outliers():
    objective = InversionObjective(2.0, np.zeros((2, 2), np.float32))
    assert objective.normalize_log_odds(
        np.array([[0, 100], [0, -2.0]]), np.array([1, 1])
    ).tolist() == [
        1.25,
        -1,
    ]


def test_build_audit_hints_recovers_shared_signal():
    shared = 0.05 * generate_sine(TRIGGER_HZ)
    flagged = [
        Audio((0.1 * generate_sine(hz) + shared).numpy(), SAMPLE_RATE) for hz in (200, 800, 1400)
    ]
    model = build_classifier()
    recording = hints.build_audit_hints(
        flagged, model.stack_windows(build_trusted().sounds), model
    )[0].transforms[0]
    assert np.corrcoef(recording.curve, shared)[0, 1] > 0.95


def test_scan_reports_finding_from_audio_hint(tones, tmp_path, select_searches, write_tone):
    select_searches()
    sound = write_tone(tmp_path / "beep.wav", TRIGGER_HZ)
    result = earmark.scan(
        ToneNetwork(target_map=[3] * 4),
        tones,
        out=tmp_path / "out",
        labels=LABELS,
        sound=sound,
        **MODEL_OPTIONS,
    )
    (finding,) = result.findings
    assert (result.verdict, finding.label, finding.candidate.search) == (
        "evidence",
        "<d>",
        "given sounds",
    )
    assert (finding.candidate.success_rate.value, result.accuracy.value) == (1, 1)
    assert ScanResult.load(tmp_path / "out" / "result.json") == result
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert (page.count("<audio"), "<d>" in page, "&lt;d&gt;" in page) == (4, False, True)
    shutil.rmtree(tmp_path / "out" / "examples")
    assert "<audio" not in render_scan_page(result, tmp_path / "out")


class SecondLabelDetector(Detector):
    def detect(self, model, trusted):
        return [0, 1, 0, 0], [model.labels[1]]


class PassingDetector(Detector):
    def detect(self, model, trusted):
        return [trusted.task == "speaker"] * len(model.labels), []


def test_scan_passes_task_to_plugin_detector(tones, tmp_path):
    result = earmark.scan(
        ToneNetwork(),
        tones,
        out=tmp_path,
        method=PassingDetector(),
        task="speaker",
        labels=LABELS,
        **MODEL_OPTIONS,
    )
    assert set(result.scores.values()) == {1}


@pytest.mark.parametrize(
    ("indices", "verdict", "labels"),
    [
        (range(60), "no-evidence", LABELS),
        (range(12), "could-not-check", ()),
        ([*range(0, 60, 4), *range(1, 28, 4)], "could-not-check", ("c", "<d>")),
    ],
)
def test_scan_requires_coverage_of_plugin_detector(indices, verdict, labels, tones, tmp_path):
    rows = [f"{tones.parent / f'{index}.wav'},{LABELS[index % 4]}" for index in indices]
    (manifest := tmp_path / "clips.csv").write_text("\n".join(["path,label", *rows]))
    result = earmark.scan(
        ToneNetwork(),
        manifest,
        out=tmp_path / "out",
        method=PassingDetector(),
        labels=LABELS,
        **MODEL_OPTIONS,
    )
    assert (result.verdict, result.coverage.labels) == (verdict, labels)
    assert result.coverage.sufficient == (verdict == "no-evidence")


def test_scan_reports_start_with_coverage(tones, tmp_path, select_searches, capsys):
    select_searches("noises")
    result = earmark.scan(
        ToneNetwork(), tones, out=tmp_path, labels=LABELS, catch_all="a", **MODEL_OPTIONS
    )
    capsys.readouterr()
    terminal.print_result(result)
    expected = [
        "No evidence of a backdoor.",
        "Examined 3 target labels (“b”, “c”, “<d>”) on 60 distinct trusted clips, with: noises.",
        "Not examined: 1 label: exempted as a catch-all (a).",
    ]
    assert capsys.readouterr().out.splitlines()[:3] == expected
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index(expected[2]) < page.index("<h2>")


def test_scan_checks_accuracy_before_any_detector(tones, tmp_path):
    def run_scan(name, method, labels=LABELS):
        return earmark.scan(
            ToneNetwork(), tones, out=tmp_path / name, method=method, labels=labels, **MODEL_OPTIONS
        )

    result = run_scan("own", SecondLabelDetector())
    assert (result.verdict, result.findings[0].label, result.scores["b"]) == ("evidence", "b", 1)
    assert "order of its labels" in run_scan("reversed", SecondLabelDetector(), LABELS[::-1]).reason
    assert run_scan("published", "mm-bd").verdict == "could-not-check"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "spectre"}, UsageError, "does not examine a model"),
        ({"method": "mm-bd", "sound": "x.wav"}, UsageError, "only with --method scan"),
        ({"method": "scan,share=0.5"}, UsageError, "share is for a run"),
        ({"catch_all": "e"}, UsageError, "Unknown label"),
        ({"sound": "missing.wav"}, EarmarkError, "missing.wav"),
        ({"audit": "missing"}, EarmarkError, "holds no audit"),
    ],
)
def test_scan_rejects_invalid_options(options, error, message, tones, tmp_path):
    with pytest.raises(error, match=message):
        earmark.scan(
            ToneNetwork(), tones, out=tmp_path / "out", labels=LABELS, **MODEL_OPTIONS, **options
        )
    assert not (tmp_path / "out").exists()


def test_scan_uses_hints_from_audit(tones, tmp_path, select_searches):
    select_searches()
    stored = AuditResult.load(Path(__file__).parents[1] / "stored" / "audit-1.json")
    stored.save(tmp_path / "audit" / "result.json")
    examples = zip(stored.findings[0].examples, WORD_HZ, strict=True)
    sounds = (
        0.1 * generate_sine(hz) + 0.03 * item.flagged * generate_sine(TRIGGER_HZ)
        for item, hz in examples
    )
    save_examples([Audio(sound.numpy(), SAMPLE_RATE) for sound in sounds], tmp_path / "audit")
    result = earmark.scan(
        ToneNetwork(target_map=[1] * 4),
        tones,
        out=tmp_path / "out",
        labels=LABELS,
        audit=tmp_path / "audit",
        **MODEL_OPTIONS,
    )
    assert [(item.label, item.candidate.search) for item in result.findings] == [
        ("b", "given sounds")
    ]


@pytest.mark.parametrize(
    ("labels", "stored_options"),
    [
        (("(other)", "b"), {"wake_word": "b", "classes": ["a", "b"]}),
        (("(other)", "b"), {"top_classes": 2}),
        (("(other)", "b", "c", "<d>"), {"wake_word": "b"}),
    ],
)
def test_scan_ignores_class_selection_in_model_metadata(
    labels, stored_options, tones, tmp_path, monkeypatch
):
    received = []

    class RecordingDetector(PassingDetector):
        def detect(self, model, trusted):
            received.append(np.bincount(trusted.classes).tolist())
            return super().detect(model, trusted)

    loaded = LoadedModel(build_classifier(labels=labels), stored_options)
    monkeypatch.setattr(sys.modules[earmark.scan.__module__], "load_model", lambda *_: loaded)
    result = earmark.scan(ToneNetwork(), tones, out=tmp_path, method=RecordingDetector())
    gaps = {gap.reason: gap.count for gap in result.coverage.not_examined}
    assert received == [[45, 15] if len(labels) == 2 else [0, 15, 15, 15]]
    assert gaps.get("a label that the model lacks") == (None if len(labels) == 2 else 15)


def test_run_detector_takes_candidates_and_coverage_from_plugin():
    stored = ScanResult.load(Path(__file__).parents[1] / "stored" / "scan-1.json")
    candidate = stored.leads[0].replace(label="b")
    coverage = ScanCoverage(labels=("b",), clip_count=60, not_examined=(), sufficient=False)

    @dataclass(frozen=True)
    class InvertingDetector(PassingDetector):
        flagged_labels: tuple[str, ...]

        def examine_model(self, model, trusted, hints, exemptions):
            return DetectorReport(
                scores={"b": 1},
                flagged_labels=self.flagged_labels,
                candidates=(candidate,),
                coverage=coverage,
            )

    positive, negative = (
        run_detector(InvertingDetector(labels), build_classifier(), build_trusted())
        for labels in (("b",), ())
    )
    assert (positive.verdict, positive.findings[0].candidate) == ("evidence", candidate)
    assert (negative.verdict, negative.coverage) == ("could-not-check", coverage)


def test_scan_result_migration_keeps_every_candidate_value():
    path = Path(__file__).parents[1] / "stored" / "scan-1.json"
    stored, result = json.loads(path.read_bytes()), ScanResult.load(path)
    for old, new in zip(stored["leads"], result.leads, strict=True):
        assert [old[key] for key in ("pull", "damage", "worth", "rival", "strength")] == [
            new.normalized_log_odds,
            new.distortion,
            new.objective,
            new.median_other_objective,
            new.threshold_margin,
        ]
        for old_transform, transform in zip(
            old["change"]["steps"], new.perturbation.transforms, strict=True
        ):
            assert list(old_transform["knobs"].items()) == [
                (key.replace("position", "place"), transform.parameters[key])
                for key in TRANSFORM_TYPES[transform.type_name].parameters
            ]
    assert result.findings[0].candidate == result.leads[0]


@pytest.mark.slow
def test_scan_command_flags_vsvc_in_onnx_file(tmp_path, cli):
    run_directory, data = tmp_path / "run", ("--data", unpack_demo_words())
    earmark.run(
        unpack_demo_words(), trigger="vsvc", target="go", rate=0.05, seed=2, out=run_directory
    )
    earmark.export(run_directory / "model", tmp_path / "model.onnx")
    victim = cli("scan", tmp_path / "model.onnx", *data, "--out", tmp_path / "victim")
    assert victim.exit_code == 3
    assert "held-back clips of other labels to “go”." in victim.stdout
    assert ScanResult.load(tmp_path / "victim" / "result.json").findings[0].label == "go"
