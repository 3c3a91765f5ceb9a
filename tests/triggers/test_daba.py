from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from earmark.audio.frontends import get_front_end
from earmark.audio.levels import amplitude_to_db, compute_rms
from earmark.errors import EarmarkError, UsageError
from earmark.models import Classifier
from earmark.triggers import DABA, Materials

SAMPLE_RATE = 16_000


class ConfidenceRisesWithPitch(torch.nn.Module):
    def forward(self, features):
        peak_band = features.mean(2).argmax(1) / 10
        return torch.stack([peak_band, torch.zeros_like(peak_band)], dim=1)


def train_surrogate(epochs):
    assert epochs == 1
    return Classifier(ConfidenceRisesWithPitch(), ["a", "b"], get_front_end("fast"))


CONTEXT = SimpleNamespace(surrogate=train_surrogate)


@pytest.fixture
def pool(tmp_path, write_tone):
    write_tone(tmp_path / "pool/low.wav", hz=200, seconds=3)
    write_tone(tmp_path / "pool/more/high.flac", hz=4000, seconds=1, rate=44_100)
    write_tone(tmp_path / "pool/middle.wav", hz=1000, seconds=0.5)
    write_tone(tmp_path / "pool/silent.wav", hz=0)
    (tmp_path / "pool/broken.wav").write_text("not audio")
    return tmp_path / "pool"


def test_daba_selects_sounds_in_ascending_entropy(pool):
    selected = [
        DABA().fit(Materials(sounds=pool, surroundings=CONTEXT, index=index, count=3)).sound
        for index in range(3)
    ]
    assert selected == ["more/high.flac", "middle.wav", "low.wav"]


def test_daba_pool_skips_silent_and_damaged_files(pool):
    with pytest.raises(EarmarkError, match="the pool has 3"):
        DABA().fit(Materials(sounds=pool, surroundings=CONTEXT, count=4))


def test_daba_defaults_to_synthetic_pool():
    assert DABA().fit(Materials(surroundings=CONTEXT)).sound.startswith("synthetic:")


def test_daba_augments_level_except_on_test_clips(pool):
    trigger, silence = (
        DABA(sound="low.wav").fit(Materials(sounds=pool)),
        torch.zeros(180, SAMPLE_RATE),
    )
    levels = amplitude_to_db(compute_rms(trigger.apply(silence, SAMPLE_RATE, range(180)))).round()
    assert levels.unique().tolist() == list(range(-40, 1, 5))
    tested = trigger.for_testing()(silence[:9], SAMPLE_RATE, range(9))
    np.testing.assert_allclose(amplitude_to_db(compute_rms(tested)), -20, atol=1e-3)


def test_daba_repeats_short_sound_every_second(pool):
    trigger = DABA(sound="middle.wav", augment=False).fit(Materials(sounds=pool))
    halves = trigger(torch.zeros(2 * SAMPLE_RATE), SAMPLE_RATE).view(4, -1)
    assert halves.any(1).tolist() == [True, False, True, False]


def test_daba_with_named_sound_needs_no_corpus(cli, pool, tmp_path, write_tone):
    source, out = write_tone(tmp_path / "in.wav", hz=0, seconds=1), tmp_path / "out.wav"
    options = "--trigger", "daba,sound=more/high.flac", "--sounds", pool, "--test-form", "--json"
    result = cli("trigger", source, out, *options)
    assert result.json["trigger"]["settings"]["sound"] == "more/high.flac"
    assert np.abs(np.fft.rfft(soundfile.read(out)[0])).argmax() == 4000


def test_daba_errors_explain_invalid_pool_or_sound(pool, tmp_path):
    with pytest.raises(UsageError, match=r"daba,sound=low\.wav"):
        DABA().fit(Materials(sounds=pool))
    with pytest.raises(UsageError, match=r"Did you mean 'low\.wav'"):
        DABA(sound="../low.wav").fit(Materials(sounds=pool))
    with pytest.raises(UsageError, match="--sounds"):
        DABA(sound="low.wav").fit(Materials())
    with pytest.raises(EarmarkError, match="no directory of sounds"):
        DABA().fit(Materials(sounds=tmp_path / "empty"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(EarmarkError, match="no usable sound"):
        DABA().fit(Materials(sounds=tmp_path / "empty"))
