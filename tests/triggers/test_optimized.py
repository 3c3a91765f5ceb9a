"""PIBA, TUAP and FlowMur: their shared optimization loop, and each one's mixing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earmark.audio.frontends import get_front_end
from earmark.audio.levels import amplitude_to_db, compute_rms
from earmark.errors import EarmarkError, UsageError
from earmark.models import MODELS, Classifier
from earmark.models.architecture import resolve_architecture
from earmark.training.loop import fork_seeded_rng
from earmark.triggers import PIBA, TUAP, FlowMur, Materials

SAMPLE_RATE = 16_000
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TRIGGER_CLASSES = pytest.mark.parametrize("trigger_class", [PIBA, TUAP, FlowMur])


class LoudestThird(torch.nn.Module):
    """Predicts the loudest third of the mel bands, with a bias toward the last."""

    def forward(self, features):
        levels = features[:, :63].unflatten(1, (3, -1)).mean((2, 3))
        return levels + levels.new_tensor([0, 0, 5])


def make_materials(target=0, front="fast", device="cpu", surrogate=None, **options):
    surrogate = (surrogate or Classifier(LoudestThird(), "abc", get_front_end(front))).to(device)
    clips = 1e-3 * torch.randn(8, SAMPLE_RATE, generator=torch.Generator().manual_seed(0)).to(
        device
    )
    target_labels = torch.full((8,), target, device=device)
    context = SimpleNamespace(surrogate=lambda: surrogate, clips=lambda *_: (clips, target_labels))
    return Materials(surroundings=context, **options)


def fit_perturbation(trigger, **options):
    return trigger.fit(make_materials(**options)).state["sound"]


def set_perturbation(trigger, length):
    return replace(trigger, state={"sound": torch.linspace(0.1, 0.2, length)})


@pytest.mark.parametrize(
    "trigger",
    [
        PIBA(steps=25, batch=2, likeness=0),
        TUAP(steps=25, batch=2),
        FlowMur(steps=25, batch=2, snr_db=-10),
    ],
    ids=lambda trigger: type(trigger).__name__,
)
def test_optimization_moves_surrogate_toward_target(trigger):
    margins = []
    for target in (0, 1):
        materials = make_materials(target)
        fitted, (clips, _) = trigger.fit(materials), materials.surroundings.clips()
        logits = materials.surroundings.surrogate()(fitted(clips, SAMPLE_RATE, range(8)))
        margins.append(logits[:, 0] - logits[:, 1])
        assert fitted.state["sound"].abs().max() <= trigger.peak
    assert (margins[0] > margins[1] + 1).all()


@TRIGGER_CLASSES
def test_optimization_is_seeded_and_works_under_no_grad(trigger_class):
    first = fit_perturbation(trigger := trigger_class(steps=2, batch=2))
    with torch.no_grad():
        assert torch.equal(fit_perturbation(trigger), first)
    assert not torch.equal(fit_perturbation(trigger, seed=1), first)


@pytest.mark.parametrize("front", ["paper", "wide"])
def test_optimization_resamples_to_surrogate_sample_rate(front):
    assert (
        fit_perturbation(TUAP(steps=1, batch=2), front=front).count_nonzero() > 0.99 * SAMPLE_RATE
    )


@pytest.mark.parametrize("model", MODELS.builtins)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_optimization_supports_every_builtin_model(model, device):
    architecture = resolve_architecture(model)
    with fork_seeded_rng(0):
        surrogate = architecture.build_classifier(
            "abc", get_front_end(architecture.traits.front_end or "fast"), 1.0
        ).requires_grad_(False)
    trigger = PIBA(steps=1, batch=1, likeness=0)
    assert not torch.equal(
        fit_perturbation(trigger, surrogate=surrogate, device=device),
        trigger.initialize_perturbation(),
    )


@TRIGGER_CLASSES
@NEEDS_GPU
def test_optimization_on_gpu_matches_cpu(trigger_class):
    trigger = trigger_class(steps=2, batch=2)
    assert (
        torch.cosine_similarity(
            fit_perturbation(trigger, device="cuda"), fit_perturbation(trigger), 0
        )
        > 0.9
    )


@TRIGGER_CLASSES
def test_optimized_trigger_rejects_missing_context_state_or_steps(trigger_class):
    with pytest.raises(EarmarkError, match="earmark run"):
        trigger_class().fit(Materials())
    with pytest.raises(EarmarkError, match="earmark run"):
        trigger_class()(torch.zeros(10), SAMPLE_RATE)
    with pytest.raises(UsageError, match="steps"):
        trigger_class(steps=0)


@pytest.mark.parametrize(
    "state",
    [
        {"other": torch.ones(5)},
        {"sound": torch.ones(2, 5)},
        {"sound": torch.ones(SAMPLE_RATE + 1)},
        {"sound": torch.tensor([torch.nan])},
    ],
)
def test_optimized_trigger_rejects_damaged_state(state):
    with pytest.raises(EarmarkError, match="damaged"):
        TUAP(state=state)(torch.zeros(10), SAMPLE_RATE)


def test_tuap_steps_by_gradient_sign():
    perturbation = fit_perturbation(TUAP(steps=1, batch=2, step_size=1e-3))
    np.testing.assert_allclose(perturbation.abs().quantile(0.01), 1e-3, rtol=1e-4)
    np.testing.assert_allclose(perturbation.abs().max(), 1e-3, rtol=1e-4)


def test_piba_likeness_reduces_distance_to_template():
    unconstrained, constrained = (
        fit_perturbation(PIBA(steps=20, batch=2, likeness=weight)) for weight in (0, 1000)
    )
    template = PIBA().initialize_perturbation()
    assert len(template) == 2880
    assert torch.dist(constrained, template) < torch.dist(unconstrained, template) / 3


def test_piba_adds_whole_perturbation_at_random_offset():
    trigger = set_perturbation(PIBA(), 2880)
    triggered = trigger(torch.zeros(60, SAMPLE_RATE), SAMPLE_RATE, range(60))
    assert torch.equal(triggered[triggered > 0], trigger.state["sound"].repeat(60))
    starts = (triggered > 0).int().argmax(1)
    assert starts.min() < 1000
    assert starts.max() > 12_000


def test_flowmur_poison_has_30_db_snr(speech):
    clips = speech[:2] * torch.tensor([[0.5], [0.05]])
    added = set_perturbation(FlowMur(), 8000)(clips, SAMPLE_RATE) - clips
    np.testing.assert_allclose(
        amplitude_to_db(compute_rms(clips) / compute_rms(added)), 30, atol=1e-2
    )


def test_flowmur_test_variant_is_unscaled_by_default(speech):
    trigger = set_perturbation(FlowMur(), 8000)
    test_variant = trigger.for_testing()
    added = test_variant(speech[0], SAMPLE_RATE) - test_variant.carrier()(speech[0], SAMPLE_RATE)
    torch.testing.assert_close(added[added > 0.01], trigger.state["sound"] / 2)
    scaled = replace(trigger, scaled_at_test=True).for_testing()
    assert torch.equal(scaled(speech[0], SAMPLE_RATE), trigger(speech[0], SAMPLE_RATE))
