"""Loading external ONNX files, and rejecting invalid ones."""

import pickle

import librosa
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import earmark
from earmark.errors import EarmarkError, UsageError
from earmark.models.cepstra import parse_front_end
from earmark.models.loading import ModelSpec, load_model

MEL = "log-mel,n_fft=400,hop=160,bands=40"
FLOAT = TensorProto.FLOAT


def save_graph(path, nodes, inputs, tensors=(), outputs=("y",), dtype=FLOAT, **metadata):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        tensors,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("custom", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    helper.set_model_props(model, metadata)
    path.write_bytes(model.SerializeToString())
    return path


def save_linear_model(path, shape, weights, last="Identity", rows=-1, **options):
    """Write a model that flattens each clip and multiplies it by `weights`."""
    nodes = [
        helper.make_node("Reshape", ["x", "flat"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weights"], ["scores"]),
        helper.make_node(last, ["scores"], ["y"]),
    ]
    flat = numpy_helper.from_array(np.array([rows, len(weights) if rows < 0 else -1]), "flat")
    tensors = [flat, numpy_helper.from_array(weights.numpy(), "weights")]
    return save_graph(path, nodes, {"x": shape}, tensors, **options)


def make_random_weights(inputs, outputs=3):
    return torch.randn(inputs, outputs, generator=torch.Generator().manual_seed(0)) / inputs**0.5


def load_onnx(path, labels="a,b,c", **options):
    return load_model(path, ModelSpec.from_options(labels=labels, **options)).classifier


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    "shape",
    [["n", 8000], [1, 8000], [3, 8000], [32, 8000], ["n", 1, 8000], [None, 8000, 1], [8000]],
)
def test_onnx_accepts_waveform_shapes_and_fixed_batches(file, shape, speech):
    weights = make_random_weights(8000)
    model = load_onnx(save_linear_model(file, shape, weights))
    assert model.window_s == 0.5
    torch.testing.assert_close(model(speech[:, :8000]), speech[:, :8000] @ weights)
    assert load_onnx(file, sample_rate=8000).window_s == 1


@pytest.mark.parametrize("filled_with", ["level", "one"])  # the input, or what could be folded
def test_onnx_enforces_memory_limit(file, filled_with):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["level"], keepdims=0),
        helper.make_node("Expand", [filled_with, "size"], ["large"]),
        helper.make_node("ReduceMax", ["large"], ["largest"]),
        helper.make_node("MatMul", ["x", "weights"], ["scores"]),
        helper.make_node("Add", ["scores", "largest"], ["y"]),
    ]
    values = {"size": np.array([2**31 + 1]), "one": np.ones((), np.float32)}
    values["weights"] = make_random_weights(8000).numpy()
    tensors = [numpy_helper.from_array(value, name) for name, value in values.items()]
    with pytest.raises(EarmarkError, match=r"limit of 8 GiB.*--batch-size"):
        load_onnx(save_graph(file, nodes, {"x": ["n", 8000]}, tensors))
    assert load_onnx(save_linear_model(file, ["n", 8000], make_random_weights(8000))).labels == (
        "a",
        "b",
        "c",
    )


def test_onnx_accepts_half_precision(file, speech):
    weights = make_random_weights(16_000)
    model = load_onnx(
        save_linear_model(file, ["n", "t"], weights.half(), dtype=TensorProto.FLOAT16)
    )
    torch.testing.assert_close(model(speech), speech @ weights, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("shape", "layout", "frames_first"),
    [
        (["n", 40, 101], None, False),
        (["n", 101, 40], None, True),
        (["n", 1, 40, "t"], None, False),
        ([1, "t", 40, 1], None, True),
        (["n", "a", "b"], "frames-first", True),
        (["n", 4040], "bands-first", False),
    ],
)
def test_onnx_layout_is_inferred_from_shape(file, shape, layout, frames_first, speech):
    weights = make_random_weights(4040)
    model = load_onnx(save_linear_model(file, shape, weights), front_end=MEL, layout=layout)
    features = model.feature_extractor(speech)
    expected = (features.mT if frames_first else features).flatten(1) @ weights
    torch.testing.assert_close(model(speech), expected, atol=1e-3, rtol=0)


def test_mfcc_matches_librosa(file, speech):
    weights = make_random_weights(13 * 101)
    front_end = "mfcc,n_fft=400,hop=160,bands=40,coefficients=13"
    model = load_onnx(save_linear_model(file, ["n", 13, 101], weights), front_end=front_end)
    sizes = {"sr": 16_000, "n_fft": 400, "hop_length": 160, "n_mels": 40, "n_mfcc": 13}
    expected = torch.tensor(librosa.feature.mfcc(y=speech[0].numpy(), **sizes))
    torch.testing.assert_close(model.feature_extractor(speech)[0], expected, atol=0.01, rtol=0)
    torch.testing.assert_close(model(speech)[0], expected.flatten() @ weights, atol=0.01, rtol=0)


@given(st.integers(16, 2048), st.integers(16, 512), st.integers(1, 128), st.integers(4000, 48_000))
def test_parse_front_end_keeps_sizes(n_fft, hop, bands, rate):
    spec = parse_front_end(f"log-mel, hop={hop},bands={bands},n_fft={n_fft}", rate)
    assert (spec.n_fft, spec.hop, spec.bands, spec.sample_rate) == (n_fft, hop, bands, rate)


@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
def test_single_output_scores_second_label(file, last, speech):
    weights = make_random_weights(16_000, 1) * 30
    model = load_onnx(save_linear_model(file, ["n", 16_000], weights, last), labels="no,yes")
    torch.testing.assert_close(model(speech).softmax(1)[:, 1:], (speech @ weights).sigmoid())


def test_softmax_outputs_are_converted_to_logits(file, speech):
    weights = make_random_weights(16_000)
    model = load_onnx(save_linear_model(file, ["n", 16_000], weights, "Softmax"))
    torch.testing.assert_close(model(speech), (speech @ weights).log_softmax(1))


def test_probabilities_outside_unit_interval_are_rejected(file):
    save_linear_model(file, ["n", 16_000], make_random_weights(16_000, 1) * 30)
    with pytest.raises(EarmarkError, match="--outputs logits"):
        load_onnx(file, labels="yes", outputs="probabilities")


def test_onnx_accepts_batch_size_override(file, speech):
    weights = make_random_weights(16_000)
    save_linear_model(file, ["n", 16_000], weights, rows=1)
    with pytest.raises(EarmarkError, match="--batch-size 1"):
        load_onnx(file)
    torch.testing.assert_close(load_onnx(file, batch_size=1)(speech), speech @ weights)


def test_onnx_selects_output_matching_label_count(file, speech):
    weights = make_random_weights(16_000)
    nodes = [helper.make_node("Relu", ["x"], ["z"]), helper.make_node("MatMul", ["x", "w"], ["y"])]
    save_graph(
        file, nodes, {"x": ["n", 16_000]}, [numpy_helper.from_array(weights.numpy(), "w")], "zy"
    )
    torch.testing.assert_close(load_onnx(file)(speech), speech @ weights)


@pytest.mark.parametrize(
    "options", [("--labels", "stop"), ("--labels", "noise,stop", "--wake-word", "stop")]
)
def test_evaluate_command_accepts_wake_word_detector(cli, file, words, options):
    save_linear_model(
        file, [1, 40, 101], -torch.ones(4040, 1), "Sigmoid"
    )  # always fires on decibels below 0
    result = cli("evaluate", file, words, "--front-end", MEL, *options, "--json").json
    errors = result["accuracy"]["wake_word"]
    assert result["accuracy"]["confusion"] == {
        result["labels"][0]: {"stop": 24},
        "stop": {"stop": 8},
    }
    assert (errors["false_rejects"]["value"], errors["false_accepts"]["value"]) == (0, 1)


def test_evaluate_maps_labels_in_output_order(file, words):
    weights = torch.zeros(4040, 5)
    weights[:, 1] = -1
    labels = ["silence", "yes", "stop", "no", "left"]
    save_linear_model(file, ["n", 40, 101], weights)
    result = earmark.evaluate(
        file, words, labels=labels, front_end=MEL, trigger="pitch", target="yes"
    )
    by_class = {label: rate.value for label, rate in result.accuracy.by_class.items()}
    assert by_class == {"yes": 1, "stop": 0, "no": 0, "left": 0}
    assert result.attack_success_rate == 1


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (["n", 40, 101], {}, "gives 16000 samples.*--front-end"),
        (["n", 40, 98], {"front_end": MEL}, "gives 40 bands by 101 frames"),
        (["n", "a", "b"], {"front_end": MEL}, "--layout"),
        (["n", 40, 101], {"front_end": MEL, "layout": "frames-first"}, "takes the shape"),
        (["n", 40, 101], {"front_end": MEL, "labels": "a,b"}, "each of the 2 labels"),
        (["n", 40, 101], {"front_end": MEL, "labels": "a,b,a"}, "twice"),
        (["n", 40, 101], {"front_end": MEL, "labels": None}, "--labels"),
        (["n", 40, 101], {"front_end": "mel"}, "Did you mean 'log-mel'"),
        (["n", 40, 101], {"front_end": "log-mel,n_mels=40"}, "n_fft, hop, bands"),
        (["n", 40, 101], {"front_end": "log-mel,hop=0"}, "hop"),
        (["n", 40, 101], {"front_end": "mfcc,bands=20,coefficients=40,hop=160"}, "cannot give"),
        ([10**9, 40, 101], {"front_end": MEL}, "too large"),
    ],
)
def test_onnx_rejects_mismatched_options(file, shape, options, message):
    with pytest.raises(EarmarkError, match=message):
        load_onnx(save_linear_model(file, shape, make_random_weights(4040)), **options)


def test_onnx_rejects_stateful_model(file):
    nodes = [helper.make_node("Add", ["x", "state"], ["y"])]
    with pytest.raises(EarmarkError, match=r"'state'.*stateful"):
        load_onnx(save_graph(file, nodes, {"x": [1, 512], "state": [1, 512]}))


def test_onnx_rejects_custom_operator(file):
    nodes = [helper.make_node("Mine", ["x"], ["y"], domain="custom")]
    with pytest.raises(EarmarkError, match="standard operators"):
        load_onnx(save_graph(file, nodes, {"x": ["n", 16_000]}))


def test_onnx_rejects_damaged_metadata(file):
    metadata = '{"labels": ["a", "b"], "sample_rate": 16000, "window_s": 1e9}'
    with pytest.raises(EarmarkError, match=r"metadata .* window_s"):
        load_model(
            save_linear_model(file, ["n", "t"], make_random_weights(16_000), earmark=metadata)
        )


@pytest.mark.parametrize("holder", ["initializer", "constant", "branch"])
@pytest.mark.parametrize("placement", ["beside", "above", "absolute", "link"])
def test_onnx_confines_external_weights_to_its_directory(tmp_path, holder, placement, speech):
    weights, directory = make_random_weights(16_000), tmp_path / "model"
    directory.mkdir()
    for parent in tmp_path, directory:
        (parent / "weights").write_bytes(weights.numpy().tobytes())
    (directory / "link").symlink_to(tmp_path / "weights")
    location = {"beside": "weights", "above": "../weights", "absolute": str(tmp_path / "weights")}
    tensor = TensorProto(name="w", data_type=FLOAT, dims=weights.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location.get(placement, "link"))

    nodes, tensors = [helper.make_node("MatMul", ["x", "w"], ["y"])], [tensor]
    if holder == "constant":
        nodes, tensors = [helper.make_node("Constant", [], ["w"], value=tensor), *nodes], []
    elif holder == "branch":
        result = helper.make_tensor_value_info("y", FLOAT, None)
        branch = helper.make_graph(nodes, "branch", [], [result], tensors)
        nodes = [helper.make_node("If", ["go"], ["z"], then_branch=branch, else_branch=branch)]
        tensors = [numpy_helper.from_array(np.array(True), "go")]
    file = save_graph(
        directory / "model.onnx", nodes, {"x": ["n", 16_000]}, tensors, nodes[-1].output
    )

    if placement == "beside":
        torch.testing.assert_close(load_onnx(file)(speech), speech @ weights)
    else:
        with pytest.raises(EarmarkError, match="its own directory"):
            load_onnx(file)


def test_onnx_rejects_gradient_computation(file, speech):
    model = load_onnx(save_linear_model(file, ["n", 16_000], make_random_weights(16_000)))
    assert not model.has_weights
    with pytest.raises(EarmarkError, match="needs gradients"):
        model(speech.clone().requires_grad_())


@pytest.mark.parametrize("name", ["model.pt", "model.onnx", "model"])
def test_load_model_rejects_pickle_with_any_suffix(tmp_path, name):
    path = tmp_path / name
    for write in lambda: torch.save({}, path), lambda: path.write_bytes(pickle.dumps({})):
        write()
        with pytest.raises(EarmarkError, match=r"pickle.*earmark\.export"):
            load_model(path)


def test_load_model_rejects_non_models(file, tmp_path):
    with pytest.raises(EarmarkError, match="no model at"):
        load_model(file)
    for content in b"", b"not a model":
        file.write_bytes(content)
        with pytest.raises(EarmarkError, match="Cannot open"):
            load_model(file)
    with pytest.raises(EarmarkError, match="not a model directory"):
        load_onnx(tmp_path)
    (tmp_path / "model.json").touch()
    with pytest.raises(UsageError, match="--labels does not apply"):
        load_onnx(tmp_path)
