"""A temporal-convolution ResNet, after Choi et al. (2019)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from earmark.models.network import Network, OptimizerConfig

_WIDTHS = (48, 48, 64, 96)
_KERNEL = 9


class TCResNet(Network):
    """Convolves along time with the mel bands as channels. Small enough for a laptop."""

    fast = OptimizerConfig("adamw", 6e-3, 15)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        self.stem = nn.Sequential(
            nn.BatchNorm2d(channels), _make_conv(channels, _WIDTHS[0], 3), nn.ReLU()
        )
        self.blocks = nn.Sequential(*(_TemporalBlock(*pair) for pair in pairwise(_WIDTHS)))
        self.head = nn.Linear(_WIDTHS[-1], classes)

    def forward(self, features: Tensor) -> Tensor:
        # Conv2d on channels-last images of height 1 has far faster kernels than Conv1d.
        hidden = features.mT.contiguous()[:, None].permute(0, 3, 1, 2)
        return self.head(self.blocks(self.stem(hidden)).mean((2, 3)))


class _TemporalBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _make_conv(in_channels, out_channels, _KERNEL, stride=2),
            nn.ReLU(),
            _make_conv(out_channels, out_channels, _KERNEL),
        )
        self.skip = _make_conv(in_channels, out_channels, 1, stride=2)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.relu(self.body(hidden) + self.skip(hidden))


def _make_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(
        in_channels, out_channels, (1, kernel), (1, stride), (0, kernel // 2), bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))
