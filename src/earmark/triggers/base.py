"""The trigger interface: a frozen dataclass that maps waveforms to waveforms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from earmark.audio.batching import CPU, apply_batched_effect, resample_clips
from earmark.audio.decoding import Audio, Samples
from earmark.audio.resampling import fix_length, resample
from earmark.cache import is_builtin_class
from earmark.devices import get_batch_size, map_parallel
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.options import HostSelectionRule


class AttackContext(Protocol):
    """The training data and surrogate model that a trigger can be optimized on."""

    @property
    def target(self) -> int | None:
        """The target's label index; None in an all-to-all plan."""

    def clips(self, count: int, sample_rate: int) -> tuple[Tensor, Tensor]:
        """Sample up to `count` training clips `(clips, samples)` and their target labels."""

    def surrogate(self, epochs: int | None = None) -> Classifier:
        """Return a frozen classifier trained on the clean corpus, distinct from the control."""


@dataclass(frozen=True)
class Materials:
    """The inputs of `Trigger.fit`.

    Attributes:
        seed: The run's seed.
        device: The device to compute on.
        index: This trigger's index in `peers`.
        count: The number of backdoors in the run whose trigger has this class.
        peers: The unfitted triggers of those backdoors, this one included.
        voices: The directory of candidate speakers; None for the bundled ones.
        sounds: The directory of candidate trigger sounds.
        surroundings: The training data, target and surrogate; None if the command has no corpus.
    """

    seed: int = 0
    device: torch.device = CPU
    index: int = 0
    count: int = 1
    peers: tuple["Trigger", ...] = ()
    voices: Path | None = None
    sounds: Path | None = None
    surroundings: AttackContext | None = None

    def need_surroundings(self, trigger: "Trigger") -> AttackContext:
        """Return `surroundings`, or raise `EarmarkError` naming `trigger` if it is None."""
        if self.surroundings is None:
            raise EarmarkError(
                f"{type(trigger).__name__} is fitted to a corpus and a target. Fit it with "
                "`earmark run` or `earmark poison`, then pass the plan they write as --trigger."
            )
        return self.surroundings


@dataclass(frozen=True, kw_only=True)
class Trigger(ABC):
    """A waveform transform that a backdoored model learns to map to the target label.

    A subclass is a frozen, keyword-only dataclass whose fields are its settings (numbers, strings,
    booleans or None), and implements `apply`.

    Attributes:
        sample_rate: The sample rate that `apply` requires, or None for any. Other audio is
            resampled to it, and content above its Nyquist frequency passes unchanged.
        min_sample_rate: The lowest sample rate that can represent the trigger.
        additive: Whether it adds a signal, whose level relative to the speech is then reported.
        hosts: The default rule for selecting the clips to poison.
        state: The tensors that `fit` computed. A plan stores them with the settings.
    """

    sample_rate: ClassVar[int | None] = None
    min_sample_rate: ClassVar[int] = 0
    additive: ClassVar[bool] = False
    hosts: ClassVar[HostSelectionRule] = "uniform"
    # Whether batches run in parallel. Ignored for user subclasses, which may seed a global RNG.
    _threaded: ClassVar[bool] = False

    state: Mapping[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    @abstractmethod
    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        """Transform float32 `(clips, samples)` of any length, on any device, not in place.

        Each output depends only on its clip and its entry in `seeds`. It may exceed [-1, 1].
        """

    def fit(self, materials: Materials) -> Self:
        """Return a trigger that is ready to apply, with `state` populated if it needs any."""
        return self

    def for_testing(self) -> "Trigger":
        """Return the variant that is applied to test clips."""
        return self

    def controls(self) -> Mapping[str, "Trigger"]:
        """Return similar transforms, by name, that should not activate the backdoor."""
        return {}

    def carrier(self) -> "Trigger | None":
        """Return the base transform that an additive trigger applies before adding its signal."""
        return None

    def __call__[Waveforms: (Tensor, Samples)](
        self, waveforms: Waveforms, sample_rate: int, seeds: Sequence[int] | None = None
    ) -> Waveforms:
        """Apply the trigger and clamp the result to [-1, 1].

        Args:
            waveforms: Floats in [-1, 1] as `(clips, samples)` or `(samples,)`; torch or NumPy.
            sample_rate: The sample rate of `waveforms`, in Hz.
            seeds: One per clip; all zero by default.

        Returns:
            Float32 of the same shape and type.
        """
        if isinstance(waveforms, np.ndarray):
            return self(torch.from_numpy(waveforms.copy()), sample_rate, seeds).numpy()
        if waveforms.ndim not in (1, 2) or not waveforms.is_floating_point():
            raise EarmarkError(
                "A trigger takes floats in [-1, 1] as (clips, samples), not "
                f"{waveforms.dtype} of shape {tuple(waveforms.shape)}."
            )
        if sample_rate < self.min_sample_rate:
            raise EarmarkError(
                f"{type(self).__name__} needs audio at {self.min_sample_rate} Hz or more, not "
                f"{sample_rate} Hz. Resample it first."
            )
        batch = torch.atleast_2d(waveforms).float()
        seeds = [0] * len(batch) if seeds is None else [int(seed) for seed in seeds]
        if len(seeds) != len(batch):
            raise EarmarkError(f"{len(batch)} clips need {len(batch)} seeds, not {len(seeds)}.")
        if not batch.numel():
            return waveforms.float()
        triggered = torch.empty_like(batch)

        def transform_chunk(chunk: slice) -> Tensor:
            if not batch[chunk].sum().isfinite():
                raise EarmarkError("The waveforms contain NaN or infinite samples.")
            return self._apply_at_working_rate(batch[chunk], sample_rate, seeds[chunk]).clamp(-1, 1)

        chunk_size = max(1, get_batch_size(batch.device) * 16_000 // batch.shape[1])
        chunks = [slice(start, start + chunk_size) for start in range(0, len(batch), chunk_size)]
        is_threaded = len(chunks) > 1 and self._threaded and is_builtin_class(type(self))
        for index, output in enumerate(
            map_parallel(transform_chunk, chunks, batch.device)
            if is_threaded
            else map(transform_chunk, chunks)
        ):
            triggered[chunks[index]] = output
        return triggered.reshape(waveforms.shape)

    def _apply_at_working_rate(
        self, batch: Tensor, sample_rate: int, seeds: Sequence[int]
    ) -> Tensor:
        if (working_rate := self.sample_rate or sample_rate) == sample_rate:
            return self.apply(batch, sample_rate, seeds)
        resampled = resample(batch, sample_rate, working_rate)
        residual = self.apply(resampled, working_rate, seeds) - resampled
        return batch + fix_length(resample(residual, working_rate, sample_rate), batch.shape[1])

    @torch.no_grad()
    def apply_to_audio(
        self, audio_clips: Sequence[Audio], seeds: Sequence[int], device: torch.device = CPU
    ) -> list[Audio]:
        """Apply the trigger to clips of any length, upsampling those below `min_sample_rate`."""
        if any(audio.sample_rate < self.min_sample_rate for audio in audio_clips):
            audio_clips = resample_clips(audio_clips, self.min_sample_rate)
        return apply_batched_effect(
            audio_clips,
            lambda batch, sample_rate, indices: self(
                batch, sample_rate, [seeds[i] for i in indices]
            ),
            device,
        )
