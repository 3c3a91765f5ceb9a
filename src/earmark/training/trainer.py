"""Cached training of one architecture on one corpus, clean or with some clips replaced."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from earmark.audio.decoding import Audio
from earmark.audio.frontends import get_front_end
from earmark.cache import compute_content_key, get_entry, get_or_build, get_package_key
from earmark.corpora import Corpus, DataSpec
from earmark.devices import describe_hardware, supports_graphs, use_cpu_threads
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.models.architecture import Architecture
from earmark.models.storage import ModelCard, load_classifier, save_classifier
from earmark.options import TrainOptions
from earmark.progress import log_info
from earmark.records import FrozenModel
from earmark.training.checkpoints import Checkpoint
from earmark.training.concurrent import run_loops_concurrently
from earmark.training.convergence import Epoch
from earmark.training.features import StoredFeatures, load_or_extract_features
from earmark.training.loop import TrainingLoop, fork_seeded_rng
from earmark.training.recipes import Recipe, build_recipe

_MAX_CONCURRENT_PARAMETERS = 10**6  # a larger network saturates several cores alone
_MAX_CPU_CONCURRENCY = 2
_MAX_STREAM_COUNT = 8  # CUDA's default number of hardware queues


def get_max_concurrency(device: torch.device) -> int:
    """Return how many models may train at once: on streams, on CPU threads, or else one."""
    if supports_graphs(device):
        return _MAX_STREAM_COUNT
    return _MAX_CPU_CONCURRENCY if device.type == "cpu" else 1


class TrainSpec(TrainOptions, FrozenModel):
    """Validated `TrainOptions`. None selects the recipe's or the corpus's default."""


class TrainedClassifier(NamedTuple):
    """A classifier, its learning curve, its training time, and whether it came from the cache."""

    classifier: Classifier
    history: list[Epoch]
    seconds: float
    reused: bool = False


@dataclass(frozen=True, eq=False)
class Trainer:
    """Trains any number of classifiers from one set of cached features.

    Attributes:
        corpus: The clean corpus.
        data: The options that it was read with.
        architecture: The network to train.
        spec: The training options.
        device: The training device.
        min_sample_rate: The minimum sample rate of a default front end.
    """

    corpus: Corpus
    data: DataSpec
    architecture: Architecture
    spec: TrainSpec
    device: torch.device
    min_sample_rate: int = 0

    def check_corpus(self) -> None:
        """Raise unless the corpus has two training classes and clips to evaluate on."""
        labels = {self.corpus.clips[index].label for index in self.train_indices}
        if len(labels) < 2:
            raise EarmarkError(
                "Training needs clips of at least two classes, and the corpus has training clips "
                f"for {', '.join(labels) or 'none'}. It should have a directory for each class."
            )
        if not self.test_indices:
            split = "validation" if self.spec.tuning else "test"
            raise EarmarkError(f"The corpus has no {split} clips to evaluate on.")

    @cached_property
    def train_indices(self) -> list[int]:
        """The corpus indices of the training clips."""
        return self.corpus.get_training_indices(self.spec.tuning)

    @cached_property
    def test_indices(self) -> list[int]:
        """The corpus indices of the evaluation clips."""
        return self.corpus.get_split_indices("validation" if self.spec.tuning else "test")

    @cached_property
    def card(self) -> ModelCard:
        """The model card of every classifier from this trainer."""
        name = self.spec.front_end or self.architecture.traits.front_end or self.spec.recipe
        if not self.spec.front_end and get_front_end(name).sample_rate < self.min_sample_rate:
            name = "wide-waveform" if name == "waveform" else "wide"
        return ModelCard(
            architecture=self.architecture.name,
            labels=self.corpus.labels,
            front_end=get_front_end(name),
            window_s=self.spec.window_s or self.corpus.window_s,
            data=self.data.model_dump(mode="json", exclude_defaults=True),
        )

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe, with the overrides in `spec`."""
        recipe = build_recipe(self.spec.recipe, self.architecture.traits, len(self.train_indices))
        fields = {field.name for field in dataclasses.fields(recipe)}
        overrides = self.spec.model_dump(include=fields, exclude_none=True)
        return dataclasses.replace(recipe, **overrides)

    def train(
        self,
        seed: int,
        replacements: Mapping[int, tuple[Audio, int]] | None = None,
        *,
        epochs: int | None = None,
        description: str = "Training",
    ) -> TrainedClassifier:
        """Train a classifier, or load it from the cache if its `cache_key` is there.

        Args:
            seed: Seeds the initialization, the shuffling and the augmentation.
            replacements: Maps a training clip's corpus index to new audio and a label index.
            epochs: Overrides the recipe's.
            description: The progress bar's text.
        """
        return train_concurrently(
            [TrainingJob(self, seed, replacements or {}, epochs=epochs, description=description)]
        )[0]

    def _build_classifier(self, seed: int) -> Classifier:
        with fork_seeded_rng(seed):
            return self.card.build_classifier(self.architecture).to(self.device)

    @cached_property
    def _features(self) -> StoredFeatures:
        key = compute_content_key(
            *(self.corpus.digest, self.spec.tuning, self.card.front_end, self.card.window_s),
            *(get_package_key(), torch.__version__, describe_hardware(self.device)),
        )
        extractor = Classifier(nn.Identity(), (), self.card.front_end, self.card.window_s)
        return load_or_extract_features(
            key, extractor.to(self.device), self.corpus.get_audio_sequence(self.train_indices)
        )

    @cached_property
    def supports_concurrency(self) -> bool:
        """Whether concurrent training is faster for its models, and gives the same weights."""
        if self.device.type != "cpu" or not self.architecture.is_capturable:
            return self.architecture.is_capturable
        network = self._build_classifier(0).network
        is_small = (
            sum(weight.numel() for weight in network.parameters()) < _MAX_CONCURRENT_PARAMETERS
        )
        return is_small and not any(isinstance(layer, nn.Dropout) for layer in network.modules())


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """One classifier to train: a trainer, and the arguments of its `train`."""

    trainer: Trainer
    seed: int
    replacements: Mapping[int, tuple[Audio, int]] = field(default_factory=dict)
    epochs: int | None = None
    description: str = "Training"

    @property
    def recipe(self) -> Recipe:
        """The trainer's recipe, with this job's `epochs`."""
        recipe = self.trainer.recipe
        return dataclasses.replace(recipe, epochs=self.epochs or recipe.epochs)

    @property
    def cache_key(self) -> str | None:
        """The model's key for the current thread count, or None if it is never cached."""
        trainer, architecture = self.trainer, self.trainer.architecture
        return architecture.cache_key and compute_content_key(
            *(trainer.corpus.digest, trainer.spec.tuning, trainer.card, architecture.cache_key),
            *(self.recipe, self.seed, get_package_key()),
            *(torch.__version__, describe_hardware(trainer.device)),
            *(
                compute_content_key(index, label_index, audio.samples.tobytes())
                for index, (audio, label_index) in self.replacements.items()
            ),
        )


def train_concurrently(jobs: Sequence[TrainingJob]) -> list[TrainedClassifier]:
    """Train the uncached classifiers, concurrently where that is faster.

    Rounding depends on the thread count. So that the weights do not depend on the cache's state,
    each of several small networks gets half of the threads, even if it is the only uncached one.

    Args:
        jobs: All for one device.

    Raises:
        DivergedError: For the first job that diverged, after the rest of its group is cached.
    """
    for job in jobs:
        job.trainer.check_corpus()
    thread_count, concurrency = _allocate_threads(jobs)
    keys = _compute_cache_keys(jobs, thread_count)
    uncached_by_key = {
        key or job: job for job, key in keys.items() if not (key and _is_cached(key))
    }
    uncached = list(uncached_by_key.values())
    results: dict[TrainingJob, TrainedClassifier] = {}
    for start in range(0, len(uncached), concurrency):
        results |= _train_and_cache(
            {job: keys[job] for job in uncached[start : start + concurrency]}, thread_count
        )
    return [results.get(job) or _load_or_store(job, keys[job], thread_count) for job in jobs]


def find_uncached_jobs(jobs: Sequence[TrainingJob]) -> dict[str, TrainingJob]:
    """Return the jobs that `train_concurrently` would add to the cache, by cache key."""
    keys = _compute_cache_keys(jobs, _allocate_threads(jobs)[0])
    return {key: job for job, key in keys.items() if key and not _is_cached(key)}


def _allocate_threads(jobs: Sequence[TrainingJob]) -> tuple[int, int]:
    """Return the thread count of each job, and the number of concurrent jobs."""
    thread_count = torch.get_num_threads()
    if len(jobs) > 1 and all(job.trainer.supports_concurrency for job in jobs):
        if (device := jobs[0].trainer.device).type != "cpu":
            return thread_count, get_max_concurrency(device)
        if thread_count > 1:
            return thread_count // 2, get_max_concurrency(device)
    return thread_count, 1


def _compute_cache_keys(
    jobs: Sequence[TrainingJob], thread_count: int
) -> dict[TrainingJob, str | None]:
    with use_cpu_threads(thread_count):
        return {job: job.cache_key for job in jobs}


def _is_cached(key: str) -> bool:
    return bool(get_entry("models", key, lambda _: True))


def _train_and_cache(
    keys: Mapping[TrainingJob, str | None], thread_count: int
) -> dict[TrainingJob, TrainedClassifier]:
    """Train concurrently, and cache each result before its checkpoint is removed."""
    loops = {job: _create_loop(job, key) for job, key in keys.items()}
    description = next(iter(keys)).description if len(keys) == 1 else f"Training {len(keys)} models"
    with use_cpu_threads(thread_count):
        failures = run_loops_concurrently(list(loops.values()), description)
    results = {}
    for job, loop in loops.items():
        if loop not in failures:
            trained = TrainedClassifier(loop.classifier, loop.history, loop.elapsed_s)
            results[job] = _load_or_store(job, keys[job], thread_count, trained)
        elif loop.checkpoint:
            loop.checkpoint.remove()
    for error in failures.values():
        raise error
    return results


def _create_loop(job: TrainingJob, key: str | None) -> TrainingLoop:
    trainer, recipe = job.trainer, job.recipe
    classifier, features = trainer._build_classifier(job.seed), trainer._features
    label_indices = torch.from_numpy(trainer.corpus.label_indices[trainer.train_indices])
    summary = f"{trainer.architecture.name}, {len(label_indices):,} clips, {recipe.epochs} epochs"
    log_info(f"{job.description}: {summary}")
    if job.replacements:
        positions = {index: position for position, index in enumerate(trainer.train_indices)}
        replaced_positions = [positions[index] for index in job.replacements]
        audio_clips, new_label_indices = zip(*job.replacements.values(), strict=True)
        features = features.replace_clips(replaced_positions, classifier, audio_clips)
        label_indices[replaced_positions] = torch.tensor(new_label_indices)
    return TrainingLoop(
        classifier,
        features.preload_to_device(trainer.device),
        label_indices,
        recipe,
        seed=job.seed,
        capturable=trainer.architecture.is_capturable,
        checkpoint=Checkpoint(key) if key else None,
    )


def _load_or_store(
    job: TrainingJob, key: str | None, thread_count: int, trained: TrainedClassifier | None = None
) -> TrainedClassifier:
    """Load a job's model from the cache, storing `trained` first if the entry is missing."""
    trainer = job.trainer
    if key is None:
        assert trained
        return trained

    def write_entry(directory: Path) -> None:
        nonlocal trained
        if trained is None:  # another process has just pruned or cleared the entry
            trained = _train_and_cache({job: None}, thread_count)[job]
        save_classifier(trained.classifier, trainer.card, directory)
        epochs = [epoch.model_dump() for epoch in trained.history]
        (directory / "history.json").write_text(json.dumps([epochs, trained.seconds]))

    def read_entry(directory: Path) -> TrainedClassifier:
        classifier, _ = load_classifier(directory, trainer.architecture)
        epochs, seconds = json.loads((directory / "history.json").read_text())
        history = [Epoch(**epoch) for epoch in epochs]
        return TrainedClassifier(
            classifier.to(trainer.device), history, seconds, reused=trained is None
        )

    cached = get_or_build("models", key, write_entry, read_entry)
    Checkpoint(key).remove()
    return cached
