"""A permutation test for the label map of an all-to-all backdoor."""

from collections import Counter

import numpy as np

from earmark.auditing.thresholds import THRESHOLDS


def follows_label_map(predicted_labels: list[int], labels: list[int]) -> bool:
    """Whether one map gives each of several predicted classes the label of another class.

    This is a Monte Carlo permutation test. The statistic is the number of recordings that the
    best one-to-one map explains, and it must exceed that of every permutation of `labels`.
    """
    if np.not_equal(predicted_labels, labels).mean() < THRESHOLDS.min_all_to_all_error_rate:
        return False
    counts = _count_matched_pairs(predicted_labels, labels)
    if (
        sum(counts) < THRESHOLDS.min_label_map_fraction * len(labels)
        or sum(counts[1:]) < THRESHOLDS.min_secondary_pair_count
    ):
        return False
    rng = np.random.default_rng(0)
    permutations = (rng.permutation(labels).tolist() for _ in range(THRESHOLDS.permutation_count))
    return all(sum(_count_matched_pairs(predicted_labels, p)) < sum(counts) for p in permutations)


def _count_matched_pairs(predicted_labels: list[int], labels: list[int]) -> list[int]:
    """Greedily match predicted classes to other labels. Return each pair's count, descending."""
    matched_predictions, matched_labels, counts = set(), set(), []
    pair_counts = Counter(zip(predicted_labels, labels, strict=True))
    for (prediction, label), count in pair_counts.most_common():
        if not (
            prediction == label or prediction in matched_predictions or label in matched_labels
        ):
            matched_predictions.add(prediction)
            matched_labels.add(label)
            counts.append(count)
    return counts
