"""A uniform description of a trainable architecture, built-in or external."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from earmark.audio.frontends import FRONT_ENDS, FrontEndSpec, get_front_end
from earmark.cache import get_class_key, is_builtin_class
from earmark.errors import UsageError
from earmark.models.classifier import Classifier, get_feature_shape
from earmark.models.external import copy_module, register_input_adapter, wrap_errors
from earmark.models.network import MODELS, Network

ModelLike = str | type[nn.Module] | nn.Module

_CLASS_COUNT_PARAMETERS = ("classes", "num_classes", "n_classes")


class _DefaultTraits(Network):
    """The traits of a module that declares none."""

    front_end = "waveform"
    half_precision = False


@dataclass(frozen=True)
class Architecture:
    """A network factory, with the network's training defaults.

    Attributes:
        name: Its registered name, or `module:Class`.
        build: Takes the number of classes, channels and frames.
        traits: The class whose attributes give its front end and optimizers.
        cache_key: A hash of the code that defines it. None for an object, or a class of a script or
            notebook, which may depend on anything: its models are never cached.
        is_external: Whether the code is not built in, so that its outputs are validated first.
    """

    name: str
    build: Callable[[int, int, int], nn.Module]
    traits: type[Network]
    cache_key: str | None
    is_external: bool = False

    @property
    def is_capturable(self) -> bool:
        """Whether its training step can be captured in a CUDA graph."""
        return not self.is_external

    def build_network(
        self, class_count: int, front_end: FrontEndSpec, window_s: float
    ) -> nn.Module:
        """Build a new network for the features that `front_end` computes from `window_s`."""
        kind = get_front_end(self.traits.front_end or "fast").kind
        if self.traits is not _DefaultTraits and front_end.kind != kind:
            names = ", ".join(name for name, spec in FRONT_ENDS.items() if spec.kind == kind)
            raise UsageError(
                f"The model {self.name} reads a {kind} front end, not a {front_end.kind} one. "
                f"Choose --front-end from: {names}."
            )
        shape = get_feature_shape(front_end, window_s)
        with wrap_errors(f"Cannot build the model {self.name}"):
            network = self.build(class_count, *shape)
        return (
            register_input_adapter(network, front_end) if self.traits is _DefaultTraits else network
        )

    def build_classifier(
        self, labels: Sequence[str], front_end: FrontEndSpec, window_s: float
    ) -> Classifier:
        """Build a new network, and wrap it in a `Classifier`."""
        return Classifier(
            self.build_network(len(labels), front_end, window_s), labels, front_end, window_s
        )


def resolve_architecture(model: ModelLike) -> Architecture:
    """Describe a model given by name, as `module:Class`, as a class or as an object.

    An object is never modified: each network is a copy of it, with its current weights.
    """
    resolved = MODELS.resolve_class(model) if isinstance(model, str) else model
    cls = resolved if isinstance(resolved, type) else type(resolved)
    if not issubclass(cls, nn.Module):
        raise UsageError(
            f"{model!r} is not a model. Give a name from `earmark list`, or a torch.nn.Module: "
            "an object, a class or module:Class."
        )
    name = MODELS.get_name(cls)  # type: ignore[arg-type]
    traits = cls if issubclass(cls, Network) else _DefaultTraits
    if isinstance(resolved, nn.Module):
        original = copy_module(resolved)
        return Architecture(name, lambda *_: copy_module(original), traits, None, is_external=True)
    build = _make_constructor(cls) if traits is _DefaultTraits else cls
    return Architecture(
        name, build, traits, get_class_key(cls), is_external=not is_builtin_class(cls)
    )


def _make_constructor(cls: type[nn.Module]) -> Callable[[int, int, int], nn.Module]:
    signature = inspect.signature(cls)
    keys = [key for key in _CLASS_COUNT_PARAMETERS if key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(keys))
    except TypeError as error:
        raise UsageError(
            f"Cannot build {cls.__name__}: {error}. Earmark passes it only the number of classes, "
            f"as {' or '.join(_CLASS_COUNT_PARAMETERS)}. Give the rest defaults, or pass an object."
        ) from None
    return lambda class_count, *_: cls(**dict.fromkeys(keys, class_count))
