"""Earmark's repair: self-distillation that removes the backdoor's mass from the soft targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.defenses.base import get_trainable_parameters
from earmark.defenses.batching import build_divergence_error
from earmark.defenses.exemptions import NO_EXEMPTIONS, Exemptions
from earmark.defenses.neural_cleanse import NeuralCleanse
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.devices import get_batch_size
from earmark.errors import NotApplicableError, UsageError, format_unknown_name
from earmark.models import Classifier
from earmark.models.external import copy_module
from earmark.progress import track_progress
from earmark.registry import check_range
from earmark.scanning.perturbations.base import Perturbation
from earmark.scanning.perturbations.mel_batch import DifferentiableMelBatch, run_network
from earmark.scanning.preparation import sample_stratified
from earmark.scanning.results import TriggerCandidate
from earmark.scanning.scanner import build_run_exemptions, scan_model
from earmark.seeds import derive_seed
from earmark.training.optimizers import FusedOptimizer
from earmark.training.recipes import Recipe
from earmark.unlearning.adversary import Adversary

# One batch: mixup of two clips, clips with the scan's perturbations, and with the adversary's.
_MIXUP_COUNT, _PERTURBED_COUNT, _ADVERSARIAL_COUNT = 24, 16, 24
_MIXUP_SEMITONES, _MIXUP_DB = 2.0, 2.0
_TEMPERATURE = 2.0
_RETAINED_FRACTION = 0.3  # of a suspected label's probability for the clean clip
_ADVERSARY_WARMUP_STEPS, _ADVERSARY_INTERVAL, _ADVERSARY_BATCH_SIZE = 30, 4, 48
_PERTURBATION_COUNT, _CLIPS_PER_PERTURBATION, _MUTATION_STDS = 240, 8, (0.0, 0.03, 0.1)
_CLEANSE_LABEL_COUNT, _CLEANSE_CLIP_COUNT = 3, 500
_SHORT_CLEANSE = NeuralCleanse(rounds=30, steps=8, batch=16, patience=1)  # only ranks labels
_MAX_DURATION_S = 4000  # of trusted audio; the default `steps` would not cover more
_REFERENCE_FAN_IN = 512
_CURVE_POINT_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class Unlearning(Repair):
    """Unlearns the scan's findings, and other perturbations that target the same labels.

    Attributes:
        share: The fraction of the trusted clips to use.
        steps: The number of training steps, of 64 clips each.
        learning_rate: Adam's peak learning rate, relative to a typical weight.
        target: The suspected label, if it is known. By default the scan selects it.
        catch_all: A label that means "anything else", and is not searched or suspected.
    """

    reach = "network"

    share: float = 0.05
    max_round_count = 2

    steps: int = 1000
    learning_rate: float = 0.03
    target: str | None = None
    catch_all: str | None = None

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), steps=(1, 1e6), learning_rate=(1e-9, 1e3))

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        self.check_model(model)
        clips = trusted.draw(self.share)
        exemptions = build_run_exemptions(self.catch_all, trusted)
        candidates = scan_model(model.eval(), clips, exemptions=exemptions).best_candidates
        self._distill_model(model, clips, candidates, measure, exemptions)

    def check_model(self, model: Classifier) -> None:
        """Raise if `model` has no trainable weights, or lacks the label `target`."""
        get_trainable_parameters(model, "Earmark's repair")
        if self.target is not None and self.target not in model.labels:
            raise UsageError(format_unknown_name("label", self.target, model.labels))

    def select_suspected_labels(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        trigger_candidates: Sequence[TriggerCandidate],
        exemptions: Exemptions = NO_EXEMPTIONS,
    ) -> list[str]:
        """Return the labels to unlearn. With fewer, unlearning is stronger and costs less accuracy.

        Without evidence they are the scan's best candidate and the labels with the smallest Neural
        Cleanse masks. A label that is in `exemptions`, or has no clips in `trusted`, is selected
        only if a candidate is evidence against it.
        """
        if self.target is not None:
            return [self.target]
        flagged = [candidate.label for candidate in trigger_candidates if candidate.is_evidence]
        present = [model.labels[index] for index in np.unique(trusted.classes)]
        eligible = [label for label in present if label not in exemptions.labels]
        if not eligible and all(label is None for label in flagged):
            raise NotApplicableError("Every label with trusted clips is exempted as a catch-all.")
        if None in flagged or (not flagged and len(model.labels) <= _CLEANSE_LABEL_COUNT + 1):
            flagged = [*eligible, *flagged]
        elif not flagged:
            sample = sample_stratified(trusted, _CLEANSE_CLIP_COUNT)
            mask_norms = _SHORT_CLEANSE.compute_mask_norms(model, sample)
            ranked = [model.labels[index] for index in mask_norms.argsort()]
            targets = [candidate.label for candidate in trigger_candidates]
            flagged = [label for label in targets if label in (None, *eligible)][:1]
            flagged += [label for label in ranked if label in eligible][:_CLEANSE_LABEL_COUNT]
        return [label for label in dict.fromkeys(flagged) if label is not None]

    def repair_after_scan(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        candidates: Sequence[TriggerCandidate],
        exemptions: Exemptions,
    ) -> list[str]:
        return self._distill_model(model, trusted, candidates, lambda _: None, exemptions)

    @torch.no_grad()
    def _distill_model(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        candidates: Sequence[TriggerCandidate],
        measure: MeasureCallback,
        exemptions: Exemptions,
    ) -> list[str]:
        """Train `model` against a frozen copy of itself, and return the suspected labels."""
        if len(set(trusted.classes.tolist())) < 2:
            raise NotApplicableError("A repair needs trusted clips of more than one label.")
        suspected_labels = self.select_suspected_labels(model, trusted, candidates, exemptions)
        relevant = [
            candidate
            for candidate in candidates
            if candidate.label in suspected_labels or candidate.is_evidence
        ]
        batches = _DistillationBatches(
            model, trusted, relevant, [model.labels.index(label) for label in suspected_labels]
        )
        learning_rate = self.learning_rate * _compute_weight_scale(model.network)
        recipe = Recipe("adamw", learning_rate, 1, scheduled=True)
        optimizer = FusedOptimizer(model.network, recipe, model.device)
        student = partial(run_network, model.network)

        measure(0)
        for step in track_progress(range(1, self.steps + 1), "Unlearning"):
            # Freeze normalization statistics. cuDNN RNNs have gradients only in training mode.
            for layer in model.modules():
                layer.training = isinstance(layer, nn.RNNBase)
            if step == 1:
                for _ in range(_ADVERSARY_WARMUP_STEPS):
                    batches.adversary.update_parameters(student, _ADVERSARY_BATCH_SIZE)
            elif step % _ADVERSARY_INTERVAL == 0:
                batches.adversary.reinitialize_slot()
                batches.adversary.update_parameters(student, _ADVERSARY_BATCH_SIZE)
            features, soft_targets = batches.sample_batch()
            with torch.enable_grad():
                F.cross_entropy(student(features) / _TEMPERATURE, soft_targets).backward()
            optimizer.learning_rate.fill_(recipe.get_learning_rate((step - 0.5) / self.steps))
            optimizer.step()
            if step % math.ceil(self.steps / _CURVE_POINT_COUNT) == 0 or step == self.steps:
                if not student(features).isfinite().all():
                    raise build_divergence_error(self.learning_rate)
                model.eval()
                measure(step)
        return suspected_labels


class _DistillationBatches:
    """Generates perturbed clips and soft targets for knowledge distillation.

    The teacher is the original model. The probability that a perturbation adds to a suspected label
    is moved to the clip's true label, which unlearns the backdoor. All other soft targets,
    including those of the mixup clips, preserve the teacher's behavior.
    """

    def __init__(
        self,
        model: Classifier,
        trusted: TrustedDataset,
        candidates: Sequence[TriggerCandidate],
        suspected_indices: list[int],
    ) -> None:
        device, rng = model.device, np.random.default_rng(derive_seed(trusted.seed, "unlearning"))
        clips = sample_stratified(trusted, round(_MAX_DURATION_S / model.window_s))
        waveforms, self._clean_count = model.stack_windows(clips.sounds), len(clips.sounds)
        source_indices = torch.from_numpy(
            rng.integers(self._clean_count, size=(_PERTURBATION_COUNT, _CLIPS_PER_PERTURBATION))
        )
        pairs = zip(
            _generate_perturbations(candidates, rng, model.sample_rate),
            source_indices,
            strict=False,
        )
        perturbed = (
            perturbation(waveforms[indices], model.sample_rate) for perturbation, indices in pairs
        )
        clean_batches = waveforms.split(4 * get_batch_size(device))
        self._mel_batch = DifferentiableMelBatch(
            model,
            chain(
                clean_batches, track_progress(perturbed, "Perturbing clips", _PERTURBATION_COUNT)
            ),
        )
        self._source_indices = torch.cat(
            [torch.arange(self._clean_count), source_indices.flatten()]
        ).to(device)

        self._teacher = copy_module(model.network).to(device).eval()
        self._clean_probabilities = torch.cat(
            [
                self._compute_teacher_probabilities(model.feature_extractor(batch))
                for batch in clean_batches
            ]
        )
        self._label_indices = torch.tensor(clips.classes, device=device)[:, None]
        self._suspected_mask = torch.zeros(len(model.labels), device=device)
        self._suspected_mask[suspected_indices] = 1
        self.adversary = Adversary(
            self._mel_batch, self._clean_count, self._suspected_mask.nonzero()[:, 0]
        )

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        """Return features `(clips, channels, frames)` and probabilities `(clips, classes)`."""
        mel_batch = self._mel_batch
        sample_indices = partial(torch.randint, device=mel_batch.device)
        clean_indices = sample_indices(self._clean_count, (_MIXUP_COUNT + _ADVERSARIAL_COUNT,))
        indices = torch.cat(
            [
                clean_indices,
                sample_indices(self._clean_count, len(self._source_indices), (_PERTURBED_COUNT,)),
            ]
        )
        log_mel, render_features = mel_batch.load_augmented(indices)
        mixed, adversarial, prerendered = log_mel.split(
            [_MIXUP_COUNT, _ADVERSARIAL_COUNT, _PERTURBED_COUNT]
        )

        partners, _ = mel_batch.load_augmented(sample_indices(self._clean_count, (_MIXUP_COUNT,)))
        mixed = mixed.lerp(partners, mel_batch.sample_uniform(_MIXUP_COUNT, 0, 0.5))
        mixed = mel_batch.warp_frequencies(
            mixed, _MIXUP_SEMITONES * mel_batch.sample_uniform(_MIXUP_COUNT, -1, 1)
        )
        mixed = mixed + _MIXUP_DB * mel_batch.sample_curves(_MIXUP_COUNT, 6)
        features = render_features(torch.cat([mixed, self.adversary(adversarial), prerendered]))

        soft_targets = self._compute_teacher_probabilities(features)
        source_indices = self._source_indices[indices[_MIXUP_COUNT:]]
        perturbed = soft_targets[_MIXUP_COUNT:]
        excess = (
            perturbed - _RETAINED_FRACTION * self._clean_probabilities[source_indices]
        ).relu() * self._suspected_mask
        perturbed.sub_(excess).scatter_add_(
            1, self._label_indices[source_indices], excess.sum(1, keepdim=True)
        )
        return features, soft_targets

    def _compute_teacher_probabilities(self, features: Tensor) -> Tensor:
        return (run_network(self._teacher, features) / _TEMPERATURE).softmax(1)


def _generate_perturbations(
    candidates: Sequence[TriggerCandidate], rng: np.random.Generator, sample_rate: int
) -> Iterator[Perturbation]:
    """Yield alternately a mutation of a candidate and a random perturbation."""
    while True:
        if candidates:
            candidate = candidates[int(rng.integers(len(candidates)))]
            yield candidate.perturbation.mutate_parameters(
                rng, sample_rate, float(rng.choice(_MUTATION_STDS))
            )
        yield Perturbation.sample_random(rng, sample_rate, int(rng.integers(1, 4)))


def _compute_weight_scale(network: nn.Module) -> float:
    """Return the median RMS weight of the layers, to which the learning rate is relative.

    A layer with a large fan-in is scaled down, because each output sums more weight updates.
    """
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    return median(
        weight.square().mean().sqrt().item()
        * min(1, math.sqrt(_REFERENCE_FAN_IN * len(torch.atleast_1d(weight)) / weight.numel()))
        for weight in [weight for weight in weights if weight.ndim > 1] or weights
    )
