"""Unusual inputs of ONNX files, graphs that never end, and other model formats."""

import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.helper import make_tensor_value_info as make_value

import earmark
from earmark.errors import EarmarkError
from earmark.models.loading import ModelSpec, load_model

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
FREQUENCIES_HZ = {"high": 3000, "low": 500, "middle": 1500}
LABELS = [*FREQUENCIES_HZ]


def save_model(directory, nodes, inputs, **constants):
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    values = [make_value(*item) for item in inputs]
    graph = helper.make_graph(nodes, "test", values, [make_value("y", FLOAT, None)], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (path := directory / "model.onnx").write_bytes(model.SerializeToString())
    return path


def save_tone_detector(directory, scale=1, input_type=FLOAT, sample_count=16_000):
    """Write a model that answers `high` unless a tone's amplitude passes a tenth of `scale`.

    Its outputs for quiet input are near (1, 0, 0), which looks like probabilities.
    """
    phases = 2 * np.pi * np.outer(np.arange(sample_count) / 16_000, [*FREQUENCIES_HZ.values()])
    nodes = [
        make_node("Cast", ["x"], ["samples"], to=FLOAT),
        make_node("Gemm", ["samples", "sines", "bias"], ["y"]),
    ]
    sines = np.float32(np.sin(phases) * 20 / sample_count / scale)
    inputs = [("x", input_type, ["n", sample_count])]
    return save_model(directory, nodes, inputs, sines=sines, bias=np.float32([1, 0, 0]))


def save_endless_loop(directory, operator):
    """Write a `Loop` of 2^62 iterations. With no operator, ONNX Runtime cannot terminate it."""
    inputs = [make_value("i", INT64, []), make_value("go", BOOL, []), make_value("a", FLOAT, None)]
    nodes = [make_node(operator, ["a"], ["b"])] if operator else []
    outputs = [inputs[1], make_value("b" if operator else "a", FLOAT, None)]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    loop = make_node("Loop", ["count", "true", "x"], ["y"], body=body)
    return save_model(directory, [loop], [("x", FLOAT, ["n", 16_000])], count=2**62, true=True)


def load_onnx(path, **options):
    return load_model(path, ModelSpec.from_options(labels=LABELS, **options)).classifier


@pytest.fixture
def tones(tmp_path, write_tone):
    for label, hz in FREQUENCIES_HZ.items():
        for index in range(6):
            write_tone(tmp_path / f"tones/{label}/{index}.wav", hz, seconds=1 - index / 100)
    return tmp_path / "tones"


@pytest.mark.parametrize(
    ("scale", "input_type", "options", "expected_accuracy", "is_noted"),
    [
        (1, FLOAT, {}, 1, False),
        (32768, FLOAT, {}, 1, True),
        (32768, FLOAT, {"waveform_scale": 32768}, 1, False),
        (32768, FLOAT, {"waveform_scale": 1}, 1 / 3, False),
        (32768, TensorProto.INT16, {}, 1, False),
    ],
)
def test_evaluate_finds_waveform_scale(
    tmp_path, tones, scale, input_type, options, expected_accuracy, is_noted
):
    path = save_tone_detector(tmp_path, scale, input_type)
    result = earmark.evaluate(path, tones, labels=LABELS, on="all", **options)
    assert result.benign_accuracy == expected_accuracy
    assert any("--waveform-scale" in note for note in result.notes) == is_noted


def test_evaluate_names_assumed_sample_rate_and_window(tmp_path, tones):
    path = save_tone_detector(tmp_path, sample_count=44_032)
    note = earmark.evaluate(path, tones, labels=LABELS, on="all").notes[0]
    assert "16 kHz (--sample-rate), a window of 2.752 s" in note
    notes = earmark.evaluate(path, tones, labels=LABELS, on="all", sample_rate=44_100).notes
    assert not any("--sample-rate" in note for note in notes)


@pytest.mark.parametrize(
    ("name", "shape"), [("length", ["n"]), ("x_lens", ["n", 1]), ("attention_mask", ["n", "t"])]
)
def test_length_and_mask_inputs_cover_the_window(tmp_path, name, shape):
    nodes = [
        make_node("Cast", [name], ["floats"], to=FLOAT),
        make_node("Flatten", ["floats"], ["flat"]),
        make_node("ReduceSum", ["flat", "axes"], ["total"]),
        make_node("Gemm", ["x", "zeros", "total"], ["y"]),
    ]
    inputs = [(name, INT64, shape), ("x", FLOAT, ["n", 8000])]
    path = save_model(tmp_path, nodes, inputs, axes=[1], zeros=np.zeros((8000, 3), np.float32))
    assert load_onnx(path)(torch.zeros(2, 8000)).tolist() == [[8000] * 3] * 2


def test_short_flat_input_needs_a_front_end(tmp_path):
    path = save_tone_detector(tmp_path, sample_count=1960)
    with pytest.raises(EarmarkError, match=r"1,960 values.*--front-end"):
        load_onnx(path)
    assert load_onnx(path, front_end="waveform").window_s == 0.1225


def test_quantized_input_is_refused(tmp_path):
    with pytest.raises(EarmarkError, match="Export it with a float input"):
        load_onnx(save_tone_detector(tmp_path, input_type=TensorProto.INT8))


def test_endless_loop_times_out(tmp_path, monkeypatch):
    path = save_endless_loop(tmp_path, "Neg")
    monkeypatch.setattr("earmark.models.onnx_network.TIMEOUT_S", 1)
    with pytest.raises(EarmarkError, match="passed the timeout of 1 s"):
        load_onnx(path)


_ANNOUNCE_RUN = """
import signal
import earmark.cli
from earmark.models.onnx_runtime import import_onnxruntime

session_class = import_onnxruntime().InferenceSession
original_run = session_class.run

def announce_run(*arguments):
    print("running", flush=True)
    return original_run(*arguments)

session_class.run = announce_run
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
earmark.cli.main()
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.parametrize("operator", ["Neg", None])
def test_interrupt_ends_endless_loop_with_status_130(tmp_path, tones, operator):
    arguments = "evaluate", save_endless_loop(tmp_path, operator), tones, "--labels", "a,b"
    command = [sys.executable, "-c", _ANNOUNCE_RUN, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=50)[1]
        finally:
            process.kill()
    assert (process.returncode, stderr.strip()) == (130, b"")


@pytest.mark.slow
def test_export_command_exits_without_leak_warnings(backdoored, tmp_path):
    command = [sys.executable, "-m", "earmark", "export", backdoored, tmp_path / "model.onnx"]
    assert b"nanobind" not in subprocess.run(command, capture_output=True, check=True).stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.tflite", b"", "TFLite.*--tflite"),
        ("model.onnx", b"\x10\0\0\0TFL3", "TFLite.*--tflite"),
        ("graph.pb", b"\x0a\x05\x0a\x03abc\x0a", "GraphDef.*--graphdef"),
        ("graph.pb", b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "GraphDef.*--graphdef"),
        ("saved_model.pb", b"", "SavedModel.*--saved-model"),
        ("model.keras", b"PK\x03\x04", "Keras"),
    ],
)
def test_other_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EarmarkError, match=message):
        load_onnx(tmp_path / name)


def test_saved_model_directory_is_named(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(EarmarkError, match="is a TensorFlow SavedModel"):
        load_onnx(tmp_path)


def test_onnx_file_with_pb_suffix_opens(tmp_path):
    assert load_onnx(save_tone_detector(tmp_path).rename(tmp_path / "model.pb")).window_s == 1


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("data.pkl", "state_dict"),
        ("constants.pkl", "TorchScript"),
        ("archive_format", "export.load"),
    ],
)
def test_torch_archive_kind_is_named(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr(f"model/{member}", "")
    with pytest.raises(EarmarkError, match=message):
        load_onnx(tmp_path / "model.pt")


def test_legacy_checkpoint_advice_loads_the_file(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"weight": torch.ones(1)}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(EarmarkError, match=r"legacy.*torch\.load\(path, weights_only=False\)"):
        load_onnx(path)
    assert torch.load(path, weights_only=False) == {"weight": 1}
