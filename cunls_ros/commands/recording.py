"""Runs the pipeline on a recording, with a progress bar, for `run`, `track`, `benchmark` and `doctor`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from cunls_ros.commands.terminal import Progress, print_message
from cunls_ros.datasets import Sequence
from cunls_ros.evaluation.results import Results
from cunls_ros.evaluation.run_report import get_run_details
from cunls_ros.io.tracks import read_tracks
from cunls_ros.pipeline import OdometryResult, RecordingPipeline, Sink
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.recording import RecordingSource
from cunls_ros.settings import Settings


class FaultPrinter:
    """Prints the first message of each fault, and collects the last."""

    def __init__(self) -> None:
        self.faults: dict[str, str] = {}

    def update(self, faults: Mapping[str, str]) -> None:
        for name in sorted(faults.keys() - self.faults.keys()):
            print_message("fault", faults[name])
        self.faults |= faults

    def monitor_pipeline(self, pipeline: RecordingPipeline, frames: Iterator[Matches]) -> Iterator[Matches]:
        """Passes `frames` through, and prints the pipeline's faults as they occur."""
        for matches in frames:
            self.update(pipeline.faults)
            yield matches
        self.update(pipeline.faults)


class _ResultsSink(Sink[OdometryResult]):
    def __init__(self, results: Results) -> None:
        self._results = results

    def on_result(self, result: OdometryResult) -> None:
        self._results.add(result.estimate, result.tracking.track_seconds)


def create_source(sequence: Sequence, settings: Settings) -> RecordingSource:
    return RecordingSource(sequence.rig, sequence.imu, settings.use_imu, sequence.imu_lead_ns)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(1 << 20), b""))


def run_with_progress(
    pipeline: RecordingPipeline, sequence: Sequence, tracks_path: Path | None, progress: Progress
) -> Iterator[Matches]:
    """Runs on the tracks file, or else on the images, to the end or to Ctrl-C."""
    if tracks_path is None:
        return progress.iterate(pipeline.run(sequence.frames()), sequence.frame_count)
    frames, row_count = pipeline.run(read_tracks(tracks_path)), _count_lines(tracks_path) - 1
    return progress.iterate(frames, row_count, "matches", lambda matches: max(len(matches.ids), 1))


def run_odometry(
    sequence: Sequence, settings: Settings, tracks_path: Path | None, output_directory: Path, progress: Progress
) -> Results:
    """Writes the result files, and returns the closed results."""
    if tracks_path and not tracks_path.is_file():
        raise FileNotFoundError(f"there is no tracks file {tracks_path}")
    source, printer = create_source(sequence, settings), FaultPrinter()
    pipeline = RecordingPipeline(source, settings.device, None if tracks_path else settings, settings)
    assert pipeline.odometry
    details = get_run_details(
        sequence, settings, pipeline.odometry.engine.device, pipeline.odometry.engine.device_reason
    )
    with Results(output_directory, sequence.ground_truth, sequence.notes, details) as results:
        pipeline.odometry.sinks.append(_ResultsSink(results))
        for _ in printer.monitor_pipeline(pipeline, run_with_progress(pipeline, sequence, tracks_path, progress)):
            printer.update(results.faults)
        results.faults |= printer.faults
        results.details |= {"interrupted": progress.is_interrupted, "dropped_frames": pipeline.dropped_frame_count}
    return results
