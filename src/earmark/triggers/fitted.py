"""Additive triggers whose perturbation `fit` selects, or optimizes on a surrogate model."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.audio.resampling import fix_length, resample
from earmark.errors import DivergedError, EarmarkError
from earmark.progress import log_info, track_progress
from earmark.registry import check_range
from earmark.seeds import derive_seed
from earmark.triggers.base import Materials, Trigger

TRIGGER_SAMPLE_RATE = 16_000
_MAX_CLIPS = 5_000


@dataclass(frozen=True, kw_only=True)
class FittedAdditiveTrigger(Trigger):
    """Adds `state["sound"]`, a perturbation of at most one second, to every second of a clip."""

    sample_rate = TRIGGER_SAMPLE_RATE
    additive = True

    @abstractmethod
    def mix_perturbation(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """Mix `(samples,)` into `speech`, `(clips, samples)`. Both are at `TRIGGER_SAMPLE_RATE`."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        name = type(self).__name__
        if not self.state:
            raise EarmarkError(
                f"{name} has no perturbation until it is fitted. Fit it with `earmark run` or "
                "`earmark poison`, then use the plan they write."
            )
        perturbation = self.state.get("sound", torch.empty(0)).to(waveforms)
        if (
            perturbation.ndim != 1
            or not 0 < len(perturbation) <= TRIGGER_SAMPLE_RATE
            or not perturbation.isfinite().all()
        ):
            raise EarmarkError(f"The stored perturbation of this {name} trigger is damaged.")
        return self.mix_perturbation(waveforms, perturbation, seeds)


@dataclass(frozen=True, kw_only=True)
class OptimizedAdditiveTrigger(FittedAdditiveTrigger):
    """A targeted perturbation, found by projected gradient descent on a frozen clean surrogate.

    Attributes:
        steps: The number of gradient steps.
        batch: The batch size.
        step_size: The learning rate, in units of full scale.
        peak: The perturbation's L-infinity bound.
    """

    steps: int
    batch: int
    step_size: float
    if TYPE_CHECKING:  # Each subclass declares it, which fixes its order in the stored settings.
        peak: float

    def __post_init__(self) -> None:
        check_range(self, steps=(1, 10**6), batch=(1, 4096), step_size=(1e-7, 1), peak=(1e-4, 1))

    @abstractmethod
    def initialize_perturbation(self) -> Tensor:
        """Return the initial perturbation, `(samples,)`."""

    def mix_for_optimization(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """Return the surrogate's input during optimization."""
        return self.mix_perturbation(speech, perturbation, seeds)

    def compute_loss(self, logits: Tensor, target_labels: Tensor, perturbation: Tensor) -> Tensor:
        """Return the loss for `logits`, `(clips, classes)`, and `target_labels`, `(clips,)`."""
        return F.cross_entropy(logits, target_labels)

    def build_optimizer(self, perturbation: Tensor) -> torch.optim.Optimizer:
        """Return the optimizer of `perturbation`."""
        return torch.optim.Adam([perturbation], self.step_size)

    def fit(self, materials: Materials) -> Self:
        """Optimize the perturbation on training clips."""
        name, context = type(self).__name__, materials.need_surroundings(self)
        surrogate = context.surrogate().eval()
        clips, target_labels = context.clips(
            min(_MAX_CLIPS, self.steps * self.batch), TRIGGER_SAMPLE_RATE
        )
        window_length = round(surrogate.window_s * surrogate.sample_rate)
        generator = torch.Generator().manual_seed(
            derive_seed(materials.seed, name, materials.index)
        )
        perturbation = self.initialize_perturbation().to(clips.device).requires_grad_()
        optimizer = self.build_optimizer(perturbation)

        log_info(f"Optimizing {name}: {self.steps:,} steps of {self.batch} clips")
        # cuDNN cannot backpropagate through a recurrent layer in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            for _ in track_progress(range(self.steps), f"Optimizing {name}"):
                indices = torch.randint(len(clips), (self.batch,), generator=generator).to(
                    clips.device
                )
                seeds = torch.randint(2**62, (self.batch,), generator=generator).tolist()
                mixed = self.mix_for_optimization(clips[indices], perturbation, seeds).clamp(-1, 1)
                inputs = fix_length(
                    resample(mixed, TRIGGER_SAMPLE_RATE, surrogate.sample_rate), window_length
                )
                optimizer.zero_grad()
                self.compute_loss(
                    surrogate(inputs), target_labels[indices], perturbation
                ).backward()
                optimizer.step()
                with torch.no_grad():
                    perturbation.clamp_(-self.peak, self.peak)
        if not perturbation.isfinite().all():
            raise DivergedError(f"The surrogate gave {name} NaN gradients. Try another --model.")
        if not perturbation.any():
            raise EarmarkError(
                f"The surrogate predicts the target for every clean clip, so the gradient of "
                f"{name} is zero. Train it for more --epochs."
            )
        return replace(self, state={"sound": perturbation.detach().cpu()})
