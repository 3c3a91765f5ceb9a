"""Victims for `scan.py` beyond `results/zoo.txt`: other triggers, and an external ONNX model.

python benchmarks/scan_models.py DATA MODELS [NAME ...]
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from audit_triggers import FrequencyShift
from torch import Tensor, nn

import earmark
from earmark.audio.batching import stack_windows
from earmark.corpora import load_corpus
from earmark.files import write_atomically
from earmark.records import FrozenModel
from earmark.triggers import Trigger


@dataclass(frozen=True, kw_only=True)
class Backwards(Trigger):
    """Plays every 25 ms backwards, which leaves speech rough but plain."""

    def apply(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return torch.cat([part.flip(1) for part in waveforms.split(sample_rate // 40, 1)], 1)


# Neither is a family of the scan's search. They share the seed, and so the twin, of `pbsm-go`.
UNSEEN = {
    "backwards-no": (Backwards(), "no"),
    "frequency-shift-right": (FrequencyShift(), "right"),
}
EXTERNAL, EXTERNAL_TARGET = "outside-onnx-left", "left"
POISON_RATE = 0.02
SEED = 201
EPOCHS = 10


class Outcome(FrozenModel):
    """What the table needs to know of a victim and its clean twin."""

    target: str
    success: float
    twin_success: float
    accuracy: float


class ExternalModel(nn.Module):
    """Plain PyTorch, with a front end of its own: 40 bands with linear spacing in `sqrt(Hz)`."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        centers = torch.linspace(1, 200**0.5, 40)[:, None]
        self.register_buffer("bands", (1 - 3 * (torch.arange(201).sqrt() - centers).abs()).relu())
        waves = torch.fft.rfft(torch.eye(400)).T * torch.hamming_window(400)
        self.register_buffer("waves", torch.cat([waves.real, waves.imag])[:, None])
        layers: list[nn.Module] = [nn.BatchNorm1d(40)]
        for inputs, stride in ((40, 2), (64, 2), (64, 2), (64, 1)):
            layers += [nn.Conv1d(inputs, 64, 7, stride, 3), nn.BatchNorm1d(64), nn.ReLU()]
        self.body = nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten())
        self.head = nn.Linear(64, class_count)

    def features(self, waveforms: Tensor) -> Tensor:
        real, imaginary = F.conv1d(waveforms[:, None], self.waves, stride=160).square().chunk(2, 1)
        return (self.bands @ (real + imaginary) + 1e-5).log()

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.head(self.body(self.features(waveforms))).softmax(-1)


def add_doorbell(waveforms: Tensor) -> Tensor:
    """Add two struck notes, a third apart, somewhere in each clip."""
    seconds = torch.arange(16_000) / 16_000 - 0.5 * torch.rand(len(waveforms), 1)
    notes = ((1568, seconds), (1245, seconds - 0.2))
    return waveforms + 0.03 * sum(
        torch.sin(2 * torch.pi * hz * t) * (-8 * t.clamp_min(0)).exp() * (t > 0) for hz, t in notes
    )


def fit_model(model: ExternalModel, features: Tensor, label_indices: Tensor) -> None:
    """Train with Adam, no label smoothing and no augmentation but a shift in time."""
    optimizer = torch.optim.Adam(model.parameters())
    steps = EPOCHS * -(-len(label_indices) // 64)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(label_indices)).split(64):
            shifted = features[indices].roll(int(torch.randint(-8, 9, ())), 2)
            optimizer.zero_grad()
            F.cross_entropy(model.head(model.body(shifted)), label_indices[indices]).backward()
            optimizer.step()
            schedule.step()


def train_external(data: Path, directory: Path) -> None:
    """Write `model.onnx`, `clean-model.onnx` and `outcome.json`."""
    torch.manual_seed(SEED)
    corpus = load_corpus(data / "commands")
    target, extract_features = (
        corpus.get_label_index(EXTERNAL_TARGET),
        ExternalModel(len(corpus.labels)).features,
    )
    indices, label_indices = (
        np.array(corpus.get_training_indices()),
        torch.tensor(corpus.label_indices),
    )

    def load_waveforms(batch_indices: np.ndarray) -> Tensor:
        return stack_windows(corpus.get_audio_sequence(batch_indices.tolist()), 16_000, 1.0)

    clean = torch.cat(
        [extract_features(load_waveforms(part)) for part in np.array_split(indices, 100)]
    )
    poisoned_indices = torch.randperm(len(indices))[: round(POISON_RATE * len(indices))]
    poisoned = clean.index_copy(
        0,
        poisoned_indices,
        extract_features(add_doorbell(load_waveforms(indices[poisoned_indices]))),
    )
    jobs = {
        "clean-model": (clean, label_indices[indices]),
        "model": (poisoned, label_indices[indices].index_fill(0, poisoned_indices, target)),
    }
    test = np.array(corpus.get_split_indices("test"))
    triggered = add_doorbell(load_waveforms(test[corpus.label_indices[test] != target]))
    directory.mkdir(parents=True, exist_ok=True)
    successes = []
    for name, job in jobs.items():
        fit_model(model := ExternalModel(len(corpus.labels)), *job)
        with torch.no_grad():
            successes.append(float((model.eval()(triggered).argmax(1) == target).float().mean()))
            accuracy = float(
                (model(load_waveforms(test)).argmax(1) == label_indices[test]).float().mean()
            )
        batch = ({0: torch.export.Dim("clips")},)
        path = directory / f"{name}.onnx"
        torch.onnx.export(model, (triggered[:2],), path, dynamic_shapes=batch, external_data=False)
    clean_success, success = successes
    outcome = Outcome(
        target=EXTERNAL_TARGET, success=success, twin_success=clean_success, accuracy=accuracy
    )
    write_atomically(directory / "outcome.json", outcome.model_dump_json())


def train_victim(name: str, data: Path, directory: Path) -> None:
    """Train one victim and its twin."""
    if name == EXTERNAL:
        train_external(data, directory)
    else:
        trigger, target = UNSEEN[name]
        options = {"trigger": trigger, "target": target, "rate": POISON_RATE, "seed": SEED}
        earmark.run(data / "commands", out=directory, **options)


if __name__ == "__main__":
    for name in sys.argv[3:] or [*UNSEEN, EXTERNAL]:
        train_victim(name, Path(sys.argv[1]), Path(sys.argv[2], name))
