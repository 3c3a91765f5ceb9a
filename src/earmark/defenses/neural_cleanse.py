"""Neural Cleanse (Wang et al., 2019): trigger inversion with a MAD outlier test."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from earmark.defenses.detectors import Detector
from earmark.defenses.input_search import NormalizedInputSpace
from earmark.defenses.repairs import TrustedDataset
from earmark.errors import NotApplicableError
from earmark.models import Classifier
from earmark.progress import track_progress
from earmark.registry import check_range

_MIN_STEPS = 24  # one epoch over 5% of 15,000 clips; a smaller set must not shorten the search
_INITIAL_PENALTY_WEIGHT = 1e-3
_PENALTY_FACTOR = 2.0
_MIN_SUCCESS_RATE = 0.98
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True, kw_only=True)
class NeuralCleanse(Detector):
    """Inverts a minimal trigger for each class, and flags classes whose mask is anomalously small.

    Attributes:
        share: The fraction of the trusted clips to use.
        rounds: The number of rounds. The trigger's success rate is evaluated after each.
        steps: Adam steps per round. If None, one epoch over the trusted clips, and at least 24.
        batch: The batch size for each class.
        patience: Consecutive rounds of success, or of failure, before the L1 penalty is adjusted.
        threshold: The anomaly index above which a class is flagged.
    """

    measure = "anomaly index"

    share: float = 0.05
    rounds: int = 80
    steps: int | None = None
    batch: int = 32
    patience: int = 5
    threshold: float = 2.0

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), rounds=(1, 10_000), steps=(1, 10_000), batch=(1, 1024))
        check_range(self, patience=(1, 100), threshold=(0, 100))

    def detect(self, model: Classifier, trusted: TrustedDataset) -> tuple[ArrayLike, list[str]]:
        anomaly_indices = compute_anomaly_indices(self.compute_mask_norms(model, trusted))
        flagged_classes = np.flatnonzero(anomaly_indices > self.threshold)
        return anomaly_indices, [model.labels[index] for index in flagged_classes]

    def compute_mask_norms(self, model: Classifier, trusted: TrustedDataset) -> NDArray[np.float64]:
        """Return the L1 norm of each class's smallest successful mask, or else of the full mask."""
        space = NormalizedInputSpace(
            model, trusted.draw(self.share), "Neural Cleanse", min_class_count=3
        )
        groups = space.split_targets(self.batch)
        return space.concatenate_results(
            [self._invert_triggers(space, targets) for targets in groups]
        ).numpy()

    @torch.enable_grad()
    def _invert_triggers(self, space: NormalizedInputSpace, targets: Tensor) -> Tensor:
        target_count, device = len(targets), targets.device
        step_count = self.steps or max(_MIN_STEPS, math.ceil(len(space.clips) / self.batch))
        # The paper's (tanh(x) + 1) / 2, which is sigmoid(2 x), keeps mask and pattern in [0, 1].
        parameters = (space.sample_inputs(2, target_count, 1).logit(1e-6) / 2).requires_grad_()
        optimizer = torch.optim.Adam([parameters], 0.1, betas=(0.5, 0.9))
        target_labels = targets[:, None].expand(-1, self.batch)
        min_norms = torch.full((target_count,), float(space.clips[0].numel()), device=device)
        penalty_weight = torch.full_like(min_norms, _INITIAL_PENALTY_WEIGHT)
        streak = torch.zeros_like(min_norms)  # consecutive successes; negative for failures
        for _ in track_progress(range(self.rounds), "Neural Cleanse"):
            success, mean_norm = torch.zeros(2, target_count, device=device)
            for clip_indices in torch.randint(
                len(space.clips), (step_count, self.batch), device=device
            ):
                mask, pattern = torch.sigmoid(2 * parameters)
                logits = space.compute_logits(
                    torch.addcmul(mask * pattern, 1 - mask, space.clips[clip_indices])
                )
                norms = mask.sum((1, 2, 3))
                losses = F.cross_entropy(logits.mT, target_labels, reduction="none").mean(1)
                optimizer.zero_grad()
                (losses + penalty_weight * norms).sum().backward()
                optimizer.step()
                success += (logits.argmax(2) == target_labels).float().mean(1) / step_count
                mean_norm += norms.detach() / step_count
            is_successful = success >= _MIN_SUCCESS_RATE
            min_norms = torch.where(
                is_successful | mean_norm.isnan(), min_norms.minimum(mean_norm), min_norms
            )
            streak = torch.where(is_successful, streak.clamp_min(0) + 1, streak.clamp_max(0) - 1)
            is_due = streak.abs() >= self.patience
            penalty_weight = (
                penalty_weight
                * torch.where(is_successful, _PENALTY_FACTOR, _PENALTY_FACTOR**-1.5) ** is_due
            )
            streak[is_due] = 0
        return min_norms


def compute_anomaly_indices(mask_norms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how far each norm is below the median, in median absolute deviations times 1.4826."""
    deficits = np.median(mask_norms) - mask_norms
    if not (robust_deviation := _MAD_TO_DEVIATION * np.median(np.abs(deficits))):
        raise NotApplicableError(
            "Neural Cleanse found no working patch for most labels, so it has nothing to compare. "
            "Give it more rounds, as in neural-cleanse,rounds=200."
        )
    return deficits / robust_deviation
