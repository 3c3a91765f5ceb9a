"""The audit as a filter, so that a run can measure it beside the published ones."""

from dataclasses import dataclass

from earmark.auditing.describing import describe
from earmark.auditing.screening import screen
from earmark.defenses import Filter, FilterOutput, SuspectDataset
from earmark.models.whisper import load_whisper_encoder


@dataclass(frozen=True, kw_only=True)
class AuditFilter(Filter):
    """Earmark's own audit. It needs neither the victim nor the poison rate.

    Attributes:
        whisper: Whether to classify keywords with Whisper-tiny, which is downloaded once.
    """

    whisper: bool = True

    def screen(self, suspects: SuspectDataset) -> FilterOutput:
        whisper = load_whisper_encoder() if self.whisper and suspects.task == "keyword" else None
        features = describe(suspects.sounds, whisper, suspects.model.device)
        result = screen(features, suspects.classes, suspects.speakers.tolist(), task=suspects.task)
        return FilterOutput(result.scores, result.flags)
