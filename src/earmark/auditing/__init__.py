"""The corpus audit: detection of poisoned clips, with no knowledge of the attack.

`describing` extracts features, `lda` predicts labels by cross-validated LDA, `whitening` and
`clustering` find candidate clusters, and `rules` decides each by comparing `cluster_statistics`
(and a `permutation` test) with `thresholds`. `detection` runs those steps, `reliability` and
`completeness` decide whether they support `no-evidence`, and `screening` gives the verdict.
"""
