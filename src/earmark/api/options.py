"""Checking the `**options` of the public functions, and building specs from them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from earmark.corpora import DataSpec, load_corpus
from earmark.errors import UsageError, format_unknown_name
from earmark.files import PathLike
from earmark.options import MaterialOptions, OptionGroup, collect_options
from earmark.records import FrozenModel

if TYPE_CHECKING:
    from earmark.models.architecture import ModelLike
    from earmark.training.trainer import Trainer


def check_options(options: Mapping[str, Any], *groups: type[OptionGroup]) -> None:
    """Raise `UsageError` for a keyword in `options` that none of `groups` declares."""
    declarations = collect_options(*groups)
    for name in options.keys() - declarations.keys():
        raise UsageError(format_unknown_name("option", name, sorted(declarations)))


def list_material_paths(options: Mapping[str, Any]) -> list[PathLike | None]:
    """Return the paths among the `MaterialOptions`, which the output must not overlap."""
    declarations = collect_options(MaterialOptions)
    return [options.get(name) for name, item in declarations.items() if item.option.is_path]


def build_spec[Spec: FrozenModel](options: Mapping[str, Any], spec: type[Spec]) -> Spec:
    """Validate the entries of `options` that are fields of `spec`."""
    return spec.from_options(
        **{key: value for key, value in options.items() if key in spec.model_fields}
    )


def build_trainer(
    data: PathLike,
    model: "ModelLike",
    device: str,
    options: Mapping[str, Any],
    min_sample_rate: int = 0,
) -> "Trainer":
    """Validate `options`, then load the corpus at `data`, and return a trainer for it."""
    # These import torch, which `inspect` must not.
    from earmark.devices import resolve_device
    from earmark.models.architecture import resolve_architecture
    from earmark.training.trainer import Trainer, TrainSpec

    data_spec, train_spec = build_spec(options, DataSpec), build_spec(options, TrainSpec)
    architecture, torch_device = resolve_architecture(model), resolve_device(device)
    corpus = load_corpus(data, data_spec)
    trainer = Trainer(corpus, data_spec, architecture, train_spec, torch_device, min_sample_rate)
    trainer.check_corpus()
    return trainer
