"""The training loop."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.devices import use_mixed_precision
from earmark.models import Classifier
from earmark.progress import log_info, track_progress
from earmark.seeds import derive_seed, to_torch_seed
from earmark.training.checkpoints import Checkpoint
from earmark.training.convergence import Epoch, check_divergence, make_divergence_error
from earmark.training.features import StoredFeatures
from earmark.training.graphs import StateGroups, StreamContext, capture_step
from earmark.training.optimizers import FusedOptimizer
from earmark.training.recipes import Recipe


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's generators for a block, and restore their states afterwards."""
    device_type = (torch.accelerator.current_accelerator() or torch.device("cuda")).type
    device_count = torch.get_device_module(device_type).device_count()
    with torch.random.fork_rng(range(device_count), device_type=device_type):
        torch.manual_seed(to_torch_seed(seed))
        yield


def fit_classifier(
    classifier: Classifier,
    features: Tensor | StoredFeatures,
    label_indices: Tensor,
    recipe: Recipe,
    *,
    seed: int = 0,
    capturable: bool = False,
    description: str = "Training",
    on_epoch_end: Callable[[int], object] | None = None,
) -> list[Epoch]:
    """Train a classifier's network in place, and leave it in evaluation mode.

    Args:
        classifier: Already on the training device.
        features: `(clips, channels, frames)`, from `extract_features`. If they are on another
            device, they are copied one batch at a time.
        label_indices: Each clip's target class, `(clips,)`.
        recipe: The hyperparameters.
        seed: Seeds the shuffling, the augmentation and dropout.
        capturable: Whether the step may be captured in a CUDA graph.
        description: The progress bar's text.
        on_epoch_end: Called with the number of completed epochs, in evaluation mode.

    Raises:
        DivergedError: The loss exploded, or fell and then returned to chance.
    """
    loop = TrainingLoop(
        classifier, features, label_indices, recipe, seed=seed, capturable=capturable
    )
    with fork_seeded_rng(seed):
        for ends_epoch in track_progress(loop.run_steps(), description, loop.step_count):
            if ends_epoch and on_epoch_end:
                on_epoch_end(len(loop.history))
    return loop.history


class TrainingLoop:
    """Minibatch training with cross-entropy, run step by step so that several loops can interleave.

    It takes the arguments of `fit_classifier`, and resumes from `checkpoint` if one was saved.

    Attributes:
        step_count: The total number of optimizer steps.
        completed_steps: The number of steps taken, including those before a resumption.
        history: The metrics of each completed epoch.
        elapsed_s: The training time so far.
    """

    def __init__(
        self,
        classifier: Classifier,
        features: Tensor | StoredFeatures,
        label_indices: Tensor,
        recipe: Recipe,
        *,
        seed: int = 0,
        capturable: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        device, network = classifier.device, classifier.network
        if capturable and any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
            network.to(memory_format=torch.channels_last)
        self.classifier, self.checkpoint = classifier, checkpoint
        self._features, self._label_indices, self._recipe = features, label_indices.cpu(), recipe
        self._seed, self._capturable = to_torch_seed(seed), capturable

        # A CUDA graph needs static inputs, so every batch is full and is copied into these.
        clip_count, channels, frames = features.shape
        batch_size = min(recipe.batch, clip_count)
        dtype = features.dtype if isinstance(features, Tensor) else torch.float16
        self._batch = torch.empty(batch_size, frames, channels, dtype=dtype, device=device)
        self._targets = torch.empty(batch_size, dtype=torch.long, device=device)
        self._augmentation_noise = torch.empty(2, batch_size, 1, device=device)
        self._totals = torch.zeros(2, device=device)
        self._optimizer = FusedOptimizer(network, recipe, device)

        self.step_count = recipe.epochs * (clip_count // batch_size)
        self.completed_steps, self.elapsed_s = 0, 0.0
        self.history: list[Epoch] = []
        if checkpoint and (progress := checkpoint.restore(self._get_state())):
            self.completed_steps, self.elapsed_s, history = progress
            self.history = [Epoch(**epoch) for epoch in history]
            log_info(f"Resuming from a checkpoint at {self.completed_steps / self.step_count:.0%}")

    def run_steps(self) -> Generator[bool, None, None]:
        """Run the remaining steps, and yield after each whether it ended an epoch.

        Each step reseeds torch's default generator, so call this under `fork_seeded_rng`.
        """
        device, steps_per_epoch = self.classifier.device, self.step_count // self._recipe.epochs
        step = (
            capture_step(self._run_step, self._group_state(), device)
            if self._capturable
            else self._run_step
        )
        start_time = time.perf_counter() - self.elapsed_s
        dropout_seed = derive_seed("dropout", self._seed)
        stream, batches = StreamContext(device), self._iterate_batches()
        self.classifier.network.train()
        while self.completed_steps < self.step_count:
            with stream.activate(dropout_seed + self.completed_steps), torch.enable_grad():
                for static_input, values in zip(self._inputs, next(batches), strict=True):
                    static_input.copy_(values, non_blocking=True)
                self._optimizer.learning_rate.fill_(
                    self._recipe.get_learning_rate((self.completed_steps + 0.5) / self.step_count)
                )
                step()
                self.completed_steps += 1
                if ends_epoch := self.completed_steps % steps_per_epoch == 0:
                    self._end_epoch(steps_per_epoch)
                self.elapsed_s = time.perf_counter() - start_time
                if (
                    self.checkpoint
                    and self.checkpoint.is_due
                    and self.completed_steps < self.step_count
                ):
                    history = [epoch.model_dump() for epoch in self.history]
                    self.checkpoint.save(
                        self._get_state(), [self.completed_steps, self.elapsed_s, history]
                    )
            yield ends_epoch
            if ends_epoch and self.completed_steps < self.step_count:
                stream.wait_for_current_stream()
                self.classifier.network.train()
        check_divergence(self.classifier.network, self.history, len(self.classifier.labels))

    @property
    def _inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._batch, self._targets, self._augmentation_noise

    def _iterate_batches(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The data loader: yield `_inputs` for each remaining step, determined by the seed."""
        features, device, batch_size = self._features, self.classifier.device, len(self._batch)
        shuffle_rng, noise_rng = (torch.Generator().manual_seed(self._seed) for _ in range(2))
        steps_per_epoch, first_step = len(features) // batch_size, self.completed_steps
        for epoch in range(self._recipe.epochs):
            order = torch.randperm(len(features), generator=shuffle_rng)
            order = order[: steps_per_epoch * batch_size].view(steps_per_epoch, batch_size)
            uniform = torch.rand(steps_per_epoch, 2, batch_size, 1, generator=noise_rng)
            noise = (2 * uniform - 1).to(device)
            targets = self._label_indices[order].to(device)
            order = order.to(features.device) if isinstance(features, Tensor) else order
            for index in range(max(first_step - epoch * steps_per_epoch, 0), steps_per_epoch):
                if isinstance(features, Tensor):
                    yield features.mT.index_select(0, order[index]), targets[index], noise[index]
                else:
                    yield features.read_batch(order[index]), targets[index], noise[index]

    def _run_step(self) -> None:
        recipe, targets = self._recipe, self._targets
        is_waveform = self.classifier.front_end.kind == "waveform"
        batch = augment_batch(self._batch, self._augmentation_noise, recipe, is_waveform)
        with use_mixed_precision(batch.device, enabled=recipe.half_precision):
            logits = self.classifier.network(batch)
        loss = F.cross_entropy(logits.float(), targets, label_smoothing=recipe.label_smoothing)
        loss.backward()
        if recipe.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.classifier.network.parameters(), recipe.max_gradient_norm)
        self._optimizer.step()
        self._totals.add_(
            torch.stack([loss.detach(), (logits.argmax(1) == targets).float().mean()])
        )

    def _end_epoch(self, steps_per_epoch: int) -> None:
        means = self._totals / steps_per_epoch
        self._totals.zero_()
        loss, accuracy = means.tolist()  # also synchronizes with this loop's CUDA stream
        if not math.isfinite(loss):
            raise make_divergence_error(f"the loss was {loss} in epoch {len(self.history) + 1}")
        self.history.append(Epoch(loss=loss, accuracy=accuracy))
        self.classifier.eval()

    def _group_state(self) -> StateGroups:
        network = self.classifier.network
        return {
            "weights": [*network.parameters()],
            "buffers": [*network.buffers()],
            "loss": [self._totals],
            **{f"optimizer {name}": tensors for name, tensors in self._optimizer.state.items()},
        }

    def _get_state(self) -> dict[str, Tensor]:
        state = {"totals": self._totals, **self.classifier.network.state_dict(prefix="network.")}
        for name, tensors in self._optimizer.state.items():
            state |= {f"{name}.{index}": tensor for index, tensor in enumerate(tensors)}
        return state


def augment_batch(batch: Tensor, noise: Tensor, recipe: Recipe, is_waveform: bool) -> Tensor:
    """Apply a random time shift and a random gain to each clip.

    Args:
        batch: `(clips, frames, channels)`.
        noise: Each clip's shift and gain, from -1 to 1, `(2, clips, 1)`.
        recipe: Its `shift` and `gain_db` scale `noise`.
        is_waveform: Whether `batch` holds samples. Otherwise it holds decibels.

    Returns:
        Float32 `(clips, channels, frames)`.
    """
    clip_count, frames, channels = batch.shape
    shifts, gains = noise
    if recipe.shift:
        frame_indices = (
            torch.arange(frames, device=batch.device) + (shifts * recipe.shift * frames).long()
        )
        starts = torch.arange(0, clip_count * frames, frames, device=batch.device)[:, None]
        indices = (starts + frame_indices.clamp_(0, frames - 1)).flatten()
        batch = batch.view(-1, channels).index_select(0, indices).view_as(batch)
    batch = batch.to(torch.float32, copy=True)
    if recipe.gain_db:
        gains_db = gains[..., None] * recipe.gain_db
        batch = batch.mul_(torch.pow(10, gains_db / 20)) if is_waveform else batch.add_(gains_db)
    return batch.mT
