"""The contract that every registered architecture keeps."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.frontends import FRONT_ENDS, FrontEndSpec
from earmark.errors import EarmarkError, UsageError
from earmark.models import MODELS, eat
from earmark.models.architecture import resolve_architecture
from earmark.models.classifier import get_feature_shape
from earmark.models.storage import CARD_FILENAME, ModelCard, load_classifier, save_classifier
from earmark.options import MAX_WINDOW_S

# For ten classes and one second, on the papers' front end: parameters, and hidden units.
PUBLISHED = {
    "lstm": (71_308, 64),
    "resnet18": (11_216_330, 4608),
    "kwt": (559_242, 64),
    "eat": (1_968_730, 128),
    "vgg16": (39_936_970, 4096),
    "wideresnet": (7_435_066, 640),
}
every_model = pytest.mark.parametrize("name", MODELS.builtins)


def get_front_end_names(name):
    return ("waveform", "wide-waveform") if name == "eat" else ("paper", "fast", "wide")


def make_card(name, window_s=0.25):
    front_end = FRONT_ENDS[get_front_end_names(name)[0]]
    return ModelCard(
        architecture=name, labels=("a", "b", "c"), front_end=front_end, window_s=window_s
    )


@pytest.fixture
def store_model(tmp_path):
    """Store a small model, with some of its card's values replaced."""

    def store(name="lstm", **changes):
        card = make_card(name)
        save_classifier(card.build_classifier(resolve_architecture(name)), card, tmp_path)
        (tmp_path / CARD_FILENAME).write_text(
            json.dumps({**card.model_dump(mode="json"), **changes})
        )
        return tmp_path

    return store


@pytest.mark.parametrize("name", PUBLISHED)
def test_network_size_matches_publication(name):
    with torch.device("meta"):
        model = resolve_architecture(name).build_classifier(
            "0123456789", FRONT_ENDS[get_front_end_names(name)[0]], 1
        )
    assert (sum(p.numel() for p in model.parameters()), model.head().in_features) == PUBLISHED[name]


@every_model
def test_network_accepts_its_front_ends_and_other_windows(name):
    default, *others = get_front_end_names(name)
    for front_end_name, window_s in [
        (default, 0.1),
        (default, 1.35),
        *((other, 0.4) for other in others),
    ]:
        front_end = FRONT_ENDS[front_end_name]
        device = "cpu" if name == "lstm" else "meta"  # a meta LSTM is unrolled in Python
        with torch.device(device), torch.no_grad():
            network = resolve_architecture(name).build_network(7, front_end, window_s).eval()
            assert network(torch.zeros(2, *get_feature_shape(front_end, window_s))).shape == (2, 7)


@every_model
def test_network_rejects_other_front_end_kind(name):
    for front_end_name in FRONT_ENDS.keys() - get_front_end_names(name):
        with pytest.raises(
            UsageError, match=f"{name} reads a .* from: .*{get_front_end_names(name)[0]}"
        ):
            resolve_architecture(name).build_network(2, FRONT_ENDS[front_end_name], 1.0)


@every_model
def test_network_supports_embeddings_gradients_and_storage(name, speech, tmp_path):
    torch.manual_seed(0)
    card = make_card(name)
    model = card.build_classifier(resolve_architecture(name))
    start = speech.abs().mean(0).argmax() - 2000
    waveforms = speech[:2, start.clamp(0, 10_000) :][:, : round(0.25 * model.sample_rate)].clone()
    model(waveforms)  # moves the running statistics, which must be stored too

    logits = model.eval()(waveforms.requires_grad_())
    assert logits.shape == (2, 3)
    torch.testing.assert_close(
        model.head()(model.compute_embeddings(model.feature_extractor(waveforms))), logits
    )

    (gradient,) = torch.autograd.grad(logits[0, 0], waveforms)
    assert gradient.isfinite().all()
    assert gradient[0].any()
    assert not gradient[1].any()

    save_classifier(model, card, tmp_path)
    loaded, loaded_card = load_classifier(tmp_path)
    assert loaded_card == card
    assert torch.equal(loaded(waveforms), logits)


@given(st.sampled_from(list(FRONT_ENDS.values())), st.floats(0.1, 1.5))
def test_feature_shape_matches_extractor_output(front_end, window_s):
    silence = torch.zeros(1, round(window_s * front_end.sample_rate))
    assert (
        get_feature_shape(front_end, window_s)
        == front_end.build_feature_extractor()(silence).shape[1:]
    )


def test_feature_shape_accepts_maximum_window():
    assert get_feature_shape(FRONT_ENDS["wide"], MAX_WINDOW_S) == (80, 2584)
    assert get_feature_shape(FRONT_ENDS["wide-waveform"], MAX_WINDOW_S) == (1, 1_323_000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_s": 1e9}, "window_s"),
        ({"labels": [str(number) for number in range(50_000)]}, "labels"),
        ({"labels": ["a", "b", "a"]}, "twice"),
        ({"window_s": 30, "front_end": {"sample_rate": 384_000, "hop": 16}}, "too large"),
        ({"window_s": 30, "front_end": {"n_fft": 16_384}}, "too large"),
        ({"labels": ["a", "b"]}, "does not fit"),
        ({"architecture": "gru"}, "Unknown model"),
    ],
)
def test_load_classifier_rejects_invalid_card(store_model, changes, message):
    with pytest.raises(EarmarkError, match=message):
        load_classifier(store_model(**changes))


def test_load_classifier_checks_shapes_before_allocating(store_model, monkeypatch):
    front_end = FrontEndSpec(bands=512, hop=512).model_dump()
    directory = store_model(
        architecture="vgg16", window_s=30, front_end=front_end
    )  # a billion weights
    devices = []
    monkeypatch.setattr(
        torch.nn.Linear, "reset_parameters", lambda self: devices.append(self.weight.device.type)
    )
    with pytest.raises(EarmarkError, match="does not fit"):
        load_classifier(directory)
    assert set(devices) == {"meta"}


@pytest.mark.parametrize("dilation", [1, 3, 9])
def test_eat_depthwise_conv_matches_dilated_conv(dilation):
    torch.manual_seed(0)
    conv, inputs = eat._make_conv_block(4, 4, 15, dilation, groups=4)[0], torch.randn(2, 4, 1, 70)
    torch.testing.assert_close(conv(inputs), torch.nn.Conv2d.forward(conv, inputs))
