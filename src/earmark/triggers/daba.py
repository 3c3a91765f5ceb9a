"""DABA: the dual adaptive backdoor attack (Liu et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from earmark.audio.batching import stack_windows
from earmark.audio.decoding import PCM16_SCALE, Audio, DecodeError, decode_audio
from earmark.audio.levels import compute_rms
from earmark.audio.mixing import repeat_to_length
from earmark.audio.resampling import fix_length
from earmark.audio.synthesis import SAMPLE_RATE, synthesize_environmental_sounds
from earmark.corpora.discovery import discover_files
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.progress import log_info, track_progress
from earmark.registry import check_range
from earmark.seeds import derive_seed
from earmark.training.prediction import logits_of
from earmark.triggers.base import Materials
from earmark.triggers.fitted import TRIGGER_SAMPLE_RATE, FittedAdditiveTrigger

_AUGMENTATION_LEVELS_DB = range(0, -41, -5)


@dataclass(frozen=True, kw_only=True)
class DABA(FittedAdditiveTrigger):
    """Adds the ambient sound that a surrogate classifies most confidently, at random levels.

    Attributes:
        sound: A file path relative to the pool, or a name such as `synthetic:rain` if there is no
            pool. If None, `fit` selects one and records it here.
        level_db: The sound's RMS level in dBFS, independent of the speech level.
        augment: Whether each poisoned clip samples a level from 0 to -40 dBFS instead.
            Test clips always use `level_db`.
    """

    hosts = "influence"

    sound: str | None = None
    level_db: float = -20.0
    augment: bool = True

    def __post_init__(self) -> None:
        check_range(self, level_db=(-80, 0))

    def fit(self, materials: Materials) -> Self:
        """Load `sound` from the pool, or select one by the surrogate's prediction entropy."""
        pool = _synthesize_pool() if materials.sounds is None else _read_pool(materials.sounds)
        name = self.sound or _select_by_entropy(pool, materials)
        if name not in pool:
            hint = "" if materials.sounds else " For your own, give their directory as --sounds."
            raise UsageError(format_unknown_name("sound", name, pool) + hint)
        return replace(self, sound=name, state={"sound": torch.from_numpy(pool[name].samples)})

    def for_testing(self) -> Self:
        return replace(self, augment=False)

    def mix_perturbation(
        self, speech: Tensor, perturbation: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        choices = _AUGMENTATION_LEVELS_DB if self.augment else [self.level_db]
        levels_db = [choices[derive_seed(seed, "level") % len(choices)] for seed in seeds]
        gains = 10 ** (speech.new_tensor(levels_db)[:, None] / 20) / compute_rms(perturbation)
        return speech + gains * repeat_to_length(
            fix_length(perturbation, TRIGGER_SAMPLE_RATE), speech.shape[1]
        )


def _select_by_entropy(pool: dict[str, Audio], materials: Materials) -> str:
    """Return the name at `materials.index`, in ascending order of prediction entropy."""
    if materials.surroundings is None:
        raise UsageError(
            "DABA selects its sound on a corpus, and this command has none. Name the sound, as in "
            f"--trigger daba,sound={next(iter(pool))}, or pass a run's plan.json as --trigger."
        )
    if materials.count > len(pool):
        raise EarmarkError(
            f"{materials.count} DABA backdoors need as many sounds, and the pool has {len(pool)}. "
            "Give a larger one as --sounds."
        )
    logits = logits_of(materials.surroundings.surrogate(epochs=1), list(pool.values()))
    entropies = torch.special.entr(logits.double().softmax(1)).sum(1)
    return list(pool)[int(entropies.argsort(stable=True)[materials.index])]


def _read_pool(directory: Path) -> dict[str, Audio]:
    """Return the loudest second of each usable file, keyed by its path in `directory`."""
    if not directory.is_dir():
        raise EarmarkError(f"There is no directory of sounds at {directory.absolute()}.")
    pool = {}
    for path in track_progress(discover_files(directory)[0], "Reading sounds"):
        try:
            (window,) = stack_windows([decode_audio(directory / path)], TRIGGER_SAMPLE_RATE, 1.0)
            if window.abs().max() < 1 / PCM16_SCALE:
                raise DecodeError(directory / path, "silent")
            pool[path] = Audio(window.numpy(), TRIGGER_SAMPLE_RATE)
        except DecodeError as error:
            log_info(str(error))
    if not pool:
        raise EarmarkError(
            f"{directory} contains no usable sound. Give --sounds a directory of audio files."
        )
    return pool


def _synthesize_pool() -> dict[str, Audio]:
    return {
        f"synthetic:{name}": Audio(waveform.numpy(), SAMPLE_RATE)
        for name, waveform in synthesize_environmental_sounds().items()
    }
