"""Audio and images as data URIs for embedding in HTML."""

import base64
import io

import numpy as np
import torch

from earmark.audio.decoding import Audio, encode_wav
from earmark.audio.spectra import compute_power, stft

MAX_EXCERPT_S = 8

_RANGE_DB = 75


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return a URI that holds `content`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def select_excerpt(audio: Audio) -> tuple[Audio, int]:
    """Return the loudest `MAX_EXCERPT_S` seconds of `audio`, and their start in seconds."""
    if audio.duration_s <= MAX_EXCERPT_S:
        return audio, 0
    samples, sample_rate = audio.samples, audio.sample_rate
    seconds = (
        samples[start : start + sample_rate] for start in range(0, len(samples), sample_rate)
    )
    energies = [float(np.square(second).sum()) for second in seconds]
    start_s = int(np.convolve(energies, np.ones(MAX_EXCERPT_S), "valid").argmax())
    excerpt = samples[start_s * sample_rate : (start_s + MAX_EXCERPT_S) * sample_rate]
    return Audio(excerpt, sample_rate), start_s


def encode_audio_uri(audio: Audio) -> str:
    """Return `audio` as a WAV data URI."""
    return encode_data_uri(encode_wav(audio), "audio/wav")


def compute_spectrogram_db(audio: Audio) -> torch.Tensor:
    """Return `(frequencies, frames)` from 0 Hz to Nyquist, in dB below the loudest point."""
    n_fft = 2 * round(0.016 * audio.sample_rate)
    hop = max(n_fft // 8, len(audio.samples) // 600)
    powers = compute_power(stft(torch.tensor(audio.samples)[None], n_fft, hop))[0].T
    return (10 * torch.log10(powers / powers.max().clamp_min(1e-12))).clamp_min(-_RANGE_DB)


def encode_spectrogram_uri(audio: Audio) -> str:
    """Return the spectrogram of `audio` as a JPEG data URI, on a linear frequency axis."""
    from matplotlib.image import imsave

    buffer = io.BytesIO()
    spectrogram_db = compute_spectrogram_db(audio).numpy()
    imsave(
        buffer, spectrogram_db, -_RANGE_DB, 0, "magma", "jpeg", "lower", pil_kwargs={"quality": 88}
    )
    return encode_data_uri(buffer.getvalue(), "image/jpeg")
