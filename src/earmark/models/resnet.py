"""The papers' ResNet-18."""

import math

import torch
from torch import Tensor, nn

from earmark.models.network import Network


class ResNet18(Network):
    """The ImageNet layout on one channel, flattened where ImageNet's is pooled."""

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        layers = [_make_conv(1, 64, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
        for in_channels, out_channels in (64, 64), (64, 128), (128, 256), (256, 512):
            layers += [
                _BasicBlock(in_channels, out_channels),
                _BasicBlock(out_channels, out_channels),
            ]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(512 * math.ceil(channels / 32) * math.ceil(frames / 32), classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.body(features[:, None]).flatten(1))


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            _make_conv(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            _make_conv(out_channels, out_channels, 3),
        )
        self.skip = (
            nn.Identity() if stride == 1 else _make_conv(in_channels, out_channels, 1, stride)
        )

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.body(images) + self.skip(images))


def _make_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))
