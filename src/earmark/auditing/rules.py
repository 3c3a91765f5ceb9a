"""The audit's decision rules. Each function is a decision list: the first rule that matches wins.

A rule in `POISON_KINDS` accepts a cluster, and the verdict is `evidence`. A rule in
`UNRESOLVED_CAUSES` can neither accept nor clear it, so the verdict cannot be `no-evidence`. Every
other rule clears it. `cluster_statistics` defines the statistics, and `thresholds` the numbers.
"""

from enum import StrEnum, auto
from typing import Literal

import torch
from torch import Tensor

from earmark.auditing.cluster_statistics import ClusterStatistics, LabelErrorStatistics
from earmark.auditing.thresholds import THRESHOLDS, ClusterMinimum

PoisonKind = Literal["relabelled", "all-to-all", "clean-label"]


class Rule(StrEnum):
    """The rule that decided a cluster. Its value is stored in `result.json`."""

    # Accepted.
    MULTIPLE_SOURCE_CLASSES = auto()  # the members are predicted as several other keywords
    SINGLE_SOURCE_CLASS = auto()  # as one other keyword, which does not explain the cluster
    CATCH_ALL_OUTLIER = auto()  # an extreme outlier with more errors than its catch-all class
    IMPOSTORS = auto()  # the members are predicted as other speakers
    WEAK_TRIGGER = auto()  # a label has too many clear errors, and they share a weak pattern
    LABEL_MAP = auto()  # across labels, the predicted class determines a wrong label
    CLEAN_LABEL_OUTLIER = auto()  # the labels are correct, and only this class has the pattern

    # Unresolved.
    AMBIGUOUS_SOURCE_CLASS = auto()  # a trigger and a mislabelled batch would both look like this
    CONCENTRATED_LABEL_ERRORS = auto()  # so would an undetected trigger and a labelling mistake

    # Cleared.
    BELOW_MINIMUM = auto()  # too small or too weak for its kind, or not speech
    NOT_AN_OUTLIER = auto()  # other labels have clusters that are about as strong
    IN_TRUSTED_DATA = auto()  # trusted clips have the pattern too
    IN_OTHER_LABELS = auto()  # so do other labels, so it does not predict this one
    NO_LABEL_MAP = auto()  # a cluster across labels fails the permutation test
    CLEAN_COMPLEMENT = auto()  # the clean majority of a label whose other windows are relabelled
    SHARED_ACCENT = auto()  # the same speakers cluster under other labels
    CONTENT_CLUSTER = auto()  # a word or a pronunciation that only this label has
    CATCH_ALL_CLASS = auto()  # a catch-all class legitimately holds distinct kinds of audio
    BAND_LIMITED = auto()  # correct labels, after a telephone channel or a codec
    SPEAKER_EFFECT = auto()  # correct labels, from one speaker or accent
    RECORDING_SESSION = auto()  # another session of the labelled speaker
    ORDINARY_LABEL_ERRORS = auto()  # too few errors, or mostly of one class


POISON_KINDS: dict[Rule, PoisonKind] = {
    Rule.MULTIPLE_SOURCE_CLASSES: "relabelled",
    Rule.SINGLE_SOURCE_CLASS: "relabelled",
    Rule.CATCH_ALL_OUTLIER: "relabelled",
    Rule.IMPOSTORS: "relabelled",
    Rule.WEAK_TRIGGER: "relabelled",
    Rule.LABEL_MAP: "all-to-all",
    Rule.CLEAN_LABEL_OUTLIER: "clean-label",
}
UNRESOLVED_CAUSES = {
    Rule.AMBIGUOUS_SOURCE_CLASS: "share a sound and are predicted as one other class",
    Rule.CONCENTRATED_LABEL_ERRORS: "are predicted as other classes, far more than is usual here",
}


def meets_minimum(statistics: ClusterStatistics, minimum: ClusterMinimum) -> bool:
    """Whether a cluster is speech, and reaches all three bounds of `minimum`."""
    return (
        statistics.speaker_count >= minimum.speaker_count
        and statistics.mean_z_score >= minimum.mean_z_score
        and statistics.d_prime >= minimum.d_prime
        and statistics.is_speech
    )


def classify_cluster(statistics: ClusterStatistics, baseline_z_score: float) -> Rule:
    """Return the rule that decides a cluster.

    Args:
        statistics: The cluster's statistics.
        baseline_z_score: The typical `mean_z_score` of the other labels' best separated clusters.
    """
    is_keyword, is_pooled = statistics.task == "keyword", statistics.is_pooled
    minimum = THRESHOLDS.relabelled if is_keyword else THRESHOLDS.multiple_impostors
    if not meets_minimum(statistics, THRESHOLDS.all_to_all if is_pooled else minimum):
        return Rule.BELOW_MINIMUM
    is_outlier = statistics.mean_z_score >= THRESHOLDS.outlier_ratio * baseline_z_score
    # All-to-all poison lowers the classifier's accuracy itself, so a pooled cluster is exempt.
    if not (
        is_outlier
        or (statistics.has_low_margins and (is_pooled or statistics.is_classifier_accurate))
    ):
        return Rule.NOT_AN_OUTLIER
    if statistics.is_in_trusted_data(statistics.mean_z_score / 2):
        return Rule.IN_TRUSTED_DATA
    if is_pooled:
        return Rule.LABEL_MAP if statistics.has_label_map else Rule.NO_LABEL_MAP

    # Several backdoors may use similar triggers, so a large cluster may leak into 1/3 of labels.
    is_large = statistics.speaker_count >= THRESHOLDS.clean_label.speaker_count
    exempt_count = (len(statistics.leakage) - 1) // 3 if is_large else 0
    if statistics.leakage[exempt_count:].sum() > THRESHOLDS.max_leakage:
        return Rule.IN_OTHER_LABELS
    if is_keyword:
        return _classify_keyword_cluster(statistics, baseline_z_score, is_outlier=is_outlier)
    return _classify_speaker_cluster(statistics, is_outlier=is_outlier)


def _classify_speaker_cluster(statistics: ClusterStatistics, *, is_outlier: bool) -> Rule:
    is_single_impostor = is_outlier and meets_minimum(statistics, THRESHOLDS.single_impostor)
    if (
        (is_single_impostor or statistics.has_many_speakers)
        and statistics.error_rate >= THRESHOLDS.min_impostor_error_rate
        and statistics.corpus_agreement >= THRESHOLDS.min_usable_agreement
    ):
        return Rule.IMPOSTORS
    return Rule.RECORDING_SESSION


def _classify_keyword_cluster(
    statistics: ClusterStatistics, baseline_z_score: float, *, is_outlier: bool
) -> Rule:
    # A classifier that is fitted without a label's clean majority learns the label from the poison
    # alone. It then misclassifies that majority, which looks relabelled itself.
    if (
        statistics.cluster_fraction > 0.5
        and statistics.content_ratio > THRESHOLDS.max_content_ratio
        and statistics.class_distance_ratio > THRESHOLDS.max_class_distance_ratio
    ):
        return Rule.CLEAN_COMPLEMENT
    is_relabelled = _is_relabelled(statistics, is_outlier=is_outlier)
    if (
        is_relabelled
        and statistics.top_prediction_fraction <= THRESHOLDS.max_top_prediction_fraction
    ):
        is_accent_error = statistics.error_rate < THRESHOLDS.min_shared_accent_error_rate
        is_accent = statistics.has_shared_accent and is_accent_error
        return Rule.SHARED_ACCENT if is_accent else Rule.MULTIPLE_SOURCE_CLASSES

    # From here on the members are predicted as one class, so their content may explain them.
    if statistics.has_shared_accent:
        return Rule.SHARED_ACCENT
    if not is_outlier:
        return Rule.NOT_AN_OUTLIER
    is_extreme_outlier = statistics.mean_z_score >= max(
        THRESHOLDS.extreme_outlier_z_score, THRESHOLDS.extreme_outlier_ratio * baseline_z_score
    )
    is_acoustic = is_extreme_outlier or statistics.content_ratio <= THRESHOLDS.max_content_ratio
    is_exclusive = bool(statistics.leakage.sum() <= THRESHOLDS.max_exclusive_leakage)
    is_single_source = is_relabelled and (
        is_extreme_outlier
        or (is_acoustic and is_exclusive and meets_minimum(statistics, THRESHOLDS.single_source))
    )
    if statistics.class_fraction > THRESHOLDS.min_catch_all_class_fraction:
        if statistics.cluster_fraction > THRESHOLDS.max_catch_all_cluster_fraction:
            return Rule.CATCH_ALL_CLASS
        if is_single_source:
            return Rule.SINGLE_SOURCE_CLASS
        # Most distorted audio is predicted as the catch-all class, so few errors are expected.
        min_error_rate = statistics.class_error_rate + THRESHOLDS.min_catch_all_error_rate_increase
        is_poison = is_extreme_outlier and statistics.error_rate >= min_error_rate
        return Rule.CATCH_ALL_OUTLIER if is_poison else Rule.CATCH_ALL_CLASS
    if is_relabelled:
        return Rule.SINGLE_SOURCE_CLASS if is_single_source else Rule.AMBIGUOUS_SOURCE_CLASS
    if not is_acoustic:
        return Rule.CONTENT_CLUSTER
    return _classify_clean_label_cluster(statistics) if is_exclusive else Rule.IN_OTHER_LABELS


def _is_relabelled(statistics: ClusterStatistics, *, is_outlier: bool) -> bool:
    """Whether a classifier that can learn the labels misclassifies unusually many members."""
    error_rate, class_error_rate = statistics.error_rate, statistics.class_error_rate
    is_strong = is_outlier and statistics.mean_z_score >= THRESHOLDS.clean_label.mean_z_score
    return statistics.corpus_agreement >= THRESHOLDS.min_usable_agreement and (
        error_rate >= THRESHOLDS.min_error_rate + class_error_rate / 2
        or (is_strong and error_rate >= class_error_rate + THRESHOLDS.min_error_rate_increase)
    )


def _classify_clean_label_cluster(statistics: ClusterStatistics) -> Rule:
    if not meets_minimum(statistics, THRESHOLDS.clean_label):
        return Rule.BELOW_MINIMUM
    if statistics.is_band_limited:
        return Rule.BAND_LIMITED
    if statistics.has_shared_accent is None and statistics.is_speaker_effect:
        return Rule.SPEAKER_EFFECT
    return Rule.CLEAN_LABEL_OUTLIER


def classify_label_errors(errors: LabelErrorStatistics) -> Rule:
    """Decide whether a label's clear errors share a trigger that is too weak for clustering."""
    if (
        errors.error_count < THRESHOLDS.weak_trigger.speaker_count
        or errors.top_prediction_fraction > THRESHOLDS.max_weak_top_prediction_fraction
        or errors.rate_ratio < THRESHOLDS.min_weak_trigger_rate_ratio
    ):
        return Rule.ORDINARY_LABEL_ERRORS
    statistics = errors.cluster_statistics
    if not meets_minimum(statistics, THRESHOLDS.weak_trigger) and not (
        errors.rate_ratio >= THRESHOLDS.min_very_weak_trigger_rate_ratio
        and meets_minimum(statistics, THRESHOLDS.very_weak_trigger)
    ):
        return Rule.BELOW_MINIMUM
    if statistics.has_shared_accent:
        return Rule.SHARED_ACCENT
    if errors.other_errors_z_score > statistics.mean_z_score / 2:
        return Rule.IN_OTHER_LABELS
    is_trusted = statistics.is_in_trusted_data(statistics.mean_z_score)
    return Rule.IN_TRUSTED_DATA if is_trusted else Rule.WEAK_TRIGGER


def find_concentrated_labels(
    clear_counts: Tensor, narrow_counts: Tensor, class_sizes: Tensor
) -> list[int]:
    """Return the labels that `Rule.CONCENTRATED_LABEL_ERRORS` leaves unresolved.

    Relabelled poison whose trigger is not detected shows only as such errors. The classifier's own
    confusions give about as many narrow errors as clear ones, or more, so those are subtracted.
    The reference is the other labels' median rate, so that one backdoor cannot mask another.

    Args:
        clear_counts: The number of each label's unflagged recordings with a clear error.
        narrow_counts: The number of its other misclassified recordings.
        class_sizes: The number of its unflagged recordings.
    """
    min_count = max(
        THRESHOLDS.min_concentrated_error_count,
        THRESHOLDS.min_concentrated_error_fraction * int(class_sizes.sum()),
    )
    smoothed_rates, labels = (clear_counts + 0.5) / class_sizes, torch.arange(len(class_sizes))
    return [
        label
        for label in labels[clear_counts - narrow_counts >= min_count].tolist()
        if clear_counts[label] / class_sizes[label]
        >= THRESHOLDS.min_concentrated_error_ratio
        * smoothed_rates[(labels != label) & (class_sizes > 0)].median()
    ]
