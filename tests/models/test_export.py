import json

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import earmark
from earmark.audio.frontends import FRONT_ENDS, FrontEndSpec
from earmark.audio.resampling import resample
from earmark.errors import EarmarkError
from earmark.models import MODELS, onnx_export
from earmark.models.architecture import resolve_architecture
from earmark.models.loading import load_model


def test_exported_model_evaluates_without_options(cli, backdoored, words, tmp_path):
    file = tmp_path / "victim.onnx"
    assert "waveforms (clips, 16000) at 16000 Hz" in cli("export", backdoored, file).stdout
    attack = ("--trigger", "pbsm", "--target", "left", "--json")
    exported, original = (
        cli("evaluate", model, words, *attack).json for model in (file, backdoored)
    )
    assert exported["accuracy"] == original["accuracy"]
    assert exported["backdoors"] == original["backdoors"]

    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "clips"
    assert "DFT" not in {node.op_type for node in model.graph.node}
    (entry,) = model.metadata_props
    expected_metadata = {
        "labels": original["labels"],
        "sample_rate": 16_000,
        "window_s": 1,
        "data": {},
    }
    assert json.loads(entry.value) == expected_metadata
    assert b".py" not in b"".join(node.SerializeToString() for node in model.graph.node)

    assert "already exists" in cli("export", backdoored, file).stderr
    assert "is an ONNX file" in cli("export", file, tmp_path / "again.onnx").stderr
    assert cli("export", backdoored, tmp_path / "victim.pt").exit_code == 2


@settings(max_examples=25)
@given(n_fft=st.integers(64, 1024), hop=st.integers(16, 1100), samples=st.integers(1, 16_000))
def test_convolved_log_mel_matches_log_mel(speech, n_fft, hop, samples):
    front_end = FrontEndSpec(n_fft=n_fft, hop=hop, bands=20)
    tone = torch.arange(16_000).mul(0.3).sin()
    waveforms = torch.stack([*speech[:2], tone, 0 * tone])[:, :samples]
    actual, expected = (
        onnx_export.ConvolvedLogMel(front_end)(waveforms),
        front_end.build_feature_extractor()(waveforms),
    )
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)  # decibels


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS.builtins)
def test_exported_network_matches_torch(name, speech, tmp_path):
    torch.manual_seed(0)
    front_end = FRONT_ENDS["waveform" if name == "eat" else "paper"]
    model = resolve_architecture(name).build_classifier("abc", front_end, 1.0)
    waveforms = resample(speech[:3], 16_000, front_end.sample_rate)
    for layer in model.modules():
        layer.momentum = 1.0  # so that one batch sets the statistics, and logits follow the input
    with torch.no_grad():
        model(waveforms)
        expected = model.eval()(waveforms)
    assert expected.std(0).max() > 1e-3

    earmark.export(model, tmp_path / "model.onnx")
    exported = load_model(tmp_path / "model.onnx").classifier
    assert exported.network.file.input.shape == ["clips", front_end.sample_rate]
    for count in 1, 3:
        torch.testing.assert_close(
            exported(waveforms[:count]), expected[:count], atol=2e-4, rtol=1e-3
        )


def test_export_preserves_wake_word(speech, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8000, 1), nn.Sigmoid())
    earmark.export(net, tmp_path / "net.onnx", labels=["yes"], sample_rate=8000)
    model, data_options = load_model(tmp_path / "net.onnx")
    assert (model.labels, model.sample_rate) == (("(other)", "yes"), 8000)
    assert data_options == {"wake_word": "yes"}
    torch.testing.assert_close(model(speech[:, ::2]).softmax(1)[:, 1:], net(speech[:, ::2]))


def test_export_rejects_mismatched_logits(tmp_path):
    class ExportDependentLinear(nn.Linear):
        def forward(self, waveforms):
            return super().forward(waveforms) + float(torch.compiler.is_exporting())

    with pytest.raises(EarmarkError, match="differ from torch's by up to 1"):
        earmark.export(ExportDependentLinear(16_000, 2), tmp_path / "net.onnx", labels="a,b")
    assert not list(tmp_path.iterdir())


def test_export_reports_fixed_batch_size(capsys, tmp_path):
    class FixedBatchLinear(nn.Linear):
        def forward(self, waveforms):
            return super().forward(waveforms.view(len(waveforms), -1))

    earmark.export(FixedBatchLinear(16_000, 2), tmp_path / "net.onnx", labels="a,b")
    assert "exactly 2 clips" in capsys.readouterr().err


def test_export_names_missing_dependencies(monkeypatch, tmp_path):
    monkeypatch.setattr(onnx_export, "find_spec", lambda _: None)
    with pytest.raises(EarmarkError, match="pip install onnx onnxscript"):
        earmark.export(nn.Linear(16_000, 2), tmp_path / "net.onnx", labels="a,b")
