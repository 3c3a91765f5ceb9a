"""Expanding a study into runs, each validated against its corpus and keyed by its content."""

import itertools
import math
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from earmark.cache import compute_content_key, get_package_key, is_builtin_class
from earmark.corpora import Corpus, load_corpus
from earmark.errors import (
    EarmarkError,
    UnknownClassError,
    UnknownWakeWordError,
    UsageError,
    format_unknown_name,
)
from earmark.evaluation.run_config import RunConfig, add_setting_context
from earmark.models import MODELS
from earmark.poisoning.injection import find_eligible_clips
from earmark.poisoning.plan import serialize_state
from earmark.registry import get_settings
from earmark.source_hash import compute_fingerprint, compute_user_code_key, read_user_sources
from earmark.studies.input_hashes import hash_input
from earmark.studies.parser import NAMED_CORPUS_PREFIX
from earmark.studies.results import format_coordinates
from earmark.studies.schema import MAX_RUNS, Settings, Study
from earmark.studies.settings import (
    PATH_PARAMETERS,
    PATH_SETTINGS,
    build_run_keywords,
    find_paths,
    format_axis_label,
    merge_settings,
)
from earmark.training.trainer import Trainer
from earmark.triggers import Trigger

_UNRELATED_TO_DATA = ("model", "trigger", "recipe", "rate", "count", "defense")
_PROCESS_NONCE = secrets.token_hex()


@dataclass(frozen=True)
class RunJob:
    """One run as plain data, which any process can execute.

    Attributes:
        key: A hash of everything that its results depend on, apart from the hardware.
        settings: The keywords of `earmark.run`, with `data`.
        package_key: The `get_package_key` of the process that planned it.
        corpus_digest: The digest of its corpus.
        input_digests: By path, the hash of each input other than the corpus.
        user_sources: The user's modules that it needs, by path relative to `sys.path`.
    """

    key: str
    settings: dict[str, Any]
    package_key: str
    corpus_digest: str
    input_digests: dict[str, str]
    user_sources: dict[str, bytes] = field(repr=False)


@dataclass(frozen=True, eq=False)
class GridPoint:
    """A point of the grid: its coordinates, its job, and the job's settings as objects."""

    coordinates: dict[str, str]
    job: RunJob
    config: RunConfig
    trainer: Trainer

    @property
    def name(self) -> str:
        return format_coordinates(self.coordinates)

    @cached_property
    def clean_model_key(self) -> str:
        """A key that is equal for runs that share their clean model."""
        trainer = self.trainer
        return compute_content_key(
            trainer.corpus.digest, trainer.card, trainer.spec, self.config.seed
        )

    def find_changed_input(self) -> str | None:
        """Return the name of an input or user module that changed since planning, if any."""
        for path, key in find_paths(self.job.settings).items():
            with suppress(EarmarkError, OSError):
                if key == "data" or hash_input(key, path) == self.job.input_digests[path]:
                    continue
            return Path(path).name
        return (
            None
            if _collect_user_sources(self.config) == self.job.user_sources
            else ", ".join(self.job.user_sources)
        )


def plan_study(study: Study, device: torch.device) -> list[GridPoint]:
    """Validate every run of `study`, alone and then against its corpus, and return the grid."""
    # Validation is slow, so runs that differ only in their seed share it.
    grid = [
        (coordinates, settings, repr({**settings, "seed": None}))
        for coordinates, settings in _expand_grid(study)
    ]
    first_runs = {
        signature: (coordinates, settings) for coordinates, settings, signature in reversed(grid)
    }
    distinct_runs = {signature: first_runs[signature] for _, _, signature in grid}
    for data in (settings.get("data") for _, settings in distinct_runs.values()):
        if data is None:
            raise UsageError("data is missing. Pass --data DIR, or set it in the study's file.")
        if data.startswith(NAMED_CORPUS_PREFIX):
            raise UsageError(f"data: Say where the corpus {data} lies, with --data {data[1:]}=DIR.")
    configs = {
        signature: _call_with_run_context(coordinates, _build_run_config, settings)
        for signature, (coordinates, settings) in distinct_runs.items()
    }
    builder = _JobBuilder(device)
    unseeded_jobs = {
        signature: _call_with_run_context(
            coordinates, builder.build_job, settings, configs[signature]
        )
        for signature, (coordinates, settings) in distinct_runs.items()
    }
    points = []
    for coordinates, settings, signature in grid:
        job, trainer = unseeded_jobs[signature]
        config = replace(configs[signature], seed=settings.get("seed", 0))
        job = replace(job, key=compute_content_key(job.key, config.seed), settings=settings)
        points.append(GridPoint(coordinates, job, config, trainer))
    return points


def _expand_grid(study: Study) -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    if (run_count := math.prod(map(len, study.axes.values()))) > MAX_RUNS:
        sizes = " x ".join(f"{len(axis)} ({name})" for name, axis in study.axes.items())
        raise UsageError(
            f"grid: {sizes} is {run_count:,} runs, and a study has {MAX_RUNS:,} at most."
        )
    axis_by_key: dict[str, str] = {}
    for name, axis in study.axes.items():
        for key in {key for case in axis.values() for key in case}:
            if (other_axis := axis_by_key.setdefault(key, name)) != name:
                raise UsageError(f"{key} is set by both grid.{other_axis} and grid.{name}.")
    for labels in itertools.product(*study.axes.values()):
        coordinates = dict(zip(study.axes, labels, strict=True))
        case_settings = {
            k: v for name, label in coordinates.items() for k, v in study.axes[name][label].items()
        }
        yield (
            coordinates,
            _call_with_run_context(
                coordinates, build_run_keywords, merge_settings(study.settings, case_settings)
            ),
        )


def _call_with_run_context[T](
    coordinates: dict[str, str], function: Callable[..., T], *arguments: Any
) -> T:
    """Call `function`, adding the setting's key and the run's coordinates to any error."""
    try:
        return function(*arguments)
    except EarmarkError as error:
        key = "".join(f"{note}: " for note in getattr(error, "__notes__", [])[:1])
        is_corpus_error = key.removesuffix(": ") in ("data", "classes", "wake_word", "target")
        coordinates = {axis: label for axis, label in coordinates.items() if axis != "seed"}
        if is_corpus_error:  # no model, trigger or recipe is the cause
            coordinates = {
                axis: label for axis, label in coordinates.items() if axis not in _UNRELATED_TO_DATA
            }
        context = f" (In the run with {format_coordinates(coordinates)}.)" if coordinates else ""
        raise type(error)(f"{key}{error}{context}") from None


def _build_run_config(settings: Settings) -> RunConfig:
    for path, key in find_paths(settings).items():
        if not Path(path).exists():
            raise EarmarkError(f"{key}: There is no file or directory at {path}.")
    return RunConfig.from_options(settings)


class _JobBuilder:
    """Builds jobs, loading each corpus and hashing each input once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.hash_input = cache(hash_input)
        self.load_corpus = cache(load_corpus)
        self.checked_cards: set[str] = set()

    def build_job(self, settings: dict[str, Any], config: RunConfig) -> tuple[RunJob, Trainer]:
        """Validate a run against its corpus, and return a job whose key omits only the seed."""
        corpus = self._load_run_corpus(settings, config)
        with add_setting_context("data"):
            trainer = config.build_trainer(corpus, self.device)
        with add_setting_context("target"):
            targets = {backdoor.target or "" for backdoor in config.attack.backdoors}
            for target in targets - {"", *corpus.labels}:
                raise EarmarkError(
                    f"{format_unknown_name('label', target, corpus.labels)} Pass --target LABEL."
                )
        with add_setting_context("count" if "count" in settings else "rate"):
            if config.attack.backdoors:
                find_eligible_clips(config.attack, trainer)
        with add_setting_context("model"), torch.random.fork_rng(devices=[]):
            if repr(trainer.card) not in self.checked_cards:
                trainer.card.build_classifier(trainer.architecture)
                self.checked_cards.add(repr(trainer.card))
        inputs = {}
        for path, key in find_paths(settings).items():
            if key != "data":
                with add_setting_context(key):
                    inputs[path] = self.hash_input(key, path)
        key = compute_content_key(_list_key_inputs(config, trainer), *inputs.values())
        job = RunJob(
            key,
            settings,
            get_package_key(),
            trainer.corpus.digest,
            inputs,
            _collect_user_sources(config),
        )
        return job, trainer

    def _load_run_corpus(self, settings: dict[str, Any], config: RunConfig) -> Corpus:
        try:
            return self.load_corpus(settings["data"], config.data)
        except (UnknownClassError, UnknownWakeWordError) as error:
            key = "classes" if isinstance(error, UnknownClassError) else "wake_word"
            with add_setting_context(key):
                raise EarmarkError(
                    f"The study asks for {format_axis_label(key, settings[key])}. {error} For this "
                    f"corpus's own labels, pass --set {key}= with nothing after it."
                ) from None
        except EarmarkError:
            with add_setting_context("data"):
                raise


def _list_key_inputs(config: RunConfig, trainer: Trainer) -> list[object]:
    """List what a run's results depend on, independently of how its settings are spelled."""
    attack, corpus = config.attack, trainer.corpus
    attack_inputs = attack.backdoors and (  # the targets distinguish training and test triggers
        attack.mode,
        attack.compute_poison_counts(len(trainer.train_indices)),
        attack.spec.model_dump(exclude={"target", "mode", "rate", "count", *PATH_SETTINGS}),
        [backdoor.target for backdoor in attack.backdoors],
    )
    components = [
        (
            type(component).__qualname__,
            {
                key: _fingerprint_setting(component, key, value)
                for key, value in get_settings(component).items()
            },
            isinstance(component, Trigger) and serialize_state(component),
        )
        for component in _list_components(config)
    ]
    user_code_keys = [_hash_user_class(cls) for cls in _list_user_classes(config)]
    corpus_inputs = corpus.digest, corpus.unusable, config.data
    return [
        get_package_key(),
        corpus_inputs,
        trainer.card,
        config.training,
        attack_inputs,
        components,
        user_code_keys,
    ]


def _fingerprint_setting(component: object, key: str, value: object) -> object:
    if not is_builtin_class(type(component)):
        is_path = isinstance(value, str | Path) and os.access(value, os.R_OK)
        return value, hash_input("parameter", str(value)) if is_path else compute_fingerprint(value)
    return bool(value) if key in PATH_PARAMETERS else value  # `input_digests` covers content


def _hash_user_class(cls: type) -> str:
    """Hash the source of `cls`. If it is unknown, the key differs in each process."""
    return compute_user_code_key(cls) or _PROCESS_NONCE


def _list_components(config: RunConfig) -> list[object]:
    attacks = config.attack, *([config.test_attack] if config.test_attack else [])
    triggers = [backdoor.trigger for attack in attacks for backdoor in attack.backdoors]
    return [*triggers, *filter(None, [config.room]), *config.defenses, *config.judges]


def _list_user_classes(config: RunConfig) -> list[type]:
    classes = MODELS.resolve_class(config.architecture.name), *map(type, _list_components(config))
    return [cls for cls in classes if not is_builtin_class(cls)]


def _collect_user_sources(config: RunConfig) -> dict[str, bytes]:
    return {
        name: source
        for cls in _list_user_classes(config)
        for name, source in read_user_sources(cls).items()
    }
