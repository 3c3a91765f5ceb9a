from pathlib import Path

import pytest
from torch import nn

from earmark.audio.frontends import FRONT_ENDS
from earmark.errors import EarmarkError, UsageError
from earmark.models import Classifier
from earmark.models.loading import (
    MODEL_FORMATS,
    LoadedModel,
    ModelFormat,
    ModelSpec,
    detect_model_format,
    load_model,
)


class TFLiteStubFormat(ModelFormat[Path]):
    description = "a TFLite model"
    options = ("labels",)

    def matches(self, source):
        return isinstance(source, Path) and source.suffix == ".tflite"

    def load(self, source, spec):
        return LoadedModel(Classifier(nn.Identity(), spec.labels, FRONT_ENDS["waveform"]), {})


def test_registered_format_loads_and_rejects_other_options(tmp_path, monkeypatch):
    (path := tmp_path / "model.tflite").touch()
    monkeypatch.setitem(MODEL_FORMATS.builtins, "tflite", "")
    get_class = MODEL_FORMATS.get_class
    monkeypatch.setattr(
        MODEL_FORMATS,
        "get_class",
        lambda name: TFLiteStubFormat if name == "tflite" else get_class(name),
    )
    assert not detect_model_format(path).is_torch_module
    assert load_model(str(path), ModelSpec(labels="a,b")).classifier.labels == ("a", "b")
    with pytest.raises(UsageError, match="--window-s does not apply to a TFLite model"):
        load_model(path, ModelSpec(labels="a,b", window_s=1))


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_load_model_rejects_file_of_model_directory(tmp_path, name):
    for path in tmp_path / "model.json", tmp_path / name:
        path.touch()
    with pytest.raises(EarmarkError, match="Give its directory"):
        load_model(tmp_path / name)
