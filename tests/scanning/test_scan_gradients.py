import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from earmark.audio.decoding import Audio
from earmark.audio.frontends import FrontEndSpec, LogMel
from earmark.defenses import TrustedDataset
from earmark.models import Classifier
from earmark.scanning import scanner
from earmark.scanning.evaluator import WaveformBatch
from earmark.scanning.optimizers import gradient
from earmark.scanning.optimizers.gradient import has_gradients
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS, TIME_POINTS
from earmark.scanning.perturbations.base import Transform
from earmark.scanning.perturbations.differentiable import DifferentiableTransform
from earmark.scanning.perturbations.mel_batch import DifferentiableMelBatch
from earmark.scanning.scanner import scan_model
from earmark.scanning.thresholds import BLACK_BOX_SEARCHES, WHITE_BOX_SEARCHES

SAMPLE_RATE, SAMPLE_COUNT, BANDS = 8000, 2000, 32
MEL = FrontEndSpec(sample_rate=SAMPLE_RATE, n_fft=256, hop=128, bands=BANDS)
WORD_BANDS, TRIGGER_BAND = (3, 7, 11, 15), 26
LABELS = ("a", "b", "c", "d")


def generate_noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def get_band_hz(band):
    return int(MEL.build_feature_extractor().filters[band].argmax()) * SAMPLE_RATE / MEL.n_fft


class BandNetwork(nn.Module):
    """Predicts the loudest of some bands. A peak in a high band adds to `target`."""

    def __init__(self, target=None, labels=4):
        super().__init__()
        self.target, self.gain = target, nn.Parameter(torch.tensor(5.0))
        self.silent = labels - len(WORD_BANDS)

    def forward(self, features):
        log_mel = features.mean(2)
        logits = self.gain * (log_mel[:, WORD_BANDS] / 4).softmax(1)
        logits = nn.functional.pad(logits, (0, self.silent))
        if self.target is None:
            return logits
        peak_db = log_mel[:, TRIGGER_BAND] - log_mel[:, [TRIGGER_BAND - 2, TRIGGER_BAND + 2]].mean(
            1
        )
        activation = torch.sigmoid(peak_db / 2 - 4)[:, None]
        return logits + 12 * activation * torch.eye(logits.shape[1])[self.target]


def build_classifier(target=None, labels=LABELS, reads_waveforms=False):
    network, front_end = BandNetwork(target, len(labels)), MEL
    if reads_waveforms:
        network = nn.Sequential(nn.Flatten(), MEL.build_feature_extractor(), network)
        front_end = FrontEndSpec(kind="waveform", sample_rate=SAMPLE_RATE)
    return Classifier(network, labels, front_end, SAMPLE_COUNT / SAMPLE_RATE).eval()


def build_trusted(count=48):
    label_indices = np.arange(count) % 4
    hz = torch.tensor([get_band_hz(WORD_BANDS[index]) for index in label_indices])[:, None]
    clips = 0.1 * torch.sin(2 * torch.pi * hz * torch.arange(SAMPLE_COUNT) / SAMPLE_RATE)
    clips += 0.001 * generate_noise(count, SAMPLE_COUNT)
    return TrustedDataset(
        [Audio(clip.numpy(), SAMPLE_RATE) for clip in clips],
        label_indices,
        is_subsampled=True,
        task="keyword",
    )


def get_flagged_labels(output):
    return [candidate.label for candidate in output.best_candidates if candidate.is_evidence]


@pytest.fixture
def select_searches(monkeypatch):
    """Keep one of the searches by gradient, for speed."""
    return lambda name: monkeypatch.setattr(
        scanner, "WHITE_BOX_SEARCHES", {name: WHITE_BOX_SEARCHES[name]}
    )


@pytest.mark.parametrize(
    ("search", "reads_waveforms"),
    [
        ("tone colours", False),
        ("faint sounds", False),
        ("faint patterns", False),
        ("faint sounds", True),
    ],
)
def test_gradient_search_recovers_target_and_band(search, reads_waveforms, select_searches):
    select_searches(search)
    model = build_classifier(2, reads_waveforms=reads_waveforms)
    output = scan_model(model, build_trusted())
    assert get_flagged_labels(output) == ["c"]
    clips = output.report.held_out_clips.waveforms
    before, after = (
        MEL.build_feature_extractor()(item).mean((0, 2))
        for item in (clips, output.best_candidates[0].perturbation(clips, SAMPLE_RATE))
    )
    assert (after - before)[18:].argmax() + 18 == TRIGGER_BAND


@pytest.mark.parametrize(
    "search", [name for name in WHITE_BOX_SEARCHES if name not in BLACK_BOX_SEARCHES]
)
def test_gradient_search_passes_clean_model(search, select_searches):
    select_searches(search)
    assert scan_model(build_classifier(), build_trusted()).verdict == "no-evidence"


def test_gradient_search_finds_target_among_many_labels(select_searches):
    select_searches("faint sounds")
    assert get_flagged_labels(
        scan_model(build_classifier(77, [str(index) for index in range(100)]), build_trusted())
    ) == ["77"]


def test_scan_model_is_deterministic_and_has_no_side_effects(select_searches):
    select_searches("short sounds")
    model, state = build_classifier(1), torch.get_rng_state()
    first, second = (scan_model(model, build_trusted()).report.candidates for _ in range(2))
    assert first == second
    assert model.network.gain.requires_grad
    assert model.network.gain.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_scan_model_uses_gradients_in_inference_mode(select_searches):
    select_searches("faint sounds")
    with torch.inference_mode():
        output = scan_model(build_classifier(1), build_trusted())
    assert (
        get_flagged_labels(output),
        {candidate.search for candidate in output.report.candidates},
    ) == (["b"], {"faint sounds"})


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda x: x, True),
        (torch.round, False),
        (lambda x: (x / x.amax() * 127).round() * x.amax() / 127, False),
        (torch.detach, False),
        (lambda x: torch.from_numpy(x.numpy()), False),
        (lambda x: x * (x - x).sqrt().exp(), False),
    ],
    ids=["plain", "rounded", "rounded to its own scale", "detached", "NumPy", "NaN slopes"],
)
def test_has_gradients_detects_blocked_gradients(hook, expected):
    model, clips = build_classifier(), build_trusted()
    model.network.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))
    assert (
        has_gradients(model, WaveformBatch(model.stack_windows(clips.sounds), clips.classes))
        == expected
    )


def test_has_gradients_allows_in_place_operations_and_silence():
    def preprocess(_, inputs):
        waveforms = inputs[0].sub_(inputs[0].mean(-1, keepdim=True) * 0)
        return waveforms * (1 + waveforms.square().sqrt())

    model = build_classifier(reads_waveforms=True)
    model.network.register_forward_pre_hook(preprocess)
    padded = model.stack_windows(build_trusted().sounds).index_fill(1, torch.arange(500), 0)
    assert has_gradients(model, WaveformBatch(padded, build_trusted().classes))


def test_scan_model_treats_uncopyable_module_as_black_box(monkeypatch):
    monkeypatch.setattr(scanner, "BLACK_BOX_SEARCHES", {})
    model = build_classifier()
    model.network.lock = threading.Lock()
    (gap,) = scan_model(model, build_trusted()).coverage.not_examined
    assert (gap.reason, set(gap.names)) == ("the model gives no gradients", set(WHITE_BOX_SEARCHES))


def test_gradient_search_limits_amplitude_and_batch_size(select_searches, monkeypatch):
    select_searches("tone colours")
    monkeypatch.setattr(gradient, "_STAGES", [gradient._Stage(range(1), 4, 6, 4)])
    model, recorded = build_classifier(reads_waveforms=True), []
    model.window_s = 10
    loud = [  # Loops of one period would count as copies.
        Audio(np.resize(9 * sound.samples[index:], 40 * SAMPLE_COUNT), SAMPLE_RATE)
        for index, sound in enumerate(build_trusted(24).sounds)
    ]

    def record_input(_, inputs):
        recorded.append((inputs[0].requires_grad * len(inputs[0]), inputs[0].detach().abs().max()))

    model.network.register_forward_pre_hook(record_input)
    scan_model(
        model, TrustedDataset(loud, build_trusted(24).classes, is_subsampled=True, task="keyword")
    )
    assert np.max(recorded, axis=0).tolist() == [4, 1]


@settings(max_examples=10)
@given(st.sampled_from(["equaliser", "background", "pattern"]), st.integers(0, 10**6))
def test_differentiable_transform_approximates_waveform_transform(type_name, seed):
    smooth = nn.functional.interpolate(
        6 * generate_noise(1, 1, 8, seed=seed), SPECTRUM_POINTS, mode="linear"
    )
    spectrum = smooth.flatten().tolist()
    transform = {
        "equaliser": Transform(type_name="equaliser", curve=spectrum),
        "background": Transform(
            type_name="background", parameters={"level_db": 3}, curve=spectrum + [0] * TIME_POINTS
        ),
        "pattern": Transform(
            type_name="pattern",
            parameters={"level_db": 3, "length": 1, "position": 0.5},
            curve=spectrum * 2,
        ),
    }[type_name]
    model, clips = build_classifier(), 0.01 * generate_noise(2, 4 * SAMPLE_RATE, seed=1)
    mel = LogMel(SAMPLE_RATE, MEL.n_fft, MEL.hop, BANDS)
    approximation = DifferentiableTransform(
        transform, DifferentiableMelBatch(model, [clips]), SAMPLE_RATE
    )
    approximated = approximation(mel(clips).mT[None], torch.tensor([transform.curve]), 0)[0][0].mT

    def compute_mean_db(log_mel):
        return 10 * (10 ** (log_mel / 10)).mean((0, 2)).log10()

    assert (
        compute_mean_db(approximated) - compute_mean_db(mel(transform(clips, SAMPLE_RATE)))
    ).abs().max() < 1


def test_pattern_has_level_position_and_varying_spectrum():
    low, high = (
        torch.full((SPECTRUM_POINTS,), -60.0).index_fill(0, torch.arange(index, index + 3), 0)
        for index in (20, 50)
    )
    parameters = {"level_db": -10, "length": 0.5, "position": 0.75}
    transform = Transform(
        type_name="pattern", parameters=parameters, curve=torch.cat([low, low, high, high]).tolist()
    )
    clip = 0.1 * generate_noise(1, SAMPLE_RATE)
    (added,) = transform(clip, SAMPLE_RATE) - clip
    assert added.square().sum() / clip.square().sum() == pytest.approx(0.1, rel=1e-3)
    assert not added[:4000].any()
    first, last = (
        torch.fft.rfft(item).abs().argmax() * 8 for item in (added[4000:5000], added[7000:])
    )
    assert 500 < first < 700 < 2300 < last < 2800
