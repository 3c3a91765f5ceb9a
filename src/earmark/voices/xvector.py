"""The x-vector speaker embedding network (Snyder et al., ICASSP 2018)."""

from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from pydantic import Field
from safetensors import SafetensorError
from torch import Tensor, nn

from earmark.audio.frontends import LogMel
from earmark.audio.levels import amplitude_to_db, compute_rms
from earmark.audio.resampling import resample
from earmark.audio.spectra import split_frames
from earmark.cache import compute_content_key
from earmark.errors import EarmarkError
from earmark.files import PathLike, write_atomically
from earmark.records import FrozenModel, Record

SAMPLE_RATE = 16_000
FRAMES_PER_SECOND = 100
MEL_BAND_COUNT = 64
EMBEDDING_SIZE = 192
MAX_CHANNELS = 1024

_N_FFT = 512
_HOP_LENGTH = SAMPLE_RATE // FRAMES_PER_SECOND
# Only the lowest `MEL_BAND_COUNT` of 68 bands are kept. Above 6.7 kHz, codecs and resamplers
# differ more than speakers do.
_LOG_MEL = LogMel(SAMPLE_RATE, _N_FFT, _HOP_LENGTH, 68)
_PAUSE_DB = 40  # below the loudest frame
_SILENCE_DBFS = -70
_MIN_FRAMES = 25  # the network's receptive field is 17

_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "data" / "xvector"
_CARD_FILENAME, _WEIGHTS_FILENAME = "xvector.json", "xvector.safetensors"


def extract_speech_features(waveform: Tensor, sample_rate: int) -> Tensor:
    """Map `(samples,)` to level-normalized log-mel features `(frames, MEL_BAND_COUNT)`, in dB.

    Energy-based voice activity detection removes pauses, so silence gives no frames.
    """
    waveform = resample(waveform, sample_rate, SAMPLE_RATE)[None]
    waveform = waveform - waveform.mean()
    level_db = amplitude_to_db(compute_rms(split_frames(waveform, _N_FFT, _HOP_LENGTH)))[0, :, 0]
    is_speech = (level_db > level_db.max() - _PAUSE_DB) & (level_db > _SILENCE_DBFS)
    features = _LOG_MEL(waveform / compute_rms(waveform))[0, :MEL_BAND_COUNT].T[is_speech]
    return features - features.mean()


def collect_speech_features(utterances: Iterable[Tensor], max_seconds: float) -> Tensor:
    """Concatenate the features of `utterances`, at `SAMPLE_RATE`, stopping at `max_seconds`."""
    parts, remaining = [torch.empty(0, MEL_BAND_COUNT)], round(max_seconds * FRAMES_PER_SECOND)
    for utterance in utterances:
        parts.append(extract_speech_features(utterance, SAMPLE_RATE)[:remaining])
        if not (remaining := remaining - len(parts[-1])):
            break
    return torch.cat(parts)


class VerificationResult(FrozenModel):
    """Speaker verification metrics on held-out speakers.

    Every pair of their utterances is one trial.
    """

    speakers: tuple[str, ...]
    utterances: int
    same_speaker_trials: int
    different_speaker_trials: int
    equal_error_rate: float


class XVectorCard(Record):
    """The model card of an x-vector network: its width, training data and equal error rate."""

    format: str = "earmark-xvector"
    version: int = 1
    channels: int = Field(ge=1, le=MAX_CHANNELS)
    steps: int
    seed: int
    speakers: int
    speech_seconds: float
    credit: str
    held_out: VerificationResult


class XVector(nn.Module):
    """Five TDNN layers, statistics pooling, and a linear projection to a unit-norm embedding.

    The layers are 2-D convolutions of height 1, whose channels-last kernels are the fastest.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frames = nn.Sequential(
            *_make_tdnn_layer(MEL_BAND_COUNT, channels, 5, stride=2),
            *_make_tdnn_layer(channels, channels, 3),
            *_make_tdnn_layer(channels, channels, 3, dilation=2),
            *_make_tdnn_layer(channels, channels, 1),
            *_make_tdnn_layer(channels, 3 * channels, 1),
        )
        self.project = nn.Sequential(
            nn.BatchNorm1d(6 * channels), nn.Linear(6 * channels, EMBEDDING_SIZE)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map `(clips, frames, MEL_BAND_COUNT)` to unit vectors `(clips, EMBEDDING_SIZE)`."""
        features = features - features.mean((1, 2), keepdim=True)
        hidden = self.frames(features[:, None].permute(0, 3, 1, 2))
        hidden = hidden.permute(0, 2, 3, 1).flatten(1, 2).float()
        mean = hidden.mean(1)
        deviation = (hidden.square().mean(1) - mean.square()).clamp_min(1e-5).sqrt()
        return F.normalize(self.project(torch.cat([mean, deviation], 1)).float())

    @torch.no_grad()
    def compute_embedding(self, features: Tensor) -> Tensor:
        """Map the output of `extract_speech_features` to a unit vector `(EMBEDDING_SIZE,)`."""
        if not len(features):
            raise EarmarkError("Silence has no speaker embedding. Give audio that contains speech.")
        return self(features.repeat(-(-_MIN_FRAMES // len(features)), 1)[None])[0]

    def hash_weights(self) -> str:
        """Return a hash of the weights."""
        return compute_content_key(safetensors.torch.save(self.state_dict()))


def _make_tdnn_layer(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    return [
        nn.BatchNorm2d(in_channels),
        nn.Conv2d(in_channels, out_channels, (1, kernel_size), (1, stride), dilation=(1, dilation)),
        nn.LeakyReLU(inplace=True),
    ]


def save_embedder(network: XVector, card: XVectorCard, directory: Path) -> None:
    """Write the weights, in half precision, and their card."""
    weights = {
        name: value.half() if value.is_floating_point() else value
        for name, value in network.state_dict().items()
    }
    write_atomically(directory / _WEIGHTS_FILENAME, safetensors.torch.save(weights))
    card.save(directory / _CARD_FILENAME)


def load_card(directory: PathLike | None = None) -> XVectorCard:
    """Read the card that `earmark voices train` wrote to `directory`; None is the bundled one."""
    path = Path(directory or _BUNDLED_DIRECTORY) / _CARD_FILENAME
    if not path.is_file():
        raise EarmarkError(
            f"{path.parent} contains no {_CARD_FILENAME}. Name a directory written by "
            "`earmark voices train`."
        )
    return XVectorCard.load(path)


def load_embedder(directory: PathLike | None = None) -> XVector:
    """Load the network that `earmark voices train` wrote to `directory`, or the bundled one."""
    channels = load_card(directory).channels
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
        network = XVector(channels)
    path = Path(directory or _BUNDLED_DIRECTORY) / _WEIGHTS_FILENAME
    try:
        network.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, SafetensorError, RuntimeError):
        raise EarmarkError(
            f"{path} is missing, is damaged or does not fit {_CARD_FILENAME}. "
            "Train the embedder again."
        ) from None
    if not all(value.isfinite().all() for value in network.state_dict().values()):
        raise EarmarkError(f"{path} contains NaN or infinite weights. Train the embedder again.")
    return network.eval()
