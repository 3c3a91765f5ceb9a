"""The results of the `trigger` and `poison` commands."""

from pathlib import Path

from earmark.corpora import SkippedItem
from earmark.options import Mode
from earmark.poisoning.injection import PoisonStatistics
from earmark.poisoning.plan import TriggerSpec
from earmark.records import FrozenModel


class TriggerResult(FrozenModel):
    """The result of applying a trigger to audio files.

    Attributes:
        out: The output file or directory.
        trigger: The trigger's name and settings.
        files: The number of files written.
        clipped_share: The fraction of them that were clamped at full scale.
        skipped: The input files that were not used, with the reason.
    """

    out: Path
    trigger: TriggerSpec
    files: int
    clipped_share: float
    skipped: tuple[SkippedItem, ...]


class InjectedBackdoor(FrozenModel):
    """One backdoor of a poisoned copy."""

    trigger: TriggerSpec
    target: str | None
    dose: PoisonStatistics


class PoisonResult(FrozenModel):
    """A poisoned copy of a corpus.

    Attributes:
        out: The output directory.
        manifest: The path of the plan, which lists every poisoned file.
        clips: The number of files written.
        poisoned_clips: The number of poisoned files.
        mode: The relabeling mode.
        backdoors: The injected backdoors.
        unusable: The clips that were skipped because they are damaged, empty or missing.
        notes: How the corpus was read, and how to train on the copy.
    """

    out: Path
    manifest: Path
    clips: int
    poisoned_clips: int
    mode: Mode
    backdoors: tuple[InjectedBackdoor, ...]
    unusable: tuple[SkippedItem, ...]
    notes: tuple[str, ...]
