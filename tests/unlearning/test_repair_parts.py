import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from earmark.audio.frontends import FRONT_ENDS, compute_mel_edges_hz
from earmark.corpora import load_corpus
from earmark.models import Classifier
from earmark.scanning.perturbations.mel_batch import DifferentiableMelBatch, add_log_powers
from earmark.training.loop import fork_seeded_rng
from earmark.unlearning.adversary import Adversary
from earmark.unlearning.datasets import split_corpus
from earmark.unlearning.validation import estimate_accuracy_loss


def build_mel_batch(waveforms, front_end="fast"):
    return DifferentiableMelBatch(
        Classifier(nn.Identity(), ("a", "b"), FRONT_ENDS[front_end]), [waveforms]
    )


def generate_tone(hz):
    return 0.1 * torch.sin(2 * torch.pi * hz * torch.arange(16_000) / 16_000)[None]


def test_add_log_powers_adds_three_decibels_for_equal_levels():
    assert add_log_powers(torch.tensor(-20.0), torch.tensor(-20.0)) == pytest.approx(
        -16.99, abs=0.01
    )


@pytest.mark.parametrize("semitones", [-12, 0, 7, 12])
def test_warp_frequencies_shifts_tone_by_semitones(semitones):
    mel_batch = build_mel_batch(generate_tone(2000))
    band = (
        mel_batch.warp_frequencies(mel_batch.log_mel.float(), torch.tensor([semitones]))
        .mean(1)
        .argmax()
    )
    hz = compute_mel_edges_hz(16_000, 64)[1:-1][band]
    assert hz == pytest.approx(2000 * 2 ** (semitones / 12), rel=0.05)


def test_mel_batch_resynthesizes_requested_levels(speech):
    mel_batch = build_mel_batch(speech, "waveform")
    with fork_seeded_rng(0):
        log_mel, render = mel_batch.load_augmented(torch.arange(len(speech)))
        expected = (log_mel + torch.linspace(-10, 10, mel_batch.band_count)).requires_grad_()
        waveforms = render(expected)
    assert waveforms.shape == (len(speech), 1, 16_000)
    actual = build_mel_batch(waveforms.detach()[:, 0], "waveform").log_mel
    loud = expected > expected.amax((1, 2), keepdim=True) - 40
    assert (actual - expected)[loud].abs().median() < 1.5
    assert torch.autograd.grad(waveforms.square().sum(), expected)[0].abs().sum() > 0


def test_adversary_finds_trigger_band(speech):
    def compute_logits(features):
        peaks = features.amax(2)
        excess = peaks[:, 50] - (peaks[:, 47] + peaks[:, 53]) / 2 - 14
        return torch.stack([-excess, excess], 1) / 4

    def compute_success_rate():
        log_mel, render = mel_batch.load_augmented(torch.arange(200) % len(speech))
        return compute_logits(render(adversary(log_mel))).argmax(1).float().mean()

    mel_batch = build_mel_batch(speech)
    with fork_seeded_rng(0):
        adversary = Adversary(mel_batch, len(speech), torch.tensor([1]))
        assert compute_success_rate() < 0.1
        for _ in range(30):
            adversary.update_parameters(compute_logits, 32)
        assert compute_success_rate() > 0.7


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_accuracy_loss_interval_contains_value_and_has_width(pairs):
    before, after = np.array(pairs).T
    loss = estimate_accuracy_loss(before, after, np.arange(len(pairs)) % 7)
    assert loss.value == pytest.approx(before.mean() - after.mean())
    assert -1 <= loss.low <= loss.value <= loss.high <= 1
    assert loss.high - loss.low > 1 / (len(pairs) + 2)


def test_accuracy_loss_interval_has_width_without_changed_predictions():
    same = np.ones(100, bool)
    assert estimate_accuracy_loss(same, same, np.arange(100)).high == pytest.approx(
        1.96 / 102, abs=1e-4
    )


def test_split_corpus_partitions_clips_and_speakers(words):
    corpus = load_corpus(words)
    training, held_out = split_corpus(corpus)
    assert sorted(training + held_out) == list(range(len(corpus)))
    assert held_out == corpus.get_split_indices("test", "validation")
    assert not set(corpus.get_speaker_ids(training)) & set(corpus.get_speaker_ids(held_out))
