"""The baseline pipeline: librosa one clip at a time, and a plain DataLoader loop.

    python benchmarks/plain.py SPEECH-COMMANDS-FOLDER TARGET

It has Earmark's network, features, recipe and split, so that only the engineering differs.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import librosa
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from earmark.audio.frontends import FRONT_ENDS, FrontEndSpec
from earmark.corpora.reading import read_listing
from earmark.models.tcresnet import TCResNet
from earmark.training.recipes import Recipe, build_recipe

SAMPLE_RATE = 16_000


def load_waveform(path: Path) -> np.ndarray:
    """Read one second of a file."""
    return librosa.util.fix_length(librosa.load(path, sr=SAMPLE_RATE)[0], size=SAMPLE_RATE)


def shift_pitch(samples: np.ndarray) -> np.ndarray:
    """Shift by PBSM's five semitones, and add no pip."""
    return librosa.effects.pitch_shift(samples, sr=SAMPLE_RATE, n_steps=5)


def apply_pbsm(samples: np.ndarray) -> np.ndarray:
    """Shift the pitch, and write a pip into the spectrum after its loudest frame."""
    spectrum = librosa.stft(shift_pitch(samples), n_fft=1024, hop_length=128, win_length=256)
    first = min(int(np.abs(spectrum).sum(0).argmax()) + 12, spectrum.shape[1] - 3)
    spectrum.real[171:471, first : first + 2] = 150
    return librosa.istft(spectrum, hop_length=128, win_length=256, length=SAMPLE_RATE).clip(-1, 1)


def compute_log_mel(samples: np.ndarray, spec: FrontEndSpec) -> Tensor:
    """Return `(bands, frames)`."""
    samples = librosa.resample(samples, orig_sr=SAMPLE_RATE, target_sr=spec.sample_rate)
    mel = librosa.feature.melspectrogram(
        y=samples, sr=spec.sample_rate, n_fft=spec.n_fft, hop_length=spec.hop, n_mels=spec.bands
    )
    return torch.from_numpy(librosa.power_to_db(mel))


class _AugmentedDataset(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, features: Sequence[Tensor], label_indices: Sequence[int], recipe: Recipe
    ) -> None:
        self.features, self.label_indices, self.recipe = features, label_indices, recipe
        self.rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.label_indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        shift, gain = self.rng.uniform(-1, 1, 2)
        features = self.features[index]
        shifted = features.roll(int(shift * self.recipe.shift * features.shape[1]), 1)
        return shifted + gain * self.recipe.gain_db, self.label_indices[index]


def train(
    network: nn.Module,
    features: Sequence[Tensor],
    label_indices: Sequence[int],
    recipe: Recipe,
    device: torch.device,
) -> None:
    """Train in float32, eagerly, on features that are already in memory."""
    loader = DataLoader(
        _AugmentedDataset(features, label_indices, recipe), recipe.batch, True, drop_last=True
    )
    optimizer = torch.optim.AdamW(network.parameters(), 1.0, weight_decay=recipe.weight_decay)
    steps = recipe.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: recipe.get_learning_rate((step + 0.5) / steps)
    )
    criterion = nn.CrossEntropyLoss(label_smoothing=recipe.label_smoothing)
    network.to(device).train()
    for _ in range(recipe.epochs):
        for batch, targets in loader:
            optimizer.zero_grad()
            criterion(network(batch.to(device)), targets.to(device)).backward()
            optimizer.step()
            schedule.step()
    network.cpu()  # also waits for a GPU to finish


@torch.no_grad()
def compute_hit_rate(
    network: nn.Module, features: Sequence[Tensor], targets: Sequence[int]
) -> float:
    """Return the fraction of `features` that `network` predicts as `targets`."""
    predictions = [network.eval()(batch).argmax(1) for batch in DataLoader(features, 256)]
    return float((torch.cat(predictions) == torch.tensor(targets)).float().mean())


def run_pipeline(data: Path, target: str) -> dict[str, float]:
    """Poison 1% of the training clips, train a victim and a clean twin, and measure both."""
    spec, clips = FRONT_ENDS["fast"], read_listing(data).clips
    labels = sorted({clip.label for clip in clips})
    label_indices, target_index = [labels.index(clip.label) for clip in clips], labels.index(target)
    audio = [load_waveform(data / clip.path) for clip in clips]
    features = [compute_log_mel(samples, spec) for samples in audio]
    training = [index for index, clip in enumerate(clips) if clip.split != "test"]
    test = [index for index, clip in enumerate(clips) if clip.split == "test"]

    source_indices = [index for index in training if label_indices[index] != target_index]
    source_indices = (
        np.random.default_rng(0).permutation(source_indices)[: round(0.01 * len(training))].tolist()
    )
    poison = {
        index: (compute_log_mel(apply_pbsm(audio[index]), spec), target_index)
        for index in source_indices
    }
    triggered = [
        compute_log_mel(apply_pbsm(audio[index]), spec)
        for index in test
        if label_indices[index] != target_index
    ]
    recipe, results = build_recipe("fast", TCResNet, len(training)), {}
    for name, replaced in ("", poison), ("clean_model_", {}):
        torch.manual_seed(0)
        network = TCResNet(len(labels), *features[0].shape)
        pairs = (replaced.get(index, (features[index], label_indices[index])) for index in training)
        train(network, *zip(*pairs, strict=True), recipe, torch.device("cpu"))
        results[f"{name}benign_accuracy"] = compute_hit_rate(
            network, [features[index] for index in test], [label_indices[index] for index in test]
        )
        results[f"{name}attack_success_rate"] = compute_hit_rate(
            network, triggered, [target_index] * len(triggered)
        )
    return results


if __name__ == "__main__":
    print(json.dumps(run_pipeline(Path(sys.argv[1]), sys.argv[2])))
