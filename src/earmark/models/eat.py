"""The small End-to-end Audio Transformer (Gazneli et al., 2022), as set for Speech Commands."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.models.network import Network, OptimizerConfig

_WIDTH = 128
_SAMPLES_PER_TOKEN = 4 * 4 * 4 * 2 * 2
_MIN_TOKENS = 32  # the widest dilation reflects 63 steps, at twice the tokens' rate


class EAT(Network):
    """Convolutions over the raw waveform, then four transformer layers and a class token.

    The waveform is padded with silence to a multiple of 512 samples: one second at 16 kHz becomes
    its authors' 16,384 samples, and 64 tokens.
    """

    front_end = "waveform"
    paper = OptimizerConfig("adam", 1e-4, 100)
    fast = OptimizerConfig("adamw", 1e-3, 30)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        tokens = max(2 * math.ceil(frames / (2 * _SAMPLES_PER_TOKEN)), _MIN_TOKENS)
        self.padding = tokens * _SAMPLES_PER_TOKEN - frames
        layers = [
            _make_conv_block(1, 16, 7),
            _AntiAliasedDownsample(16, 4),
            _DilatedResidualBlock(32),
            _AntiAliasedDownsample(32, 4),
            _AntiAliasedDownsample(64, 4),
        ]
        layers.append(_DilatedResidualBlock(128))
        for width in 128, 256:
            layers += [
                *(_DilatedResidualBlock(width, dilation) for dilation in (1, 3, 9)),
                _AntiAliasedDownsample(width, 2),
            ]
        self.body = nn.Sequential(*layers, _make_pointwise_conv(512, _WIDTH))
        self.token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.positions = nn.Parameter(torch.zeros(1, tokens + 1, _WIDTH))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(_WIDTH, 8, 512, 0.1, "gelu", batch_first=True)
                for _ in range(4)
            )
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, classes)

    def forward(self, features: Tensor) -> Tensor:
        # Conv2d on channels-last images of height 1 has far faster kernels than Conv1d.
        hidden = F.pad(features, (0, self.padding))[:, :, None]
        steps = self.body(hidden.contiguous(memory_format=torch.channels_last))[:, :, 0].mT
        tokens = torch.cat([self.token.expand(steps.shape[0], -1, -1), steps], dim=1)
        return self.head(self.norm(self.blocks(tokens + self.positions)[:, 0]))


class _AntiAliasedDownsample(nn.Module):
    """Doubles the channels, then decimates by `factor` after a triangular low-pass filter."""

    triangle: Tensor

    def __init__(self, in_channels: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.widen = _make_conv_block(in_channels, 2 * in_channels, factor + 1)
        taps = factor + 1 - torch.arange(-factor, factor + 1).abs()
        triangle = (taps / taps.sum()).repeat(2 * in_channels, 1, 1, 1)
        self.register_buffer("triangle", triangle, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = F.pad(self.widen(hidden), (self.factor, self.factor, 0, 0), "reflect")
        return F.conv2d(hidden, self.triangle, stride=(1, self.factor), groups=len(self.triangle))


class _DilatedResidualBlock(nn.Module):
    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.skip = _make_pointwise_conv(width, width)
        self.across_channels = _make_conv_block(width, width, 1)
        self.along_time = _make_conv_block(width, width, 15, dilation, groups=width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.skip(hidden) + self.across_channels(hidden) + self.along_time(hidden)


class _DepthwiseConv(nn.Conv2d):
    """A dilated depthwise convolution, by polyphase decomposition into one column per phase.

    It equals `nn.Conv2d`, whose CPU kernels for this case are very slow.
    """

    def forward(self, hidden: Tensor) -> Tensor:
        _, channels, _, length = hidden.shape
        dilation, radius = self.dilation[1], int(self.padding[1])
        steps = F.pad(hidden, (radius, radius, 0, 0), "reflect")[:, :, 0].mT
        steps = F.pad(steps, (0, 0, 0, -length % dilation)).contiguous()
        columns = steps.unflatten(1, (-1, dilation)).permute(0, 3, 1, 2)
        columns = F.conv2d(columns, self.weight.mT, groups=channels)
        return columns.permute(0, 2, 3, 1).flatten(1, 2)[:, None, :length].permute(0, 3, 1, 2)


def _make_conv_block(
    in_channels: int, out_channels: int, kernel: int, dilation: int = 1, groups: int = 1
) -> nn.Module:
    radius = dilation * (kernel // 2)
    conv = (_DepthwiseConv if groups > 1 else nn.Conv2d)(
        in_channels,
        out_channels,
        (1, kernel),
        padding=(0, radius),
        dilation=(1, dilation),
        groups=groups,
        bias=False,
        padding_mode="reflect" if radius else "zeros",
    )
    nn.init.normal_(conv.weight, std=0.02)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.2))


def _make_pointwise_conv(in_channels: int, out_channels: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.normal_(conv.weight, std=0.02)
    return conv
