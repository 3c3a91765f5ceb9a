"""The converter's training session: timed rounds, each followed by validation and a checkpoint."""

import math
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from earmark.audio.decoding import Audio
from earmark.devices import describe_hardware
from earmark.errors import DivergedError, EarmarkError
from earmark.models.whisper import WhisperEncoder
from earmark.progress import track_progress
from earmark.voices import xvector
from earmark.voices.stargan.converter import StarGANConverter, compute_profile
from earmark.voices.stargan.crops import CropSampler
from earmark.voices.stargan.data import TrainingData
from earmark.voices.stargan.features import SAMPLE_RATE
from earmark.voices.stargan.storage import (
    STATE_FILENAME,
    ConverterCard,
    ConverterValidation,
    LossPoint,
    StoredConverter,
    build_conversion_model,
    load_card,
    read_tensors,
    write_tensors,
)
from earmark.voices.stargan.training import LOSS_NAMES, StarGANTrainer

_MAX_STEPS_PER_POINT = 100  # The maximum number of steps that a point of the curve averages.
_CURVE_POINT_COUNT = 200  # The target length; the curve is subsampled when it exceeds twice this.
_REFERENCE_SECONDS = 30
_MAX_VALIDATED_VOICES = 8
_RESUME_INVARIANTS = {
    "voices": "other voices",
    "speech_sha256": "other speech",
    "channels": "other --channels",
    "seed": "another --seed",
}


class ConversionSample(NamedTuple):
    """An utterance, its own-voice resynthesis, and its conversions by target voice."""

    source: Audio
    own_voice: Audio
    converted: dict[str, Audio]


class TrainingSession:
    """A trainer, and the card that records its progress.

    Args:
        card: The settings, with `steps` at 0.
        data: The training speech.
        whisper: The frozen encoder of the content loss.
        device: The device to train on.
    """

    def __init__(
        self, card: ConverterCard, data: TrainingData, whisper: WhisperEncoder, device: torch.device
    ) -> None:
        self.card, self._data = card, data
        crops = CropSampler.from_features(data.voices, data.pools, device)
        self._trainer = StarGANTrainer(crops, whisper, width=card.channels, seed=card.seed)

    def resume(self, directory: Path, steps: int | None) -> None:
        """Load the checkpoint in `directory`, to train until `steps` or else its planned steps."""
        stored_card = load_card(directory)
        for key, difference in _RESUME_INVARIANTS.items():
            if getattr(stored_card, key) != getattr(self.card, key):
                raise EarmarkError(
                    f"{directory} was trained with {difference}. Resume it with the original "
                    "command, or train into a new directory."
                )
        self._trainer.load_state(
            read_tensors(directory / STATE_FILENAME, self._trainer.get_state())
        )
        self.card = stored_card.replace(
            planned_steps=max(stored_card.steps, steps or stored_card.planned_steps),
            credit=self.card.credit or stored_card.credit,
        )

    def train_for(self, seconds: float) -> None:
        """Run at least one step, and stop after `seconds` or at `card.planned_steps`.

        Raises:
            DivergedError: A loss is no longer finite.
        """
        card, start = self.card, time.monotonic()
        period = min(_MAX_STEPS_PER_POINT, math.ceil(card.planned_steps / _CURVE_POINT_COUNT))
        step, points, recent_losses = card.steps, list[LossPoint](), []
        for step_index in track_progress(
            range(card.steps, card.planned_steps), "Training the converter"
        ):
            recent_losses.append(self._trainer.run_step(step_index))
            step = step_index + 1
            is_last = step == card.planned_steps or time.monotonic() - start >= seconds
            if is_last or step % period == 0:
                point = _average_losses(step, recent_losses)
                # A mean over few steps is noisy, so it is kept only as the round's sole point.
                if 2 * len(recent_losses) >= period or (is_last and not points):
                    points.append(point)
                recent_losses = []
            if is_last:
                break
        self.card = card.replace(
            steps=step,
            curve=[*card.curve[:: 1 + (len(card.curve) > 2 * _CURVE_POINT_COUNT)], *points],
            training_seconds=round(card.training_seconds + time.monotonic() - start, 1),
            hardware=describe_hardware(self._trainer.device),
        )

    def save(self, directory: Path) -> list[ConversionSample]:
        """Validate the EMA model, then write it, the card and the training state to `directory`."""
        ema_model, crops = self._trainer.average, self._trainer.crops
        weights = {name: value.half().cpu() for name, value in ema_model.state_dict().items()}
        profiles = {
            name: compute_profile(ema_model, index, crops.extract_voice_crops(index))
            for index, name in enumerate(self.card.voices)
        }
        converter = StarGANConverter(build_conversion_model(weights, "The training"), emphasis_db=0)
        samples = [
            ConversionSample(
                _to_audio(test_input),
                _to_audio(converter.resynthesise(test_input, SAMPLE_RATE, [0])),
                {
                    name: _to_audio(converter.convert(test_input, SAMPLE_RATE, profiles[name], [0]))
                    for name in self.card.voices[:_MAX_VALIDATED_VOICES]
                },
            )
            for test_input in (utterance[None] for utterance in self._data.test_inputs)
        ]
        earlier_checks = [check for check in self.card.checks if check.step < self.card.steps]
        self.card = self.card.replace(checks=[*earlier_checks, *self._validate_samples(samples)])
        write_tensors(directory / STATE_FILENAME, self._trainer.get_state())
        StoredConverter(self.card, weights, profiles).save(directory)
        return samples

    def _validate_samples(self, samples: list[ConversionSample]) -> list[ConverterValidation]:
        """Score `samples` by x-vector similarity; empty if they or a reference are all silence."""
        references = [
            xvector.collect_speech_features(
                voice.iterate_utterances(xvector.SAMPLE_RATE), _REFERENCE_SECONDS
            )
            for voice in self._data.references[:_MAX_VALIDATED_VOICES]
        ]
        conversions = [
            (index, features)
            for sample in samples
            for index, audio in enumerate(sample.converted.values())
            if len(
                features := xvector.extract_speech_features(
                    torch.tensor(audio.samples), SAMPLE_RATE
                )
            )
        ]
        if not (conversions and all(map(len, references))):
            return []
        embedder, target_indices = (
            xvector.load_embedder(),
            torch.tensor([index for index, _ in conversions]),
        )
        cosines = torch.stack([embedder.compute_embedding(features) for _, features in conversions])
        cosines = (
            cosines @ torch.stack([embedder.compute_embedding(voice) for voice in references]).T
        )
        return [
            ConverterValidation(
                step=self.card.steps,
                intended_voice=round(
                    float((cosines.argmax(1) == target_indices).float().mean()), 4
                ),
                similarity=round(float(cosines.gather(1, target_indices[:, None]).mean()), 4),
            )
        ]


def _average_losses(step: int, recent_losses: list[Tensor]) -> LossPoint:
    means = torch.stack(recent_losses).mean(0)
    if not means.isfinite().all():
        raise DivergedError(
            f"The converter's training diverged by step {step:,}. The last checkpoint is kept. "
            "Train again with another --seed."
        )
    rounded = (float(f"{mean:.4g}") for mean in means.tolist())
    return LossPoint(step=step, losses=dict(zip(LOSS_NAMES, rounded, strict=True)))


def _to_audio(waveforms: Tensor) -> Audio:
    return Audio(waveforms[0].clamp(-1, 1).numpy(), SAMPLE_RATE)
