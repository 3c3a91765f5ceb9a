"""The result records of a run's stealth metrics. Rates are fractions."""

from typing import Annotated, Literal

from pydantic import Field

from earmark.metrics import Estimate
from earmark.metrics.confidence_intervals import ConfidenceInterval
from earmark.records import FrozenModel


class Transcript(FrozenModel):
    """Whisper's transcripts of one test clip, clean and triggered."""

    clip: str
    label: str
    clean: str
    triggered: str


class TranscriptionResult(FrozenModel):
    """Whisper's transcription accuracy on a sample of test clips.

    Attributes:
        backdoor: The index of the backdoor whose trigger was applied.
        language: The language that Whisper decoded in.
        clean: The fraction of clean clips whose transcript contains their label. None if the
            labels are not words, as in speaker and wake-word tasks.
        triggered: The same with the trigger.
        same_words: The fraction of the clean transcripts' words that the triggered transcripts
            retain, for any labels. None if there were no words.
        transcripts: One for each clip.
    """

    name: Literal["whisper"] = "whisper"
    backdoor: int
    language: str
    clean: Estimate | None
    triggered: Estimate | None
    same_words: Estimate | None
    transcripts: tuple[Transcript, ...]


class QualityResult(FrozenModel):
    """Mean DNSMOS, from 1 to 5, of a sample of test clips.

    Attributes:
        backdoor: The index of the backdoor whose trigger was applied.
        clips: The sample size.
        clean: The mean without the trigger.
        triggered: The mean with the trigger.
        change: The mean paired difference, triggered minus clean.
    """

    name: Literal["dnsmos"] = "dnsmos"
    backdoor: int
    clips: int
    clean: ConfidenceInterval
    triggered: ConfidenceInterval
    change: ConfidenceInterval


StealthResult = Annotated[TranscriptionResult | QualityResult, Field(discriminator="name")]
