import copy
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from earmark.api.options import build_trainer
from earmark.defenses import DEFENSES, Detector, Filter, InputCheck, Repair
from earmark.defenses.fine_tuning import FineTuning
from earmark.defenses.pruning import Pruning
from earmark.errors import EarmarkError, UsageError
from earmark.evaluation.attack_run import run_attack
from earmark.evaluation.defense_metrics import evaluate_defenses, make_defenses
from earmark.evaluation.results import RunResult
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.reports.defenses import build_sections
from earmark.triggers import Pitch

ATTACK = make_attack("pbsm", AttackSpec.from_options(target="left", rate=0.2))
OPTIONS = ["--trigger", "pbsm", "--target", "left", "--rate", "0.2", "--epochs", "20"]


@pytest.fixture(scope="module")
def trainer(words):
    return build_trainer(words, "tcresnet", "cpu", {"epochs": 20})


@pytest.fixture(scope="module")
def run(trainer):
    return run_attack(ATTACK, trainer, 0)


class ToneFilter(Filter):
    """Scores clips by the energy at the frequency of PBSM's tone burst."""

    def screen(self, suspects):
        spectra = np.abs(np.fft.rfft(suspects.model.stack_windows(suspects.sounds).numpy()))
        scores = spectra[:, 7300:7400].mean(1)
        return scores, scores > 5


def test_filter_is_measured_against_poisoned_clips(run, trainer):
    (result,) = evaluate_defenses(run, trainer, [ToneFilter()], 0)
    detection, poisoned = result.detection, run.result.poisoned_clips
    assert detection.auroc.value == detection.recall.value == detection.precision.value == 1
    assert (detection.false_alarms.hits, detection.false_alarms.total) == (0, 128 - poisoned)
    assert result.flagged == {"left": poisoned}


def test_clip_order_does_not_leak_poison(run, trainer):
    class NeighborLabelFilter(Filter):
        def screen(self, suspects):
            assert suspects.speakers.dtype.kind == "i"
            is_mismatched = suspects.classes != np.roll(suspects.classes, 1)
            return is_mismatched, is_mismatched

    assert (
        next(evaluate_defenses(run, trainer, [NeighborLabelFilter()], 0)).detection.auroc.value
        < 0.6
    )


SHORT_SETTINGS = {
    "neural-cleanse": ",rounds=8,steps=8,batch=4,patience=1",
    "strip": ",overlays=2",
    "fine-pruning": ",epochs=2",
    "anp": ",steps=2,threshold=0.1,max_loss=1",
    "ft-sam": ",epochs=2",
    "gn-ft": ",epochs=2",
}
PUBLISHED = [
    name
    for name, import_path in DEFENSES.builtins.items()
    if import_path.startswith("earmark.defenses.")
]


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "pitch-only"])
def test_defense_starts_from_victim_and_does_not_modify_it(name, run, trainer):
    before = copy.deepcopy(run.victim)
    (result,) = evaluate_defenses(
        run, trainer, make_defenses(name + SHORT_SETTINGS.get(name, ""), ATTACK), 0
    )
    assert result.name == name
    torch.testing.assert_close(run.victim.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert repr(run.victim) == repr(before)
    if result.kind == "repair":
        assert result.points[0].accuracy == run.result.accuracy.overall
        assert result.points[0].success == (run.result.backdoors[0].success,)
        assert result.twin.position == result.points[-1].position
        assert result.best.accuracy.value >= run.result.benign_accuracy - 0.02
    elif result.kind == "detector":
        assert tuple(result.victim.scores) == tuple(result.twin.scores) == run.victim.labels
        assert result.victim.scores != result.twin.scores
    elif result.kind == "inputs":
        assert result.detections[0].recall.total == run.result.backdoors[0].success.total
    elif name == "mm-bd":
        assert "The model has 4" in result.reason
    else:
        assert result.detection.recall.total == run.result.poisoned_clips


class ToneCheck(InputCheck):
    """Scores clips by the energy at the frequency of PBSM's tone burst."""

    def score(self, model, trusted, sounds):
        trusted_samples = {sound.samples.tobytes() for sound in trusted.sounds}
        assert not any(sound.samples.tobytes() in trusted_samples for sound in sounds)
        return np.abs(np.fft.rfft(model.stack_windows(sounds).numpy()))[:, 7300:7400].mean(1)


def test_input_check_threshold_gives_requested_false_alarm_rate(run, trainer):
    strict, lax = evaluate_defenses(
        run, trainer, [ToneCheck(false_alarms=0), ToneCheck(false_alarms=0.5)], 0
    )
    assert strict.threshold > lax.threshold
    for result, expected in (strict, 0), (lax, 0.5):
        (detection,) = result.detections
        assert detection.auroc.value == detection.recall.value == 1
        assert (detection.recall.total, detection.false_alarms.total) == (24, 32)
        assert detection.false_alarms.value == expected


@dataclass(frozen=True)
class ConstantDetector(Detector):
    """Flags a fixed label, and modifies the model that it is given."""

    label: str = ""

    def detect(self, model, trusted):
        scores = model.head().bias.tolist()
        model.head().bias.data.zero_()
        return scores, [self.label] if self.label else []


def test_detector_runs_on_victim_and_clean_model(run, trainer):
    results = tuple(
        evaluate_defenses(
            run, trainer, [ConstantDetector("left"), ConstantDetector("no"), ConstantDetector()], 0
        )
    )
    for verdict, model in (results[2].victim, run.victim), (results[2].twin, run.clean_model):
        assert list(verdict.scores.values()) == model.head().bias.tolist() != [0] * 4
    (section,) = build_sections(run.result.replace(defenses=results))
    outcomes = ["caught", "false alarm", "wrong label", "false alarm", "missed", "right"]
    assert [row[2] for row in section.rows] == outcomes


@pytest.mark.parametrize("quick", [Pruning(), FineTuning(epochs=2)])
def test_cached_activations_give_same_curve(quick, run, trainer):
    slow = type("Slow", (type(quick),), {"reach": "front end"})(**vars(quick))
    first, second = evaluate_defenses(run, trainer, [quick, slow], 0)
    assert (first.points, first.twin) == (second.points, second.twin)


def test_repair_gets_only_clean_clips_and_runs_on_clean_model(run, trainer):
    class ConstantOutputRepair(Repair):
        def repair(self, model, trusted, measure):
            assert len(trusted.sounds) == 128 - run.result.poisoned_clips
            model.train()
            model.head().bias.data[model.labels.index("left")] = 1e6
            measure(1)
            assert model.network.training

    (result,) = evaluate_defenses(run, trainer, [ConstantOutputRepair()], 0)
    for point in *result.points, result.twin:
        assert (point.accuracy.value, point.mean_success) == (0.25, 1)
    assert result.best is None


def test_repair_without_measurement_is_rejected(run, trainer):
    class NoMeasurementRepair(Repair):
        def repair(self, model, trusted, measure):
            pass

    results = evaluate_defenses(run, trainer, [Pruning(), NoMeasurementRepair()], 0)
    assert next(results).name == "pruning"
    with pytest.raises(EarmarkError, match="must call measure"):
        next(results)


def test_pitch_only_query_equals_pitch_trigger(run, trainer):
    (result,) = evaluate_defenses(run, trainer, make_defenses("pitch-only", ATTACK), 0)
    test_set = run.test_sets.build_triggered(ATTACK.backdoors[0], Pitch())
    assert result.success == {0: test_set.measure_hit_rate(run.victim)}
    assert result.clean_model_success == {0: test_set.measure_hit_rate(run.clean_model)}


@dataclass(frozen=True)
class UnserializableFilter(ToneFilter):
    table: object = field(default_factory=object)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ("specter", "Did you mean 'spectre'"),
        ("pitch-only", "as pbsm does"),
        ("earmark.triggers:PBSM", "is not a defense"),
        ("earmark.defenses:Filter", "abstract"),
        (Pruning, "is not a defense"),
        (UnserializableFilter(), "settings.table"),
    ],
)
def test_make_defenses_rejects_invalid_spec(specs, message):
    with pytest.raises(UsageError, match=message):
        make_defenses(specs, make_attack("pitch", AttackSpec.from_options(target="left")))


def test_run_command_stores_and_reports_each_result_kind(cli, words, tmp_path):
    names = ["spectre", "spectre,expected_rate=0.2", "pruning", "pitch-only", "mm-bd"]
    names += [name + SHORT_SETTINGS[name] for name in ("neural-cleanse", "strip")]
    specs = [part for name in names for part in ("--defense", name)]
    process = cli("run", words, *OPTIONS, *specs, "--out", tmp_path / "run")
    assert process.exit_code == 0
    result = RunResult.load(tmp_path / "run" / "result.json")
    kinds = ["filter", "filter", "repair", "query", "could-not-check", "detector", "inputs"]
    assert [defense_result.kind for defense_result in result.defenses] == kinds
    page = (tmp_path / "run" / "report.html").read_text()
    for text in process.stdout, page:
        assert f"{result.defenses[1].detection.auroc.value:.3f}" in text
        assert f"{result.defenses[-1].detections[0].auroc.value:.3f}" in text
        for expected_text in "pitch only", "Could not check", "Labels accused":
            assert expected_text in text
    assert "spectre,expected_rate=0.2" in page
    assert "expected_rate=None" not in page
    assert "Within the target class" in page
    assert page.count("Accuracy and attack success along") == 1


def test_documented_examples_run(run, trainer, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "defenses.md").read_text()
    (tmp_path / "my_defenses.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", manual, re.S))
    )
    monkeypatch.syspath_prepend(tmp_path)
    names = [f"my_defenses:{name}" for name in ("Quiet", "Heavy", "Confidence", "Shrink")]
    quiet, heavy, confidence, shrink = evaluate_defenses(
        run, trainer, make_defenses(names, ATTACK), 0
    )
    assert (heavy.kind, heavy.measure, confidence.kind) == ("detector", "weight norm", "inputs")
    assert (quiet.name, sum(quiet.flagged.values())) == ("my_defenses:Quiet", 2)
    assert [point.position for point in shrink.points] == [1, 2, 3]


def test_filter_receives_true_poison_rate_by_default(run, trainer):
    names = ["spectral-signatures", "spectral-signatures,expected_rate=0.01,layer=blocks.1"]
    default, explicit = evaluate_defenses(run, trainer, make_defenses(names, ATTACK), 0)
    assert default.expected_rate == run.result.poisoned_clips / 128
    assert (explicit.expected_rate, explicit.layer) == (0.01, "blocks.1")
    assert set(explicit.flagged.values()) == {2}
    assert min(default.flagged.values()) > 2
    assert default.within_targets.recall.total == run.result.poisoned_clips
    assert default.within_targets.false_alarms.total == 32


def test_filter_that_modifies_its_input_affects_no_result(run, trainer):
    class ModifyingFilter(ToneFilter):
        def screen(self, suspects):
            suspects.classes[:] = suspects.speakers[:] = 0
            for parameter in suspects.model.parameters():
                parameter.data.zero_()
            return super().screen(suspects)

    (published,) = make_defenses("spectral-signatures", ATTACK)
    expected = evaluate_defenses(run, trainer, [ToneFilter(), published], 0)
    actual = evaluate_defenses(run, trainer, [ModifyingFilter(), published], 0)
    for result, expected_result in zip(actual, expected, strict=True):
        assert result.flagged == expected_result.flagged
        assert result.detection == expected_result.detection
        assert result.within_targets == expected_result.within_targets


def test_unknown_layer_is_refused_before_training(cli, words, tmp_path, monkeypatch):
    monkeypatch.setattr("earmark.api.run.execute_run", lambda *_: pytest.fail("training started"))
    process = cli("run", words, *OPTIONS, "--defense", "spectre,layer=x", "--out", tmp_path / "run")
    assert process.exit_code == 2
    assert "blocks.0" in process.stderr
