"""The windows that the audit searches, and the state of one stage of that search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from earmark.auditing.clustering import ClassSubspace
from earmark.auditing.lda import CrossValidatedLDA, LabelPredictions
from earmark.auditing.thresholds import THRESHOLDS
from earmark.auditing.whitening import whiten_features
from earmark.options import Task


@dataclass(frozen=True, eq=False)
class WindowDataset:
    """The features and metadata of a corpus. Each tensor has one entry for each window.

    Attributes:
        acoustic_features: The features in which triggers are searched, `(windows, size)`.
        content_features: The features that predict the label: of the word, or of the speaker.
        label_indices: The label.
        speaker_ids: The speaker, or the recording where the speaker is unknown or ignored.
        is_trusted: Whether the user declared the window clean.
        task: Whether labels are keywords or speakers.
        originals: The index of the window that it duplicates, or else its own index.
        recording_ids: The recording. Duplicates and windows of one clip share one.
    """

    acoustic_features: Tensor
    content_features: Tensor
    label_indices: Tensor
    speaker_ids: Tensor
    is_trusted: Tensor
    task: Task
    originals: Tensor
    recording_ids: Tensor

    @cached_property
    def class_count(self) -> int:
        return int(self.label_indices.max()) + 1

    @cached_property
    def classifier(self) -> CrossValidatedLDA:
        """The reference classifier."""
        return CrossValidatedLDA(
            self.content_features,
            self.label_indices,
            self.speaker_ids,
            self.is_trusted,
            self.recording_ids,
            is_original=self.originals == torch.arange(len(self.originals)),
        )

    @cached_property
    def initial_predictions(self) -> LabelPredictions:
        """The predictions before any cluster is excluded from the fit."""
        return self.classifier.fit_predict(torch.ones_like(self.is_trusted))

    @cached_property
    def content_points(self) -> Tensor:
        """The whitened `content_features`."""
        fit_mask = torch.ones_like(self.is_trusted)
        return whiten_features(self.content_features, self.label_indices, fit_mask, self.originals)

    def count_recordings(self, selection: Tensor) -> int:
        """Return the number of distinct recordings in `selection`, a mask or indices."""
        return len(self.recording_ids[selection].unique())

    def count_speakers(self, selection: Tensor) -> int:
        """Return the number of distinct `speaker_ids` in `selection`, a mask or indices."""
        return len(self.speaker_ids[selection].unique())

    def count_recordings_by_class(self, mask: Tensor) -> Tensor:
        """Return the number of distinct recordings in `mask` for each class."""
        indices = self.select_one_per_recording(mask.nonzero()[:, 0])
        return torch.bincount(self.label_indices[indices], minlength=self.class_count)

    def select_one_per_recording(self, indices: Tensor) -> Tensor:
        """Return the first of `indices` from each recording."""
        return indices[np.unique(self.recording_ids[indices].numpy(), return_index=True)[1]]

    def compute_error_rate(self, selection: Tensor, predictions: LabelPredictions) -> float:
        """Return the misclassified fraction of `selection`, with equal weight by recording."""
        _, inverse, counts = self.recording_ids[selection].unique(
            return_inverse=True, return_counts=True
        )
        is_misclassified = predictions.label_indices[selection] != self.label_indices[selection]
        return float((is_misclassified / counts[inverse]).sum() / len(counts))

    def compute_top_prediction_fraction(
        self, indices: Tensor, predictions: LabelPredictions
    ) -> float:
        """Return the fraction of the recordings in `indices` with the most frequent prediction."""
        predicted_labels = predictions.label_indices[self.select_one_per_recording(indices)]
        return int(predicted_labels.bincount(minlength=1).max()) / max(1, len(predicted_labels))


@dataclass(frozen=True, eq=False)
class SearchState:
    """The windows at one stage of the search.

    Attributes:
        windows: All of the windows.
        points: Their whitened acoustic features.
        active_mask: The windows that are neither trusted nor in an accepted cluster.
    """

    windows: WindowDataset
    points: Tensor
    active_mask: Tensor

    @cached_property
    def is_classifier_accurate(self) -> bool:
        """Whether errors imply wrong labels. An inaccurate classifier's own errors cluster."""
        windows = self.windows
        error_rate = windows.compute_error_rate(self.active_mask, windows.initial_predictions)
        return 1 - error_rate >= THRESHOLDS.min_agreement

    def build_subspace(self, label: int | None, class_means: Tensor | None = None) -> ClassSubspace:
        """Return the subspace of the active windows of `label`, or of all labels for None."""
        labels, speaker_ids = self.windows.label_indices, self.windows.speaker_ids
        return ClassSubspace.from_points(
            label, self.points, labels, speaker_ids, self.active_mask, class_means
        )

    def predict_without(self, indices: Tensor) -> LabelPredictions:
        """Predict every window with a classifier that is fitted without `indices`."""
        fit_mask = (self.active_mask | self.windows.is_trusted).index_fill(0, indices, False)
        return self.windows.classifier.fit_predict(fit_mask)

    def compute_rate_ratio(self, mask: Tensor, label: int) -> float:
        """Return the rate of `mask` in the recordings of `label`, over its rate in the others."""
        totals = self.windows.count_recordings_by_class(self.active_mask)
        counts = self.windows.count_recordings_by_class(mask & self.active_mask)
        other_rate = (counts.sum() - counts[label] + 1) / (totals.sum() - totals[label])
        return float(counts[label] / totals[label] / other_rate)
