"""ONNX files, from `export` or from another toolkit."""

from pathlib import Path

from pydantic import JsonValue, ValidationError

from earmark.errors import EarmarkError
from earmark.files import check_input_file
from earmark.models.cepstra import MFCCSpec, parse_front_end
from earmark.models.classifier import Classifier, get_feature_shape
from earmark.models.external import register_logits_adapter
from earmark.models.formats.unsupported import identify_unsupported_format
from earmark.models.loading import LoadedModel, ModelFormat, ModelMetadata, ModelSpec
from earmark.models.onnx_network import OnnxFile, OnnxNetwork
from earmark.models.storage import MAX_MODEL_BYTES
from earmark.options import MAX_WINDOW_S
from earmark.records import format_validation_error

METADATA_KEY = "earmark"

_MIN_INFERRED_WINDOW_S = 0.5  # a shorter fixed input is more often flattened features


class OnnxFormat(ModelFormat[Path]):
    """ONNX has no magic number, so this matches every file that is in no other known format."""

    description = "an ONNX file"
    options = tuple(key for key in ModelSpec.model_fields if key != "architecture")

    def matches(self, source: object) -> bool:
        return (
            isinstance(source, Path)
            and source.is_file()
            and not identify_unsupported_format(source)
        )

    def load(self, source: Path, spec: ModelSpec) -> LoadedModel:
        check_input_file(source, MAX_MODEL_BYTES)
        file = OnnxFile(source)
        spec, data_options = _merge_embedded_metadata(file, spec)

        front_end = parse_front_end(spec.front_end or "waveform", spec.sample_rate)
        sample_count = file.sample_count if front_end.kind == "waveform" else None
        window_s = (sample_count or 0) / front_end.sample_rate
        if front_end.kind != "waveform":
            spec.reject_options("a front end other than waveform", "waveform_scale")
        if 0 < window_s < _MIN_INFERRED_WINDOW_S and not (spec.front_end or spec.window_s):
            raise EarmarkError(
                f"{source} takes {sample_count:,} values, which as a waveform at "
                f"{front_end.sample_rate} Hz last only {window_s:g} s. If they are flattened "
                "features, describe them with --front-end, --layout and --window-s. If they are "
                "samples, pass --front-end waveform."
            )
        default_window_s = window_s if 0.1 <= window_s <= MAX_WINDOW_S else 1.0
        metadata = ModelMetadata.from_spec(spec, front_end, default_window_s)
        channels, frames = get_feature_shape(front_end, metadata.window_s)
        shape = front_end.coefficients if isinstance(front_end, MFCCSpec) else channels, frames

        def build_classifier(waveform_scale: float | None) -> Classifier:
            network = OnnxNetwork(
                file, shape, len(metadata.labels), spec.layout, spec.batch_size, waveform_scale
            )
            classifier = Classifier(network, metadata.labels, front_end, metadata.window_s)
            classifier.input_assumptions = _list_assumptions(spec, metadata)
            classifier.rescale_input = build_classifier if network.is_scale_assumed else None
            register_logits_adapter(classifier, spec.outputs)  # whose result depends on the scale
            return classifier

        return LoadedModel(build_classifier(spec.waveform_scale), {**data_options, **metadata.data})


def _merge_embedded_metadata(
    file: OnnxFile, spec: ModelSpec
) -> tuple[ModelSpec, dict[str, JsonValue]]:
    """Return `spec` with the values that `export` embedded as defaults, and the data options."""
    if METADATA_KEY not in file.metadata:
        return spec, {}
    try:
        embedded = ModelMetadata.model_validate_json(file.metadata[METADATA_KEY])
    except ValidationError as error:
        raise EarmarkError(
            f"The metadata of {file.path} is damaged: {format_validation_error(error)}"
        ) from None
    # Overriding the labels invalidates the class selection, but not the split.
    label_options = ("classes", "top_classes", "wake_word") if spec.labels else ()
    data_options = {key: value for key, value in embedded.data.items() if key not in label_options}
    defaults = {**embedded.model_dump(exclude={"data"}), "outputs": "logits"}
    defaults |= {} if spec.front_end else {"front_end": "waveform", "waveform_scale": 1}
    return ModelSpec.from_options(**defaults | spec.model_dump(exclude_none=True)), data_options


def _list_assumptions(spec: ModelSpec, metadata: ModelMetadata) -> tuple[str, ...]:
    """Return a warning that names each default for the file's input, and its option."""
    defaults = {
        "front_end": "a waveform as input",
        "sample_rate": f"a sample rate of {metadata.sample_rate / 1000:g} kHz",
        "window_s": f"a window of {metadata.window_s:g} s",
    }
    assumed = [
        f"{text} (--{key.replace('_', '-')})"
        for key, text in defaults.items()
        if getattr(spec, key) is None
    ]
    note = f"The ONNX file does not describe its input, so Earmark assumed {', '.join(assumed)}."
    return (f"{note} If the model differs, these figures are wrong.",) if assumed else ()
