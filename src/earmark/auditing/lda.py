"""The reference classifier: linear discriminant analysis (LDA) with grouped cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from earmark.auditing.whitening import BLOCK_SIZE, subsample_evenly

_FOLD_COUNT = 3
_MAX_COVARIANCE_SAMPLES = 2000  # for each fold
_SHRINKAGE = 0.1
_TRIMMED_FIT_FRACTION = 0.8


class LabelPredictions(NamedTuple):
    """Each window's predicted class, and the log odds of its label against the best other class."""

    label_indices: Tensor
    margins: Tensor

    @property
    def is_clear_error(self) -> Tensor:
        """Whether each margin is negative by more than half of the median margin."""
        return self.margins < -self.margins.median().abs() / 2


class CrossValidatedLDA:
    """Shrinkage LDA with equal priors. Each window is predicted from the folds that exclude it.

    Args:
        features: The content features, `(windows, size)`.
        label_indices: The label of each window.
        speaker_ids: Its speaker, which determines its fold.
        is_trusted: Whether its label is known to be correct.
        recording_ids: Its recording. Duplicates and windows of one clip share one.
        is_original: False for a duplicate of another window, which is excluded from every fit.
    """

    def __init__(
        self,
        features: Tensor,
        label_indices: Tensor,
        speaker_ids: Tensor,
        is_trusted: Tensor,
        recording_ids: Tensor,
        is_original: Tensor,
    ) -> None:
        self.features, blocks = features, features.split(BLOCK_SIZE)
        self.label_indices, self.class_count = label_indices, int(label_indices.max()) + 1
        self.is_trusted, self.is_original = is_trusted, is_original
        self.center = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(features)
        squares = torch.stack([(block.float() - self.center).square().sum(0) for block in blocks])
        self.scale = (squares.sum(0) / len(features)).sqrt().clamp_min(1e-2)
        self.folds = speaker_ids % _FOLD_COUNT
        for label in range(self.class_count):  # a class with too few speakers is split by recording
            if len(self.folds[mask := label_indices == label].unique()) < _FOLD_COUNT:
                self.folds[mask] = recording_ids[mask].unique(return_inverse=True)[1] % _FOLD_COUNT

    def fit_predict(self, fit_mask: Tensor) -> LabelPredictions:
        """Fit on `fit_mask`, refit without each class's lowest margins, and predict all windows."""
        fit_mask, labels = fit_mask & self.is_original, self.label_indices
        margins = self._cross_validate(fit_mask).margins
        sorted_margins, order = margins[fit_mask].sort()
        sorted_margins = sorted_margins[labels[fit_mask][order].argsort(stable=True)]
        sizes = torch.bincount(labels[fit_mask], minlength=self.class_count)
        quantile_indices = sizes.cumsum(0) - sizes + (sizes * (1 - _TRIMMED_FIT_FRACTION)).long()
        min_margins = sorted_margins[quantile_indices.clamp_max(len(sorted_margins) - 1)]
        return self._cross_validate(fit_mask & ((margins >= min_margins[labels]) | self.is_trusted))

    def _standardize_features(self, indices: Tensor) -> Tensor:
        """Standardize only `indices`: all windows at once would triple the memory use."""
        return self.features.index_select(0, indices).float().sub_(self.center).div_(self.scale)

    def _cross_validate(self, fit_mask: Tensor) -> LabelPredictions:
        labels, size, standardize = (
            self.label_indices,
            self.features.shape[1],
            self._standardize_features,
        )
        cell_count = _FOLD_COUNT * self.class_count  # one more cell collects the excluded windows
        cells = (self.folds * self.class_count + labels).where(fit_mask, cell_count)
        counts, sums = cells.bincount(minlength=cell_count + 1), torch.zeros(cell_count + 1, size)
        for indices in fit_mask.nonzero()[:, 0].split(BLOCK_SIZE):
            sums.index_add_(0, cells[indices], standardize(indices))
        counts, sums = (table[:-1].unflatten(0, (_FOLD_COUNT, -1)) for table in (counts, sums))
        class_means = sums.sum(0) / counts.sum(0).clamp_min(1)[:, None]
        samples = [
            subsample_evenly(
                (fit_mask & (self.folds == fold)).nonzero()[:, 0], _MAX_COVARIANCE_SAMPLES
            )
            for fold in range(_FOLD_COUNT)
        ]
        residuals = (standardize(indices) - class_means[labels[indices]] for indices in samples)
        scatters = [block.T @ block for block in residuals]

        best_others, margins = torch.empty_like(labels), torch.empty(len(labels))
        for fold in range(_FOLD_COUNT):
            sample_count = max(1, sum(map(len, samples)) - len(samples[fold]))
            covariance = (sum(scatters) - scatters[fold]) / sample_count
            covariance.diagonal().add_(_SHRINKAGE + size / sample_count)
            training_counts = counts.sum(0) - counts[fold]
            means = (sums.sum(0) - sums[fold]) / training_counts.clamp_min(1)[:, None]
            weights = torch.cholesky_solve(means.T, torch.linalg.cholesky(covariance))
            indices = (self.folds == fold).nonzero()[:, 0]
            logits = torch.cat(
                [standardize(block) @ weights for block in indices.split(BLOCK_SIZE)]
            )
            logits -= (means.T * weights).sum(0) / 2
            label_logits = logits.gather(1, labels[indices, None])[:, 0]
            logits.scatter_(1, labels[indices, None], -torch.inf)
            other_logits, best_others[indices] = logits.max(1)
            margins[indices] = label_logits - other_logits
        return LabelPredictions(labels.where(margins >= 0, best_others), margins)
