"""Writes the result files of a run."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cunls_ros import __version__
from cunls_ros.evaluation.metrics import Comparison, compare_trajectories
from cunls_ros.geometry.conversions import convert_poses_to_rows
from cunls_ros.io.atomic_io import annotate_write_errors, create_staging_directory
from cunls_ros.odometry import Estimate, Status
from cunls_ros.sensors.sequence import Floats, Trajectory

_RECORD = np.dtype(
    [
        ("stamp_ns", np.int64),
        ("status", np.uint8),
        ("matches", np.int32),
        ("inliers", np.int32),
        ("world_T_body", np.float64, (4, 4)),
        ("state", np.float64, 10),
        ("covariance", np.float64, (6, 6)),
        ("solve_ms", np.float32),
        ("track_ms", np.float32),
    ]
)
_STATISTICS = ("mean", "median", "p99", "max")
_TANGENT = ("rx", "ry", "rz", "x", "y", "z")
_STATE_COLUMNS = (
    *("timestamp_ns", "status", "matches", "inliers"),
    *(f"{name}_{axis}" for name in ("velocity", "gyro_bias", "accel_bias") for axis in "xyz"),
    "time_offset_s",
    *(f"cov_{row}_{column}" for row in _TANGENT for column in _TANGENT),
)


def _format_trajectory(records: NDArray[np.void]) -> Iterator[str]:
    if len(records):
        line_format = "%d.%09d" + " %.9f" * 7 + "\n"
        for stamp_ns, row in zip(records["stamp_ns"], convert_poses_to_rows(records["world_T_body"]), strict=True):
            yield line_format % (*divmod(int(stamp_ns), 1_000_000_000), *row.tolist())


def _format_states(records: NDArray[np.void]) -> Iterator[str]:
    yield ",".join(_STATE_COLUMNS) + "\n"
    line_format = "%d,%s,%d,%d" + ",%.12g" * (len(_STATE_COLUMNS) - 4) + "\n"
    for stamp_ns, status, matches, inliers, _, state, covariance, *_ in records:
        values = *state.tolist(), *covariance.ravel().tolist()
        yield line_format % (stamp_ns, Status(status).name, matches, inliers, *values)


def _compute_statistics(values: Floats) -> dict[str, float] | None:
    if not len(values := values[np.isfinite(values)]):
        return None
    statistics = values.mean(), *np.percentile(values, (50, 99, 100))
    return {name: round(float(value), 4) for name, value in zip(_STATISTICS, statistics, strict=True)}


class Results:
    """Collects estimates in a staging directory, and moves the finished files to `directory` on `close`.

    As a context manager, it closes on success and on Ctrl-C. After any other error it writes no files.
    `details` are copied to report.json. `details` and `faults` may be extended until `close`.
    """

    def __init__(
        self,
        directory: str | Path,
        ground_truth: Trajectory | None = None,
        notes: Iterable[str] = (),
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self.directory, self.ground_truth, self.notes = Path(directory), ground_truth, list(notes)
        self.details = {"source": "", "inertial": True, "interrupted": False, **(details or {})}
        self.faults: dict[str, str] = {}
        self.report: dict[str, Any] = {}
        self.comparison: Comparison | None = None
        self._first_ns = 0
        self._inliers_path, self._states_path = self.directory / "inliers.csv", self.directory / "states.csv"
        self._exit_stack = ExitStack()
        self._staging_directory = self._exit_stack.enter_context(create_staging_directory(self.directory))
        self._records_file = self._exit_stack.enter_context((self._staging_directory / "records").open("wb"))
        self._inliers_file = self._exit_stack.enter_context(
            (self._staging_directory / "inliers.csv").open("w", encoding="ascii")
        )
        self._inliers_file.write("timestamp_ns,id,inlier\n")

    def add(self, estimate: Estimate, track_seconds: float = np.nan) -> None:
        ids, inliers = estimate.ids, estimate.inliers
        state = np.concatenate([estimate.velocity, estimate.gyro_bias, estimate.accel_bias, [estimate.time_offset_s]])
        counts, times = (len(ids), np.count_nonzero(inliers)), (1e3 * estimate.solve_seconds, 1e3 * track_seconds)
        record = estimate.stamp_ns, estimate.status, *counts, estimate.world_T_body, state, estimate.covariance, *times
        cells = np.column_stack([ids, inliers]).ravel().tolist()
        with annotate_write_errors(self._inliers_path):
            self._inliers_file.write((f"{estimate.stamp_ns},%d,%d\n" * len(ids)) % tuple(cells))
        with annotate_write_errors(self._states_path):
            self._records_file.write(np.array(record, _RECORD).tobytes())
        self._first_ns = self._first_ns or estimate.stamp_ns
        for fault in estimate.faults:
            name, _, message = fault.partition(": ")
            self.faults.setdefault(name, f"at {(estimate.stamp_ns - self._first_ns) * 1e-9:.1f} s, {message}")

    def close(self) -> dict[str, Any]:
        """Writes the files, once, and returns the report."""
        if not self._records_file.closed:
            try:
                for file, path in (self._records_file, self._states_path), (self._inliers_file, self._inliers_path):
                    with annotate_write_errors(path):
                        file.close()
                self._write_files(np.fromfile(self._staging_directory / "records", _RECORD))
            finally:
                self._discard_staging()
        return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.details["interrupted"] |= error_type is KeyboardInterrupt
        if error_type in (None, KeyboardInterrupt):
            self.close()
        self._discard_staging()

    def _discard_staging(self) -> None:
        with suppress(OSError):  # flushing a discarded file repeats the write error that is being raised
            self._exit_stack.close()

    def _write_files(self, records: NDArray[np.void]) -> None:
        for name, format_lines in (("trajectory.tum", _format_trajectory), ("states.csv", _format_states)):
            with (
                annotate_write_errors(self.directory / name),
                (self._staging_directory / name).open("w", encoding="ascii") as file,
            ):
                file.writelines(format_lines(records))
        # The estimates are saved first, because the report is slower to make.
        self._move_to_output("trajectory.tum", "states.csv", "inliers.csv")
        for name in ("report.json", "report.png"):
            (self.directory / name).unlink(missing_ok=True)
        if self.ground_truth:
            scored_records = np.split(records, np.flatnonzero(np.diff(records["stamp_ns"]) <= 0)[:1] + 1)[0]
            if len(scored_records) < len(records):
                self.notes.append("Only the frames before the first backward time jump are scored.")
            estimate = Trajectory(scored_records["stamp_ns"], scored_records["world_T_body"])
            is_inertial = bool(self.details["inertial"])
            self.comparison = compare_trajectories(
                estimate, scored_records["covariance"], self.ground_truth, is_inertial
            )
            if not self.comparison:
                self.notes.append("The ground truth covers fewer than three frames, so nothing is scored.")
        self.report = self._create_report(records)
        with annotate_write_errors(self.directory / "report.json"):
            (self._staging_directory / "report.json").write_text(json.dumps(self.report, indent=2) + "\n", "ascii")
        from cunls_ros.evaluation.plots import draw_report  # Matplotlib's import is slow

        with annotate_write_errors(self.directory / "report.png"):
            draw_report(self._staging_directory / "report.png", records, self.comparison, self.report)
        self._move_to_output("report.json", "report.png")

    def _move_to_output(self, *names: str) -> None:
        for name in names:
            with annotate_write_errors(self.directory / name):
                (self._staging_directory / name).replace(self.directory / name)

    def _create_report(self, records: NDArray[np.void]) -> dict[str, Any]:
        match_count = int(records["matches"].sum())
        return {
            "format": 1,
            "version": __version__,
            "frames": len(records),
            "status": {status.name: int((records["status"] == status).sum()) for status in Status},
            "accuracy": self.comparison.metrics if self.comparison else None,
            "inlier_ratio": int(records["inliers"].sum()) / match_count if match_count else None,
            "solve_ms": _compute_statistics(records["solve_ms"]),
            "track_ms": _compute_statistics(records["track_ms"]),
            "notes": self.notes,
            "faults": self.faults,
            **self.details,
        }
