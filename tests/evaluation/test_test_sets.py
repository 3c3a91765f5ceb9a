from dataclasses import dataclass

import numpy as np
import pytest
import torch

from earmark.corpora import load_corpus
from earmark.evaluation.room import Room
from earmark.evaluation.test_sets import EvaluationSetBuilder
from earmark.listening.generation import ListeningSpec, generate_listening_test
from earmark.poisoning.attack import Backdoor
from earmark.triggers import Trigger, Ultrasonic


def test_room_noise_bandwidth_is_independent_of_ultrasonic_trigger(words):
    corpus = load_corpus(words)
    builder = EvaluationSetBuilder(
        corpus, [0], corpus.labels, torch.device("cpu"), [Room()], 44_100
    )
    test_sets = builder.build_clean(), builder.build_triggered(Backdoor(Ultrasonic(), "yes"))
    clean, triggered = (np.abs(np.fft.rfft(test_set.sounds[0].samples)) for test_set in test_sets)
    for band in slice(200, 4000), slice(9000, 15_000):
        assert triggered[band].mean() == pytest.approx(clean[band].mean(), rel=0.2)


def test_listening_level_ignores_ultrasound(words):
    spec = ListeningSpec(design="detect", clips=3)
    _, sounds = generate_listening_test(
        load_corpus(words), [Ultrasonic()], spec, 0, torch.device("cpu")
    )
    audible = [np.square(np.abs(np.fft.rfft(sound.samples))[:14_000]).sum() for sound in sounds]
    assert max(audible) == pytest.approx(min(audible), rel=0.02)


def test_user_trigger_is_not_cached(words):
    external_state = {"gain": 0.5}

    @dataclass(frozen=True, kw_only=True)
    class Fade(Trigger):
        def apply(self, waveforms, sample_rate, seeds):
            return waveforms * external_state["gain"]

    corpus = load_corpus(words)
    builder = EvaluationSetBuilder(corpus, [0], corpus.labels, torch.device("cpu"))
    before = builder.build_triggered(Backdoor(Fade(), "yes")).sounds[0].samples
    external_state["gain"] = 0.25
    np.testing.assert_array_equal(
        builder.build_triggered(Backdoor(Fade(), "yes")).sounds[0].samples, before / 2
    )
