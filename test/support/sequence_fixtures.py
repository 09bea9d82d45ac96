import json
import shutil

import cv2
import numpy as np
import pytest
import yaml
from bag_builder import BagBuilder
from scipy.spatial.transform import Rotation

from cunls_ros.cli import main
from cunls_ros.datasets import open_sequence
from cunls_ros.simulation.simulator import simulate_sequence


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """Three seconds in TartanAir V2's layout. Tests that modify files use `copy`."""
    return simulate_sequence(tmp_path_factory.mktemp("datasets") / "room", seconds=3, seed=1, width=320, height=240)


@pytest.fixture
def copy(simulated, tmp_path):
    return shutil.copytree(simulated, tmp_path / "copy")


@pytest.fixture
def euroc(simulated, tmp_path):
    """The simulated sequence in EuRoC's layout, with stamps too large for float64."""
    sequence, root, epoch_ns = open_sequence(simulated), tmp_path / "euroc/mav0", 1_403_636_579_763_555_584
    rig, frames = sequence.rig, list(sequence.frames())
    for name, side, pose in (("cam0", "left", rig.body_T_left), ("cam1", "right", rig.body_T_right)):
        (root / name / "data").mkdir(parents=True)
        sensor_config = {
            "T_BS": {"rows": 4, "cols": 4, "data": pose.ravel().tolist()},
            "resolution": [320, 240],
            "camera_model": "pinhole",
            "intrinsics": [160, 160, 160, 120],
            "distortion_model": "radial-tangential",
            "distortion_coefficients": [0, 0, 0, 0],
        }
        (root / name / "sensor.yaml").write_text(yaml.safe_dump(sensor_config))
        lines = ["#timestamp [ns],filename"]
        for index, frame in enumerate(frames):
            cv2.imwrite(str(root / name / f"data/{index}.png"), getattr(frame, side))
            lines.append(f"{frame.stamp_ns + epoch_ns},{index}.png")
        (root / name / "data.csv").write_text("\n".join(lines) + "\n")
    imu, truth = sequence.imu, sequence.ground_truth
    quaternions = Rotation.from_matrix(truth.world_T_body[:, :3, :3]).as_quat()[:, [3, 0, 1, 2]]
    for name, stamps_ns, values in (
        ("imu0", imu.stamps_ns, np.c_[imu.gyro, imu.accel]),
        ("state_groundtruth_estimate0", truth.stamps_ns, np.c_[truth.world_T_body[:, :3, 3], quaternions]),
    ):
        (root / name).mkdir()
        rows = (",".join(map(str, (t + epoch_ns, *row))) for t, row in zip(stamps_ns, values.tolist(), strict=True))
        (root / name / "data.csv").write_text("#timestamp,values\n" + "\n".join(rows) + "\n")
    return root.parent


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; returns its exit status, stdout and stderr."""
    return lambda *arguments: (main([str(each) for each in arguments]), *capsys.readouterr())


@pytest.fixture
def stereo_bag(simulated, tmp_path):
    return BagBuilder(simulated, tmp_path / "bag")


@pytest.fixture
def rgbd_bag(simulated, tmp_path):
    return BagBuilder(simulated, tmp_path / "bag", mode="rgbd")


@pytest.fixture
def run_odometry(cli, tmp_path):
    """Runs the odometry, which must succeed without a fault, and returns its report."""

    def run_command(*arguments):
        status, _, errors = cli("run", *arguments, "--out", tmp_path / "results", "--device", "cpu")
        assert (status, "fault:" in errors) == (0, False), errors
        return json.loads((tmp_path / "results/report.json").read_text())

    return run_command
