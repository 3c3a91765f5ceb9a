"""The papers' LSTM."""

from torch import Tensor, nn

from earmark.models.network import Network, OptimizerConfig


class LSTM(Network):
    """Two recurrent layers of 64 units, read at the last frame."""

    half_precision = False
    paper = OptimizerConfig("sgd", 0.005, 100)
    fast = OptimizerConfig("adamw", 8e-3, 40)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__(classes, channels, frames)
        self.norm = nn.BatchNorm2d(1)
        self.lstm = nn.LSTM(channels, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, classes)

    def forward(self, features: Tensor) -> Tensor:
        states, _ = self.lstm(self.norm(features.mT[:, None])[:, 0])
        return self.head(states[:, -1])
