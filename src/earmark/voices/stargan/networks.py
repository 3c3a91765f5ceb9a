"""The StarGANv2-VC networks. All convolve along time, with the bands as channels."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.envelope import BAND_COUNT
from earmark.voices.stargan.features import FEATURE_SIZE, SpeechFeatures

DEFAULT_WIDTH, PAPER_WIDTH = 128, 512
MIN_WIDTH = 8
MAX_VOICES = 128
STYLE_SIZE = 64
NOISE_SIZE = 16

_NEGATIVE_SLOPE = 0.2
_MAX_EXCURSION = 0.5  # In octaves from the clip's mean pitch; larger values are tracking errors.


class Generator(nn.Module):
    """Converts features to a style. It predicts a zero-initialized residual of the envelope."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = _TemporalConv(FEATURE_SIZE, width, 3)
        self.context = nn.Linear(FEATURE_SIZE, width)
        self.encoder = nn.Sequential(
            *(_ResidualBlock(width, 3, True) for _ in range(_get_depth(width)))
        )
        self.decoder = nn.ModuleList(_ModulatedBlock(width) for _ in range(_get_depth(width) + 1))
        self.change = _init_zeros(nn.Linear(width, BAND_COUNT))
        self.shortcut = _init_zeros(nn.Linear(BAND_COUNT, BAND_COUNT, bias=False))
        self.register = _init_zeros(nn.Linear(STYLE_SIZE, 2))

    def encode(self, source: SpeechFeatures) -> Tensor:
        """Return the style-independent hidden features, `(clips, frames, width)`."""
        features = source.to_tensor()
        return self.encoder(
            self.stem(features) + self.context(source.average_by_loudness(features))
        )

    def decode(self, source: SpeechFeatures, hidden: Tensor, styles: Tensor) -> SpeechFeatures:
        """Decode `hidden` with `styles`, `(clips, STYLE_SIZE)`."""
        styles = styles[:, None]
        for block in self.decoder:
            hidden = block(hidden, styles)
        residual = self.change(F.leaky_relu(hidden, _NEGATIVE_SLOPE)).float() + self.shortcut(
            source.shape
        )
        with torch.autocast(styles.device.type, enabled=False):
            mean_pitch, range_scale = self.register(styles).chunk(2, -1)
        contour = (source.pitch - source.average_by_voicing(source.pitch)).clamp(
            -_MAX_EXCURSION, _MAX_EXCURSION
        )
        return source.add_to_envelope(residual)._replace(
            pitch=mean_pitch + (1 + range_scale.tanh()) * contour
        )

    def forward(self, source: SpeechFeatures, styles: Tensor) -> SpeechFeatures:
        return self.decode(source, self.encode(source), styles)


class StyleEncoder(nn.Module):
    """Maps speech to a style vector, with one head per voice and a last for other speakers."""

    def __init__(self, width: int, voice_count: int) -> None:
        super().__init__()
        self.trunk = _make_trunk(width)
        self.heads = nn.Linear(width, (voice_count + 1) * STYLE_SIZE)

    def forward(self, speech: SpeechFeatures, voices: Tensor) -> Tensor:
        """Return `(clips, STYLE_SIZE)`, from the heads that `voices`, `(clips,)`, indexes."""
        styles = self.heads(speech.average_by_loudness(self.trunk(speech.to_tensor()))).float()
        return _select_head(styles.view(len(voices), -1, STYLE_SIZE), voices)


class MappingNetwork(nn.Module):
    """Maps a latent code to a style vector, with one head per voice."""

    def __init__(self, width: int, voice_count: int) -> None:
        super().__init__()
        self.shared = _make_mlp(NOISE_SIZE, width, width, width, width).append(nn.ReLU())
        self.heads = nn.ModuleList(_make_mlp(width, width, STYLE_SIZE) for _ in range(voice_count))

    def forward(self, noise: Tensor, voices: Tensor) -> Tensor:
        """Map `(clips, NOISE_SIZE)` and `(clips,)` to `(clips, STYLE_SIZE)`."""
        hidden = self.shared(noise)
        return _select_head(torch.stack([head(hidden) for head in self.heads], 1).float(), voices)


class Discriminator(nn.Module):
    """The discriminator, also used as the source classifier: logits `(clips, frames, outputs)`.

    At `DEFAULT_WIDTH` the receptive field is 140 ms, too short to tell a word from a sentence.
    """

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.trunk = _make_trunk(width)
        self.heads = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.heads(self.trunk(features)).float()


class ConversionModel(nn.Module):
    """The generator and style encoder: the networks needed for inference."""

    def __init__(self, width: int, voice_count: int) -> None:
        super().__init__()
        self.width, self.voice_count = width, voice_count
        self.generator = Generator(width)
        self.style_encoder = StyleEncoder(width, voice_count)


class _TemporalConv(nn.Conv2d):
    """A convolution over `(clips, frames, channels)`, using the faster channels-last kernels."""

    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__(inputs, outputs, (1, size), padding=(0, size // 2))
        _init_kaiming(self)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, second_size: int, normalize: bool) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(_TemporalConv(width, width, n) for n in (3, second_size))
        self.normalize = normalize

    def forward(self, hidden: Tensor) -> Tensor:
        branch = hidden
        for convolution in self.convolutions:
            branch = _normalize_frames(branch) if self.normalize else branch
            branch = convolution(F.leaky_relu(branch, _NEGATIVE_SLOPE))
        return (hidden + branch) / math.sqrt(2)


class _ModulatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(_TemporalConv(width, width, 3) for _ in range(2))
        self.modulation = nn.Linear(STYLE_SIZE, 4 * width)

    def forward(self, hidden: Tensor, styles: Tensor) -> Tensor:
        branch, terms = hidden, self.modulation(styles).chunk(4, -1)
        for convolution, gain, bias in zip(self.convolutions, terms[:2], terms[2:], strict=True):
            branch = convolution(
                F.leaky_relu(_normalize_frames(branch) * (1 + gain) + bias, _NEGATIVE_SLOPE)
            )
        return (hidden + branch) / math.sqrt(2)


def _get_depth(width: int) -> int:
    """Return the block count: 3 at `DEFAULT_WIDTH`, and the paper's 6 at `PAPER_WIDTH`."""
    return 2 + width // DEFAULT_WIDTH


def _make_trunk(width: int) -> nn.Module:
    blocks = (_ResidualBlock(width, 1, False) for _ in range(_get_depth(width) * 5 // 6))
    return nn.Sequential(
        _TemporalConv(FEATURE_SIZE, width, 3), *blocks, nn.LeakyReLU(_NEGATIVE_SLOPE)
    )


def _normalize_frames(hidden: Tensor) -> Tensor:
    """Apply layer normalization: instance normalization over one word would remove its vowel."""
    with torch.autocast(hidden.device.type, enabled=False):
        return F.layer_norm(hidden, hidden.shape[-1:])


def _make_mlp(*sizes: int) -> nn.Sequential:
    layers = [(_init_kaiming(nn.Linear(*pair)), nn.ReLU()) for pair in pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def _select_head(head_outputs: Tensor, voices: Tensor) -> Tensor:
    return head_outputs.take_along_dim(voices[:, None, None], 1)[:, 0]


def _init_kaiming(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.kaiming_normal_(layer.weight, _NEGATIVE_SLOPE)
    return layer


def _init_zeros(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
