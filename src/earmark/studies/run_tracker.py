"""The status of each of a study's runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from earmark.evaluation.results import Environment, TrainResult
from earmark.studies.planner import GridPoint
from earmark.studies.result_store import ResultStore, get_run_directory
from earmark.studies.results import GridCell, StudyResult
from earmark.studies.settings import strip_directories


class RunTracker:
    """Tracks the runs of one call, and builds the study's record at any moment.

    Args:
        points: The grid.
        store: Where finished runs are looked up; None for a dry run without `out`.
        device: For the record's environment.
        static_fields: The fields of the record that do not change as runs finish.
    """

    def __init__(
        self,
        points: Sequence[GridPoint],
        store: ResultStore | None,
        device: torch.device,
        **static_fields: Any,
    ) -> None:
        self.points = points
        self.store = store
        self.device = device
        self.static_fields = static_fields
        self.first_points: dict[str, GridPoint] = {}
        for point in points:
            self.first_points.setdefault(point.job.key, point)
        self.results: dict[str, TrainResult] = {}
        self.errors: dict[str, str] = {}
        self.trained_keys: set[str] = set()

    @property
    def distinct_run_count(self) -> int:
        """The number of different runs."""
        return len(self.first_points)

    def list_pending(self) -> list[GridPoint]:
        """Return one point for each run that the store lacks."""
        return [point for point in self.first_points.values() if not self.check_finished(point)]

    def check_finished(self, point: GridPoint) -> bool:
        """Return whether the run of `point` is finished, loading its record if so."""
        key = point.job.key
        if key not in self.results and self.store and (result := self.store.load_result(key)):
            self.results[key] = result
        return key in self.results

    def mark_trained(self, point: GridPoint) -> None:
        """Record that this call executed and stored the run of `point`."""
        self.trained_keys.add(point.job.key)

    def mark_failed(self, point: GridPoint, error: str) -> None:
        """Record the `error` of a failed run."""
        self.errors[point.job.key] = error

    def build_record(self, estimates_s: Mapping[str, float] | None = None) -> StudyResult:
        """Return the current record; with `estimates_s` for the pending runs, a dry run's."""
        cells = tuple(self._build_cell(point, estimates_s or {}) for point in self.points)
        counts = Counter(cell.status for cell in cells)
        hardware = sorted({result.environment.hardware for result in self.results.values()})
        hardware_warning = f"The runs were made on different hardware: {'; '.join(hardware)}."
        return StudyResult(
            **self.static_fields,
            runs=len(cells),
            trained=counts["trained"],
            reused=counts["reused"],
            failed=counts["failed"],
            dry_run=estimates_s is not None,
            estimated_s=None if estimates_s is None else sum(estimates_s.values()),
            notes=(hardware_warning,) if hardware[1:] else (),
            environment=Environment.from_device(self.device),
            cells=cells,
        )

    def _build_cell(self, point: GridPoint, estimates_s: Mapping[str, float]) -> GridCell:
        key, is_first = point.job.key, self.first_points[point.job.key] is point
        if self.check_finished(point):
            status = "trained" if is_first and key in self.trained_keys else "reused"
        else:
            status = "failed" if key in self.errors else "pending"
        return GridCell.from_options(
            at=point.coordinates,
            settings=strip_directories(point.job.settings),
            folder=get_run_directory(key),
            status=status,
            error=self.errors[key] if status == "failed" else None,
            result=self.results.get(key),
            estimated_s=estimates_s.get(key) if is_first else None,
        )
