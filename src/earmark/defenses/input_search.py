"""The input space that Neural Cleanse and MM-BD optimize over, for many targets in parallel."""

import torch
from torch import Tensor

from earmark.defenses.base import require_weights
from earmark.defenses.repairs import TrustedDataset
from earmark.devices import get_batch_size, use_mixed_precision
from earmark.errors import EarmarkError, NotApplicableError
from earmark.models import Classifier
from earmark.models.external import make_frozen_copy
from earmark.training.prediction import extract_features


class NormalizedInputSpace:
    """A frozen copy of a network, with its input features min-max scaled to [0, 1] like an image.

    Args:
        model: The model to copy.
        trusted: The clips whose minimum and maximum feature values map to 0 and 1.
        method: The detector's name, for error messages.
        min_class_count: The fewest classes on which the detector's outlier test is defined.

    Attributes:
        clips: The scaled features of the trusted clips, `(clips, channels, frames)`.
    """

    def __init__(
        self, model: Classifier, trusted: TrustedDataset, method: str, min_class_count: int
    ) -> None:
        require_weights(model, method)
        self.method, self.class_count = method, len(model.labels)
        if self.class_count < min_class_count:
            raise NotApplicableError(
                f"{method} looks for a label that stands out from the others, so it needs at "
                f"least {min_class_count}. The model has {self.class_count}."
            )
        self.network = make_frozen_copy(model.network, model.device)
        features = extract_features(model, trusted.sounds).float()
        self.low, self.high = features.aminmax()
        if self.low == self.high:
            raise NotApplicableError(f"{method} needs trusted clips that are not silent.")
        self.clips = (features - self.low) / (self.high - self.low)

    def compute_logits(self, inputs: Tensor, *, exact: bool = False) -> Tensor:
        """Map `(targets, clips, channels, frames)` to `(targets, clips, classes)`."""
        features = torch.addcmul(self.low, inputs.flatten(0, 1), self.high - self.low)
        use_half_precision = getattr(self.network, "half_precision", False) and not exact
        with use_mixed_precision(inputs.device, enabled=use_half_precision):
            logits = self.network(features).float()
        if inputs.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
            raise NotApplicableError(f"{self.method} needs gradients, and the model gives none.")
        return logits.unflatten(0, inputs.shape[:2])

    def sample_inputs(self, *sizes: int) -> Tensor:
        """Return uniform inputs, `(*sizes, channels, frames)`, laid out in memory like `clips`."""
        _, channels, frames = self.clips.shape
        return torch.rand(*sizes, frames, channels, device=self.clips.device).mT

    def split_targets(self, clips_per_target: int) -> tuple[Tensor, ...]:
        """Return all class indices, in groups that each fit in one batch."""
        device = self.clips.device
        group_size = max(1, 10 * get_batch_size(device) // clips_per_target)
        return torch.arange(self.class_count, device=device).split(group_size)

    def concatenate_results(self, group_results: list[Tensor]) -> Tensor:
        """Concatenate per-group results to `(classes,)` on the CPU. Raise if any is not finite."""
        results = torch.cat(group_results).cpu().double()
        if not results.isfinite().all():
            raise EarmarkError(f"The model outputs NaN during the search of {self.method}.")
        return results
