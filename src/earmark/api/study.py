"""`earmark study`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from earmark.api.study_report import write_study_reports
from earmark.api.study_worker import LookaheadWorker, execute_job
from earmark.devices import resolve_device
from earmark.errors import EarmarkError, UsageError, format_unknown_name
from earmark.files import PathLike
from earmark.options import RayOptions, collect_options
from earmark.progress import log_info
from earmark.registry import to_list
from earmark.reports.page import REPORT_FILENAME
from earmark.studies.executors import Executor, InProcessExecutor, SubprocessExecutor
from earmark.studies.overrides import apply_overrides
from earmark.studies.parser import prefix_errors, read_study
from earmark.studies.planner import plan_study
from earmark.studies.presets import PRESETS
from earmark.studies.ray_executor import RayExecutor, RaySpec
from earmark.studies.result_store import ResultStore
from earmark.studies.results import StudyResult
from earmark.studies.run_tracker import RunTracker
from earmark.studies.scheduler import Scheduler
from earmark.studies.settings import find_paths
from earmark.studies.time_estimate import estimate_durations

_MAX_JOBS = 200  # each holds a lock, and macOS allows a process 256 open files


def study(
    source: PathLike,
    *,
    out: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    set: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    allow_code: bool = False,
    engine: str = "local",
    jobs: int | None = None,
    device: str = "auto",
    **settings: Any,
) -> StudyResult:
    """Execute a grid of runs, or resume it, and write its tables and reports.

    A run that fails does not stop the others, and raises nothing: see the record's `failed`.

    Args:
        source: A preset's name, or a study file.
        out: A new directory, or that of an earlier call. A dry run needs none.
        data: The corpus, or several to compare; `NAME=DIR` for one that the file calls `@NAME`.
        set: Like `settings`, for keys such as `trigger.semitones`; or an axis's cases to keep.
        dry_run: Only check the runs, and estimate their time.
        allow_code: Let the file name classes as `module:Class`, which imports them.
        engine: `local`, or `ray` for a cluster that is already running.
        jobs: How many runs at once: by default one locally, and as many as fit on a cluster.
        device: `auto` or a torch device, such as `cpu`, `cuda:1` or `mps`.
        settings: Any setting of a run, in place of the file's. A list is several to compare.
            Also the Ray engine's options, such as `address` and `gpus`, as on the command line.
    """
    ray_options = {name: settings.pop(name, None) for name in collect_options(RayOptions)}
    ray_spec = RaySpec.from_options(**ray_options)
    start_executor = _build_executor_factory(engine, jobs, device, ray_spec)
    torch_device = resolve_device("cpu" if engine == "ray" and device != "auto" else device)
    if out is None and not dry_run:
        raise UsageError("Give --out DIR for the results, or pass --dry-run.")

    is_preset = isinstance(source, str) and source in PRESETS
    user_settings = {
        key: value for key, value in {"data": data, **settings}.items() if value is not None
    }
    for key in user_settings.keys() & (set or {}).keys():
        raise UsageError(f"{key} is given twice.")
    overrides = {key: to_list(value) for key, value in {**user_settings, **(set or {})}.items()}
    path = PRESETS[str(source)] if is_preset else _find_study_file(Path(source))
    definition, changes = apply_overrides(read_study(path, allow_code=allow_code), overrides)
    with prefix_errors(str(source)):
        definition.report.check_dimensions(definition.axes)
        points = plan_study(definition, torch_device)

    input_paths = {path for point in points for path in find_paths(point.job.settings)}
    store = None if out is None else ResultStore(Path(out), input_paths)
    tracker = RunTracker(
        points,
        store,
        torch_device,
        **{key: getattr(definition, key) for key in ("name", "title", "description", "report")},
        preset=is_preset,
        axes={name: tuple(axis) for name, axis in definition.axes.items()},
        narrowed=tuple(changes),
        engine=engine,
    )
    if dry_run or store is None:
        return tracker.build_record(estimate_durations(tracker.list_pending()))

    store.check_reports()
    Scheduler(tracker, store).run_pending(start_executor)
    with store.lock_reports():
        store.save_record(record := tracker.build_record())
        earlier_reports = store.snapshot_reports()
        write_study_reports(
            record, store.path, data=points[0].job.settings["data"], device=str(torch_device)
        )
        written = sorted(name for name, *_ in store.snapshot_reports() - earlier_reports)
        record = store.save_record(record.replace(files=tuple(written)))
    log_info(f"Report: {store.path / REPORT_FILENAME}")
    return record


def _find_study_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.suffix or path.parent != Path() or path.exists():
        raise EarmarkError(f"There is no study file at {path.absolute()}.")
    raise UsageError(format_unknown_name("preset", str(path), PRESETS))


def _build_executor_factory(
    name: str, jobs: int | None, device: str, ray_spec: RaySpec
) -> Callable[[], Executor]:
    """Validate the executor's options, and return a function that starts it."""
    if jobs is not None and not 1 <= jobs <= _MAX_JOBS:
        raise UsageError(f"--jobs is from 1 to {_MAX_JOBS}, not {jobs}.")
    if name == "ray":
        RayExecutor.check_device(device)
        RayExecutor.check_installed()
        return partial(RayExecutor, execute_job, device, jobs or _MAX_JOBS, ray_spec)
    if name != "local":
        raise UsageError(format_unknown_name("engine", name, ("local", "ray")))
    for option in sorted(ray_spec.model_fields_set):
        raise UsageError(f"--{option} is for --engine ray. Locally, --jobs runs several at once.")
    if jobs is None or jobs == 1:
        worker = LookaheadWorker(device)
        return partial(InProcessExecutor, worker, worker.slot_count)
    return partial(SubprocessExecutor, execute_job, device, jobs)
