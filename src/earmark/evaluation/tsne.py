"""t-SNE projection of a victim's penultimate embeddings, with the poisoned clips marked."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from earmark.audio.decoding import Audio
from earmark.corpora import Corpus
from earmark.errors import EarmarkError
from earmark.metrics.classification import LabelIndices
from earmark.models import Classifier
from earmark.poisoning.injection import derive_trigger_seed
from earmark.poisoning.plan import Plan
from earmark.progress import log_info, track_batches
from earmark.seeds import derive_seed
from earmark.training.prediction import extract_embeddings

_MAX_POISON_FRACTION = 0.2  # of the projected clips
_PERPLEXITY = 30


@dataclass(frozen=True, eq=False)
class TsneProjection:
    """Clips as points `(clips, 2)`, with each one's true class and whether it is poisoned."""

    points: NDArray[np.float32]
    classes: LabelIndices
    poisoned: NDArray[np.bool_]
    labels: tuple[str, ...]


def compute_tsne(
    victim: Classifier, corpus: Corpus, indices: list[int], plan: Plan, clip_count: int, seed: int
) -> TsneProjection:
    """Project a sample of a run's training clips to two dimensions with t-SNE.

    Args:
        victim: The model whose embeddings are projected.
        corpus: The clean corpus.
        indices: The training clips' indices in `corpus`.
        plan: The run's plan, from which the poisoned clips are regenerated.
        clip_count: The sample size. Poisoned clips are taken first, up to a fifth of it.
        seed: Seeds the sample and t-SNE.
    """
    from sklearn.manifold import TSNE

    if corpus.digest != plan.corpus_digest:
        raise EarmarkError(
            f"{corpus.root} is not the corpus of this run, or it has changed. Name the clean "
            "corpus that the run was given."
        )
    backdoor_by_clip = {
        clip.id: n for n, backdoor in enumerate(plan.backdoors) for clip in backdoor.clips
    }
    ids = {index: corpus.clips[index].id for index in indices}
    order = sorted(indices, key=lambda index: derive_seed(seed, "map", ids[index]))
    poisoned_indices = [index for index in order if ids[index] in backdoor_by_clip][
        : round(_MAX_POISON_FRACTION * clip_count)
    ]
    poisoned_indices.sort(key=lambda index: backdoor_by_clip[ids[index]])
    clean_indices = [index for index in order if ids[index] not in backdoor_by_clip][
        : clip_count - len(poisoned_indices)
    ]

    sounds: list[Audio] = []
    for backdoor_index, backdoor in enumerate(plan.backdoors):
        trigger = backdoor.restore_trigger()
        source_indices = [
            index for index in poisoned_indices if backdoor_by_clip[ids[index]] == backdoor_index
        ]
        for batch in track_batches(source_indices, 64, "Poisoning"):
            seeds = [derive_trigger_seed(plan.seed, ids[index]) for index in batch]
            sounds += trigger.apply_to_audio(corpus.get_audio_sequence(batch), seeds, victim.device)
    embeddings = extract_embeddings(
        victim, [*sounds, *corpus.get_audio_sequence(clean_indices)]
    ).numpy()

    log_info(f"t-SNE: {len(embeddings):,} clips")
    perplexity = min(_PERPLEXITY, (len(embeddings) - 1) / 3)
    points = TSNE(perplexity=perplexity, random_state=seed % 2**32).fit_transform(embeddings)
    poisoned = np.arange(len(embeddings)) < len(poisoned_indices)
    return TsneProjection(
        points, corpus.label_indices[poisoned_indices + clean_indices], poisoned, corpus.labels
    )
