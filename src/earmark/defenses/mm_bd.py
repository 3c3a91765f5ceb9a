"""MM-BD, the maximum-margin backdoor detector (Wang, Xiang, Miller and Kesidis, 2024)."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from earmark.defenses.detectors import Detector
from earmark.defenses.input_search import NormalizedInputSpace
from earmark.defenses.repairs import TrustedDataset
from earmark.errors import NotApplicableError
from earmark.models import Classifier
from earmark.progress import track_progress
from earmark.registry import check_range


@dataclass(frozen=True, kw_only=True)
class MMBD(Detector):
    """Maximizes each class's logit margin by projected gradient ascent, and flags an outlier.

    Attributes:
        share: The fraction of the trusted clips to use. They only set the range of the features.
        starts: The number of random initializations for each class.
        steps: The number of gradient ascent steps.
        learning_rate: The initial step size, for inputs in [0, 1]. It decays linearly to zero.
        significance: The p-value at or below which the class of the largest margin is flagged.
    """

    measure = "maximum margin"

    share: float = 0.05
    starts: int = 30
    steps: int = 300
    learning_rate: float = 2.0
    significance: float = 0.05

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), starts=(1, 1024), steps=(1, 100_000))
        check_range(self, learning_rate=(1e-9, 1e3), significance=(0, 1))

    def detect(self, model: Classifier, trusted: TrustedDataset) -> tuple[ArrayLike, list[str]]:
        space = NormalizedInputSpace(model, trusted.draw(self.share), "MM-BD", min_class_count=5)
        groups = space.split_targets(self.starts)
        margins = space.concatenate_results(
            [self._maximize_margins(space, targets) for targets in groups]
        ).numpy()
        is_outlier = compute_p_value(margins) <= self.significance
        return margins, [model.labels[margins.argmax()]] if is_outlier else []

    @torch.enable_grad()
    def _maximize_margins(self, space: NormalizedInputSpace, targets: Tensor) -> Tensor:
        inputs = space.sample_inputs(len(targets), self.starts).requires_grad_()
        target_mask = (
            torch.arange(space.class_count, device=targets.device) == targets[:, None, None]
        )

        def compute_margins(logits: Tensor) -> Tensor:
            return (logits * target_mask).sum(2) - logits.masked_fill(target_mask, -torch.inf).amax(
                2
            )

        for step in track_progress(range(self.steps), "MM-BD"):
            (gradient,) = torch.autograd.grad(
                compute_margins(space.compute_logits(inputs)).sum(), inputs
            )
            step_size = self.learning_rate * (1 - step / self.steps)
            inputs.detach().add_(gradient, alpha=step_size).clamp_(0, 1)
        return compute_margins(space.compute_logits(inputs.detach(), exact=True)).amax(1)


def compute_p_value(margins: NDArray[np.float64]) -> float:
    """Return the order-statistic p-value of the largest margin, under a gamma fit to the others."""
    from scipy.stats import FitError, gamma

    *null_margins, max_margin = np.sort(margins)
    try:
        with warnings.catch_warnings(action="ignore"):  # the fit evaluates invalid parameters
            p_value = 1 - gamma.cdf(max_margin, *gamma.fit(null_margins)) ** len(margins)
    except FitError:
        p_value = np.nan
    if np.isnan(p_value) or null_margins[0] == null_margins[-1]:
        raise NotApplicableError("MM-BD can fit no distribution to this model's margins.")
    return float(p_value)
