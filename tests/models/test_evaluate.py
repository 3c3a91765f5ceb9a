import shutil
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn

import earmark
from earmark.errors import EarmarkError
from earmark.evaluation.results import RESULT_FILENAME, RunResult
from earmark.evaluation.room import Room
from earmark.triggers import Trigger

LABEL_ORDER = ("yes", "silence", "left", "stop", "no")


@dataclass(frozen=True, kw_only=True)
class Spy(Trigger):
    """An identity trigger that records its fitting inputs."""

    seen: dict = field(default_factory=dict, repr=False)

    def fit(self, materials):
        context = materials.surroundings
        self.seen.update(surrogate=context.surrogate(1), target=context.target)
        self.seen["targets"] = context.clips(1000, 16_000)[1].tolist()
        return replace(self, state={"fitted": torch.ones(1)})

    def apply(self, waveforms, sample_rate, seeds):
        return waveforms


def record_fitting_inputs(words, **options):
    spy = Spy()
    result = earmark.evaluate(
        nn.Linear(16_000, 5), words, labels=LABEL_ORDER, trigger=spy, **options
    )
    assert "fitted afresh" in result.notes[-1]
    return spy.seen


def test_evaluate_reproduces_run_metrics(backdoored, words):
    run = RunResult.load(backdoored / RESULT_FILENAME)
    repeated = earmark.evaluate(backdoored, words, trigger=backdoored / "plan.json")
    assert (repeated.accuracy, repeated.attack_success_rate) == (
        run.accuracy,
        run.attack_success_rate,
    )


def test_evaluate_warns_about_non_test_split(backdoored, words):
    result = earmark.evaluate(backdoored, words, on="validation")
    assert result.accuracy.overall.total == 16
    assert "validation clips, which the model may have been trained on" in result.notes[-1]


def test_evaluate_matches_labels_by_name(backdoored, words, tmp_path):
    shutil.copytree(words, tmp_path / "fewer", ignore=shutil.ignore_patterns("left"))
    all_classes = earmark.evaluate(backdoored, words).accuracy.by_class
    class_subset = earmark.evaluate(backdoored, tmp_path / "fewer").accuracy.by_class
    assert class_subset == {label: rate for label, rate in all_classes.items() if label != "left"}


def test_surrogate_uses_model_label_order(words):
    seen = record_fitting_inputs(words, target="left")
    assert seen["surrogate"].labels[seen["target"]] == "left"
    assert set(seen["targets"]) == {seen["target"]}


def test_all_to_all_targets_follow_model_label_order(words):
    seen = record_fitting_inputs(words, mode="all-to-all")
    target_labels = {seen["surrogate"].labels[output] for output in seen["targets"]}
    assert target_labels == {"silence", "stop", "no", "yes"}


def test_trigger_fitting_rejects_target_without_clips(words):
    with pytest.raises(EarmarkError, match="no training clips of 'silence'"):
        record_fitting_inputs(words, target="silence")


def test_evaluate_accepts_room_as_text_or_object(cli, backdoored, words, write_tone, tmp_path):
    response = write_tone(tmp_path / "response.wav", seconds=0.001)
    text = f"impulses={response},snr_db=-20"
    from_text = cli("evaluate", backdoored, words, "--room", text, "--json").json
    assert from_text["conditions"]["room"]["settings"]["snr_db"] == -20
    assert from_text["benign_accuracy"] < earmark.evaluate(backdoored, words).benign_accuracy - 0.2
    from_object = earmark.evaluate(backdoored, words, room=Room(impulses=response, snr_db=-20))
    assert from_object.benign_accuracy == from_text["benign_accuracy"]
