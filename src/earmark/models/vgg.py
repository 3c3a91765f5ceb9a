"""The first paper's VGG16."""

import math

from torch import Tensor, nn

from earmark.models.network import Network, OptimizerConfig

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions
_UNITS = 4096


class VGG16(Network):
    """Thirteen convolutions with batch normalization, then three dense layers."""

    fast = OptimizerConfig("adamw", 3e-4, 15)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        layers: list[nn.Module] = []
        in_channels, spatial_shape = 1, [channels, frames]
        for width, convolutions in _STAGES:
            for _ in range(convolutions):
                conv = nn.Conv2d(in_channels, width, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out")
                layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
                in_channels = width
            rows, columns = (
                min(size, 2) for size in spatial_shape
            )  # a short window may have one frame left
            layers.append(nn.MaxPool2d((rows, columns)))
            spatial_shape = [spatial_shape[0] // rows, spatial_shape[1] // columns]
        self.body = nn.Sequential(*layers)
        self.dense = nn.Sequential(
            _make_dense_layer(in_channels * math.prod(spatial_shape)), _make_dense_layer(_UNITS)
        )
        self.head = nn.Linear(_UNITS, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.dense(self.body(features[:, None]).flatten(1)))


def _make_dense_layer(in_features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, _UNITS), nn.ReLU(), nn.Dropout(0.5))
