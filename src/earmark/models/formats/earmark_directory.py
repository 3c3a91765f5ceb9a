"""The output directory of `train`, `run` or `repair`."""

from pathlib import Path

from earmark.errors import EarmarkError
from earmark.models.architecture import resolve_architecture
from earmark.models.loading import LoadedModel, ModelFormat, ModelSpec
from earmark.models.storage import CARD_FILENAME, WEIGHTS_FILENAME, load_classifier


class EarmarkDirectoryFormat(ModelFormat[Path]):
    """A model card and safetensors weights, in the directory or in its `model` subdirectory."""

    description = "a model directory, which describes itself"
    options = ("architecture",)
    is_torch_module = True

    def matches(self, source: object) -> bool:
        if not isinstance(source, Path):
            return False
        if source.name in (CARD_FILENAME, WEIGHTS_FILENAME) and source.is_file():
            return source.with_name(CARD_FILENAME).exists()
        return any((path / CARD_FILENAME).exists() for path in (source, source / "model"))

    def load(self, source: Path, spec: ModelSpec) -> LoadedModel:
        if source.is_file():
            raise EarmarkError(
                f"{source} is a part of a model. Give its directory, {source.parent}."
            )
        classifier, card = load_classifier(
            source, None if spec.architecture is None else resolve_architecture(spec.architecture)
        )
        return LoadedModel(classifier, card.data)
