"""replay.launch.py and the executables as a user starts them: results, exit statuses and Ctrl-C."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from cunls_ros.msg import OdometryStatus
from ros_test_node import LAUNCH_SCRIPT, STARTUP_TIMEOUT_S, RosTestNode, run_process, start_process

from cunls_ros.cli import main
from cunls_ros.datasets import open_sequence
from cunls_ros.io.bag_writer import write_bag
from cunls_ros.simulation.simulator import simulate_sequence


@pytest.fixture(scope="module")
def sequence_path(tmp_path_factory):
    return simulate_sequence(tmp_path_factory.mktemp("replay") / "a sequence", seconds=3, width=320, height=240)


@pytest.mark.parametrize("source", ["stereo bag", "rgbd directory"])
def test_replay_writes_same_results_as_run(sequence_path, tmp_path, source):
    mode, source_type = source.split()
    (config := tmp_path / "config.yaml").write_text(
        f"/**:\n  ros__parameters:\n    mode: {mode}\n    max_features: 90\n"
    )
    if source_type == "bag":
        assert not main(["to-bag", str(sequence_path), str(tmp_path / "bag")])
        sequence_path = tmp_path / "bag"
    assert not main(["run", str(sequence_path), "--out", str(tmp_path / "run"), "--config", str(config)])
    status, output = run_process(
        LAUNCH_SCRIPT, "replay.launch.py", f"bag:={sequence_path}", f"out:={tmp_path}/ros", f"config:={config}"
    )
    assert status == 0, output
    assert "WARN" not in output
    replay_poses, run_poses = (np.loadtxt(tmp_path / name / "trajectory.tum") for name in ("ros", "run"))
    assert replay_poses.shape == run_poses.shape == (30, 8)
    assert np.abs(replay_poses - run_poses).max() < 1e-5
    assert (tmp_path / "ros/inliers.csv").read_text() == (tmp_path / "run/inliers.csv").read_text()
    assert {item.name for item in tmp_path.glob("ros/*")} == {item.name for item in tmp_path.glob("run/*")}
    assert json.loads((tmp_path / "ros/report.json").read_text())["accuracy"]["ate_m"] < 0.05


def test_replay_matches_run_on_looping_bag_with_time_offset(sequence_path, tmp_path):
    sequence = open_sequence(sequence_path)
    rig = replace(sequence.rig, time_offset_s=0.6)
    imu = replace(sequence.imu, stamps_ns=sequence.imu.stamps_ns + 600_000_000)
    looped_fields = {
        "imu": imu.select_rows(np.tile(np.arange(len(imu)), 2)),
        "generate_decoders": lambda: iter([*sequence.generate_decoders()] * 2),
    }
    write_bag(tmp_path / "bag", replace(sequence, rig=rig, **looped_fields))
    assert not main(["run", str(tmp_path / "bag"), "--out", str(tmp_path / "run")])
    status, output = run_process(LAUNCH_SCRIPT, "replay.launch.py", f"bag:={tmp_path}/bag", f"out:={tmp_path}/ros")
    assert (status, "the stamps jumped backward" in output) == (0, True), output
    replay_poses, run_poses = (np.loadtxt(tmp_path / name / "trajectory.tum") for name in ("ros", "run"))
    assert replay_poses.shape == run_poses.shape == (60, 8)
    assert np.abs(replay_poses - run_poses).max() < 1e-5
    assert (tmp_path / "ros/inliers.csv").read_text() == (tmp_path / "run/inliers.csv").read_text()


def test_replay_ends_all_processes_and_saves_results_on_ctrl_c(sequence_path, tmp_path):
    test_node = RosTestNode("")
    with start_process(
        LAUNCH_SCRIPT, "replay.launch.py", f"bag:={sequence_path}", f"out:={tmp_path}", "rate:=0.3"
    ) as process:
        statuses = test_node.record(OdometryStatus, "status")
        test_node.wait_until(
            lambda: sum(item.has_frame for item in statuses) >= 4 or process.poll(), "a few frames", STARTUP_TIMEOUT_S
        )
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    test_node.close()
    assert output.count("process has finished cleanly") == 3, output
    assert "Traceback" not in output
    assert 3 <= len(np.loadtxt(tmp_path / "trajectory.tum")) < 30
    assert json.loads((tmp_path / "report.json").read_text())["interrupted"]


def test_replay_fails_on_missing_bag(tmp_path):
    status, output = run_process(LAUNCH_SCRIPT, "replay.launch.py", f"bag:={tmp_path}/nothing", f"out:={tmp_path}/out")
    assert status != 0
    assert "nothing does not exist" in output
    assert not (tmp_path / "out").exists()


def test_launch_fails_with_cause_when_node_fails(tmp_path):
    (config := tmp_path / "config.yaml").write_text("base_fram: base_link\n")
    status, output = run_process(LAUNCH_SCRIPT, "vio.launch.py", f"config:={config}", "tracker:=false")
    assert status != 0
    assert "did you mean base_frame" in output
    assert "Traceback" not in output


def test_node_exits_with_failure_on_device_error():
    program = """
from cunls_ros.nodes import odometry_node
def raise_error(self): raise RuntimeError("cudaErrorLaunchFailure: unspecified launch failure")
odometry_node.OdometryPipeline.process_next_frame = raise_error
raise SystemExit(odometry_node.main())
"""
    status, output = run_process("-c", program)
    assert status == 1
    assert "FATAL" in output and "cudaErrorLaunchFailure" in output
