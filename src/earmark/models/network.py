"""The base class of trainable networks, and their registry."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import nn

from earmark.registry import Registry


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, learning rate and epoch count of one recipe for one architecture."""

    kind: Literal["sgd", "adam", "adamw"]
    learning_rate: float
    epochs: int


class Network(nn.Module):
    """Maps features `(clips, channels, frames)` to logits `(clips, classes)`.

    A subclass's constructor takes `classes`, `channels` and `frames`. Its last `nn.Linear` gives
    the logits, and that layer's input is the penultimate embedding that defenses and plots use.

    Attributes:
        front_end: Its default front end, or None for the recipe's. Any other must have that `kind`.
        half_precision: Whether it trains well in bfloat16.
        paper: Its optimizer in the papers.
        fast: Its optimizer in the fast recipe.
    """

    front_end: ClassVar[str | None] = None
    half_precision: ClassVar[bool] = True
    paper: ClassVar[OptimizerConfig] = OptimizerConfig("sgd", 0.01, 100)
    fast: ClassVar[OptimizerConfig] = OptimizerConfig("adamw", 2e-3, 15)

    def __init__(self, classes: int, channels: int, frames: int) -> None:
        super().__init__()


MODELS = Registry[Network](
    "model",
    {
        "tcresnet": "earmark.models.tcresnet:TCResNet",
        "lstm": "earmark.models.lstm:LSTM",
        "resnet18": "earmark.models.resnet:ResNet18",
        "kwt": "earmark.models.kwt:KWT",
        "eat": "earmark.models.eat:EAT",
        "vgg16": "earmark.models.vgg:VGG16",
        "wideresnet": "earmark.models.wideresnet:WideResNet",
    },
)
