"""Selection rules that rank the source clips for poisoning."""

from collections.abc import Iterator, Sequence

import numpy as np

from earmark.audio.decoding import Audio
from earmark.options import HostSelectionRule
from earmark.poisoning.context import TrainingContext
from earmark.progress import track_batches
from earmark.seeds import derive_seed
from earmark.training.prediction import logits_of
from earmark.triggers import Trigger

_MIN_LOUD_PEAK = 0.16
_INFLUENCE_CANDIDATE_COUNT = 2000


def rank_source_clips(
    rule: HostSelectionRule, indices: Sequence[int], trigger: Trigger, context: TrainingContext
) -> Iterator[int]:
    """Yield `indices` in selection order, so a higher poison rate selects a superset of a lower.

    Args:
        rule: `uniform` is a seeded shuffle. `loud` also skips clips whose peak is under 0.16, as
            the PBSM authors' script does. `influence` is DABA's rule (Liu et al., 2022): it sorts
            the first 2,000 shuffled clips by `_compute_influence_distances`.
        indices: The eligible clips.
        trigger: The fitted trigger.
        context: The corpus, seed and surrogate.
    """
    corpus = context.trainer.corpus
    shuffled = sorted(indices, key=lambda index: derive_seed(context.seed, corpus.clips[index].id))
    if rule == "influence":
        candidates = shuffled[:_INFLUENCE_CANDIDATE_COUNT]
        distances = _compute_influence_distances(
            corpus.get_audio_sequence(candidates), trigger.for_testing(), context
        )
        shuffled[: len(candidates)] = [candidates[i] for i in distances.argsort(kind="stable")]
    for index in shuffled:
        if rule != "loud" or np.abs(corpus.read_audio(index).samples).max() >= _MIN_LOUD_PEAK:
            yield index


def _compute_influence_distances(
    source_clips: Sequence[Audio], trigger: Trigger, context: TrainingContext
) -> np.ndarray:
    """Return the binary cross-entropy between predictions on each mixture and the bare trigger."""
    surrogate = context.surrogate(epochs=1)

    def predict_triggered(audio_clips: Sequence[Audio]) -> np.ndarray:
        triggered = trigger.apply_to_audio(audio_clips, [0] * len(audio_clips), surrogate.device)
        return logits_of(surrogate, triggered).double().softmax(1).numpy()

    silence = Audio(np.zeros(surrogate.sample_rate, np.float32), surrogate.sample_rate)
    trigger_only = predict_triggered([silence]).clip(1e-12, 1 - 1e-12)
    mixed = np.concatenate(
        [
            predict_triggered(batch)
            for batch in track_batches(source_clips, 256, "Selecting source clips")
        ]
    )
    return -(mixed * np.log(trigger_only) + (1 - mixed) * np.log1p(-trigger_only)).sum(1)
