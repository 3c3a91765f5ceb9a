"""Speaker verification trials and the equal error rate (EER), on held-out speakers."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from earmark.errors import EarmarkError, format_unknown_name
from earmark.progress import log_info, track_progress
from earmark.voices.candidates import Candidate
from earmark.voices.xvector import SAMPLE_RATE, VerificationResult, XVector, collect_speech_features

_MAX_UTTERANCES = 20  # per speaker: the trial count is quadratic in it
_MAX_SECONDS = 60  # per utterance
_MAX_HELD_OUT_SPEAKERS = 40


def split_speakers(
    speakers: Sequence[Candidate], hold_out: Sequence[str], seed: int
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the training speakers and the held-out speakers.

    If `hold_out` is empty, a tenth of the speakers is sampled from those with several utterances.
    """
    names = [speaker.name for speaker in speakers]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        log_info(
            f"Speaker names in several corpora: {len(duplicates)}, such as {duplicates[0]}. "
            "They count as different people; if they are not, put the corpora in one directory."
        )
    for name in hold_out:
        if name not in names:
            raise EarmarkError(format_unknown_name("speaker", name, names))
    if not hold_out:
        eligible = [speaker.name for speaker in speakers if len(speaker.clip_indices) > 1]
        held_out_count = min(max(2, len(speakers) // 10), _MAX_HELD_OUT_SPEAKERS, len(eligible))
        hold_out = random.Random(seed).sample(eligible, held_out_count)
    return (
        [speaker for speaker in speakers if speaker.name not in hold_out],
        [speaker for speaker in speakers if speaker.name in hold_out],
    )


@dataclass(frozen=True)
class VerificationTrials:
    """The held-out utterances. Every pair of them is one trial."""

    speakers: tuple[str, ...]
    features: list[Tensor]
    """`(frames, MEL_BAND_COUNT)` for each utterance."""
    is_same_speaker: Tensor
    """`(pairs,)`, in the order of `torch.pdist`: True for a target (same-speaker) trial."""

    def evaluate_embedder(self, network: XVector) -> VerificationResult:
        """Score the trials by the L2 distance between embeddings."""
        distances = torch.pdist(torch.stack([network.compute_embedding(f) for f in self.features]))
        return VerificationResult(
            speakers=self.speakers,
            utterances=len(self.features),
            same_speaker_trials=int(self.is_same_speaker.sum()),
            different_speaker_trials=int((~self.is_same_speaker).sum()),
            equal_error_rate=compute_equal_error_rate(
                distances[self.is_same_speaker], distances[~self.is_same_speaker]
            ),
        )


def prepare_trials(speakers: Sequence[Candidate]) -> VerificationTrials:
    """Extract the features of `speakers`; raise unless target and non-target trials both exist."""
    features, speaker_indices = [], []
    for index, speaker in enumerate(track_progress(speakers, "Reading held-out speech")):
        for utterance in islice(speaker.iterate_utterances(SAMPLE_RATE), _MAX_UTTERANCES):
            if len(speech_features := collect_speech_features([utterance], _MAX_SECONDS)):
                features.append(speech_features)
                speaker_indices.append(index)
    if not 2 <= len(set(speaker_indices)) < len(speaker_indices):
        raise EarmarkError(
            "The equal error rate needs at least 2 held-out speakers, and several utterances "
            f"with speech from one of them; there are {len(speaker_indices)} from "
            f"{len(set(speaker_indices))} speakers. Add recordings, or name other speakers with "
            "--hold-out."
        )
    is_same_speaker = torch.pdist(torch.tensor(speaker_indices)[:, None].float()) == 0
    return VerificationTrials(
        tuple(speakers[index].name for index in sorted(set(speaker_indices))),
        features,
        is_same_speaker,
    )


def compute_equal_error_rate(target_distances: Tensor, nontarget_distances: Tensor) -> float:
    """Return the EER: the error rate where false rejection and false acceptance rates are equal.

    Args:
        target_distances: `(trials,)` distances between utterances of one speaker.
        nontarget_distances: `(trials,)` distances between utterances of two.
    """
    thresholds = torch.cat([target_distances, nontarget_distances]).unique()
    false_rejection_rates = 1 - torch.searchsorted(
        target_distances.sort().values, thresholds, right=True
    ) / len(target_distances)
    false_acceptance_rates = torch.searchsorted(
        nontarget_distances.sort().values, thresholds, right=True
    ) / len(nontarget_distances)
    crossing = (false_rejection_rates - false_acceptance_rates).abs().argmin()
    return float(false_rejection_rates[crossing] + false_acceptance_rates[crossing]) / 2
