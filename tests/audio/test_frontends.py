import librosa
import numpy as np
import pytest
import torch

from earmark.audio.frontends import FRONT_ENDS
from earmark.audio.resampling import resample


@pytest.mark.parametrize("name", ["fast", "paper", "wide"])
def test_log_mel_equals_librosa(speech, name):
    spec = FRONT_ENDS[name]
    waveforms = resample(speech[:3], 16_000, spec.sample_rate)
    for waveform, actual in zip(
        waveforms.numpy(), spec.build_feature_extractor()(waveforms), strict=True
    ):
        mel = librosa.feature.melspectrogram(
            y=waveform,
            sr=spec.sample_rate,
            n_fft=spec.n_fft,
            hop_length=spec.hop,
            n_mels=spec.bands,
        )
        np.testing.assert_allclose(actual, librosa.power_to_db(mel), atol=0.02)


def test_paper_front_end_has_published_shape():
    assert FRONT_ENDS["paper"].build_feature_extractor()(torch.zeros(2, 22_050)).shape == (
        2,
        80,
        87,
    )


def test_log_mel_of_silence_is_at_floor():
    assert (FRONT_ENDS["fast"].build_feature_extractor()(torch.zeros(1, 16_000)) == -100).all()
