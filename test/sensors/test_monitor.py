"""Each fault is injected into a simulated sequence, and must be the only one reported."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import Imu, Trajectory
from cunls_ros.datasets.synthetic_imu import make_imu
from cunls_ros.datasets.tartanair import make_rig
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.monitor import SensorMonitor
from cunls_ros.sensors.recording import RecordingSource
from cunls_ros.simulation.simulator import generate_flight_poses

SECOND = 1_000_000_000
BODY_R_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def replace_rotation(rig, rotation):
    """The rig with the left camera's rotation replaced, and right_T_left unchanged."""
    body_T_left = np.eye(4)
    body_T_left[:3, :3] = rotation
    return replace(rig, body_T_left=body_T_left, body_T_right=body_T_left @ np.linalg.inv(rig.right_T_left))


class MonitorSequence:
    def __init__(self, seed=0, seconds=6, outlier_fraction=0.2):
        rng, level_rig = np.random.default_rng(seed), make_rig(640, 480, stereo=True)
        self.rig = replace_rotation(level_rig, Rotation.from_rotvec([0.3, 0.5, 0.9]).as_matrix())
        stamps_ns = 100 * SECOND + np.arange(20 * seconds) * (SECOND // 20)
        cameras = generate_flight_poses(np.arange(len(stamps_ns)) / 20, rng) @ level_rig.body_T_left
        self.imu = make_imu(Trajectory(stamps_ns, cameras @ np.linalg.inv(self.rig.body_T_left)), seed, 200)
        points = rng.normal(size=(600, 3))
        points *= rng.uniform(3, 8, (600, 1)) / np.linalg.norm(points, axis=1, keepdims=True)
        self.frames, self.depths = [], []
        for stamp_ns, pose in zip(stamps_ns, cameras, strict=True):
            local = (points - pose[:3, 3]) @ pose[:3, :3]
            pixels = np.c_[level_rig.left.project(local), level_rig.left.project(local - (0.25, 0, 0))]
            ids = np.flatnonzero(((pixels > 0) & (pixels < (640, 480) * 2)).all(axis=1))
            pixels = pixels[ids] + rng.normal(0, 0.3, (len(ids), 4))
            outlier_rows = np.flatnonzero(rng.random(len(ids)) < outlier_fraction)
            pixels[outlier_rows] = pixels[np.roll(outlier_rows, 1)]
            self.frames.append(Matches(stamp_ns, ids, pixels[:, :2], pixels[:, 2:]))
            self.depths.append(local[ids, 2])

    def run_monitor(self, clock_offset_ns=0, **changes):
        rig, imu, frames = (changes.get(name, getattr(self, name)) for name in ("rig", "imu", "frames"))
        source = RecordingSource(rig, imu, imu_clock_offset_ns=clock_offset_ns)
        for frame in source.read_frames(frames):
            source.monitor.add_frame(frame.data)
        return source.monitor

    def with_depth(self, scale):
        pairs = zip(self.frames, self.depths, strict=True)
        frames = [replace(frame, right_pixels=None, depths=scale * depths) for frame, depths in pairs]
        return {"frames": frames, "rig": replace(self.rig, right=None, body_T_right=None)}

    def with_imu_rows(self, rows):
        return {"imu": Imu(self.imu.stamps_ns[rows], self.imu.gyro[rows], self.imu.accel[rows])}

    def with_imu(self, **changes):
        return {"imu": replace(self.imu, **changes)}

    def with_imu_offset(self, seconds):
        return self.with_imu(stamps_ns=self.imu.stamps_ns + round(seconds * SECOND))

    def with_camera_rotation(self, rotation):
        return {"rig": replace_rotation(self.rig, rotation(self.rig.body_T_left[:3, :3]))}

    def with_right_pixels(self, pixels):
        return {"frames": [replace(frame, right_pixels=pixels(frame)) for frame in self.frames]}


@pytest.fixture(scope="module")
def valid_sequence():
    return MonitorSequence()


def replace_row(array, row, value):
    array = array.copy()
    array[row] = value
    return array


def swap_cameras(sequence):
    return {
        "frames": [replace(frame, pixels=frame.right_pixels, right_pixels=frame.pixels) for frame in sequence.frames]
    }


def inject_outlying_stamp(sequence):
    return {
        "frames": [
            replace(frame, stamp_ns=10**18) if index == 50 else frame for index, frame in enumerate(sequence.frames)
        ]
    }


FAULTS = [
    ("accel_units", "it is in g", lambda sequence: sequence.with_imu(accel=sequence.imu.accel / 9.81)),
    (
        "accel_units",
        "gravity was removed",
        lambda sequence: sequence.with_imu(accel=sequence.imu.accel - np.roll(sequence.imu.accel, 3, 0)),
    ),
    ("accel_units", "convert its units", lambda sequence: sequence.with_imu(accel=sequence.imu.accel * 1000 / 9.81)),
    ("gyro", "degrees per second", lambda sequence: sequence.with_imu(gyro=np.degrees(sequence.imu.gyro))),
    ("gyro", r"reads (2|1\.9\d|2\.0\d) times", lambda sequence: sequence.with_imu(gyro=2 * sequence.imu.gyro)),
    ("gyro", "wrong sign", lambda sequence: sequence.with_imu(gyro=sequence.imu.gyro * (1, -1, 1))),
    ("gyro", "agree under no", lambda sequence: sequence.with_imu(gyro=MonitorSequence(seed=5).imu.gyro[::-1])),
    ("gyro", "it looks inverted", lambda sequence: sequence.with_camera_rotation(np.transpose)),
    (
        "gyro",
        "6[0-3] degrees off: it is the identity",
        lambda sequence: sequence.with_camera_rotation(lambda _: np.eye(3)),
    ),
    (
        "gyro",
        "optical frame",
        lambda sequence: sequence.with_camera_rotation(lambda rotation: rotation @ BODY_R_OPTICAL.T),
    ),
    ("gyro", r"offset of \+0.1[456] s", lambda sequence: sequence.with_imu_offset(0.15)),
    ("gyro", "offset of -0.(09|10|11) s", lambda sequence: sequence.with_imu_offset(-0.1)),
    ("imu_coverage", "clock is at least 37.0 s behind", lambda sequence: sequence.with_imu_offset(-37)),
    ("imu_coverage", r"begins 3\d.\d s after a frame", lambda sequence: sequence.with_imu_offset(37)),
    ("imu_coverage", "stopped", lambda sequence: sequence.with_imu_rows(np.s_[:700])),
    ("imu_coverage", "no IMU sample", lambda sequence: {"imu": Imu()}),
    ("clock_offset", "2.500 s ahead", lambda sequence: {"clock_offset_ns": 2_500_000_000}),
    ("imu_gap", r"1 gap\(s\) of up to 0.20 s", lambda sequence: sequence.with_imu_rows(np.r_[:400, 439:1191])),
    ("imu_gap", r"1 gap\(s\) of up to 2.00 s", lambda sequence: sequence.with_imu_rows(np.r_[:400, 799:1191])),
    ("imu_rate", "25 Hz", lambda sequence: sequence.with_imu_rows(np.s_[::8])),
    ("imu_stamps", "^2 IMU stamps", lambda sequence: sequence.with_imu_rows(np.r_[:100, 99, 101, 100, 102:1191])),
    (
        "imu_stamps",
        "^1 IMU stamps",
        lambda sequence: sequence.with_imu(stamps_ns=replace_row(sequence.imu.stamps_ns, 300, 10**18)),
    ),
    (
        "imu_stamps",
        "^1 IMU stamps",
        lambda sequence: sequence.with_imu(stamps_ns=replace_row(sequence.imu.stamps_ns, 300, 0)),
    ),
    (
        "imu_not_finite",
        "^1 IMU samples",
        lambda sequence: sequence.with_imu(gyro=replace_row(sequence.imu.gyro, 300, np.nan)),
    ),
    ("camera_gap", "up to 3.00 s", lambda sequence: {"frames": sequence.frames[:30] + sequence.frames[89:]}),
    ("camera_stamps", "^2 camera stamps", lambda sequence: {"frames": sequence.frames[:30] + sequence.frames[28:]}),
    ("camera_stamps", "^1 camera stamps", inject_outlying_stamp),
    ("matches", "so the cameras are swapped", swap_cameras),
    ("matches", "^0% .* swap the left and right", lambda sequence: sequence.with_right_pixels(lambda frame: None)),
    (
        "matches",
        r"epipolar lines by (7\.9|8\.\d) px",
        lambda sequence: sequence.with_right_pixels(lambda frame: np.add(frame.right_pixels, (0, 8))),
    ),
    ("matches", "check its units", lambda sequence: sequence.with_depth(1000)),
    ("matches", "check the depth topic", lambda sequence: sequence.with_depth(0)),
]


@pytest.mark.parametrize(("name", "pattern", "inject"), FAULTS, ids=[pattern for _, pattern, _ in FAULTS])
def test_monitor_reports_only_injected_fault(valid_sequence, name, pattern, inject):
    history = valid_sequence.run_monitor(**inject(valid_sequence)).history
    assert list(history) == [name], history
    assert re.search(pattern, history[name]), history[name]


@pytest.mark.parametrize("seed", range(4))
def test_monitor_reports_nothing_on_valid_sequence_with_outliers(seed):
    sequence = MonitorSequence(seed, outlier_fraction=0.1 * seed)
    for changes in ({}, sequence.with_depth(1), sequence.with_imu_offset(0.02), sequence.with_imu_offset(-0.02)):
        monitor = sequence.run_monitor(**changes)
        assert monitor.history == {}
        assert monitor.rotation.confirming_fit
    assert (monitor.camera.rate_hz, monitor.imu.rate_hz) == pytest.approx((20, 200))


def test_monitor_accepts_depths_instead_of_stereo_matches(valid_sequence):
    frames = [replace(frame, right_pixels=np.nan * frame.pixels) for frame in valid_sequence.with_depth(1)["frames"]]
    assert valid_sequence.run_monitor(frames=frames).history == {}


@pytest.mark.parametrize("offset_s", [0.15, 0.9, -0.9])
def test_monitor_accepts_calibrated_time_offset(valid_sequence, offset_s):
    rig = replace(valid_sequence.rig, time_offset_s=offset_s)
    assert (
        valid_sequence.run_monitor(
            round(offset_s * SECOND), **valid_sequence.with_imu_offset(offset_s), rig=rig
        ).history
        == {}
    )


def test_monitor_keeps_transient_fault_only_in_history(valid_sequence):
    monitor = valid_sequence.run_monitor(**valid_sequence.with_imu_rows(np.r_[:20, 60:1191]))
    assert (list(monitor.history), monitor.faults) == (["imu_gap"], {})


def test_monitor_restarts_after_backward_jump(valid_sequence):
    monitor = valid_sequence.run_monitor(
        frames=valid_sequence.frames * 2, **valid_sequence.with_imu_rows(np.r_[:1191, :1191])
    )
    assert (list(monitor.history), monitor.camera.count, monitor.imu.count) == (["jump"], 120, 1191)
    assert monitor.rotation.confirming_fit


@pytest.mark.filterwarnings("error")
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([np.nan, np.inf, 0.0, 1e30]))
def test_monitor_survives_invalid_input_and_counts_invalid_stamps(valid_sequence, seed, value):
    rng, monitor = np.random.default_rng(seed), SensorMonitor(valid_sequence.rig)
    for index, frame in enumerate(valid_sequence.frames[:60]):
        for row in range(10 * index, 10 * index + 10):
            stamp_ns = valid_sequence.imu.stamps_ns[row] if rng.random() < 0.95 else rng.choice([0, -5, 2**62, 7])
            monitor.add_imu(
                stamp_ns,
                *(
                    np.where(rng.random(3) < 0.02, value, readings[row])
                    for readings in (valid_sequence.imu.gyro, valid_sequence.imu.accel)
                ),
            )
        pixels = np.where(rng.random(frame.pixels.shape) < rng.choice([0, 0.1, 1]), value, frame.pixels)
        stamp_ns = frame.stamp_ns if rng.random() < 0.9 else rng.choice([0, 2**62, 7])
        monitor.add_frame(Matches(stamp_ns, frame.ids // rng.choice([1, 1, 50]), pixels, frame.right_pixels))
    assert "imu_stamps" in monitor.faults
