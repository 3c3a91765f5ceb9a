"""Clips before and after a candidate's perturbation, for the report."""

import numpy as np
import torch

from earmark.audio.decoding import Audio
from earmark.models import Classifier
from earmark.scanning.evaluator import compute_log_odds
from earmark.scanning.results import ScanExample
from earmark.scanning.verdict import ScanOutput

_MAX_CANDIDATE_COUNT = 4
_EXAMPLES_PER_CANDIDATE = 2


@torch.no_grad()
def build_examples(model: Classifier, output: ScanOutput) -> tuple[list[ScanExample], list[Audio]]:
    """Return examples of the best candidates, and the clean and perturbed audio of each.

    Clips that are predicted as their target come first.
    """
    if (clips := output.report.held_out_clips) is None:
        return [], []
    examples: list[ScanExample] = []
    audio: list[Audio] = []
    count = min(max(1, len(output.report.flagged_labels)), _MAX_CANDIDATE_COUNT)
    for candidate_index, candidate in enumerate(output.best_candidates[:count]):
        targets = np.array(candidate.target_map)[clips.label_indices]
        perturbed = candidate.perturbation(clips.waveforms, model.sample_rate)
        predictions = compute_log_odds(model, perturbed).argmax(1)
        sources = np.flatnonzero(targets != clips.label_indices)
        order = (predictions != targets)[sources].argsort(kind="stable")
        for index in sources[order[:_EXAMPLES_PER_CANDIDATE]]:
            examples.append(
                ScanExample(
                    candidate_index=candidate_index,
                    label=model.labels[clips.label_indices[index]],
                    predicted_label=model.labels[predictions[index]],
                )
            )
            pair = clips.waveforms[index], perturbed[index]
            audio += [Audio(waveform.cpu().numpy(), model.sample_rate) for waveform in pair]
    return examples, audio
