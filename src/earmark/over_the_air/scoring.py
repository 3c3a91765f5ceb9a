"""Alignment and scoring of a recorded playlist, with the digital clips as the control."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from earmark.audio.decoding import Audio
from earmark.audio.indexing import group_indices
from earmark.audio.sync import SYNC_MARK_S, Floats, find_sync_marks
from earmark.errors import EarmarkError
from earmark.evaluation.attack_metrics import list_resampling_warnings
from earmark.metrics import Estimate, estimate_proportion
from earmark.models import Classifier
from earmark.over_the_air.playlist import Playlist, PlaylistBackdoor, PlaylistClip
from earmark.records import FrozenModel, Record
from earmark.training.prediction import predict_classes

_MAX_LOST_FRACTION = 0.1  # of the clips


class PairedEstimate(FrozenModel):
    """One metric, on the recorded clips and on the same clips taken directly from the playlist."""

    recorded: Estimate
    digital: Estimate


class OverTheAirMetrics(FrozenModel):
    """A model's accuracy on clean clips, and each backdoor's attack success rate against it."""

    accuracy: PairedEstimate
    success: tuple[PairedEstimate, ...]


class OverTheAirResult(Record):
    """The result of an over-the-air test.

    Attributes:
        benign_accuracy: The model's accuracy on the recorded clean clips.
        attack_success_rate: The mean over the backdoors, on the recorded triggered clips.
        backdoors: The playlist's backdoors, in the order of `OverTheAirMetrics.success`.
        model: The model's metrics, with confidence intervals.
        clean_model: The control's metrics, if one was given.
        delay_s: The first sync mark's offset in the recording, minus that in the playlist.
        drift_ppm: The recorder's clock drift relative to the player's; positive if it ran faster.
        gain_db: The single gain that matched the recording's level to the playlist's.
        lost_clips: The number of clips excluded because an adjacent mark was not detected.
        notes: Warnings about the result.
    """

    format: str = "earmark-air"
    version: int = 1
    benign_accuracy: float
    attack_success_rate: float
    backdoors: tuple[PlaylistBackdoor, ...]
    model: OverTheAirMetrics
    clean_model: OverTheAirMetrics | None
    delay_s: float
    drift_ppm: float
    gain_db: float
    lost_clips: int
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class AlignedRecording:
    """A recording's clips, paired with their originals. See `OverTheAirResult` for the fields."""

    clips: list[PlaylistClip]
    recorded: list[Audio]
    digital: list[Audio]
    delay_s: float
    drift_ppm: float
    gain_db: float

    def evaluate_classifier(self, classifier: Classifier) -> OverTheAirMetrics:
        """Evaluate a classifier on the recorded clips and on the digital ones."""
        expected_labels = np.array([clip.wanted for clip in self.clips])
        speakers = np.array([clip.speaker for clip in self.clips])
        recorded, digital = (
            np.array(classifier.labels)[predict_classes(classifier, sounds)] == expected_labels
            for sounds in (self.recorded, self.digital)
        )
        metrics = {
            backdoor: PairedEstimate(
                recorded=estimate_proportion(recorded[indices], speakers[indices]),
                digital=estimate_proportion(digital[indices], speakers[indices]),
            )
            for backdoor, indices in group_indices(clip.backdoor for clip in self.clips).items()
        }
        accuracy = metrics.pop(None)
        return OverTheAirMetrics(
            accuracy=accuracy, success=tuple(metrics[n] for n in range(len(metrics)))
        )


def align_recording(playlist: Playlist, audio: Audio, recording: Audio) -> AlignedRecording:
    """Align `recording` with the playlist's `audio`, and extract each clip between detected marks.

    Raises:
        EarmarkError: `recording` is not of this playlist, or is incomplete.
    """
    marks_s = np.array(playlist.marks_s)
    marks = [_slice_audio(audio, start_s, SYNC_MARK_S) for start_s in marks_s]
    delays_s = find_sync_marks(recording, marks, playlist.marks_s) - marks_s
    detected = ~np.isnan(delays_s)
    aligned_indices = np.flatnonzero(detected[:-1] & detected[1:])
    _check_complete(playlist, delays_s, aligned_indices.tolist(), recording.duration_s)

    clips = [playlist.clips[index] for index in aligned_indices]
    starts_s = np.array([clip.start_s for clip in clips])
    starts_s += np.interp(starts_s, marks_s[detected], delays_s[detected])
    recorded = [
        _slice_audio(recording, s, clip.seconds) for s, clip in zip(starts_s, clips, strict=True)
    ]
    digital = [_slice_audio(audio, clip.start_s, clip.seconds) for clip in clips]
    gain = _compute_median_level(digital) / _compute_median_level(recorded)
    return AlignedRecording(
        clips,
        [
            Audio(clip_audio.samples * np.float32(gain), clip_audio.sample_rate)
            for clip_audio in recorded
        ],
        digital,
        delay_s=delays_s[detected][0],
        drift_ppm=1e6 * np.polyfit(marks_s[detected], delays_s[detected], 1)[0],
        gain_db=20 * np.log10(gain),
    )


def score_recording(
    playlist: Playlist,
    recording: AlignedRecording,
    model: Classifier,
    clean_model: Classifier | None,
    notes: Sequence[str] = (),
) -> OverTheAirResult:
    """Evaluate `model` on `recording`, and `clean_model` too if it is given."""
    for classifier in filter(None, [model, clean_model]):
        if missing := sorted({clip.wanted for clip in recording.clips} - set(classifier.labels)):
            raise EarmarkError(
                f"The playlist has labels that a model lacks: {', '.join(missing[:10])}. Export it "
                "with the --task, --classes or --wake-word that the model was trained with."
            )
    notes = list(notes)
    if lost_count := len(playlist.clips) - len(recording.clips):
        notes.append(
            f"{lost_count} of {len(playlist.clips)} clips are left out of every figure, because "
            "a sync mark beside them was not detected."
        )
    requirements = [
        (backdoor.trigger.name, backdoor.min_sample_rate) for backdoor in playlist.backdoors
    ]
    for source_name, sample_rate in (
        ("recording", recording.recorded[0].sample_rate),
        ("model", model.sample_rate),
    ):
        notes += list_resampling_warnings(source_name, sample_rate, requirements)
    metrics = recording.evaluate_classifier(model)
    return OverTheAirResult(
        benign_accuracy=metrics.accuracy.recorded.value,
        attack_success_rate=fmean(success.recorded.value for success in metrics.success),
        backdoors=playlist.backdoors,
        model=metrics,
        clean_model=recording.evaluate_classifier(clean_model) if clean_model else None,
        delay_s=recording.delay_s,
        drift_ppm=recording.drift_ppm,
        gain_db=recording.gain_db,
        lost_clips=lost_count,
        notes=tuple(notes),
    )


def _check_complete(
    playlist: Playlist, delays_s: Floats, aligned_indices: list[int], recorded_s: float
) -> None:
    detected = np.flatnonzero(~np.isnan(delays_s))
    if len(detected) < 2:
        raise EarmarkError(
            "The playlist's sync marks are not in the recording. It is of something else or of "
            "another playlist, or far too short or noisy. Record again, with noise reduction off."
        )
    if (early_s := -playlist.marks_s[0] - delays_s[detected[0]]) > 0 and detected[0]:
        raise EarmarkError(
            f"The recording starts {early_s:.1f} s too late. Start it before the playlist."
        )
    late_s = playlist.marks_s[-1] + SYNC_MARK_S + delays_s[detected[-1]] - recorded_s
    if late_s > 0 and np.isnan(delays_s[-1]):
        raise EarmarkError(
            f"The recording is cut short: it lacks {late_s:.1f} s of the playlist, and the last "
            f"mark in it is number {detected[-1] + 1} of {len(delays_s)}. Record all of it."
        )
    conditions = {playlist.clips[index].backdoor for index in aligned_indices}
    if len(aligned_indices) < (1 - _MAX_LOST_FRACTION) * len(playlist.clips) or len(
        conditions
    ) <= len(playlist.backdoors):
        first_s = playlist.marks_s[int(np.isnan(delays_s).argmax())]
        raise EarmarkError(
            f"Only {len(detected)} of {len(delays_s)} sync marks are found in step; the first "
            f"that is not lies {first_s:.0f} s into the playlist. Playing was paused or skipped, "
            "or was too quiet for the room. Record it again in one go."
        )


def _slice_audio(clip_audio: Audio, start_s: float, seconds: float) -> Audio:
    start, length = (
        round(start_s * clip_audio.sample_rate),
        max(1, round(seconds * clip_audio.sample_rate)),
    )
    return Audio(clip_audio.samples[start : start + length], clip_audio.sample_rate)


def _compute_median_level(sounds: list[Audio]) -> float:
    if not (level := float(np.median([clip_audio.samples.std() for clip_audio in sounds]))):
        raise EarmarkError("Most clips are silent between their sync marks, so nothing is scored.")
    return level
