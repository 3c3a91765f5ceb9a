import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from earmark.audio.f0 import track_f0
from earmark.scanning.perturbations.base import Perturbation, Transform
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES

SAMPLE_RATE = 16_000
SAMPLED_TYPES = [name for name in TRANSFORM_TYPES if name not in ("pattern", "recording")]


def build_transform(type_name, **parameters):
    return Transform(type_name=type_name, parameters=parameters)


def generate_sine(hz):
    return 0.1 * torch.sin(2 * math.pi * hz * torch.arange(SAMPLE_RATE) / SAMPLE_RATE)[None]


def find_peak_hz(waveforms):
    return int(torch.fft.rfft(waveforms[0]).abs().argmax())


def compute_ratio_db(a, b):
    return 10 * (a.square().sum(-1) / b.square().sum(-1)).log10()


@pytest.mark.parametrize("type_name", SAMPLED_TYPES)
@pytest.mark.parametrize(("rate", "samples"), [(4_000, 400), (44_100, 11_025)])
def test_transform_is_valid_at_parameter_bounds(type_name, rate, samples):
    clips = torch.randn(2, samples, generator=torch.Generator().manual_seed(0)) * 0.1
    clips[1] = 0
    sampled = Transform.sample_random(type_name, np.random.default_rng(0), rate)
    for fraction in (0, 1):
        parameters = Transform.from_fractions(
            type_name, [fraction] * len(sampled.parameters), rate
        ).parameters
        perturbation = Perturbation.from_transforms(sampled.replace(parameters=parameters))
        perturbed = perturbation(clips, rate)
        assert perturbed.shape == clips.shape
        assert perturbed.abs().max() <= 1
        assert perturbed[1].abs().max() < 1e-6
        assert "{" not in perturbation.format_description(rate)


@given(st.integers(0, 10**6), st.integers(1, 3))
def test_perturbation_round_trips_and_mutates_within_range(seed, transform_count):
    rng = np.random.default_rng(seed)
    perturbation = Perturbation.sample_random(rng, SAMPLE_RATE, transform_count).mutate_parameters(
        rng, SAMPLE_RATE, std=1
    )
    restored = Perturbation.model_validate_json(perturbation.model_dump_json())
    assert (restored, hash(restored)) == (perturbation, hash(perturbation))
    assert all(
        -0.01 <= fraction <= 1.01
        for transform in perturbation.transforms
        for fraction in transform.compute_fractions(SAMPLE_RATE)
    )


@pytest.mark.parametrize(
    "type_name", [name for name in SAMPLED_TYPES if TRANSFORM_TYPES[name].is_additive]
)
def test_additive_transform_has_relative_level(type_name, speech):
    added = Transform.sample_random(type_name, np.random.default_rng(1), SAMPLE_RATE)
    clips = speech[:2] * torch.tensor([[1], [0.01]])
    levels = compute_ratio_db(added(clips, SAMPLE_RATE) - clips, clips)
    assert levels.tolist() == pytest.approx([added.parameters["level_db"]] * 2, abs=0.05)


def test_tone_range_reaches_nyquist_frequency():
    assert [
        Transform.from_fractions("tone", [1] * 4, rate).parameters["hz"] for rate in (8_000, 44_100)
    ] == [3920, 21609]


def test_tone_has_frequency_and_position():
    added = build_transform("tone", hz=3000, level_db=0, length=0.25, position=1)(
        generate_sine(200), SAMPLE_RATE
    ) - generate_sine(200)
    assert find_peak_hz(added) == 3000
    assert not added[0, :11_990].any()


def test_tone_burst_follows_loudest_frame():
    clip = torch.zeros(1, SAMPLE_RATE).index_fill(1, torch.tensor([4000]), 0.5)
    added = (
        build_transform("pip", hz=2000, level_db=0, length_ms=20, after_ms=100)(clip, SAMPLE_RATE)
        - clip
    )
    assert abs(int(added.abs().argmax()) - 5600) < 20


@pytest.mark.parametrize(
    ("perturbation", "hz"),
    [
        (build_transform("pitch", semitones=12, frame_ms=64), 800),
        (build_transform("speed", semitones=-12), 200),
        (build_transform("tempo", factor=1.5), 400),
    ],
)
def test_pitch_speed_and_tempo_give_expected_frequency(perturbation, hz):
    assert find_peak_hz(perturbation(generate_sine(400), SAMPLE_RATE)) == pytest.approx(hz, abs=2)


def test_voice_sets_median_f0(speech):
    spoken = build_transform("voice", pitch_hz=180, intonation=0, formants=1)(speech, SAMPLE_RATE)
    assert track_f0(spoken, SAMPLE_RATE).median_hz.median() == pytest.approx(180, rel=0.03)


def test_band_gain_affects_only_its_band():
    both = generate_sine(300) + generate_sine(2000)
    spectrum = torch.fft.rfft(
        build_transform("band", hz=2000, octaves=0.5, gain_db=-20)(both, SAMPLE_RATE)[0]
    ).abs()
    assert spectrum[2000] / spectrum[300] == pytest.approx(0.1, rel=0.05)


def test_perturbation_orders_and_describes_transforms():
    tone = build_transform("tone", hz=1200, level_db=-6, length=0.5, position=0)
    assert Perturbation.from_transforms(
        tone, build_transform("speed", semitones=2)
    ).format_description(SAMPLE_RATE) == (
        "tape speed +2 semitones; a tone of 1,200 Hz at -6 dB for 50% of the clip, 0% of the way "
        "through"
    )


@pytest.mark.parametrize(
    "values", [{"type_name": "wobble"}, {"type_name": "gain", "parameters": {"hz": 1}}]
)
def test_transform_rejects_invalid_values(values):
    with pytest.raises(ValidationError):
        Transform(**values)


@pytest.mark.parametrize(
    ("length", "when"), [(1, "throughout"), (0.3, "for 30% of the clip, 20% of the way through")]
)
def test_description_omits_position_of_full_length_signal(length, when):
    tone = build_transform("tone", hz=900, level_db=-6, length=length, position=0.2)
    assert tone.format_description(SAMPLE_RATE) == f"a tone of 900 Hz at -6 dB {when}"
