"""Backdoor detection by trigger inversion (reverse engineering of a trigger from a model).

The decision, in the order of execution:

1. `verdict.run_detector` samples distinct trusted clips and checks the model's accuracy on them.
2. `preparation` splits the correctly classified clips into a search set and a held-out set.
3. Each search in `thresholds` runs one of the `optimizers` over some `perturbations`, to maximize
   `objective = normalized_log_odds - penalty_weight * distortion` for each target class.
4. `confirmation` recomputes the objective on the held-out set. A candidate is evidence if that
   exceeds the search's `DetectionThreshold`.
5. The verdict is `evidence` if any candidate is, and otherwise `no-evidence` if `coverage` is
   sufficient, or else `could-not-check`.
"""
