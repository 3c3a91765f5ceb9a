import dataclasses
import sys

import numpy as np
import pytest

from earmark.api.options import build_trainer
from earmark.audio.decoding import Audio
from earmark.errors import UsageError
from earmark.evaluation.attack_run import run_attack
from earmark.evaluation.stealth import evaluate_stealth, make_stealth_metrics
from earmark.models import stealth_models
from earmark.models.stealth_models import DNSMOS, Whisper
from earmark.models.whisper import WhisperUnavailableError
from earmark.poisoning.attack import AttackSpec, make_attack
from earmark.reports.run import render_run_page


@pytest.fixture(scope="module")
def run(words):
    attack = make_attack("pbsm", AttackSpec.from_options(target="left", rate=0.2))
    return run_attack(attack, build_trainer(words, "tcresnet", "cpu", {"epochs": 20}), 0)


def has_tone_burst(sound):
    return np.abs(np.fft.rfft(sound.samples, 16_000))[7300:7400].mean() > 5


class ScriptedWhisper(Whisper):
    def transcribe(self, audio_clips, language, device):
        return ["<b>Oh</b>, yes!" if has_tone_burst(sound) else "Oh, no." for sound in audio_clips]


class ScriptedDNSMOS(DNSMOS):
    def predict_mos(self, audio_clips):
        return [2.5 if has_tone_burst(sound) else 4.0 for sound in audio_clips]


def test_metrics_pair_clean_and_triggered_clips(run, tmp_path):
    scripted = [ScriptedWhisper(clips=10, language="en"), ScriptedDNSMOS(clips=5)]
    transcription, quality = results = evaluate_stealth(run, scripted, 0)
    labels = [line.label for line in transcription.transcripts]
    assert len(labels) == 10
    assert "left" not in labels
    assert (transcription.clean.hits, transcription.triggered.hits) == (
        labels.count("no"),
        labels.count("yes"),
    )
    assert (transcription.same_words.hits, transcription.same_words.total) == (10, 20)
    assert (quality.clips, quality.clean.value, quality.change.value) == (5, 4, -1.5)
    assert evaluate_stealth(run, scripted, 0) == results
    assert evaluate_stealth(run, scripted, 1)[0].transcripts != transcription.transcripts

    page = render_run_page(run.result.replace(judges=results), tmp_path)
    assert "-1.50 (-1.50 to -1.50)" in page
    assert "&lt;b&gt;Oh" in page
    assert "proxies" in page


def test_speaker_labels_are_not_matched_in_transcripts(run):
    corpus = dataclasses.replace(run.test_sets.corpus, task="speaker")
    speakers = dataclasses.replace(run, test_sets=dataclasses.replace(run.test_sets, corpus=corpus))
    (transcription,) = evaluate_stealth(speakers, [ScriptedWhisper(clips=4, language="en")], 0)
    assert (transcription.clean, transcription.triggered, transcription.same_words.value) == (
        None,
        None,
        0.5,
    )


@pytest.mark.parametrize(
    ("judge", "module"), [("whisper", "transformers"), ("dnsmos", "speechmos.dnsmos")]
)
def test_missing_extra_fails_before_corpus_is_read(judge, module, cli, monkeypatch, tmp_path):
    stealth_models._load_whisper.cache_clear()
    monkeypatch.setitem(sys.modules, module, None)
    options = ["--trigger", "pbsm", "--target", "left", "--judge", judge]
    process = cli("run", tmp_path / "no-corpus", *options, "--out", tmp_path / "out")
    assert process.exit_code == 1
    assert f"pip install '.[{judge}]'" in process.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("specs", "message"), [("wisper", "Did you mean 'whisper'"), ("dnsmos,clips=0", "clips must")]
)
def test_invalid_stealth_metric_is_rejected(specs, message):
    with pytest.raises(UsageError, match=message):
        make_stealth_metrics(specs)


@pytest.mark.slow
def test_whisper_transcribes_clean_keywords(run):
    pytest.importorskip("transformers")
    try:
        specs = make_stealth_metrics("whisper,clips=6")
    except WhisperUnavailableError as error:
        pytest.skip(str(error))
    (transcription,) = evaluate_stealth(run, specs, 0)
    assert transcription.language == "en"
    assert transcription.clean.hits >= 4
    with pytest.raises(UsageError, match="Unknown language 'english'"):
        make_stealth_metrics("whisper,language=english")


@pytest.mark.slow
def test_dnsmos_matches_reference_and_penalizes_noise(speech):
    dnsmos = pytest.importorskip("speechmos.dnsmos")
    clip = speech[0].numpy()
    noisy = clip + np.random.default_rng(0).normal(0, 0.05, len(clip)).astype(np.float32)
    clean_score, noisy_score = DNSMOS().predict_mos([Audio(clip, 16_000), Audio(noisy, 16_000)])
    assert clean_score == pytest.approx(dnsmos.run(clip, 16_000)["ovrl_mos"], abs=1e-3)
    assert noisy_score < clean_score - 0.3
