"""`earmark export`."""

from pathlib import Path
from typing import Any

from earmark.api.options import build_spec, check_options
from earmark.errors import UsageError
from earmark.files import PathLike, check_output_file, write_atomically
from earmark.models.loading import (
    AnyModel,
    ModelMetadata,
    ModelSpec,
    detect_model_format,
    load_model,
)
from earmark.models.onnx_export import ExportedModel, convert_to_onnx
from earmark.options import ModelOptions
from earmark.progress import log_info


def export(
    model: AnyModel, out: PathLike, *, overwrite: bool = False, **options: Any
) -> ExportedModel:
    """Write a model as one ONNX file from waveforms `(clips, samples)` to logits.

    Args:
        model: A directory from `train` or `run`, or a torch module with its `labels`.
        out: The file, which holds the front end, labels, sample rate and window too.
        overwrite: Whether an earlier file is replaced.
        options: The metadata that the model lacks, as for `evaluate`.
    """
    check_options(options, ModelOptions)
    if (out := Path(out)).suffix.lower() != ".onnx":
        raise UsageError(f"The exported file's name must end in .onnx, and {out} does not.")
    check_output_file(out, overwrite=overwrite)
    if not (model_format := detect_model_format(model)).is_torch_module:
        raise UsageError(f"{model} is {model_format.description}. Export needs a torch model.")
    classifier, stored_options = load_model(model, build_spec(options, ModelSpec))
    description = ModelMetadata.from_options(
        labels=classifier.labels,
        sample_rate=classifier.sample_rate,
        window_s=classifier.window_s,
        data=stored_options,
    )
    log_info("Converting to ONNX")
    content, max_difference = convert_to_onnx(classifier, description)
    write_atomically(out, content)
    return ExportedModel(**dict(description), out=out, largest_difference=max_difference)
