"""Every threshold of the audit's decision rules. `rules` shows where each one applies.

The values were fixed on development corpora. `benchmarks/audit.py` measures the outcome.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClusterMinimum:
    """Lower bounds on a cluster's speaker count, `Cluster.mean_z_score` and `Cluster.d_prime`."""

    speaker_count: int
    mean_z_score: float
    d_prime: float


@dataclass(frozen=True, kw_only=True)
class AuditThresholds:
    """The thresholds, grouped by the statistic that they bound (see `ClusterStatistics`)."""

    # Wrong labels are evidence in themselves, so they need a weaker trigger than clean labels do.
    relabelled: ClusterMinimum = ClusterMinimum(8, 6.5, 3.0)
    single_source: ClusterMinimum = ClusterMinimum(16, 6.5, 5.0)
    all_to_all: ClusterMinimum = ClusterMinimum(12, 4.0, 3.0)
    clean_label: ClusterMinimum = ClusterMinimum(20, 10.0, 4.5)
    # One speaker's recording sessions differ almost as much as a trigger does.
    single_impostor: ClusterMinimum = ClusterMinimum(8, 10.0, 5.0)
    multiple_impostors: ClusterMinimum = ClusterMinimum(8, 6.5, 1.0)

    # `mean_z_score`, as a multiple of the baseline: that of the other labels' own clusters.
    outlier_ratio: float = 1.6
    extreme_outlier_ratio: float = 3.0
    extreme_outlier_z_score: float = 20.0

    # Recordings of other labels that have the cluster's acoustic pattern, per member.
    max_leakage: float = 0.25
    max_exclusive_leakage: float = 0.1

    # The fraction of members that a classifier fitted without them misclassifies.
    min_error_rate: float = 0.5  # plus half the error rate of the rest of the label
    min_impostor_error_rate: float = 0.6
    min_shared_accent_error_rate: float = 0.6
    min_all_to_all_error_rate: float = 0.7
    min_error_rate_increase: float = 0.3  # over the rest of the label, for a strong outlier
    min_catch_all_error_rate_increase: float = 0.1

    # The fraction of misclassified members that have the most frequent prediction.
    max_top_prediction_fraction: float = 0.75
    max_weak_top_prediction_fraction: float = 0.5

    # Whether the content of a cluster explains it, without a trigger.
    max_content_ratio: float = 0.7
    max_class_distance_ratio: float = 1.05
    min_catch_all_class_fraction: float = 0.6  # of the corpus
    max_catch_all_cluster_fraction: float = 0.15  # of the class

    # Whether its speakers or its channel explain it.
    min_accent_d_prime: float = 2.0
    min_accent_reference_windows: int = 8
    min_accent_neighbor_ratio: float = 0.7
    max_accent_z_score: float = 20.0
    max_single_speaker_variance_ratio: float = 0.75
    min_multiple_speaker_variance: float = 0.45  # 0 is within one speaker, 1 across all speakers
    min_high_band_loss_db: float = 12.0
    min_voiced_fraction: float = 0.02  # of a window's frames, for it to count as speech
    min_trusted_recordings: int = 3

    # The permutation test for an all-to-all label map.
    min_label_map_fraction: float = 0.4  # of the members
    min_secondary_pair_count: int = 4  # members outside the map's largest pair
    permutation_count: int = 999

    # A weak trigger, tested on a label's clear errors. Their rate is a multiple of other labels'.
    weak_trigger: ClusterMinimum = ClusterMinimum(12, 3.0, 2.0)
    min_weak_trigger_rate_ratio: float = 2.0
    very_weak_trigger: ClusterMinimum = ClusterMinimum(16, 2.2, 1.5)
    min_very_weak_trigger_rate_ratio: float = 6.0

    # Clear errors that are concentrated under one label, with no detected trigger.
    min_concentrated_error_count: int = 8  # clear errors minus narrow ones
    min_concentrated_error_fraction: float = 0.001  # of the corpus
    min_concentrated_error_ratio: float = 5.0  # to the median rate of the other labels

    # The reference classifier.
    min_agreement: float = 0.88  # with the labels, for every rule to apply
    min_usable_agreement: float = 0.5  # for a misclassification to say anything about a label
    max_narrow_error_rate: float = 0.04  # for label errors to be listed
    low_margin_ratio: float = 0.5  # the members' median margin, to that of the rest of the label


THRESHOLDS = AuditThresholds()
