"""Every trigger against every model, through a whole run at the smallest size."""

import dataclasses

import pytest

from earmark.api.options import build_trainer
from earmark.evaluation.attack_run import run_attack
from earmark.models import MODELS
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.registry import get_settings
from earmark.triggers import TRIGGERS


@pytest.fixture(scope="module")
def manifest(words, tmp_path_factory):
    rows = [
        f"{file},{label},{'train' if index else 'test'}"
        for label in ("no", "yes")
        for index, file in enumerate(sorted((words / label).iterdir())[:3])
    ]
    path = tmp_path_factory.mktemp("pairs") / "six.csv"
    path.write_text("\n".join(["path,label,split", *rows]))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS.builtins)
@pytest.mark.parametrize("name", TRIGGERS.builtins)
def test_run_completes_for_every_trigger_and_model(manifest, name, model):
    short_settings = ",steps=2,batch=4" if "steps" in get_settings(TRIGGERS.get_class(name)) else ""
    attack = make_attack(name + short_settings, AttackSpec.from_options(mode="all-to-all", count=1))
    options = {"epochs": 1, "window_s": 0.2}
    trainer = build_trainer(manifest, model, "cpu", options, attack.min_sample_rate)
    uncached = dataclasses.replace(trainer.architecture, cache_key=None)
    run = run_attack(attack, dataclasses.replace(trainer, architecture=uncached), seed=0)
    assert (run.result.poisoned_clips, run.result.backdoors[0].success.total) == (1, 2)
    assert run.victim.sample_rate >= attack.min_sample_rate
    assert run.result.training.history != run.result.twin_history
