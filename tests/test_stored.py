"""Files stored by every release load without loss."""

import json
import pkgutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import earmark
from earmark.cache import compute_content_key
from earmark.corpora.bundled import unpack_demo_words
from earmark.evaluation.results import RunResult, TrainResult
from earmark.metrics.classification import compute_confusion_matrix, estimate_per_class
from earmark.models import MODELS
from earmark.poisoning.plan import Plan
from earmark.records import Record
from earmark.reports.run import render_run_page

STORED = Path(__file__).parent / "stored"


def list_subclasses(cls):
    return [
        subclass for child in cls.__subclasses__() for subclass in (child, *list_subclasses(child))
    ]


for module in pkgutil.walk_packages(earmark.__path__, "earmark."):
    import_module(module.name)
RECORDS = [cls for cls in list_subclasses(Record) if cls.__module__.startswith("earmark.")]


@pytest.mark.parametrize("record_class", RECORDS)
def test_record_loads_every_version_and_rejects_newer(record_class, tmp_path):
    name, latest_version = (record_class.model_fields[key].default for key in ("format", "version"))
    for version in range(1, latest_version + 1):
        stem = f"{name.removeprefix('earmark-')}-{version}"
        path = STORED / stem / "model.json" if (STORED / stem).is_dir() else STORED / f"{stem}.json"
        record = record_class.load(path)
    stored = json.loads(path.read_bytes())
    assert record.model_dump(mode="json", exclude_unset=True) == stored
    (tmp_path / "newer.json").write_text(json.dumps({**stored, "version": latest_version + 1}))
    with pytest.raises(earmark.EarmarkError, match="Upgrade Earmark"):
        record_class.load(tmp_path / "newer.json")


def test_stored_model_reproduces_its_predictions():
    expected = TrainResult.load(STORED / "training-1.json").accuracy.confusion
    assert earmark.evaluate(STORED / "model-1", unpack_demo_words()).accuracy.confusion == expected


def test_dense_confusion_migrates_with_every_count():
    stored = json.loads((STORED / "run-1.json").read_bytes())
    result = RunResult.load(STORED / "run-1.json")
    for key in "accuracy", "twin_accuracy":
        sparse, labels = getattr(result, key).confusion, result.labels
        dense = [[sparse.get(row, {}).get(column, 0) for column in labels] for row in labels]
        assert dense == stored[key]["confusion"]


def test_record_and_page_stay_small_with_ten_thousand_labels(tmp_path):
    labels, label_indices = (
        tuple(f"speaker-{index}" for index in range(10_000)),
        np.arange(20_000) // 2,
    )
    predicted = np.where(label_indices == 7777, 0, label_indices)
    result = TrainResult.load(STORED / "training-1.json")
    accuracy = result.accuracy.replace(
        by_class=estimate_per_class(
            predicted == label_indices, label_indices, label_indices.astype(str), labels
        ),
        confusion=compute_confusion_matrix(label_indices, predicted, labels),
    )
    result.replace(labels=labels, accuracy=accuracy).save(tmp_path / "result.json")
    assert (tmp_path / "result.json").stat().st_size < 3e6
    page = render_run_page(TrainResult.load(tmp_path / "result.json"), tmp_path)
    assert len(page) < 3e5
    assert "speaker-7777" in page


def test_stored_plan_restores_triggers(speech):
    for backdoor in Plan.load(STORED / "plan-1.json").backdoors:
        assert not torch.equal(backdoor.restore_trigger()(speech, 16_000), speech)


def test_state_dict_keys_and_shapes_are_unchanged():
    for name, expected in json.loads((STORED / "weight-layouts.json").read_bytes()).items():
        with torch.device("meta"):
            network = MODELS.get_class(name)(10, *((1, 16_000) if name == "eat" else (80, 87)))
        layout = sorted((key, tuple(value.shape)) for key, value in network.state_dict().items())
        assert compute_content_key(layout)[:16] == expected, name
