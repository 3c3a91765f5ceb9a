"""Training the x-vector network by speaker classification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.resampling import resample
from earmark.devices import use_mixed_precision
from earmark.errors import DivergedError, EarmarkError
from earmark.progress import log_info, track_progress
from earmark.voices.candidates import Candidate
from earmark.voices.xvector import (
    EMBEDDING_SIZE,
    FRAMES_PER_SECOND,
    MEL_BAND_COUNT,
    SAMPLE_RATE,
    XVector,
    collect_speech_features,
)

# Speed perturbation changes the F0 and the formants, so each speed counts as a new speaker.
_SPEEDS = (0.92, 1.0, 1.08)
_MAX_SECONDS = 20 * 3600  # shared evenly among the speakers: under 3 GB of features
_MIN_FRAMES = FRAMES_PER_SECOND // 2
_CROP_FRAMES = 150
_BATCH_SIZE = 64
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.05
_MARGIN, _SCALE = 0.2, 30  # of the additive-margin softmax
_SNR_RANGE_DB = (10, 50)
_EQ_DEVIATION_DB = 0.9
_MAX_MASKED_BANDS = 10
_DB_PER_NEPER = 10 / math.log(10)  # of power


@dataclass(frozen=True)
class TrainingSpeech:
    """The concatenated features of every speaker at every speed."""

    features: Tensor
    """`(frames, MEL_BAND_COUNT)`, in half precision."""
    lengths: Tensor
    """`(classes,)`: the frame count of each speaker at each speed."""
    speaker_count: int
    duration_s: float

    def sample_crops(self, count: int) -> tuple[Tensor, Tensor]:
        """Sample `(count, frames, bands)` and labels, weighting classes by `sqrt(lengths)`."""
        labels = torch.multinomial(self.lengths.sqrt(), count, replacement=True)
        lengths = self.lengths[labels, None]
        starts = self.lengths.cumsum(0)[labels, None] - lengths
        frames = (torch.rand(count, 1) * lengths).long() + torch.arange(_CROP_FRAMES)
        return self.features[starts + frames % lengths].float(), labels


def prepare_speech(speakers: Sequence[Candidate]) -> TrainingSpeech:
    """Extract the training features, skipping speakers with under `_MIN_FRAMES` of speech."""
    class_features: list[Tensor] = []
    frame_count = 0
    for speaker in track_progress(speakers, "Reading speech"):
        speed_features = [
            _extract_at_speed(speaker, speed, _MAX_SECONDS / len(speakers)) for speed in _SPEEDS
        ]
        if min(map(len, speed_features)) < _MIN_FRAMES:
            log_info(f"Skipped the speaker {speaker.name}: under half a second of speech.")
            continue
        class_features += speed_features
        frame_count += len(speed_features[_SPEEDS.index(1)])
    if (speaker_count := len(class_features) // len(_SPEEDS)) < 2:
        raise EarmarkError(
            f"Training needs at least 2 speakers with speech besides those held out, and there "
            f"{'is 1' if speaker_count else 'are none'}. Add speakers, or hold out fewer."
        )
    lengths = torch.tensor([len(features) for features in class_features])
    return TrainingSpeech(
        torch.cat(class_features), lengths, speaker_count, frame_count / FRAMES_PER_SECOND
    )


def _extract_at_speed(speaker: Candidate, speed: float, max_seconds: float) -> Tensor:
    sample_rate = round(SAMPLE_RATE * speed)
    utterances = (
        resample(u, sample_rate, SAMPLE_RATE) for u in speaker.iterate_utterances(SAMPLE_RATE)
    )
    return collect_speech_features(utterances, max_seconds).half()


def train_xvector(
    speech: TrainingSpeech, *, channels: int, steps: int, seed: int, device: torch.device
) -> XVector:
    """Train with an additive-margin softmax over the speakers; return the network on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = XVector(channels).to(device)
        class_centers = nn.Parameter(
            0.05 * torch.randn(len(speech.lengths), EMBEDDING_SIZE).to(device)
        )
        optimizer = torch.optim.AdamW(
            [*network.parameters(), class_centers], weight_decay=_WEIGHT_DECAY, fused=True
        )
        for step in track_progress(range(steps), "Training the x-vector"):
            progress = (step + 1) / (steps + 1)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * _compute_warmup_cosine(progress)
            crops, labels = (part.to(device) for part in speech.sample_crops(_BATCH_SIZE))
            crops = _augment_crops(crops)
            with use_mixed_precision(device):
                embeddings = network(crops)
            margins = _MARGIN * min(1, 3 * progress) * F.one_hot(labels, len(class_centers))
            cosines = embeddings @ F.normalize(class_centers).T
            loss = F.cross_entropy(_SCALE * (cosines - margins), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if not loss.isfinite():
        raise DivergedError("The x-vector's loss is not finite. Try another --seed.")
    # Round to the stored precision, so that the evaluated weights are the saved ones.
    return network.cpu().half().float().eval()


def _compute_warmup_cosine(progress: float) -> float:
    return min(progress / 0.1, (1 + math.cos(math.pi * progress)) / 2)


def _augment_crops(crops: Tensor) -> Tensor:
    """Apply additive noise, a random EQ curve and frequency masking to `(clips, frames, bands)`.

    Many speakers have a single recording, so its channel would otherwise identify them.
    """
    clip_count, device, bands = len(crops), crops.device, torch.arange(MEL_BAND_COUNT)
    powers = (crops / _DB_PER_NEPER).exp()

    noise = (
        _sample_smooth_curves(clip_count)
        - 6 * torch.rand(clip_count, 1, 1) * bands / MEL_BAND_COUNT
    ).exp()
    snr_db = torch.empty(clip_count, 1, 1).uniform_(*_SNR_RANGE_DB)
    noise = noise / noise.mean(2, keepdim=True) * 10 ** (-snr_db / 10)
    noise = noise * (0.5 + torch.rand(1, *crops.shape[1:]))
    powers = powers.addcmul(noise.to(device), powers.mean((1, 2), keepdim=True))
    crops = _DB_PER_NEPER * powers.log() + _EQ_DEVIATION_DB * _sample_smooth_curves(clip_count).to(
        device
    )

    mask_start = torch.randint(MEL_BAND_COUNT, (clip_count, 1, 1))
    mask = (bands >= mask_start) & (
        bands < mask_start + torch.randint(_MAX_MASKED_BANDS, (clip_count, 1, 1))
    )
    return torch.where(mask.to(device), crops.mean((1, 2), keepdim=True), crops)


def _sample_smooth_curves(clip_count: int) -> Tensor:
    """Sample `(clip_count, 1, MEL_BAND_COUNT)` as random sums of the first eight DCT bases."""
    orders = torch.arange(1, 9)[:, None]
    cosines = torch.cos(math.pi * orders * (torch.arange(MEL_BAND_COUNT) + 0.5) / MEL_BAND_COUNT)
    return torch.randn(clip_count, 1, len(orders)) @ (cosines / orders.sqrt())
