"""A converter's directory: its card, EMA weights and training checkpoint.

All of its files are untrusted: they are validated, and never executed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import Field, field_validator
from safetensors import SafetensorError
from torch import Tensor

from earmark.audio.envelope import BAND_COUNT
from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike, check_input_file, write_atomically
from earmark.records import FrozenModel, Record
from earmark.voices.converter import VoiceProfile
from earmark.voices.stargan.networks import (
    MAX_VOICES,
    MIN_WIDTH,
    PAPER_WIDTH,
    STYLE_SIZE,
    ConversionModel,
)

BUNDLED_NAME = "stargan"
CARD_FILENAME, WEIGHTS_FILENAME, STATE_FILENAME = (
    "converter.json",
    "converter.safetensors",
    "training.safetensors",
)

_BUNDLED_DIRECTORY = Path(__file__).parents[2] / "data" / BUNDLED_NAME
_PROFILE_SIZES = {"style": STYLE_SIZE, "usual_db": BAND_COUNT}
_MAX_CARD_BYTES = 20_000_000
_HEADER_BYTES = 1_000_000


class LossPoint(FrozenModel):
    """The mean of each unweighted loss over up to 100 steps, ending at `step`."""

    step: int
    losses: dict[str, float]


class ConverterValidation(FrozenModel):
    """The bundled x-vector network's scores for the validation conversions.

    Attributes:
        step: The number of completed steps.
        intended_voice: The fraction of conversions whose nearest voice is the target voice.
        similarity: The mean cosine similarity to the target voice.
    """

    step: int
    intended_voice: float
    similarity: float


class ConverterCard(Record):
    """The model card of a converter: its width, training data and training curves.

    Attributes:
        channels: The networks' width.
        voices: The target voices' names, in selection order.
        voice_seconds: The duration of each voice's training speech, pauses included.
        source_seconds: The duration of all other speakers' training speech.
        speech_sha256: A hash of the training speech, which must match to resume.
        seed: The seed of the initial weights and the batches.
        steps: The number of completed steps.
        planned_steps: The number of requested steps.
        training_seconds: The elapsed training time.
        hardware: The hardware of the last round.
        credit: The attribution of the training speech.
        curve: The loss curves.
        checks: One validation result per checkpoint.
    """

    format: str = "earmark-converter"
    version: int = 1
    channels: int = Field(ge=MIN_WIDTH, le=PAPER_WIDTH)
    voices: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        min_length=1, max_length=MAX_VOICES
    )
    voice_seconds: tuple[float, ...]
    source_seconds: float
    speech_sha256: str
    seed: int
    steps: int = Field(0, ge=0)
    planned_steps: int
    training_seconds: float = 0.0
    hardware: str
    credit: str
    curve: tuple[LossPoint, ...] = ()
    checks: tuple[ConverterValidation, ...] = ()

    @field_validator("voices")
    @classmethod
    def _check_distinct(cls, voices: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(voices)) < len(voices):
            raise ValueError("a name occurs twice")
        return voices


@dataclass(frozen=True)
class StoredConverter:
    """A card, the half-precision weights of a `ConversionModel`, and each voice's profile."""

    card: ConverterCard
    weights: Mapping[str, Tensor]
    profiles: Mapping[str, VoiceProfile]

    def save(self, directory: Path) -> None:
        """Write the weights and the card."""
        profiles = [self.profiles[name] for name in self.card.voices]
        stacked = {key: torch.stack([p[key] for p in profiles]) for key in _PROFILE_SIZES}
        write_tensors(directory / WEIGHTS_FILENAME, {**self.weights, **stacked})
        self.card.save(directory / CARD_FILENAME)


def load_card(converter: PathLike) -> ConverterCard:
    """Read the card of a directory from `earmark voices train --count`, or of `stargan`."""
    directory = _resolve_directory(converter)
    if not (directory / CARD_FILENAME).exists():
        raise EarmarkError(
            f"{directory.absolute()} holds no {CARD_FILENAME}. A converter is `{BUNDLED_NAME}`, "
            "or a directory written by `earmark voices train --count M`."
        )
    check_input_file(directory / CARD_FILENAME, _MAX_CARD_BYTES)
    return ConverterCard.load(directory / CARD_FILENAME)


def load_converter(converter: PathLike) -> StoredConverter:
    """Load a directory from `earmark voices train --count`, or `stargan` for the bundled one."""
    card = load_card(converter)
    with torch.device("meta"):
        template = ConversionModel(card.channels, len(card.voices)).state_dict()
        template |= {
            key: torch.empty(len(card.voices), size) for key, size in _PROFILE_SIZES.items()
        }
    tensors = read_tensors(_resolve_directory(converter) / WEIGHTS_FILENAME, template)
    stacked = {key: tensors.pop(key) for key in _PROFILE_SIZES}
    profiles = {
        name: {key: values[index] for key, values in stacked.items()}
        for index, name in enumerate(card.voices)
    }
    return StoredConverter(card, tensors, profiles)


def build_conversion_model(weights: Mapping[str, Tensor], owner: str) -> ConversionModel:
    """Build a frozen model, inferring its size from `weights`. `owner` is named in errors."""
    heads = weights.get("style_encoder.heads.weight", torch.empty(0))
    outputs, width = heads.shape if heads.ndim == 2 else (0, 0)
    voice_count = outputs // STYLE_SIZE - 1
    if MIN_WIDTH <= width <= PAPER_WIDTH and 1 <= voice_count <= MAX_VOICES:
        with torch.device("meta"):
            model = ConversionModel(width, voice_count)
        if _matches_template(weights, model.state_dict()):
            model.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
            return model.requires_grad_(False)
    raise EarmarkError(f"{owner} has invalid converter weights. Fit it again.")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write tensors from any device."""
    cpu_tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(cpu_tensors))


def read_tensors(path: Path, template: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Read finite tensors with the names and shapes of `template`, which also bounds the size."""
    check_input_file(path, sum(tensor.nbytes for tensor in template.values()) + _HEADER_BYTES)
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (SafetensorError, KeyError):  # the latter for a type that torch lacks
        tensors = {}
    if not _matches_template(tensors, template):
        raise EarmarkError(
            f"{path} is damaged or does not fit {CARD_FILENAME}. Train the converter again."
        )
    return tensors


def _matches_template(tensors: Mapping[str, Tensor], template: Mapping[str, Tensor]) -> bool:
    return tensors.keys() == template.keys() and all(
        tensor.shape == template[name].shape
        and tensor.dtype in (torch.float16, torch.float32)
        and tensor.isfinite().all()
        for name, tensor in tensors.items()
    )


def _resolve_directory(converter: PathLike) -> Path:
    if converter != BUNDLED_NAME:
        return Path(converter)
    if (Path(BUNDLED_NAME) / CARD_FILENAME).exists():
        raise UsageError(
            f"`{BUNDLED_NAME}` names the bundled converter, and a directory here contains "
            f"another. For the directory, write ./{BUNDLED_NAME}; for the bundled one, rename "
            "the directory."
        )
    return _BUNDLED_DIRECTORY
