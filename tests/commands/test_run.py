import json
import re
import shutil

import numpy as np
import pytest
import torch

import earmark
from earmark.evaluation.results import RunResult
from earmark.triggers import PBSM

QUICK_ARGUMENTS = ("--trigger", "pbsm", "--target", "left", "--count", "8", "--epochs", "1")


def test_run_backdoors_victim_but_not_clean_model(backdoored):
    result = RunResult.load(backdoored / "result.json")
    assert result.benign_accuracy > 0.85
    assert result.attack_success_rate > 0.9 > 0.5 > result.controls["clean_model_success_rate"]
    (backdoor,) = result.backdoors
    assert (result.poisoned_clips, backdoor.success.total) == (26, 24)
    assert set(backdoor.by_class) == {"no", "stop", "yes"}
    assert sum(sum(row.values()) for row in result.accuracy.confusion.values()) == 32


def test_evaluate_reproduces_run_metrics(backdoored, words, cli):
    stored = json.loads((backdoored / "result.json").read_text())
    victim = cli(
        "evaluate", backdoored / "model", words, "--trigger", "pbsm", "--target", "left", "--json"
    ).json
    assert (victim["benign_accuracy"], victim["attack_success_rate"]) == (
        stored["benign_accuracy"],
        stored["attack_success_rate"],
    )
    clean_result = earmark.evaluate(
        backdoored / "clean-model", words, trigger=backdoored / "plan.json"
    )
    assert clean_result.benign_accuracy == stored["controls"]["clean_model_accuracy"]
    assert clean_result.attack_success_rate == stored["controls"]["clean_model_success_rate"]


def test_run_report_is_self_contained(backdoored):
    page = (backdoored / "report.html").read_text("utf-8")
    assert "After 26 poisoned clips (20.31% of the training set), the pbsm trigger sends" in page
    assert page.count("<audio") == 8
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}


def test_report_reproduces_page_and_preserves_edited_page(backdoored, tmp_path, cli):
    page = shutil.copytree(backdoored, tmp_path / "run") / "report.html"
    page.write_text("my notes")
    assert "Attack success" in cli("report", page.parent).stdout
    assert page.read_text() == "my notes"
    assert "report.html is in the way" in cli("report", page.parent, "--overwrite").stderr
    page.unlink()
    earmark.report(page.parent)
    earmark.report(page.parent, overwrite=True)
    assert page.read_bytes() == (backdoored / "report.html").read_bytes()


def test_json_output_is_the_stored_record(words, tmp_path, cli):
    printed = cli("run", words, *QUICK_ARGUMENTS, "--out", tmp_path, "--json").json
    assert printed == json.loads((tmp_path / "result.json").read_text())
    assert printed["poisoned_clips"] == 8
    assert printed["accuracy_variance"] == pytest.approx(
        printed["controls"]["clean_model_accuracy"] - printed["benign_accuracy"]
    )


def test_multiple_backdoors_give_prediction_matrix(words, tmp_path):
    triggers = [PBSM(semitones=0, low_hz=hz, high_hz=hz + 600, pip_ms=200) for hz in (3000, 6000)]
    result = earmark.run(
        words, trigger=triggers, target=["left", "no"], count=20, epochs=20, out=tmp_path
    )
    first, second = (backdoor.answers for backdoor in result.backdoors)
    assert min(first["left"], second["no"]) > 0.8 > 0.2 > max(first["no"], second["left"])
    assert "Which trigger fires which target" in (tmp_path / "report.html").read_text("utf-8")


def test_wake_word_model_stores_data_options(words, tmp_path):
    trained = earmark.train(
        words, wake_word="stop", split="speaker", split_seed=3, epochs=5, out=tmp_path
    )
    assert trained.accuracy.wake_word.false_accepts.total == 12
    assert earmark.evaluate(tmp_path, words).accuracy == trained.accuracy


def test_run_escapes_labels_and_counts_damaged_files(words, tmp_path, cli):
    label = "<img src=x onerror=alert(1)>[red]$\\frac$"
    rows = [f"{file},{file.parent.name.replace('left', label)}" for file in words.glob("*/*")]
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    (tmp_path / "m.csv").write_text("\n".join(["path,label", "bad.wav,no", *rows]))
    outcome = cli(
        "run",
        tmp_path / "m.csv",
        *QUICK_ARGUMENTS[:3],
        label,
        *QUICK_ARGUMENTS[4:],
        "--out",
        tmp_path / "out",
    )
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert label in outcome.stdout
    assert "<img src=x" not in page
    for text in outcome.stdout, page:
        assert "1 unusable clips were left out, such as bad.wav: damaged" in text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--classes", "left,nope"], 1, "Unknown label 'nope'"),
        (["--classes", "left"], 1, "at least two classes"),
        (["--model", "resnet-18"], 2, "Did you mean 'resnet18'"),
        (["--recipe", "slow"], 2, "'fast' or 'paper'"),
        (["--device", "tpu"], 2, "Unknown device 'tpu'. Give auto, cpu, cuda"),
        (["--recipe", "paper", "--learning-rate", "1e6"], 1, "Training diverged"),
    ],
)
def test_failed_run_reports_cause_and_writes_nothing(
    words, tmp_path, cli, arguments, status, message
):
    outcome = cli("run", words, *QUICK_ARGUMENTS, *arguments, "--out", tmp_path / "out", "--json")
    assert outcome.exit_code == status
    assert message in outcome.stderr
    assert message in outcome.json["error"]
    assert not (tmp_path / "out").exists()


def test_run_preserves_existing_results(words, backdoored, cli):
    before = (backdoored / "result.json").read_bytes()
    outcome = cli("run", words, *QUICK_ARGUMENTS, "--out", backdoored)
    assert (outcome.exit_code, "already holds other results" in outcome.stderr) == (1, True)
    assert (backdoored / "result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"seed": "1"}, "must be an integer"),
        ({"learning_rate": 1e40}, "learning_rate"),
        ({"trigger": [], "target": None}, "no trigger"),
        ({"trigger": "pathlib:Path"}, "not a trigger"),
        ({"trigger": PBSM}, "not a trigger"),
    ],
)
def test_run_rejects_invalid_arguments(words, tmp_path, options, message):
    with pytest.raises(earmark.EarmarkError, match=message):
        earmark.run(words, out=tmp_path, **{"trigger": "pbsm", "target": "no", **options})


def test_run_accepts_numpy_scalars_and_torch_devices(words, tmp_path):
    options = {"count": np.int64(8), "seed": np.int64(1), "device": torch.device("cpu")}
    result = earmark.run(words, trigger="pbsm", target="no", epochs=1, out=tmp_path, **options)
    assert (result.poisoned_clips, result.training.seed) == (8, 1)


def test_all_to_all_evaluation_uses_plan_order_and_split(words, tmp_path):
    options = {"classes": "yes,stop,no", "split": "random", "mode": "all-to-all", "rate": 0.45}
    options["trigger"] = PBSM(semitones=0, pip_ms=400)
    run_result = earmark.run(words, out=tmp_path / "run", **options)
    copy = earmark.poison(words, tmp_path / "copy", **options)
    earmark.train(copy.out, out=tmp_path / "model")
    on_copy, on_original = (
        earmark.evaluate(tmp_path / "model", data, trigger=copy.manifest)
        for data in (copy.out, words)
    )
    assert min(run_result.attack_success_rate, on_copy.attack_success_rate) > 0.7
    assert on_original.corpus.test_clips == run_result.corpus.test_clips == 12
    assert on_original.attack_success_rate == on_copy.attack_success_rate


def test_evaluate_rejects_directory_with_two_models(backdoored, words, tmp_path):
    both = shutil.copytree(backdoored, tmp_path / "both")
    shutil.copytree(backdoored / "clean-model", both, dirs_exist_ok=True)
    with pytest.raises(earmark.EarmarkError, match="two models"):
        earmark.evaluate(both, words)


@pytest.mark.slow
def test_run_succeeds_on_real_speech(real_speech, tmp_path):
    result = earmark.run(
        real_speech("commands"), trigger="pbsm", target="left", rate=0.01, out=tmp_path
    )
    assert result.poisoned_clips == 150
    assert result.benign_accuracy >= 0.945
    assert result.attack_success_rate >= 0.97
    assert result.controls["clean_model_success_rate"] < 0.2


def test_failed_defense_preserves_trained_models(words, tmp_path, cli):
    defense = "fine-tuning,learning_rate=1000,epochs=3"
    outcome = cli("run", words, *QUICK_ARGUMENTS, "--defense", defense, "--out", tmp_path)
    assert (outcome.exit_code, "results up to there" in outcome.stderr) == (1, True)
    assert "Fine-tuning diverged" in RunResult.load(tmp_path / "result.json").notes[-1]


def test_test_trigger_replaces_training_trigger(words, tmp_path, cli):
    result = cli(
        "run", words, *QUICK_ARGUMENTS, "--test-trigger", "ultrasonic", "--out", tmp_path, "--json"
    ).json
    assert result["conditions"]["test_trigger"]["name"] == "ultrasonic"
    assert any("erases the Ultrasonic trigger" in note for note in result["notes"])
