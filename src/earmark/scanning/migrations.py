"""Migration of the stored candidates and perturbations that scans and repairs share."""

from typing import Any

_CANDIDATE_KEYS = {
    "route": "target_map",
    "moved": "success_rate",
    "pull": "normalized_log_odds",
    "damage": "distortion",
    "worth": "objective",
    "rival": "median_other_objective",
    "strength": "threshold_margin",
}


def rename_keys(content: dict[str, Any], **new_keys: str) -> None:
    """Rename those keys of `content` that are in `new_keys`, in place."""
    for old_key in new_keys.keys() & content.keys():
        content[new_keys[old_key]] = content.pop(old_key)


def migrate_perturbation(owner: dict[str, Any]) -> None:
    """Convert the version 1 `change` of a candidate or a finding to `perturbation`."""
    rename_keys(owner, change="perturbation")
    rename_keys(owner["perturbation"], steps="transforms")
    for transform in owner["perturbation"].get("transforms", ()):
        rename_keys(transform, family="type_name", knobs="parameters")
        rename_keys(transform.get("parameters", {}), place="position")


def migrate_candidate(candidate: dict[str, Any]) -> None:
    """Convert a version 1 `TriggerCandidate` to version 2."""
    rename_keys(candidate, **_CANDIDATE_KEYS)
    migrate_perturbation(candidate)
