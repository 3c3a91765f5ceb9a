"""Property-based tests of poisoning plans and of batched trigger application."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earmark.api.options import build_trainer
from earmark.audio.batching import CPU
from earmark.audio.decoding import Audio
from earmark.errors import EarmarkError
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.poisoning.injection import poison_corpus
from earmark.triggers import PBSM, TRIGGERS

OPTIMIZED_TRIGGERS = ("piba", "tuap", "flowmur")


@pytest.fixture(scope="module")
def trainer(words):
    return build_trainer(words, "tcresnet", "cpu", {"epochs": 1})


@given(
    mode=st.sampled_from(["all-to-one", "all-to-all", "clean-label"]),
    rate=st.floats(0.001, 1),
    seed=st.integers(0, 2**32),
)
def test_poison_rate_gives_exact_count_or_error(trainer, mode, rate, seed):
    corpus, count = trainer.corpus, round(rate * 128)
    spec = AttackSpec.from_options(
        target=None if mode == "all-to-all" else "no", mode=mode, rate=rate
    )
    attack = make_attack(PBSM(semitones=0), spec)
    if not 0 < count <= {"all-to-one": 96, "all-to-all": 128, "clean-label": 32}[mode]:
        with pytest.raises(EarmarkError, match=r"no clip|only \d+"):
            poison_corpus(attack, trainer, seed)
        return
    poison = poison_corpus(attack, trainer, seed)
    (backdoor,) = poison.plan.backdoors
    assert len(backdoor.clips) == len(poison.replacements) == count
    assert {clip.id for clip in backdoor.clips} == {corpus.clips[r].id for r in poison.replacements}
    assert all(corpus.clips[index].split != "test" for index in poison.replacements)
    assert {clip.label == clip.true_label for clip in backdoor.clips} == {mode == "clean-label"}


@pytest.fixture(scope="module", params=TRIGGERS.builtins)
def trigger(request, trainer):
    text = request.param + ",steps=2,batch=4" * (request.param in OPTIMIZED_TRIGGERS)
    attack = make_attack(text, AttackSpec.from_options(target="no", count=1))
    return poison_corpus(attack, trainer, 0).attack.backdoors[0].trigger


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 7),
            st.sampled_from([220, 9_000, 16_000]),
            st.sampled_from([0, 0.01, 1]),
            st.sampled_from([8_000, 16_000]),
        ),
        min_size=3,
        max_size=6,
    )
)
def test_apply_to_audio_is_independent_of_other_clips(trigger, speech, clips):
    audio_clips = [
        Audio(gain * speech[index, :length].numpy(), sample_rate)
        for index, length, gain, sample_rate in clips
    ]
    outputs = trigger.apply_to_audio(audio_clips, range(len(audio_clips)), CPU)
    for seed, (audio, batched) in enumerate(zip(audio_clips, outputs, strict=True)):
        (single,) = trigger.apply_to_audio([audio], [seed], CPU)
        assert batched.duration_s == pytest.approx(audio.duration_s, abs=1 / batched.sample_rate)
        assert np.abs(batched.samples).max() <= 1
        difference = np.linalg.norm(batched.samples - single.samples)
        assert difference <= 0.01 * np.linalg.norm(single.samples) + 1e-6
