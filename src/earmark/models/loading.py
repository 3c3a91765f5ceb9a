"""Model loading: the interface of a model format, and the registry of formats."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, JsonValue, field_validator
from torch import nn

from earmark.audio.frontends import FrontEndSpec
from earmark.errors import EarmarkError, UsageError
from earmark.files import PathLike
from earmark.models.classifier import Classifier
from earmark.models.formats.unsupported import identify_unsupported_format
from earmark.models.storage import CARD_FILENAME, Labels
from earmark.options import MAX_WINDOW_S, ModelOptions
from earmark.records import OTHER_LABEL, FrozenModel
from earmark.registry import Registry

AnyModel = PathLike | nn.Module


class ModelSpec(ModelOptions, FrozenModel):
    """Validated `ModelOptions`: the metadata that an external model lacks."""

    @field_validator("labels", mode="before")
    @classmethod
    def _split_labels(cls, labels: Any) -> Any:
        return [label.strip() for label in labels.split(",")] if isinstance(labels, str) else labels

    def reject_options(self, subject: str, *keys: str) -> None:
        """Raise `UsageError` if any of `keys` is set, since they do not apply to `subject`."""
        for key in keys:
            if getattr(self, key) is not None:
                raise UsageError(f"--{key.replace('_', '-')} does not apply to {subject}.")


class ModelMetadata(FrozenModel):
    """The labels and input format of a waveform model. `export` embeds it in the ONNX file."""

    labels: Labels
    sample_rate: int
    window_s: float = Field(ge=0.1, le=MAX_WINDOW_S)
    data: dict[str, JsonValue] = Field(default_factory=dict)

    @classmethod
    def from_spec(
        cls, spec: ModelSpec, front_end: FrontEndSpec, default_window_s: float = 1.0
    ) -> Self:
        """Build from the user's options. A single label is a wake word."""
        if not spec.labels:
            raise UsageError(
                "This model does not name its labels. Give them in the order of its outputs, as in "
                "--labels yes,no,stop; for a single output, give its wake word."
            )
        is_wake_word = len(spec.labels) == 1
        return cls.from_options(
            labels=(OTHER_LABEL, *spec.labels) if is_wake_word else spec.labels,
            sample_rate=front_end.sample_rate,
            window_s=spec.window_s or default_window_s,
            data={"wake_word": spec.labels[0]} if is_wake_word else {},
        )


class LoadedModel(NamedTuple):
    """A classifier on the CPU, and the `DataSpec` values that its corpus was read with."""

    classifier: Classifier
    data_options: dict[str, JsonValue]


class ModelFormat[Source](ABC):
    """A loader for one kind of model. `Source` is `Path`, or the type of a Python object.

    A format never unpickles a file, and imports only an `architecture` that the user names.

    Attributes:
        description: A noun phrase for error messages, such as "an ONNX file".
        options: The fields of `ModelSpec` that apply. Setting another is a usage error.
        is_torch_module: Whether it loads as a torch module, which training and export require.
    """

    description: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    is_torch_module: ClassVar[bool] = False

    @abstractmethod
    def matches(self, source: object) -> bool:
        """Return whether `source` is in this format, without loading it."""

    @abstractmethod
    def load(self, source: Source, spec: ModelSpec) -> LoadedModel:
        """Load a `source` that `matches`, in evaluation mode."""


# The first match is used, so ONNX, which has no magic number, comes last.
MODEL_FORMATS = Registry[ModelFormat[Any]](
    "model format",
    {
        "classifier": "earmark.models.formats.torch_module:ClassifierFormat",
        "torch": "earmark.models.formats.torch_module:TorchModuleFormat",
        "earmark": "earmark.models.formats.earmark_directory:EarmarkDirectoryFormat",
        "onnx": "earmark.models.formats.onnx_file:OnnxFormat",
    },
)


def detect_model_format(model: AnyModel) -> ModelFormat[Any]:
    """Return the first of `MODEL_FORMATS` that matches `model`, or raise `EarmarkError`."""
    source = _normalize_source(model)
    for name in MODEL_FORMATS.builtins:
        if (model_format := MODEL_FORMATS.get_class(name)()).matches(source):
            return model_format
    if not isinstance(source, Path):
        raise UsageError(f"{model!r} is not a trained model. Give a path or a torch module object.")
    if description := identify_unsupported_format(source):
        raise EarmarkError(f"{source} is {description}")
    hint = "Give the output directory of train, run or repair, or an ONNX file."
    if source.is_dir():
        raise EarmarkError(f"{source} is not a model directory: it has no {CARD_FILENAME}. {hint}")
    raise EarmarkError(f"There is no model at {source}. {hint}")


def load_model(model: AnyModel, spec: ModelSpec | None = None) -> LoadedModel:
    """Load a model in any of `MODEL_FORMATS`. A torch module is copied."""
    spec, model_format = spec or ModelSpec(), detect_model_format(model)
    inapplicable_keys = (key for key in ModelSpec.model_fields if key not in model_format.options)
    spec.reject_options(model_format.description, *inapplicable_keys)
    return model_format.load(_normalize_source(model), spec)


def _normalize_source(model: AnyModel) -> object:
    return Path(model) if isinstance(model, str | os.PathLike) else model
