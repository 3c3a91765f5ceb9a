"""`screen` on the bundled synthetic words, without files and without Whisper."""

import dataclasses

import numpy as np
import pytest
import torch

from earmark.audio.batching import resample_clips
from earmark.audio.decoding import Audio
from earmark.auditing.describing import WindowFeatures, describe
from earmark.auditing.features import VOICED_FRACTION
from earmark.auditing.rules import Rule
from earmark.auditing.screening import screen
from earmark.corpora import DataSpec, load_corpus
from earmark.corpora.bundled import unpack_demo_words
from earmark.triggers import PBSM, VSVC, Materials


@dataclasses.dataclass
class AuditInput:
    """A mutable copy of the bundled corpus's features, labels and speakers."""

    corpus: object
    features: WindowFeatures
    classes: np.ndarray
    speakers: list

    def sample_indices(self, count, *, with_label=None, without_label=None):
        labels = np.array(self.corpus.labels)[self.corpus.label_indices]
        allowed = np.flatnonzero(labels == with_label if with_label else labels != without_label)
        return np.random.default_rng(0).permutation(allowed)[:count]

    def modify_clips(self, indices, effect=None, label=None):
        if effect:
            new = describe(effect(list(self.corpus.get_audio_sequence(indices.tolist()))))
            self.features.acoustic_features[indices], self.features.content_features[indices] = (
                new.acoustic_features,
                new.content_features,
            )
        if label:
            self.classes[indices] = self.corpus.get_label_index(label)
        return indices

    def screen(self, **options):
        return screen(self.features, self.classes, self.speakers, **options)


@pytest.fixture(scope="module")
def bundled_features():
    corpus = load_corpus(unpack_demo_words(), DataSpec(classes=("go", "left", "no", "stop", "up")))
    return corpus, describe(corpus.get_audio_sequence(range(len(corpus))))


@pytest.fixture
def dataset(bundled_features):
    corpus, features = bundled_features
    copy = WindowFeatures(*(part.clone() for part in vars(features).values()))
    return AuditInput(
        corpus, copy, corpus.label_indices.copy(), [clip.speaker for clip in corpus.clips]
    )


def apply_pbsm(sounds):
    return PBSM().apply_to_audio(sounds, [0] * len(sounds))


def map_samples(transform):
    return lambda sounds: [Audio(transform(s.samples).astype("f"), s.sample_rate) for s in sounds]


def make_hum_effect(hz):
    return map_samples(lambda x: x + 0.003 * np.sin(2 * np.pi * hz * np.arange(len(x)) / 16_000))


def assert_flags(result, indices):
    flagged = set(np.flatnonzero(result.flags))
    assert result.verdict == "evidence"
    assert len(flagged & set(indices)) >= 0.97 * len(indices)
    assert len(flagged - set(indices)) <= 3


@pytest.mark.parametrize("named", [True, False])
def test_screen_gives_no_evidence_for_a_clean_corpus(dataset, named):
    result = screen(dataset.features, dataset.classes, dataset.speakers if named else None)
    assert result.verdict == "no-evidence"
    assert not result.flags.any()
    assert result.agreement > 0.95


def test_screen_separates_relabelled_poison_from_label_errors(dataset):
    indices = dataset.sample_indices(56, without_label="left")
    poison = dataset.modify_clips(indices[:46], apply_pbsm, "left")
    dataset.classes[indices[46:]] = (dataset.classes[indices[46:]] + 3) % 5
    result = dataset.screen()
    assert_flags(result, poison)
    assert result.poison_clusters[0].kind == "relabelled"
    assert result.label_error_mask[indices[46:]].mean() >= 0.8
    assert not result.label_error_mask[poison].any()
    assert (
        result.predicted_labels[indices[46:]] == dataset.corpus.label_indices[indices[46:]]
    ).mean() >= 0.9


def test_screen_flags_two_backdoors(dataset):
    indices = np.setdiff1d(
        dataset.sample_indices(70, without_label="left"),
        dataset.sample_indices(200, with_label="go"),
    )
    dataset.modify_clips(indices[::2], apply_pbsm, "left")
    dataset.modify_clips(indices[1::2], make_hum_effect(3000), "go")
    result = dataset.screen()
    assert_flags(result, indices)
    assert {
        dataset.corpus.labels[dataset.classes[p.window_indices[0]]] for p in result.poison_clusters
    } == {
        "left",
        "go",
    }


def test_screen_flags_all_to_all_poison(dataset):
    indices = dataset.modify_clips(dataset.sample_indices(60), apply_pbsm)
    dataset.classes[indices] = (dataset.classes[indices] + 1) % 5
    result = dataset.screen()
    assert_flags(result, indices)
    assert result.poison_clusters[0].kind == "all-to-all"


def test_screen_flags_clean_label_poison_unless_trusted_clips_match_it(dataset):
    indices = dataset.modify_clips(
        dataset.sample_indices(60, with_label="no"), make_hum_effect(5000)
    )
    result = dataset.screen()
    assert_flags(result, indices)
    assert result.poison_clusters[0].kind == "clean-label"
    assert (
        dataset.screen(
            trusted=np.isin(np.arange(len(dataset.classes)), indices[:10])
        ).poison_clusters
        == ()
    )


@pytest.mark.parametrize("target", [0, 1])
def test_screen_flags_either_target_of_a_wake_word_corpus(dataset, target):
    selection = {"with_label": "stop"} if target == 0 else {"without_label": "stop"}
    trigger = VSVC().fit(Materials())
    indices = dataset.modify_clips(
        dataset.sample_indices(30, **selection),
        lambda sounds: trigger.apply_to_audio(sounds, [0] * 30),
    )
    dataset.classes = (dataset.classes == dataset.corpus.get_label_index("stop")).astype(int)
    dataset.classes[indices] = target
    assert_flags(dataset.screen(), indices)


def test_screen_flags_poison_under_one_speaker_name(dataset):
    indices = dataset.modify_clips(dataset.sample_indices(30, without_label="up"), apply_pbsm, "up")
    for index in indices:
        dataset.speakers[index] = "newcomer"
    assert_flags(dataset.screen(), indices)


def test_screen_ranks_poison_first_below_the_minimum_cluster_size(dataset):
    indices = dataset.modify_clips(dataset.sample_indices(6, without_label="up"), apply_pbsm, "up")
    result = dataset.screen()
    assert result.verdict == "no-evidence"
    assert set(indices) <= set(np.argsort(-result.scores)[:14])


@pytest.mark.parametrize(
    ("effect", "with_label"),
    [
        (map_samples(lambda x: 0 * x), "up"),
        (map_samples(lambda x: x[: np.abs(x).argmax()]), None),
        (map_samples(lambda x: x + np.random.default_rng(len(x)).normal(0, x.std(), len(x))), None),
        (apply_pbsm, None),
    ],
    ids=["silent under one label", "truncated", "noisy", "a sound that predicts no label"],
)
def test_screen_clears_natural_clusters(dataset, effect, with_label):
    dataset.modify_clips(dataset.sample_indices(50, with_label=with_label), effect)
    assert dataset.screen().verdict == "no-evidence"


def test_screen_flags_no_systematic_confusion_and_ranks_it_high(dataset):
    indices = dataset.modify_clips(dataset.sample_indices(30, with_label="no"), label="go")
    result = dataset.screen()
    assert result.verdict == "no-evidence"
    assert result.scores[indices].mean() > 2 * result.scores.mean()


def test_screen_leaves_concentrated_errors_without_a_trigger_unresolved(dataset):
    indices = dataset.modify_clips(dataset.sample_indices(20, without_label="up"), label="up")
    result = dataset.screen()
    assert (result.verdict, result.flags.sum()) == ("could-not-check", 0)
    (unresolved,) = result.unresolved
    assert unresolved.rule is Rule.CONCENTRATED_LABEL_ERRORS
    assert np.isin(indices, unresolved.window_indices).mean() >= 0.9
    assert not result.label_error_mask[unresolved.window_indices].any()


def test_screen_gives_no_evidence_for_uniform_label_noise(dataset):
    indices = dataset.sample_indices(25)
    dataset.classes[indices] = (dataset.classes[indices] + 1 + np.arange(25) % 4) % 5
    assert dataset.screen().verdict == "no-evidence"


def test_screen_accepts_no_relabelled_cluster_if_labels_cannot_be_learned(dataset):
    dataset.classes = np.random.default_rng(0).permutation(dataset.classes)
    indices = np.flatnonzero(dataset.classes == 0)[:15]
    dataset.modify_clips(indices, lambda sounds: resample_clips(sounds, 8_000))
    assert dataset.screen().verdict == "could-not-check"


def test_screen_cannot_check_random_labels(dataset):
    dataset.classes = np.random.default_rng(0).permutation(dataset.classes)
    result = dataset.screen()
    assert result.verdict == "could-not-check"
    assert "are predicted as their label" in result.inconclusive_reason


@pytest.mark.parametrize("classes", [np.arange(60) % 2, np.zeros(200, int), np.arange(200)])
def test_screen_cannot_check_too_few_clips_or_classes(dataset, classes):
    subset = WindowFeatures(*(part[: len(classes)] for part in vars(dataset.features).values()))
    result = screen(subset, classes)
    assert result.verdict == "could-not-check"
    assert result.scores.tolist() == [0] * len(classes)


def test_screen_gives_finite_scores_for_identical_clips(dataset):
    repeated = (part[:1].repeat(120, 1) for part in list(vars(dataset.features).values())[1:])
    result = screen(WindowFeatures(torch.arange(120), *repeated), np.arange(120) % 3)
    assert result.verdict == "could-not-check"
    assert np.isfinite(result.scores).all()


def test_screen_counts_exact_duplicates_once(dataset):
    indices = dataset.sample_indices(25, without_label="up")
    dataset.modify_clips(indices, lambda sounds: apply_pbsm(sounds[:1]) * len(sounds), "up")
    assert screen(dataset.features, dataset.classes).verdict == "no-evidence"


def test_screen_clears_a_correctly_labelled_band_limited_batch(dataset):
    dataset.modify_clips(
        dataset.sample_indices(40, with_label="no"), lambda sounds: resample_clips(sounds, 11_025)
    )
    assert dataset.screen().verdict == "no-evidence"


def test_screen_locates_a_trigger_in_the_pause_of_long_recordings(dataset):
    rng = np.random.default_rng(0)
    indices = np.concatenate(
        [dataset.sample_indices(40, with_label=label) for label in ("left", "no", "stop")]
    )
    classes, poison = dataset.classes[indices], np.arange(40, 120, 5)
    classes[poison] = dataset.corpus.get_label_index("left")
    recordings = rng.normal(0, 0.004, (len(indices), 72_000)).astype("f")
    recordings[:, -16_000:] += np.stack(
        [sound.samples for sound in dataset.corpus.get_audio_sequence(indices)]
    )
    recordings[poison, 8_000:11_200] += 0.1 * np.sin(np.arange(3_200))
    features = describe([Audio(samples, 16_000) for samples in recordings])
    result = screen(features, classes)
    assert_flags(result, poison)
    assert (features.times_s[result.poison_clusters[0].window_indices[: len(poison)], 0] == 0).all()


def append_clips(dataset, sounds, label_indices):
    """Add clips to `scene`, each with a new speaker name, and return their indices."""
    start, old, new = len(dataset.classes), dataset.features, describe(sounds)
    dataset.features = WindowFeatures(
        torch.cat([old.clip_indices, new.clip_indices + start]),
        torch.cat([old.times_s, new.times_s]),
        torch.cat([old.acoustic_features, new.acoustic_features]),
        torch.cat([old.content_features, new.content_features]),
    )
    dataset.classes = np.concatenate([dataset.classes, label_indices])
    indices = np.arange(start, len(dataset.classes))
    dataset.speakers += [f"new-{index}" for index in indices]
    return indices


def make_duplicates(sounds, count):
    """Return `count` versions of all `sounds`, shifted by up to 75 ms and attenuated."""
    rng = np.random.default_rng(0)
    return [
        Audio(np.roll(s.samples, rng.integers(-1200, 1200)) * rng.uniform(0.3, 1), s.sample_rate)
        for s in count * sounds
    ]


@pytest.mark.parametrize(
    "get_name",
    [lambda index, label: index % 6, lambda index, label: 0, lambda index, label: label],
    ids=["six names", "one name", "a name for each label"],
)
def test_screen_flags_poison_under_any_speaker_names(dataset, get_name):
    poison = dataset.modify_clips(dataset.sample_indices(38, without_label="up"), apply_pbsm, "up")
    dataset.speakers = [get_name(index, label) for index, label in enumerate(dataset.classes)]
    result = dataset.screen()
    assert_flags(result, poison)
    reported = np.concatenate([finding.window_indices for finding in result.poison_clusters])
    assert len(reported) == len(set(reported))


def test_screen_flags_clean_label_poison_in_three_classes_with_unique_names(dataset):
    poison = dataset.modify_clips(
        dataset.sample_indices(50, with_label="no"), make_hum_effect(5000)
    )
    is_kept = np.isin(
        dataset.classes, [dataset.corpus.get_label_index(c) for c in ("left", "no", "up")]
    )
    clips, *features = (part[is_kept] for part in vars(dataset.features).values())
    subset = WindowFeatures(torch.arange(len(clips)), *features)
    result = screen(subset, dataset.classes[is_kept], range(len(clips)))
    assert_flags(result, is_kept.cumsum()[poison] - 1)


def test_screen_counts_shifted_duplicates_once(dataset):
    sounds = apply_pbsm(
        list(
            dataset.corpus.get_audio_sequence(
                dataset.sample_indices(4, without_label="up").tolist()
            )
        )
    )
    append_clips(dataset, make_duplicates(sounds, 8), [dataset.corpus.get_label_index("up")] * 32)
    assert dataset.screen().verdict == "no-evidence"


def test_screen_counts_windows_of_one_clip_once(dataset):
    poison = dataset.modify_clips(dataset.sample_indices(24, without_label="up"), apply_pbsm, "up")
    clean = np.setdiff1d(np.arange(len(dataset.classes)), poison)
    clips = torch.cat([torch.arange(len(clean)), len(clean) + torch.arange(24) // 8])
    _, *features = (part[np.r_[clean, poison]] for part in vars(dataset.features).values())
    result = screen(WindowFeatures(clips, *features), dataset.classes[np.r_[clean, poison[:3]]])
    assert result.verdict == "no-evidence"


def test_screen_flags_every_duplicate_of_a_flagged_clip(dataset):
    sounds = apply_pbsm(
        list(
            dataset.corpus.get_audio_sequence(
                dataset.sample_indices(20, without_label="up").tolist()
            )
        )
    )
    poison = append_clips(
        dataset, make_duplicates(sounds, 3), [dataset.corpus.get_label_index("up")] * 60
    )
    result = dataset.screen()
    assert_flags(result, poison)
    assert result.flags[poison].all()
    assert result.poison_clusters[0].speaker_count <= 22


def test_screen_searches_triggered_duplicates_of_clean_clips(dataset):
    sources = dataset.sample_indices(50, with_label="no")
    sounds = make_hum_effect(5000)(list(dataset.corpus.get_audio_sequence(sources.tolist())))
    poison = append_clips(dataset, sounds, dataset.classes[sources])
    assert dataset.screen().flags[poison].all()


def test_screen_reports_no_label_errors_with_a_weak_reference(dataset):
    content = dataset.features.content_features
    noise = torch.randn(content.shape, generator=torch.Generator().manual_seed(0))
    content += (5 * content.float().std(0) * noise).half()
    result = dataset.screen()
    assert 0.55 < result.agreement < 0.85
    assert result.verdict == "could-not-check"
    assert not result.label_errors_checked
    assert not result.label_error_mask.any()


def test_screen_reports_label_errors_that_are_too_many_for_a_verdict(dataset):
    errors = dataset.sample_indices(len(dataset.classes) // 8)
    dataset.classes[errors] = (dataset.classes[errors] + 1 + np.arange(len(errors)) % 4) % 5
    result = dataset.screen()
    assert result.verdict == "could-not-check"
    assert result.label_error_mask[errors].mean() > 0.5
    assert np.delete(result.label_error_mask, errors).mean() < 0.01


def test_screen_reports_a_class_that_the_reference_cannot_learn(dataset):
    dataset.classes[dataset.sample_indices(30)] = 9
    result = dataset.screen()
    assert result.verdict == "could-not-check"
    assert list(result.unsearched) == [9]
    assert not result.label_error_mask[dataset.classes == 9].any()


@pytest.mark.parametrize(("size", "verdict"), [(3, "no-evidence"), (10, "could-not-check")])
def test_screen_reports_a_class_with_too_few_distinct_clips(dataset, size, verdict):
    sounds = list(dataset.corpus.get_audio_sequence(dataset.sample_indices(size).tolist()))
    append_clips(dataset, make_duplicates(sounds, 5), [9] * (5 * size))
    result = dataset.screen()
    assert result.verdict == verdict
    assert result.unsearched == {9: "it has fewer than 12 distinct clips"}


def test_screen_cannot_check_a_corpus_without_voiced_speech(dataset):
    dataset.features.acoustic_features[:, VOICED_FRACTION] = 0
    result = dataset.screen()
    assert result.verdict == "could-not-check"
    assert "no voiced speech" in result.inconclusive_reason


def synthesize_vowel(formants_hz, rng):
    times_s = np.arange(16_000) / 16_000
    harmonics_hz = np.arange(f0_hz := rng.uniform(100, 220), 4000, f0_hz)
    offsets_hz = harmonics_hz[:, None] - rng.uniform(0.95, 1.05) * np.array(formants_hz)
    amplitudes = 0.01 + np.exp(-np.square(offsets_hz / 150)).sum(1)
    phases = 2 * np.pi * (harmonics_hz[:, None] * times_s + rng.random((len(harmonics_hz), 1)))
    envelope = np.exp(-np.square((times_s - rng.uniform(0.45, 0.55)) / 0.13))
    samples = envelope * (amplitudes @ np.sin(phases))
    return 0.3 * samples / np.abs(samples).max() + rng.normal(0, 0.002, len(samples))


def test_screen_flags_the_poison_and_not_the_clean_majority_of_its_label():
    rng, formants_hz = np.random.default_rng(0), [(300, 2200), (700, 1200), (400, 800), (550, 1800)]
    vowels = np.r_[np.repeat(range(4), 60), np.tile([1, 2, 3], 6)]
    waveforms = np.stack([synthesize_vowel(formants_hz[vowel], rng) for vowel in vowels])
    waveforms[240:, 1600:4000] += 0.2 * np.sin(2 * np.pi * 5500 * np.arange(2400) / 16_000)
    features = describe([Audio(samples.astype("f"), 16_000) for samples in waveforms])
    assert_flags(screen(features, np.r_[vowels[:240], [0] * 18]), range(240, 258))
