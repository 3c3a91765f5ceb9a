"""Models that are passed as Python objects."""

import torch
from torch import nn

from earmark.models.architecture import resolve_architecture
from earmark.models.cepstra import parse_front_end
from earmark.models.classifier import Classifier
from earmark.models.external import copy_module, register_logits_adapter
from earmark.models.loading import LoadedModel, ModelFormat, ModelMetadata, ModelSpec


class ClassifierFormat(ModelFormat[Classifier]):
    """A `Classifier`, which is copied."""

    description = "a Classifier, which describes itself"
    is_torch_module = True

    def matches(self, source: object) -> bool:
        return isinstance(source, Classifier)

    def load(self, source: Classifier, spec: ModelSpec) -> LoadedModel:
        return LoadedModel(copy_module(source).eval(), {})


class TorchModuleFormat(ModelFormat[nn.Module]):
    """Any other `nn.Module`, which is copied."""

    description = "a torch module"
    options = ("labels", "front_end", "sample_rate", "window_s", "outputs")
    is_torch_module = True

    def matches(self, source: object) -> bool:
        return isinstance(source, nn.Module)

    def load(self, source: nn.Module, spec: ModelSpec) -> LoadedModel:
        architecture = resolve_architecture(source)
        front_end_name = spec.front_end or architecture.traits.front_end or "fast"
        front_end = parse_front_end(front_end_name, spec.sample_rate)
        metadata = ModelMetadata.from_spec(spec, front_end)
        with torch.random.fork_rng(devices=[]):
            classifier = architecture.build_classifier(
                metadata.labels, front_end, metadata.window_s
            )
            register_logits_adapter(classifier, spec.outputs)
        return LoadedModel(classifier, metadata.data)
