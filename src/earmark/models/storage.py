"""Saving and loading a model directory: safetensors weights and a JSON model card."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
from pydantic import AfterValidator, Field, JsonValue
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from earmark.audio.frontends import FrontEndSpec
from earmark.errors import EarmarkError
from earmark.files import PathLike, check_input_file, write_atomically
from earmark.models.architecture import Architecture, resolve_architecture
from earmark.models.classifier import Classifier
from earmark.models.external import check_outputs, check_trainable
from earmark.models.network import MODELS
from earmark.options import MAX_WINDOW_S
from earmark.records import Record

CARD_FILENAME = "model.json"
WEIGHTS_FILENAME = "model.safetensors"
MAX_CARD_BYTES = 2**24
MAX_MODEL_BYTES = 2**33


def _check_distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    for label, count in Counter(labels).items():
        if count > 1 or not label:
            raise ValueError(f"{label!r} is empty or occurs twice")
    return labels


Labels = Annotated[
    tuple[str, ...], Field(min_length=2, max_length=10_000), AfterValidator(_check_distinct)
]


class ModelCard(Record):
    """The metadata of a stored model.

    Attributes:
        architecture: The network's name.
        labels: The class of each output.
        front_end: The feature extractor's settings.
        window_s: The input duration.
        data: The options that its corpus was read with, which `evaluate` takes as defaults.
    """

    format: str = "earmark-model"
    version: int = 1
    architecture: str
    labels: Labels
    front_end: FrontEndSpec
    window_s: float = Field(ge=0.1, le=MAX_WINDOW_S)
    data: dict[str, JsonValue] = Field(default_factory=dict)

    def build_classifier(self, architecture: Architecture) -> Classifier:
        """Build the classifier that the card describes, with newly initialized weights."""
        classifier = architecture.build_classifier(self.labels, self.front_end, self.window_s)
        if architecture.is_external:
            check_trainable(classifier)
        return classifier


def save_classifier(classifier: Classifier, card: ModelCard, directory: Path) -> None:
    """Write the weights and `card` into `directory`."""
    weights = classifier.network.state_dict()
    cpu_weights = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }
    write_atomically(directory / WEIGHTS_FILENAME, save(cpu_weights))
    card.save(directory / CARD_FILENAME)


def load_classifier(
    directory: PathLike, architecture: Architecture | None = None
) -> tuple[Classifier, ModelCard]:
    """Load a model directory, without running code from it or importing a class that it names.

    Args:
        directory: Written by `train`; or by `run`, whose victim is then loaded.
        architecture: The network's code, if it is not registered.
    """
    directory = Path(directory)
    if (directory / "model" / CARD_FILENAME).exists():
        if (directory / CARD_FILENAME).exists():
            raise EarmarkError(
                f"{directory} holds two models: its own, and {directory / 'model'} from a run. "
                "Name the latter, or move it away."
            )
        directory /= "model"
    if not (directory / CARD_FILENAME).is_file():
        raise EarmarkError(f"{directory} is not a model directory: it has no {CARD_FILENAME}.")
    check_input_file(directory / CARD_FILENAME, MAX_CARD_BYTES)
    card = ModelCard.load(directory / CARD_FILENAME)
    check_input_file(weights_path := directory / WEIGHTS_FILENAME, MAX_MODEL_BYTES)
    if architecture is None and ":" in card.architecture:
        raise EarmarkError(
            f"{directory} was trained with the class {card.architecture!r}, and Earmark never "
            "imports a class that a model card names. Name one that you trust: --architecture "
            "module:Class."
        )
    architecture = architecture or resolve_architecture(MODELS.get_class(card.architecture))
    shape_error = EarmarkError(f"{weights_path} does not fit the network {architecture.name}.")
    try:
        if not architecture.is_external and not _has_matching_shapes(
            weights_path, card, architecture
        ):
            raise shape_error
        with torch.random.fork_rng(devices=[]):
            classifier = architecture.build_classifier(card.labels, card.front_end, card.window_s)
            if architecture.is_external:
                check_outputs(classifier)
        weights = load_file(weights_path)
        classifier.network.load_state_dict(weights)
    except (OSError, SafetensorError) as error:
        raise EarmarkError(f"Cannot read {weights_path}: {error}.") from None
    except RuntimeError:
        raise shape_error from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise EarmarkError(f"{weights_path} holds NaN or infinite weights.")
    return classifier.eval(), card


def _has_matching_shapes(file: Path, card: ModelCard, architecture: Architecture) -> bool:
    """Compare shapes on the meta device, so that a card cannot allocate more than `file` holds."""
    with torch.device("meta"):
        network = architecture.build_network(len(card.labels), card.front_end, card.window_s)
    with safe_open(file, "pt") as stored:
        shapes = {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
    return shapes == {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
