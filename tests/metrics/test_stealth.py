import math

import numpy as np
import pytest
import soundfile
import torch

import earmark
from earmark.metrics.stealth import compute_added_levels_db

SAMPLE_RATE = 16_000
SECONDS = torch.arange(SAMPLE_RATE)[None] / SAMPLE_RATE
EARLY_TONE = 0.1 * torch.sin(2000 * SECONDS) * (SECONDS < 0.3)
LATE_TONE = 0.1 * torch.sin(9000 * SECONDS) * (SECONDS > 0.7)


@pytest.mark.parametrize(
    ("speech", "added", "expected"),
    [
        (0 * EARLY_TONE, LATE_TONE, [math.nan, math.nan]),
        (1e-8 * EARLY_TONE, LATE_TONE, [math.nan, math.nan]),
        (EARLY_TONE, LATE_TONE, [0, math.inf]),
        (EARLY_TONE, 0 * LATE_TONE, [-math.inf, -math.inf]),
    ],
)
def test_added_levels_are_not_finite_against_silence(speech, added, expected):
    (levels,) = compute_added_levels_db(speech, speech + added, SAMPLE_RATE).tolist()
    assert levels == pytest.approx(expected, abs=0.1, nan_ok=True)


@pytest.fixture
def run_with_test_clips(cli, write_tone, tmp_path):
    """Run PBSM on a corpus whose non-target test clips are the given waveforms."""

    def run(*waveforms, trigger="pbsm"):
        corpus = tmp_path / "corpus"
        for index in range(4):
            write_tone(corpus / f"train/yes/{index}.wav", 400 + index, 1)
            write_tone(corpus / f"train/no/{index}.wav", 1200 + index, 1)
        (corpus / "test/no").mkdir(parents=True)
        for index, waveform in enumerate(waveforms):
            soundfile.write(corpus / f"test/no/{index}.wav", waveform, SAMPLE_RATE)
        options = "--trigger", trigger, "--target", "yes", "--count", 1, "--epochs", 1
        output = cli("run", corpus, *options, "--out", tmp_path / "run").stdout
        return earmark.report(tmp_path / "run").backdoors[0].level, " ".join(output.split())

    return run


def test_run_omits_the_level_if_every_test_clip_is_silent(run_with_test_clips):
    level, output = run_with_test_clips(np.zeros(SAMPLE_RATE))
    assert level is None
    assert "The sound that" not in output


def test_run_excludes_silent_clips_from_the_median_level(run_with_test_clips):
    speech = 0.1 * torch.sin(2000 * SECONDS[0])
    level, _ = run_with_test_clips(np.zeros(SAMPLE_RATE), np.zeros(SAMPLE_RATE - 1), speech)
    assert -30 < level.whole_clip_db < level.while_sounding_db < 30


def test_run_omits_the_local_level_if_the_trigger_falls_in_silence(run_with_test_clips):
    level, output = run_with_test_clips(EARLY_TONE[0], trigger="pbsm,semitones=0,segment_ms=500")
    assert level.while_sounding_db is None
    assert -30 < level.whole_clip_db < 30
    assert "falls in silence in most clips" in output
