"""The pipeline's restart rule on a recording, and the dependencies of its adapters."""

import ast
from pathlib import Path

import numpy as np
import pytest

import cunls_ros
from cunls_ros.config import Config
from cunls_ros.datasets import open_sequence
from cunls_ros.pipeline import RecordingPipeline, Sink
from cunls_ros.sensors.recording import RecordingSource


class RecordingSink(Sink):
    def __init__(self):
        self.positions, self.restarts = [], []

    def on_result(self, result):
        self.positions.append(result.estimate.world_T_body[:3, 3])

    def on_restart(self, is_continuous):
        self.restarts.append((len(self.positions), is_continuous))


def test_recording_pipeline_restarts_at_last_pose_after_divergence(simulated, monkeypatch):
    def diverge_once(matches):
        monkeypatch.undo()
        pipeline.odometry.engine.reset()
        raise ValueError("diverged")

    sequence, sink = open_sequence(simulated), RecordingSink()
    pipeline = RecordingPipeline(RecordingSource(sequence.rig, sequence.imu), "cpu", Config(), Config())
    pipeline.odometry.sinks.append(sink)
    for frame_count, _ in enumerate(pipeline.run(sequence.frames()), 1):
        if frame_count == 20:
            monkeypatch.setattr(pipeline.odometry.engine, "process", diverge_once)
    assert (sink.restarts, len(sink.positions)) == ([(20, True)], 29)
    assert (pipeline.dropped_frame_count, pipeline.faults) == (1, {"dropped_frame": "diverged"})
    assert np.linalg.norm(sink.positions[19]) > 0.1
    assert sink.positions[20] == pytest.approx(sink.positions[19])


@pytest.mark.parametrize(
    ("module", "directory"), [("rclpy", "nodes"), ("cunls_ros.nodes", "nodes"), ("cunls_ros.commands", "commands")]
)
def test_module_is_imported_only_in_its_directory(module, directory):
    package, importing_directories = Path(cunls_ros.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(f"{prefix}{alias.name}.".startswith(f"{module}.") for alias in node.names):
                    importing_directories.add(path.relative_to(package).parts[0])
    assert importing_directories == {directory}
