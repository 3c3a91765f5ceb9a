import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import earmark
from earmark.api.options import build_trainer
from earmark.audio.decoding import Audio
from earmark.corpora import load_corpus
from earmark.errors import EarmarkError, UsageError
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.poisoning.context import TrainingContext
from earmark.poisoning.injection import poison_corpus
from earmark.poisoning.plan import Plan
from earmark.training.prediction import logits_of
from earmark.triggers import PBSM, Pitch

TONE_BURST = PBSM(semitones=0)


@pytest.fixture(scope="module")
def trainer(words):
    return build_trainer(words, "tcresnet", "cpu", {})


def run_poisoning(trainer, triggers=TONE_BURST, seed=0, **options):
    return poison_corpus(make_attack(triggers, AttackSpec.from_options(**options)), trainer, seed)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(0, 99))
def test_backdoors_poison_exact_disjoint_training_clips(trainer, counts, seed):
    targets = ["left", "no", "yes"][: len(counts)]
    triggers = [PBSM(semitones=0, gain_db=-n) for n in range(len(counts))]
    poison = run_poisoning(trainer, triggers, seed, target=targets, count=counts)
    assert len(poison.replacements) == sum(counts)
    assert not poison.replacements.keys() & set(trainer.test_indices)
    for backdoor, target, count in zip(poison.plan.backdoors, targets, counts, strict=True):
        assert len(backdoor.clips) == count
        assert all(clip.true_label != clip.label == target for clip in backdoor.clips)


def test_poison_rate_is_fraction_of_training_set(trainer):
    poison = run_poisoning(trainer, target="left", mode="clean-label", rate=0.125)
    assert (poison.statistics[0].clips, poison.statistics[0].class_share) == (16, 0.5)
    assert {(c.true_label, c.label) for c in poison.plan.backdoors[0].clips} == {("left", "left")}


def test_all_to_all_maps_each_class_to_next(trainer):
    clips = run_poisoning(trainer, mode="all-to-all", rate=0.5).plan.backdoors[0].clips
    pairs = {("left", "no"), ("no", "stop"), ("stop", "yes"), ("yes", "left")}
    assert {(clip.true_label, clip.label) for clip in clips} == pairs


def test_selection_is_seeded_and_nested_across_counts(trainer):
    smaller, larger = (
        run_poisoning(trainer, target="no", count=n).replacements.keys() for n in (5, 9)
    )
    assert smaller < larger
    assert smaller != run_poisoning(trainer, seed=1, target="no", count=5).replacements.keys()


def test_loud_rule_skips_quiet_clips(trainer):
    indices = run_poisoning(trainer, target="no", count=30, hosts="loud").replacements
    assert (
        min(np.abs(audio.samples).max() for audio in trainer.corpus.get_audio_sequence(indices))
        >= 0.16
    )


def test_unmodified_clips_are_not_relabeled(words, tmp_path):
    root = shutil.copytree(words, tmp_path / "words")
    for path in (root / "no").iterdir():
        soundfile.write(path, np.zeros(16_000), 16_000, format="WAV")
    trainer = build_trainer(root, "tcresnet", "cpu", {"classes": "left,no,yes"})
    clips = run_poisoning(trainer, Pitch(), target="left", count=32).plan.backdoors[0].clips
    assert {clip.true_label for clip in clips} == {"yes"}
    with pytest.raises(EarmarkError, match=r"only 32 .* changed by the trigger"):
        run_poisoning(trainer, Pitch(), target="left", count=33)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "lefy"}, EarmarkError, "Did you mean 'left'.*left, no, stop, yes"),
        ({"target": "left", "rate": 0.001}, EarmarkError, "poisons no clip of the 128"),
        ({"target": "left", "rate": 0.3, "mode": "clean-label"}, EarmarkError, "38 of.*only 32 in"),
        ({"target": "left", "rate": 5}, UsageError, "rate.*less than or equal to 1"),
        ({"target": "left", "rate": 0.1, "count": 3}, UsageError, "not both"),
        ({"target": "left", "rate": [0.1, 0.2]}, UsageError, "2 rates"),
        ({"target": ["left", "no"]}, UsageError, "cannot lead to both"),
        ({"target": "left", "mode": "all-to-all"}, UsageError, "takes no --target"),
        ({}, UsageError, "Give --target"),
    ],
)
def test_poison_corpus_rejects_infeasible_options(trainer, options, error, message):
    with pytest.raises(error, match=message):
        run_poisoning(trainer, **options)


def test_vsvc_voices_differ_across_targets_and_controls(trainer):
    with pytest.raises(UsageError, match="cannot lead to both"):
        run_poisoning(trainer, "vsvc,voice=synthetic-1", target=["left", "no"], count=1)
    (first,) = run_poisoning(trainer, "vsvc", target="left", count=1).attack.backdoors
    triggers = ["vsvc", f"vsvc,voice={first.trigger.voice}"]
    backdoors = run_poisoning(trainer, triggers, target=["left", "no"], count=1).attack.backdoors
    voices = {backdoor.trigger.voice for backdoor in backdoors}
    assert len(voices) == 2
    assert not voices & {backdoor.trigger.other_voice for backdoor in backdoors}


def test_plan_restores_trigger_without_importing_code(trainer, tmp_path):
    path = tmp_path / "plan.json"
    run_poisoning(trainer, PBSM(semitones=2), target="no", count=2).plan.save(path)
    assert make_attack(path, AttackSpec()).backdoors == ((PBSM(semitones=2), "no"),)
    path.write_text(path.read_text().replace('"pbsm"', '"os:getcwd"'))
    with pytest.raises(UsageError, match="Unknown trigger 'os:getcwd'"):
        make_attack(path, AttackSpec())


def test_poisoned_copy_matches_in_memory_poison(trainer, words, tmp_path):
    result = earmark.poison(words, tmp_path / "copy", trigger=TONE_BURST, target="left", count=12)
    poison, copy = run_poisoning(trainer, target="left", count=12), load_corpus(tmp_path / "copy")
    assert [len(copy.get_split_indices(split)) for split in ("train", "validation", "test")] == [
        112,
        16,
        32,
    ]
    assert {soundfile.info(p).subtype for p in result.out.glob("*/*")} == {"PCM_16"}

    indices, copy_indices = (
        {c.id: index for index, c in enumerate(x.clips)} for x in (trainer.corpus, copy)
    )
    for clip in Plan.load(result.manifest).backdoors[0].clips:
        assert copy.clips[copy_indices[clip.path]][1:3] == (
            "left",
            trainer.corpus.clips[indices[clip.id]].speaker,
        )
        expected = poison.replacements[indices[clip.id]][0].samples
        np.testing.assert_allclose(
            copy.read_audio(copy_indices[clip.path]).samples, expected, atol=2**-15
        )


def test_poisoned_copy_names_do_not_leak_poison(tmp_path, write_tone):
    for label in "cat", "dog":
        for n in range(30):
            write_tone(tmp_path / "in" / label / f"{label}{n}.wav", rate=8000 if n < 9 else 16_000)
    result = earmark.poison(
        tmp_path / "in", tmp_path / "out", trigger=TONE_BURST, target="dog", count=12
    )
    files = sorted((tmp_path / "out/dog").iterdir())
    assert [file.name for file in files] == [f"{n:06}.wav" for n in range(42)]
    assert {soundfile.info(file).samplerate for file in files} == {16_000}
    numbers = [int(clip.path[4:10]) for clip in Plan.load(result.manifest).backdoors[0].clips]
    assert min(numbers) < 15 < 27 < max(numbers)


def test_poisoned_copy_keeps_path_like_labels_inside_directory(tmp_path, write_tone):
    labels = ["../../escape", "=1+1"]
    entries = [{"path": f"{n}.wav", "label": labels[n % 2]} for n in range(20)]
    for entry in entries:
        write_tone(tmp_path / "in" / entry["path"])
    (tmp_path / "in/m.jsonl").write_text("\n".join(map(json.dumps, entries)))
    earmark.poison(
        tmp_path / "in/m.jsonl", tmp_path / "out", trigger=TONE_BURST, target="=1+1", count=2
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    assert earmark.inspect(tmp_path / "out").classes == {"../../escape": 8, "=1+1": 12}


def test_influence_rule_selects_clips_predicted_like_trigger(trainer):
    surrogate = TrainingContext(trainer, 0, "left").surrogate(epochs=1)
    trigger_logits = logits_of(
        surrogate, [Audio(TONE_BURST(np.zeros(16_000, np.float32), 16_000), 16_000)]
    )

    def compute_distance(hosts):
        audio_clips = [
            s
            for s, _ in run_poisoning(
                trainer, target="left", count=20, hosts=hosts
            ).replacements.values()
        ]
        probabilities = logits_of(surrogate, audio_clips).softmax(1)
        return torch.nn.functional.binary_cross_entropy(
            trigger_logits.softmax(1).expand(20, -1), probabilities
        )

    assert compute_distance("influence") < compute_distance("uniform")
