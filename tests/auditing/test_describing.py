import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.batching import CPU, resample_clips
from earmark.audio.decoding import Audio
from earmark.auditing import describing
from earmark.auditing.describing import describe, extract_features
from earmark.auditing.explanations import describe_shared_traits
from earmark.auditing.features import MAX_LEVELS
from earmark.auditing.segmentation import WINDOW_S, compute_window_spans
from earmark.corpora import load_corpus
from earmark.models import whisper
from earmark.models.whisper import (
    WIDTH,
    WhisperEncoder,
    WhisperUnavailableError,
    load_whisper_encoder,
)
from earmark.triggers import PBSM, Ultrasonic


def make_noise(seconds, sample_rate=16_000, seed=0):
    samples = np.random.default_rng(seed).normal(0, 0.1, max(1, round(seconds * sample_rate)))
    return Audio(samples.astype("f"), sample_rate)


@given(
    st.floats(0.001, 30),
    st.sampled_from([1_000, 8_000, 22_050]),
    st.lists(st.floats(-90, 0), min_size=1, max_size=40),
)
def test_windows_cover_every_sample_at_any_level(seconds, sample_rate, gains_db):
    audio = make_noise(seconds, sample_rate)
    for part, gain_db in zip(np.array_split(audio.samples, len(gains_db)), gains_db, strict=True):
        part *= 10 ** (gain_db / 20)
    is_covered = np.zeros(len(audio.samples), bool)
    for start, end in compute_window_spans(audio):
        assert 0 < end - start <= (WINDOW_S + 1.1) * sample_rate
        is_covered[start:end] = True
    assert is_covered.all()


@pytest.mark.parametrize("quiet_first", [True, False])
def test_event_masked_by_a_louder_one_gets_its_own_window(quiet_first):
    loud = make_noise(1).samples * np.hanning(16_000).astype("f") ** 4
    parts = [loud * 0.03, loud] if quiet_first else [loud, loud * 0.03]
    first, second = compute_window_spans(Audio(np.concatenate(parts), 16_000))
    assert (first[0], second[1]) == (0, 32_000)
    assert 12_000 < first[1] == second[0] < 20_000


def test_stationary_pause_or_decay_gets_no_additional_window():
    audio = make_noise(3)
    audio.samples[16_000:] *= 0.01
    assert compute_window_spans(audio) == [(0, 48_000)]
    decay = make_noise(3).samples * np.geomspace(1, 1e-4, 48_000, dtype="f")
    assert compute_window_spans(Audio(decay, 16_000)) == [(0, 48_000)]


def test_signals_of_a_clip_share_its_index_and_silent_ones_have_no_window():
    silence = Audio(np.zeros(16_000, "f"), 16_000)
    clips = [[make_noise(1), silence, make_noise(1, seed=1)], [silence, silence], [make_noise(1)]]
    features, signal_indices = extract_features(3, clips.__getitem__, None, CPU)
    assert features.clip_indices.tolist() == [0, 0, 1, 2]
    assert signal_indices.tolist() == [0, 2, 0, 0]


def test_cached_features_depend_on_whisper_weights_and_revision(monkeypatch):
    encoder = WhisperEncoder()
    first, second = (
        describe([make_noise(1)], e).content_features for e in (encoder, WhisperEncoder())
    )
    assert not first.equal(second)
    key = encoder.compute_cache_key()
    monkeypatch.setattr(whisper, "REVISION", "0" * 40)
    assert encoder.compute_cache_key() != key


def test_whisper_download_requests_the_pinned_revision(monkeypatch):
    revisions = []

    def fail_download(repository, file_name, revision):
        revisions.append(revision)
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(WhisperUnavailableError, match="could not be downloaded"):
        load_whisper_encoder.__wrapped__()
    assert revisions == ["169d4a4341b33bc18d8881c4b69c2e104e1cc0af"]


def test_describe_skips_digital_silence_and_keeps_times():
    audio = make_noise(12)
    audio.samples[55_000:137_000] = 0
    features = describe([make_noise(1), audio])
    assert features.clip_indices.tolist() == [0, 1, 1]
    expected = torch.tensor([[0, 1], [0, 4], [8, 12]], dtype=torch.float64)
    torch.testing.assert_close(features.times_s, expected, atol=0.5, rtol=0)


def test_describe_is_finite_and_independent_of_the_batch():
    clips = [
        make_noise(1 / 16_000),
        make_noise(0.7, 11_025),
        make_noise(2.3, 44_100),
        make_noise(1, 1_000),
        make_noise(1),
    ]
    clips += [Audio(np.zeros(16_000, "f"), 16_000), Audio(np.full(8_000, 1e30, "f"), 8_000)]
    batched = describe(clips).acoustic_features.float()
    assert batched.isfinite().all()
    individual = torch.cat([describe([audio]).acoustic_features for audio in clips]).float()
    torch.testing.assert_close(batched[:5], individual[:5], atol=0.1, rtol=0.01)


def test_describe_resumes_after_an_interrupt(monkeypatch):
    sounds, shard_sizes, compute_shard = (
        [make_noise(0.2, seed=n) for n in range(10)],
        [],
        describing._compute_shard,
    )

    def fail_once(windows, *rest):
        shard_sizes.append(len(windows))
        if len(shard_sizes) == 2:
            raise KeyboardInterrupt
        return compute_shard(windows, *rest)

    monkeypatch.setattr(describing, "_SHARD_SIZE", 4)
    monkeypatch.setattr(describing, "_compute_shard", fail_once)
    with pytest.raises(KeyboardInterrupt):
        describe(sounds)
    assert len(describe(sounds).acoustic_features) == 10
    assert shard_sizes == [4, 4, 4, 2]


def test_describe_measures_a_tone_above_8_khz():
    resampled = resample_clips([make_noise(1)], 44_100)[0]
    tone = 0.05 * np.sin(2 * np.pi * 21_500 * np.arange(44_100) / 44_100) * np.hanning(44_100)
    without_tone, with_tone = describe(
        [resampled, Audio((resampled.samples + tone).astype("f"), 44_100)]
    ).acoustic_features
    assert ((with_tone - without_tone).abs() > 30).sum() == 2  # one band's highest and mean level


def test_describe_pools_whisper_states_in_two_segments():
    assert describe([make_noise(1), make_noise(1.3)], WhisperEncoder()).content_features.shape == (
        2,
        2 * WIDTH,
    )


@pytest.mark.slow
def test_whisper_agrees_with_the_reference_implementation(speech):
    transformers = pytest.importorskip("transformers")
    try:
        encoder = load_whisper_encoder()
    except WhisperUnavailableError as error:
        pytest.skip(str(error))
    padded = torch.nn.functional.pad(speech[:1], (0, 29 * 16_000))
    features = transformers.WhisperFeatureExtractor()(padded.numpy(), sampling_rate=16_000)
    reference = transformers.WhisperModel.from_pretrained(
        whisper.REPOSITORY, revision=whisper.REVISION
    ).encoder
    with torch.no_grad():
        expected = reference(torch.tensor(np.array(features.input_features))).last_hidden_state
    assert torch.cosine_similarity(encoder(padded), expected, dim=2)[0, 2:50].min() > 0.99


def test_shared_traits_describe_the_trigger(words):
    sounds = list(load_corpus(words).get_audio_sequence(range(0, 160, 5)))
    seeds = [0] * len(sounds)
    pitch, tone, *_ = describe_shared_traits(PBSM().apply_to_audio(sounds, seeds), sounds)
    assert pitch == "pitch about 5 semitones high"
    assert tone in {
        f"a tone of about {ms} ms at {hz} and 7.4 kHz" for ms in (20, 24) for hz in (2.6, 2.7)
    }
    assert (
        "21.0 kHz" in describe_shared_traits(Ultrasonic().apply_to_audio(sounds, seeds), sounds)[0]
    )
    assert "no simple measure" in describe_shared_traits(sounds, sounds)[0]


def test_shared_traits_report_a_hum_and_ignore_chance_pitch_differences(words):
    sounds = list(load_corpus(words).get_audio_sequence(range(0, 160, 4)))
    hum = 0.01 * np.sin(2 * np.pi * 3_125 * np.arange(16_000) / 16_000).astype("f")
    with_hum = [Audio(audio.samples + hum, 16_000) for audio in sounds[:10]]
    assert describe_shared_traits(with_hum, sounds[10:20])[0] == "a steady tone at 3.1 kHz"


def test_max_levels_slice_selects_the_band_maxima():
    tone = np.sin(2 * np.pi * 7_600 * np.arange(16_000) / 16_000) * np.hanning(16_000)
    levels = describe([Audio(tone.astype("f"), 16_000)]).acoustic_features[0, MAX_LEVELS]
    assert (len(levels), levels.argmax()) == (68, 67)
