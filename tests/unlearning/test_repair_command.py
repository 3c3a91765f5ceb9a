import shutil
from dataclasses import dataclass
from itertools import cycle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import earmark
from earmark.defenses import Repair, TrustedDataset
from earmark.defenses.detectors import DetectorReport
from earmark.defenses.exemptions import Exemptions
from earmark.defenses.neural_cleanse import NeuralCleanse
from earmark.metrics import estimate_proportion
from earmark.models.loading import load_model
from earmark.reports.repair import format_advice, format_headline, render_repair_page
from earmark.scanning.coverage import ScanCoverage
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.results import TriggerCandidate
from earmark.scanning.verdict import ScanOutput
from earmark.training.prediction import predict_classes
from earmark.unlearning import validation
from earmark.unlearning.distillation import Unlearning
from earmark.unlearning.results import RepairedModel

LABELS = ("left", "no", "stop", "yes")
SHORT_REPAIR = "--method", "repair,steps=200"
FULL_RATE = estimate_proportion([True])


@dataclass(frozen=True, kw_only=True)
class NoOpRepair(Repair):
    def repair(self, model, trusted, measure):
        measure(0)


@dataclass(frozen=True, kw_only=True)
class LabelSuppressingRepair(Repair):
    def repair(self, model, trusted, measure):
        model.head().bias.data[3] = -1e4


def build_candidate(label, threshold_margin=1.0):
    pitch = Transform(type_name="pitch", parameters={"semitones": 5, "frame_ms": 128})
    tone_burst = Transform(
        type_name="pip", parameters={"hz": 7300, "level_db": 3, "length_ms": 24, "after_ms": 100}
    )
    return TriggerCandidate(
        label=label,
        target_map=(1, 2, 3, 0) if label is None else (LABELS.index(label),) * 4,
        search="tones",
        perturbation=Perturbation.from_transforms(pitch, tone_burst),
        description="<b>a pip</b>",
        success_rate=FULL_RATE,
        **dict.fromkeys(
            ("normalized_log_odds", "distortion", "objective", "median_other_objective"), 0
        ),
        threshold_margin=threshold_margin,
    )


@pytest.fixture
def stub_scan(monkeypatch):
    """Stub the scan and the rescan, which find nothing until they are given candidates."""

    def build_output(candidates, reason=None):
        coverage = ScanCoverage(labels=LABELS, clip_count=1, not_examined=(), sufficient=not reason)
        flagged = tuple(item.label for item in candidates if item.is_evidence)
        report = DetectorReport(flagged_labels=flagged, candidates=tuple(candidates))
        return ScanOutput(FULL_RATE, coverage, reason, report)

    def install_stub(*candidates, rescan_candidates=(), rescan_reason=None):
        outputs = cycle([build_output(candidates), build_output(rescan_candidates, rescan_reason)])
        monkeypatch.setattr(validation, "scan_model", lambda *_, **__: next(outputs))

    install_stub()
    return install_stub


def evaluate_model(model, words, backdoored):
    result = earmark.evaluate(model, words, trigger=backdoored / "plan.json")
    return result.benign_accuracy, result.attack_success_rate


@pytest.mark.slow
def test_repair_command_removes_finding_and_weakens_backdoor(cli, words, backdoored, tmp_path):
    completed = cli(
        "repair", backdoored, "--data", words, "--out", tmp_path, "--json", *SHORT_REPAIR
    )
    assert completed.json["suspects"][0] == "left"
    assert (
        completed.exit_code
        == {"evidence": 3, "no-evidence": 0}[completed.json["rescan"]["verdict"]]
    )
    before, after = (evaluate_model(model, words, backdoored) for model in (backdoored, tmp_path))
    assert before[1] > 0.9
    assert after[1] < 0.7  # a fifth of this victim's clips were poisoned, and 112 are trusted
    assert completed.json["findings"][0]["gone"]
    assert after[0] > before[0] - 0.07


def test_repair_unlearns_candidate_and_real_trigger(cli, stub_scan, words, backdoored, tmp_path):
    stub_scan(build_candidate("left"))
    stored = (backdoored / "model" / "model.safetensors").read_bytes()
    completed = cli(
        "repair", backdoored, "--data", words, "--out", tmp_path, "--method=repair,steps=120"
    )
    result = RepairedModel.load(tmp_path / "result.json")
    assert (result.training_clips, result.accuracy.after.total) == (112, 48)
    (finding,) = result.findings
    assert finding.moved.before.value > 0.8
    assert finding.moved.after.value < 0.3
    assert format_headline(result) in completed.stdout
    gone = result.replace(findings=[finding.replace(gone=True)])
    assert format_headline(gone).startswith(
        "The scan's finding is gone. Accuracy on 48 held-back clips"
    )
    accuracy, success = evaluate_model(tmp_path, words, backdoored)
    assert accuracy > 0.8
    assert success < 0.35
    assert (backdoored / "model" / "model.safetensors").read_bytes() == stored
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;a pip" in page
    assert page == render_repair_page(result, tmp_path)


def test_repair_reports_remaining_finding(stub_scan, words, backdoored, tmp_path):
    stub_scan(build_candidate("left"), build_candidate("no", threshold_margin=-1))
    result = earmark.repair(backdoored, words, out=tmp_path, method=NoOpRepair())
    (finding,) = result.findings
    assert finding.moved.before == finding.moved.after
    assert finding.moved.after.total == 36
    assert format_headline(result).startswith("The scan's finding is not gone")
    assert result.accuracy_lost.low < result.accuracy_lost.value == 0 < result.accuracy_lost.high


@pytest.mark.parametrize(
    ("candidates", "rescan", "status", "message"),
    [
        ([], {}, 0, "found no evidence"),
        ([build_candidate("left")], {}, 3, "not gone"),
        ([], {"rescan_candidates": [build_candidate("no")]}, 3, "--catch-all no"),
        ([], {"rescan_reason": "Too few clips."}, 1, "Could not check the repaired model"),
    ],
)
def test_repair_exit_status_reflects_repaired_model(
    cli, stub_scan, words, backdoored, tmp_path, candidates, rescan, status, message
):
    stub_scan(*candidates, **rescan)
    method = "fine-tuning,epochs=1,learning_rate=1e-6"
    completed = cli("repair", backdoored, "--data", words, "--out", tmp_path, "--method", method)
    assert (completed.exit_code, message in completed.stdout) == (status, True), completed.output
    assert (tmp_path / "model.safetensors").is_file()


def test_repair_runs_again_and_replays_the_finding_of_its_rescan(
    stub_scan, words, backdoored, tmp_path
):
    stub_scan(rescan_candidates=[build_candidate("left")])  # the second rescan finds nothing
    method = "repair,steps=1,learning_rate=1e-6"
    result = earmark.repair(backdoored, data=words, method=method, out=tmp_path)
    assert result.rescan.verdict == "no-evidence"
    assert [(finding.label, finding.gone) for finding in result.findings] == [("left", False)]
    assert (result.verdict, "left" in result.suspects) == ("evidence", True)


@pytest.fixture
def run_recorded_repair(stub_scan, backdoored, tmp_path):
    """Run a repair that changes nothing, and return the result and the clips that it was given."""

    def run(data, **options):
        received = []

        class RecordingRepair(Repair):
            def repair(self, model, trusted, measure):
                received.append(trusted)

        output_directory = tmp_path / "out"
        result = earmark.repair(
            backdoored, data, out=output_directory, method=RecordingRepair(), **options
        )
        return result, received[0]

    return run


def test_repair_passes_task_to_plugin(run_recorded_repair, words, tmp_path):
    rows = [f"{path},{path.parent.name}" for label in LABELS for path in (words / label).iterdir()]
    (manifest := tmp_path / "clips.csv").write_text("\n".join(["path,speaker", *sorted(rows)]))
    assert run_recorded_repair(manifest, task="speaker")[1].task == "speaker"


def test_repair_synthesizes_clips_for_missing_label(run_recorded_repair, words, backdoored):
    result, trusted = run_recorded_repair(words, classes="left,no,stop")
    synthetic = trusted.select_clips(np.flatnonzero(trusted.classes == 3).tolist())
    assert result.synthetic_clips == {"yes": len(synthetic.sounds)}
    assert set(predict_classes(load_model(backdoored).classifier, synthetic.sounds)) == {3}
    assert result.unmeasured_labels == ("yes",)
    assert format_headline(result).endswith("That does not cover “yes”.")


def test_repair_does_not_guess_label_with_only_synthetic_clips(
    stub_scan, words, backdoored, tmp_path
):
    options = {"classes": "left,no,stop", "method": "repair,steps=1"}
    result = earmark.repair(backdoored, words, out=tmp_path, **options)
    assert result.suspects == ("left", "no", "stop")


def test_repair_uses_out_of_vocabulary_words_as_catch_all(run_recorded_repair, words, tmp_path):
    data = shutil.copytree(words, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt"))
    (data / "yes").rename(data / "novel")
    result, trusted = run_recorded_repair(data)
    assert (result.catch_all, result.missing_labels, result.unmeasured_labels) == ("yes", (), ())
    assert (trusted.classes == 3).sum() > 20
    assert result.by_class["yes"].before.total == result.by_class["no"].before.total


def test_repair_drops_out_of_vocabulary_words_without_catch_all(
    run_recorded_repair, words, tmp_path
):
    data = shutil.copytree(words, tmp_path / "data")
    shutil.copytree(data / "yes", data / "novel")
    result, _ = run_recorded_repair(data)
    assert (result.catch_all, result.training_clips, result.unused_clips) == (None, 112, 40)


def test_repair_does_not_measure_on_copies_of_training_clips(run_recorded_repair, words, tmp_path):
    data = shutil.copytree(words, tmp_path / "data")
    for path in (data / "testing_list.txt").read_text().split()[:5]:
        source = data / path
        shutil.copy(source, source.with_stem("another_nohash_0" + source.stem[:4]))
    result, _ = run_recorded_repair(data)
    assert (result.accuracy.after.total, result.unused_clips) == (43, 5)


def test_repair_reports_high_accuracy_loss(stub_scan, words, backdoored, tmp_path):
    result = earmark.repair(backdoored, words, out=tmp_path, method=LabelSuppressingRepair())
    yes = result.by_class["yes"]
    assert (yes.before.value > 0.7, yes.after.value) == (True, 0)
    assert result.accuracy_lost.value == pytest.approx(yes.before.hits / 48, abs=0.05)
    assert any("high cost" in text for text in format_advice(result))


@pytest.mark.parametrize(
    ("candidates", "target", "suspects"),
    [
        (
            [build_candidate("no"), build_candidate("yes"), build_candidate("left", -1)],
            None,
            ["no", "yes"],
        ),
        ([build_candidate("no")], "stop", ["stop"]),
        ([build_candidate(None), build_candidate("no")], None, list(LABELS)),
        ([], None, list(LABELS)),
    ],
)
def test_select_suspected_labels_follows_evidence_and_target(candidates, target, suspects):
    trusted = TrustedDataset([None] * 4, np.arange(4), task="keyword")
    assert (
        Unlearning(target=target).select_suspected_labels(Mock(labels=LABELS), trusted, candidates)
        == suspects
    )


@pytest.mark.parametrize("candidates", [[], [build_candidate(None)]])
def test_select_suspected_labels_excludes_exempt_and_missing_labels(candidates):
    trusted = TrustedDataset([None] * 3, np.arange(3), task="keyword")
    suspects = Unlearning().select_suspected_labels(
        Mock(labels=LABELS), trusted, candidates, Exemptions(("no",))
    )
    assert suspects == ["left", "stop"]


def test_select_suspected_labels_rejects_all_to_all_without_eligible_label():
    trusted = TrustedDataset([None] * 3, np.arange(3), task="keyword")
    with pytest.raises(earmark.EarmarkError, match="exempted as a catch-all"):
        Unlearning().select_suspected_labels(
            Mock(labels=LABELS), trusted, [build_candidate(None)], Exemptions(LABELS[:3])
        )


def test_repair_passes_candidates_to_plugin(stub_scan, words, backdoored, tmp_path):
    class InformedRepair(NoOpRepair):
        def repair_after_scan(self, model, trusted, candidates, exemptions):
            return [candidate.label for candidate in candidates]

    stub_scan(build_candidate("no", -1))
    result = earmark.repair(backdoored, words, out=tmp_path, method=InformedRepair())
    assert result.suspects == ("no",)


def test_select_suspected_labels_uses_neural_cleanse_without_evidence(monkeypatch):
    monkeypatch.setattr(
        NeuralCleanse, "compute_mask_norms", lambda *_: np.array([9, 8, 3, 1, 7, 2])
    )
    model, trusted = (
        Mock(labels=(*LABELS, "go", "up")),
        TrustedDataset([None] * 6, np.arange(6), task="keyword"),
    )
    candidates = [build_candidate("no", -0.1), build_candidate("left", -0.2)]
    assert Unlearning().select_suspected_labels(model, trusted, candidates) == [
        "no",
        "yes",
        "up",
        "stop",
    ]


def test_repair_is_deterministic_for_seed(stub_scan, words, backdoored, tmp_path):
    weights = []
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        earmark.repair(backdoored, words, out=tmp_path / name, method="gn-ft,epochs=1", seed=seed)
        weights.append((tmp_path / name / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]


class WaveformModule(nn.Module):
    """A user's module that takes waveforms, and may return probabilities."""

    def __init__(self, classifier, softmax=False):
        super().__init__()
        self.inner, self.softmax = classifier, softmax

    def forward(self, waveforms):
        logits = self.inner(waveforms)
        return logits.softmax(1) if self.softmax else logits


@pytest.mark.slow
def test_repair_copies_waveform_module(stub_scan, words, backdoored, tmp_path):
    stub_scan(build_candidate("left"))
    module = WaveformModule(load_model(backdoored).classifier).train()
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    result = earmark.repair(module, words, out=tmp_path, labels=LABELS, method="repair,steps=150")
    assert module.training
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)
    assert result.findings[0].moved.after.value < 0.4
    evaluation = earmark.evaluate(
        tmp_path, words, architecture=module, trigger=backdoored / "plan.json"
    )
    assert result.opens
    assert evaluation.benign_accuracy > 0.75
    assert evaluation.attack_success_rate < 0.3


def test_repair_stores_only_weights_of_undescribable_module(stub_scan, words, backdoored, tmp_path):
    module = WaveformModule(load_model(backdoored).classifier, softmax=True)
    result = earmark.repair(
        module, words, out=tmp_path, labels=LABELS, method=LabelSuppressingRepair()
    )
    assert module.inner.head().bias[3].abs() < 10
    assert not result.opens
    assert not (tmp_path / "model.json").exists()
    module.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert module.inner.head().bias[3] == -1e4


def test_repair_trains_on_all_clips_with_check_corpus(stub_scan, words, backdoored, tmp_path):
    for label in LABELS[1:]:
        for index, file in enumerate(sorted((words / label).iterdir())[:12]):
            directory = tmp_path / ("check" if index < 2 else "data") / label
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory)
    data, out = tmp_path / "data", tmp_path / "out"
    with pytest.raises(earmark.EarmarkError, match="30 clips of --check are also in --data"):
        earmark.repair(backdoored, data, check=data, out=out)
    result = earmark.repair(
        backdoored, data, check=tmp_path / "check", out=out, method=NoOpRepair()
    )
    assert (result.training_clips, result.accuracy.after.total) == (30, 6)
    assert result.by_class["no"].before.value == 1
    assert "no clips of “left”" in format_advice(result)[0]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--method", "low-pass"], 2, "Choose --method from: repair, "),
        (["--method", "spectre"], 2, "does not change a model's weights"),
        (["--method", "repair,target=lfet"], 2, "left"),
        (["--method", "repair,steps=0"], 2, "must be from 1"),
        (["--method", "repair,steps=2,learning_rate=1000"], 1, "diverged"),
        (["--classes", "no"], 1, "one label"),
    ],
)
def test_repair_error_names_cause_and_writes_nothing(
    cli, stub_scan, words, backdoored, tmp_path, options, status, message
):
    completed = cli("repair", backdoored, "--data", words, "--out", tmp_path / "out", *options)
    assert (completed.exit_code, message in completed.stderr) == (status, True), completed.stderr
    assert not (tmp_path / "out").exists()


def test_repair_rejects_wrong_label_order(words, backdoored, tmp_path):
    module = WaveformModule(load_model(backdoored).classifier)
    with pytest.raises(earmark.EarmarkError, match="order of its labels"):
        earmark.repair(module, words, out=tmp_path, labels=LABELS[::-1])


def test_repair_rejects_onnx_file(cli, words, tmp_path):
    (tmp_path / "model.onnx").touch()
    completed = cli("repair", tmp_path / "model.onnx", "--data", words, "--out", tmp_path / "out")
    assert (completed.exit_code, "retrain on an audited corpus" in completed.stderr) == (1, True)
