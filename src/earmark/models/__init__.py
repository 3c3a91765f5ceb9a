"""Network architectures, model formats, and the `Classifier` that wraps any model."""

from earmark.models.classifier import Classifier
from earmark.models.network import MODELS, Network

__all__ = ["MODELS", "Classifier", "Network"]
