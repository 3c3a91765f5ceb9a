"""The result record of `earmark demo`."""

from typing import ClassVar

from earmark.auditing.results import AuditResult
from earmark.evaluation.results import EvaluationResult, RunResult
from earmark.records import Record, keep_content


class DemoResult(Record):
    """An attack run, a blind audit of its poisoned corpus, and a model retrained after cleaning.

    Attributes:
        benign_accuracy: The victim's accuracy on clean clips.
        attack_success_rate: The trigger's success rate against the victim.
        poison_found: The audit's true positives: poisoned clips that it flagged.
        clean_flagged: The audit's false positives: clean clips that it flagged.
        run: The result of the victim and its clean model.
        audit: The audit of the poisoned copy, which has no access to the plan.
        retrained: The evaluation of a model trained on the unflagged clips, with the same trigger.
    """

    migrations: ClassVar = {1: keep_content}

    format: str = "earmark-demo"
    version: int = 2
    benign_accuracy: float
    attack_success_rate: float | None
    poison_found: int
    clean_flagged: int
    run: RunResult
    audit: AuditResult
    retrained: EvaluationResult
