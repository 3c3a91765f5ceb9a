"""The first paper's Wide ResNet (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from earmark.models.network import Network


class WideResNet(Network):
    """Depth 10 and width 10: three pre-activation blocks, pooled over bands and time."""

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        self.body = nn.Sequential(
            _make_conv(1, 16, 3),
            _PreActivationBlock(16, 160, stride=1),
            _PreActivationBlock(160, 320, stride=2),
            _PreActivationBlock(320, 640, stride=2),
            _make_activation(640),
        )
        self.head = nn.Linear(640, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.body(features[:, None]).mean((2, 3)))


class _PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activation = _make_activation(in_channels)
        self.body = nn.Sequential(
            _make_conv(in_channels, out_channels, 3, stride),
            _make_activation(out_channels),
            _make_conv(out_channels, out_channels, 3),
        )
        self.skip = _make_conv(in_channels, out_channels, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        images = self.activation(images)
        return self.body(images) + self.skip(images)


def _make_activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


def _make_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return conv
