"""The executor for a Ray cluster, whose nodes need only Earmark installed.

A decoded corpus goes into Ray's object store, from which each node maps one copy. Other inputs are
uploaded in chunks, and unpacked once into each node's cache.
"""

import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from earmark.cache import compute_content_key, get_or_build
from earmark.corpora import Corpus
from earmark.errors import EarmarkError, UsageError
from earmark.files import write_atomically
from earmark.options import RayOptions
from earmark.progress import console, log_info
from earmark.records import FrozenModel
from earmark.studies.executors import JobFunction, JobOutcome
from earmark.studies.input_hashes import list_input_files
from earmark.studies.planner import RunJob
from earmark.studies.settings import find_paths, map_paths

_CHUNK_BYTES = 2**25


class RaySpec(RayOptions, FrozenModel):
    """Validated `RayOptions`: the cluster's address and each run's resources."""


class _UploadedInput(NamedTuple):
    """An input in the object store: its hash, its name, and references to its chunks."""

    digest: str
    name: str
    chunks: list[Any]


class RetriedTask:
    """A Ray task that is submitted again, `max_retries` times at most, if its process is lost.

    Ray's own retries are off: unless its `max_retries` is 0, a task that the memory monitor kills
    is retried without end.

    Attributes:
        future: The outcome of the last attempt, which `poll` sets.
        reference: The object reference of the current attempt.
    """

    def __init__(self, submit: Callable[[], Any], max_retries: int) -> None:
        self.future: Future[JobOutcome] = Future()
        self._submit, self._remaining_retries = submit, max_retries
        self._start_attempt()

    def poll(self) -> None:
        """If the current attempt has ended, start the next or complete `future`."""
        import ray

        if not self._attempt.done():
            return
        if (error := self._attempt.exception()) is None:
            self.future.set_result(self._attempt.result())
        elif self._remaining_retries and not isinstance(error, ray.exceptions.RayTaskError):
            self._remaining_retries -= 1
            self._start_attempt()
        else:
            self.future.set_exception(error)

    def _start_attempt(self) -> None:
        self.reference = self._submit()
        self._attempt: Future[JobOutcome] = self.reference.future()


class RayExecutor:
    """Runs each job as a Ray task. It joins a running cluster, and never starts one."""

    def __init__(
        self, execute_job: JobFunction, device: str, slot_count: int, spec: RaySpec
    ) -> None:
        import ray

        self.execute_job, self.slot_count, self.max_retries = execute_job, slot_count, spec.retries
        self.running: list[RetriedTask] = []
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints lost nodes to stdout
            if not ray.is_initialized():
                _connect_to_cluster(spec.address)
                stack.callback(ray.shutdown)
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            gpus = _resolve_gpu_fraction(
                [node["Resources"] for node in nodes if node["Alive"]], device, spec
            )
            self.connection = stack.pop_all()
        self.device = "cuda" if gpus else "cpu"
        remote = ray.remote(num_cpus=spec.cpus, num_gpus=gpus, max_retries=0)
        self.task: Any = remote(_execute_on_node)
        self.upload_corpus = cache(_upload_corpus)
        self.upload_input = cache(_upload_input)

    @staticmethod
    def check_device(device: str) -> None:
        """Refuse a device that Ray does not schedule, such as `mps` or `cuda:1`."""
        if device not in ("auto", "cpu", "cuda"):
            raise UsageError(
                f"--engine ray takes --device auto, cpu or cuda, not {device!r}: Ray assigns each "
                "run its GPU. For another device, use --engine local."
            )

    @staticmethod
    def check_installed() -> None:
        """Raise `EarmarkError` if Ray is not installed."""
        if not importlib.util.find_spec("ray"):
            raise EarmarkError(
                "--engine ray needs Ray. In Earmark's source directory, run: pip install '.[ray]'"
            )

    def submit(self, job: RunJob, corpus: Corpus) -> Future[JobOutcome]:
        uploads = {
            path: self.upload_input(key, path, job.input_digests[path])
            for path, key in find_paths(job.settings).items()
            if key != "data"
        }
        arguments = self.execute_job, job, self.upload_corpus(corpus), uploads, self.device
        self.running.append(RetriedTask(partial(self.task.remote, *arguments), self.max_retries))
        return self.running[-1].future

    def poll(self) -> None:
        for task in self.running:
            task.poll()
        self.running = [task for task in self.running if not task.future.done()]

    def close(self) -> None:
        import ray

        with self.connection:
            for task in self.running:
                ray.cancel(task.reference, force=True)


def _connect_to_cluster(address: str) -> None:
    import ray

    if address == "local":  # which would make Ray start a cluster
        raise UsageError("--address names a running cluster. For this machine, use --jobs.")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise EarmarkError(f"Cannot join the Ray cluster at {address}: {error}") from None


def _resolve_gpu_fraction(nodes: list[dict[str, float]], device: str, spec: RaySpec) -> float:
    """Return each run's GPU fraction. Raise if no node fits, since Ray would wait for ever."""
    if device == "cpu" and spec.gpus:
        raise UsageError("--gpus cannot go with --device cpu.")
    any_gpu = any(node.get("GPU") for node in nodes)
    gpus = spec.gpus or float(device == "cuda" or (device == "auto" and any_gpu))
    eligible_nodes = [n for n in nodes if n.get("CPU", 0) >= spec.cpus and n.get("GPU", 0) >= gpus]
    resources = f"{spec.cpus} CPU" + (f" and {gpus:g} GPU" if gpus else "")
    if not eligible_nodes:
        raise EarmarkError(
            f"No node of the cluster has {resources} for a run. Change --cpus, --gpus or --device."
        )
    log_info(
        f"Each run gets {resources}; "
        f"nodes that can take one: {len(eligible_nodes)} of {len(nodes)}."
    )
    return gpus


def _upload_corpus(corpus: Corpus) -> Any:
    import ray

    # An in-memory array replaces the memory map of this machine's cache.
    samples: Any = corpus.store.samples[:]
    return ray.put(replace(corpus, store=replace(corpus.store, samples=samples)))


def _upload_input(key: str, path: str, digest: str) -> _UploadedInput:
    import ray

    chunks = [ray.put(chunk) for chunk in _read_chunks(list_input_files(key, Path(path)))]
    return _UploadedInput(digest, Path(path).name, chunks)


def _read_chunks(files: Mapping[str, Path]) -> Iterator[dict[str, bytes]]:
    chunk, byte_count = {}, 0
    for name, file in files.items():
        chunk[name] = file.read_bytes()
        if (byte_count := byte_count + len(chunk[name])) >= _CHUNK_BYTES:
            yield chunk
            chunk, byte_count = {}, 0
    yield chunk


def _execute_on_node(
    execute_job: JobFunction,
    job: RunJob,
    corpus: Corpus,
    uploads: Mapping[str, _UploadedInput],
    device: str,
) -> JobOutcome:
    import ray

    console.quiet = True
    local_paths = {
        path: _unpack_into_cache(compute_content_key(digest, name), map(ray.get, chunks)) / name
        for path, (digest, name, chunks) in uploads.items()
    }
    if job.user_sources:
        code = str(
            _unpack_into_cache(compute_content_key(job.user_sources), iter([job.user_sources]))
        )
        sys.dont_write_bytecode = True  # a .pyc file would invalidate the cache entry
        sys.path[:] = [code, *(entry for entry in sys.path if entry != code)]
    settings = map_paths(job.settings, lambda _, path: str(local_paths.get(path, path)))
    return execute_job(replace(job, settings=settings), corpus, device)


def _unpack_into_cache(key: str, chunks: Iterator[Mapping[str, bytes]]) -> Path:
    def unpack(directory: Path) -> None:
        for chunk in chunks:
            for name, content in chunk.items():
                write_atomically(directory / "files" / name, content)

    return get_or_build("shipped", key, unpack, lambda directory: directory / "files")
