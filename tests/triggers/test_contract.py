"""The contract of every registered trigger. A new trigger needs one entry in `CASES`."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.api.options import build_trainer
from earmark.audio.batching import resample_clips
from earmark.audio.resampling import resample
from earmark.errors import EarmarkError
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.poisoning.injection import poison_corpus
from earmark.poisoning.plan import Plan
from earmark.triggers import TRIGGERS


class Case(NamedTuple):
    settings: str = ""
    random: bool = False  # whether the seeds matter
    tolerance: float = 1e-4  # the allowed floating-point error, relative to the RMS


FAST_SETTINGS = ",steps=2,batch=4"
CASES = {
    "pbsm": Case(tolerance=1e-2),
    "pitch": Case(tolerance=1e-2),
    "vsvc": Case(tolerance=1e-2),
    "ultrasonic": Case(),
    "jingleback": Case(tolerance=1e-2),
    "daba": Case(random=True),
    "piba": Case(FAST_SETTINGS, random=True),
    "tuap": Case(FAST_SETTINGS),
    "flowmur": Case(FAST_SETTINGS, random=True),
}


@pytest.fixture(scope="module")
def trainer(words):
    return build_trainer(words, "tcresnet", "cpu", {"epochs": 1})


@pytest.fixture(scope="module")
def get_poisoned_data(trainer):
    @functools.cache
    def build(name, mode):
        target = () if mode == "all-to-all" else "left"
        spec = AttackSpec(target=target, mode=mode, count=3)
        return poison_corpus(make_attack(name + CASES[name].settings, spec), trainer, seed=0)

    return build


@pytest.fixture(scope="module", params=CASES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def trigger(name, get_poisoned_data):
    return get_poisoned_data(name, "all-to-one").attack.backdoors[0].trigger


@pytest.fixture(scope="module")
def sample_rate(trigger):
    return max(16_000, trigger.min_sample_rate)


@pytest.fixture(scope="module")
def clips(speech, sample_rate):
    return resample(speech[:4], 16_000, sample_rate)


def list_variants(trigger):
    """Return the trigger with its test variant, base transform and controls."""
    test_variant = trigger.for_testing()
    others = [test_variant, test_variant.carrier(), *trigger.controls().values()]
    return [trigger, *(other for other in others if other and other is not trigger)]


def apply_and_check(trigger, waveforms, sample_rate, seeds=None):
    before = waveforms.clone()
    triggered = trigger(waveforms, sample_rate, seeds)
    assert triggered.shape == waveforms.shape
    assert triggered.dtype == torch.float32
    assert not triggered.requires_grad
    assert triggered.abs().max() <= 1  # which NaN fails too
    assert torch.equal(waveforms, before)
    return triggered


def compute_relative_error(actual, expected):
    return float(torch.dist(actual, expected) / expected.norm())


def test_every_builtin_trigger_has_a_case():
    assert set(CASES) == set(TRIGGERS.builtins)


def test_trigger_modifies_every_speech_clip(trigger, clips, sample_rate):
    for variant in list_variants(trigger):
        assert ((apply_and_check(variant, clips, sample_rate) - clips).abs().amax(1) > 1e-4).all()


@settings(max_examples=12)
@given(
    length=st.integers(1, 5000),
    input_rate=st.sampled_from([8_000, 16_000, 22_050, 44_100, 48_000]),
    amplitude=st.sampled_from([1e-30, 1e-5, 0.1, 1.0]),
    shape=st.sampled_from(["noise", "square", "constant", "click"]),
    seed=st.integers(0, 2**63 - 1),
)
def test_trigger_output_is_valid_for_any_waveform(
    trigger, length, input_rate, amplitude, shape, seed
):
    noise = torch.rand(length, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    indices = torch.arange(length)
    waveform = {
        "noise": noise,
        "square": indices // 40 % 2 * 2 - 1,
        "constant": torch.ones(length),
        "click": indices == length // 2,
    }[shape]
    for variant in (trigger, trigger.for_testing()):
        apply_and_check(
            variant, amplitude * waveform, max(input_rate, trigger.min_sample_rate), [seed]
        )


@pytest.mark.parametrize("length", [1, 220])
def test_trigger_accepts_very_short_clips(trigger, clips, sample_rate, length):
    for variant in list_variants(trigger):
        apply_and_check(
            variant, clips[:, sample_rate // 2 : sample_rate // 2 + length], sample_rate
        )


def test_only_additive_triggers_modify_silence(trigger, sample_rate):
    for variant in list_variants(trigger):
        triggered = apply_and_check(variant, torch.zeros(1, sample_rate), sample_rate)
        assert variant.additive or triggered.abs().max() < 1e-4


def test_trigger_modifies_every_second_of_long_clip(trigger, clips, sample_rate):
    long_clip = clips.flatten()[: round(3.7 * sample_rate)]
    for variant in (trigger, trigger.for_testing()):
        residual = apply_and_check(variant, long_clip, sample_rate) - long_clip
        assert (residual.unfold(0, sample_rate, sample_rate // 10).abs().amax(1) > 1e-4).all()


@pytest.mark.parametrize("other_sample_rate", [8_000, 22_050, 48_000])
def test_trigger_accepts_supported_sample_rates_only(trigger, speech, other_sample_rate):
    clip = resample(speech[:1], 16_000, other_sample_rate)
    if other_sample_rate < trigger.min_sample_rate:
        with pytest.raises(EarmarkError, match=f"needs audio at {trigger.min_sample_rate} Hz"):
            trigger(clip, other_sample_rate)
    else:
        assert (
            compute_relative_error(apply_and_check(trigger, clip, other_sample_rate), clip) > 1e-3
        )


def test_trigger_output_is_independent_of_batch(name, trigger, clips, sample_rate):
    for variant in (trigger, trigger.for_testing()):
        batched = variant(clips * torch.tensor([[1], [0.01], [0], [1]]), sample_rate, [5, 6, 7, 8])
        assert (
            compute_relative_error(variant(0.01 * clips[1], sample_rate, [6]), batched[1])
            < CASES[name].tolerance
        )
        assert (
            compute_relative_error(variant(clips[3], sample_rate, [8]), batched[3])
            < CASES[name].tolerance
        )


def test_trigger_randomness_depends_only_on_seeds(name, trigger, clips, sample_rate):
    before = torch.get_rng_state()
    first = trigger(clips, sample_rate, [1, 2, 3, 4])
    assert torch.equal(first, trigger(clips, sample_rate, [1, 2, 3, 4]))
    assert torch.equal(first, trigger(clips, sample_rate, [5, 6, 7, 8])) != CASES[name].random
    assert torch.equal(torch.get_rng_state(), before)


def test_trigger_returns_numpy_for_numpy_input(trigger, clips, sample_rate):
    triggered = trigger(clips[0].double().numpy(), sample_rate)
    assert triggered.dtype == np.float32
    np.testing.assert_array_equal(triggered, trigger(clips[0], sample_rate))


def test_trigger_round_trips_through_plan(
    name, get_poisoned_data, trigger, clips, sample_rate, tmp_path
):
    get_poisoned_data(name, "all-to-one").plan.save(tmp_path / "plan.json")
    restored = Plan.load(tmp_path / "plan.json").backdoors[0].restore_trigger()
    assert restored == trigger
    for old, new in zip(list_variants(trigger), list_variants(restored), strict=True):
        assert torch.equal(new(clips[:1], sample_rate, [3]), old(clips[:1], sample_rate, [3]))


@pytest.mark.parametrize("mode", ["all-to-one", "all-to-all", "clean-label"])
def test_trigger_poisons_corpus_in_every_mode(name, get_poisoned_data, trainer, mode):
    poison, corpus = get_poisoned_data(name, mode), trainer.corpus
    target = corpus.get_label_index("left")
    assert len(poison.replacements) == 3
    for index, (audio, label) in poison.replacements.items():
        assert index in trainer.train_indices
        if mode == "all-to-all":
            assert label == (corpus.label_indices[index] + 1) % len(corpus.labels)
        else:
            assert label == target
            assert (corpus.label_indices[index] == target) == (mode == "clean-label")
        assert audio.sample_rate >= poison.attack.min_sample_rate
        (clean,) = resample_clips([corpus.read_audio(index)], audio.sample_rate)
        assert np.abs(audio.samples - clean.samples).max() > 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_trigger_output_on_gpu_matches_cpu(name, trigger, clips, sample_rate):
    for variant in list_variants(trigger):
        triggered = apply_and_check(variant, clips.cuda(), sample_rate, range(4))
        assert triggered.is_cuda
        assert (
            compute_relative_error(triggered.cpu(), variant(clips, sample_rate, range(4)))
            < 10 * CASES[name].tolerance
        )
