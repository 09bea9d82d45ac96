"""The odometry node's logic with the real estimator, and without ROS."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from sensor_simulator import (
    BASE_T_LEFT,
    BASELINE,
    FOCAL,
    HEIGHT,
    WIDTH,
    SensorSimulator,
    compute_twist,
    get_odom_T_base,
    make_camera_info,
    make_pose,
    make_stub,
    make_transform,
    to_stamp_ns,
)

from cunls_ros.nodes.odometry_pipeline import OdometryPipeline
from cunls_ros.odometry import Status
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.measurements import MAX_MATCHES
from cunls_ros.settings import Settings, read_settings

NO_MATCHES = {name: [] for name in ("ids", "pixels", "right_pixels", "depths", "levels")}
AXLE = make_pose((-0.5, 0, -0.2), (0, 0, 90))


class PipelineHarness:
    def __init__(self, simulator=None, is_calibrated=True, **parameters):
        self.simulator, self.now_s, self.log, self.outputs = simulator or SensorSimulator(), 0.0, [], []
        diagnostics = Diagnostics(self.log.append, lambda: self.now_s)
        self.pipeline = OdometryPipeline(Settings(device="cpu", **parameters), diagnostics)
        self.resolver = self.pipeline.resolver
        if is_calibrated:
            self.resolver.add_static_transforms(make_stub(self.simulator.make_static_transforms()))
            self.resolver.add_camera_info("left", make_stub(make_camera_info()))
            self.resolver.add_camera_info("right", make_stub(make_camera_info("right", BASELINE)))
            self.resolver.set_imu_frame("imu")

    def deliver(self, events, shift_s=0):
        for seconds, event_type, data in events:
            self.now_s += 0.01
            add = self.pipeline.synchronizer.add_imu if event_type == "imu" else self.pipeline.synchronizer.add_frame
            add(to_stamp_ns(seconds + shift_s), make_stub(data))
            while output := self.pipeline.process_next_frame():
                self.outputs.append(output)
        return self

    def send_events(self, begin, end, shift_s=0):
        return self.deliver(self.simulator.generate_events(begin, end), shift_s)

    def get_error(self):
        self.pipeline.process_next_frame()
        self.now_s += 20
        self.pipeline.check_faults()
        return " ".join(self.pipeline.diagnostics.active_faults.values())

    @property
    def positions(self):
        return np.array([output.state.odom_T_base[:3, 3] for output in self.outputs])


def get_true_positions(count):
    return np.array([get_odom_T_base(tenths / 10)[:3, 3] for tenths in range(count)])


@pytest.mark.parametrize("degrees", [(0, 0, 0), (90, 0, 0), (180, 0, 45), (0, -90, 0)], ids=str)
def test_odometry_pipeline_base_trajectory_is_independent_of_imu_mounting(degrees):
    harness = PipelineHarness(SensorSimulator(make_pose((0.4, -0.3, 0.2), degrees))).send_events(0, 3)
    assert harness.outputs[0].base_frame == "base_link"
    assert harness.positions == pytest.approx(get_true_positions(31), abs=0.02)
    assert harness.log == []


def test_odometry_pipeline_reports_imu_gap_except_at_startup():
    harness = PipelineHarness()
    harness.deliver(
        event for event in harness.simulator.generate_events(0, 2) if event[1] == "frame" or event[0] > 0.25
    )
    assert (len(harness.outputs), harness.log) == (21, [])
    harness.deliver(
        event for event in harness.simulator.generate_events(2.01, 3) if event[1] == "frame" or event[0] > 2.4
    )
    assert any("IMU samples are missing" in line for line in harness.log)


def test_odometry_pipeline_levels_odom_by_base_without_imu():
    harness = PipelineHarness(SensorSimulator(make_pose(degrees=(90, 0, 0))), use_imu=False)
    harness.deliver(event for event in harness.simulator.generate_events(0, 3) if event[1] == "frame")
    assert harness.positions == pytest.approx(get_true_positions(31), abs=0.02)


def test_odometry_pipeline_reports_each_missing_or_invalid_calibration_input():
    harness = PipelineHarness(is_calibrated=False, base_frame="chassis", mode="stereo")
    assert "CameraInfo on left/camera_info" in harness.get_error()
    harness.resolver.add_camera_info("left", make_stub(make_camera_info() | {"k": np.zeros(9)}))
    assert "CameraInfo on right/camera_info" in harness.get_error()
    harness.resolver.add_camera_info("right", make_stub(make_camera_info("right", -BASELINE)))
    assert "waiting for the IMU" in harness.get_error()
    harness.resolver.set_imu_frame("imu")
    assert "K is zero" in harness.get_error()
    harness.resolver.add_camera_info("left", make_stub(make_camera_info()))
    assert "no transform between 'imu' and 'left'" in harness.get_error()
    harness.resolver.add_static_transforms(make_stub(harness.simulator.make_static_transforms()))
    assert "swapped" in harness.get_error()
    harness.resolver.add_camera_info("right", make_stub(make_camera_info("left", 0.0)))
    assert "baseline is zero" in harness.get_error()
    harness.resolver.add_camera_info("right", make_stub(make_camera_info("right", BASELINE)))
    assert "'chassis'" in harness.get_error()
    harness.resolver.add_static_transforms(
        make_stub({"transforms": [make_transform("chassis", "base_link", make_pose())]})
    )
    assert harness.get_error() == ""
    assert harness.send_events(0, 0.2).outputs[-1].base_frame == "chassis"


def test_odometry_pipeline_reports_static_link_from_odom():
    harness = PipelineHarness()
    harness.resolver.add_static_transforms(
        make_stub({"transforms": [make_transform("odom", "base_link", make_pose())]})
    )
    assert harness.send_events(0, 0.2).outputs[-1].base_frame == "base_link"
    assert "already gives base_link the parent odom" in harness.get_error()


def test_odometry_pipeline_rejects_rectified_images_with_distortion():
    harness = PipelineHarness()
    harness.resolver.require_undistorted("/left/image_rect")
    harness.resolver.add_camera_info("left", make_stub(make_camera_info() | {"d": np.array([-0.2, 0, 0, 0, 0])}))
    assert "rectified_images" in harness.get_error()


def test_odometry_pipeline_logs_monitor_fault_once():
    harness = PipelineHarness()
    events_in_g = [
        (time_s, event_type, [*data[:3], *np.divide(data[3:], 9.81)] if event_type == "imu" else data)
        for time_s, event_type, data in harness.simulator.generate_events(0, 2.2)
    ]
    assert sum("it is in g" in line for line in harness.deliver(events_in_g).log) == 1


def test_odometry_pipeline_needs_no_camera_info_or_tf_with_calibration_file(tmp_path):
    lens = {
        "camera_model": "pinhole",
        "intrinsics": [FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2],
        "resolution": [WIDTH, HEIGHT],
    }
    lens |= {"distortion_model": "radtan", "distortion_coeffs": [0, 0, 0, 0]}
    cameras = {"cam0": BASE_T_LEFT, "cam1": BASE_T_LEFT @ make_pose((BASELINE, 0, 0))}
    chain = {name: lens | {"T_cam_imu": np.linalg.inv(imu_T_camera).tolist()} for name, imu_T_camera in cameras.items()}
    (path := tmp_path / "camchain.yaml").write_text(yaml.safe_dump(chain))
    harness = PipelineHarness(is_calibrated=False, calibration=str(path)).send_events(0, 2)
    assert harness.positions == pytest.approx(get_true_positions(21), abs=0.02)
    assert harness.outputs[0].base_frame == "imu"
    assert (
        "imu_frame" in PipelineHarness(is_calibrated=False, calibration=str(path), base_frame="base_link").get_error()
    )


def test_odometry_pipeline_restarts_at_origin_after_backward_jump():
    harness = PipelineHarness().send_events(0, 2).send_events(0, 2)
    assert harness.positions == pytest.approx(np.tile(get_true_positions(21), (2, 1)), abs=0.02)
    assert harness.pipeline.restart_count == 1


def test_odometry_pipeline_restarts_at_last_pose_after_forward_jump():
    harness = PipelineHarness().send_events(0, 2).send_events(2.01, 3, shift_s=3600)
    assert harness.outputs[21].estimate.status == Status.INITIALIZING
    assert harness.positions[21] == pytest.approx(harness.positions[20])
    assert harness.positions == pytest.approx(get_true_positions(31), abs=0.15)


def test_odometry_pipeline_restarts_at_last_pose_after_divergence(monkeypatch):
    def diverge_once(matches):
        monkeypatch.undo()
        harness.pipeline.stage.engine.reset()
        raise ValueError("dropped a frame and reset the odometry")

    harness = PipelineHarness().send_events(0, 2)
    monkeypatch.setattr(harness.pipeline.stage.engine, "process", diverge_once)
    harness.send_events(2.01, 2.3)
    assert harness.positions[21] == pytest.approx(harness.positions[20])
    assert np.linalg.norm(harness.positions[20]) > 1


def test_odometry_pipeline_restarts_at_last_pose_after_very_long_frame_gap():
    harness = PipelineHarness().send_events(0, 2)
    static_sample = harness.simulator.make_imu_sample(0)
    harness.deliver((seconds, "imu", static_sample) for seconds in np.arange(2.05, 902, 0.09))
    harness.send_events(902, 902.3)
    assert harness.positions[21] == pytest.approx(harness.positions[20])


def test_odometry_pipeline_waits_for_imu_up_to_time_offset():
    harness = PipelineHarness(time_offset_s=0.05).send_events(0, 0.14)
    assert [item.estimate.stamp_ns for item in harness.outputs] == [to_stamp_ns(0)]
    assert harness.send_events(0.15, 0.15).outputs[1].estimate.time_offset_s == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize(
    ("corrupt", "text_fragment"),
    [
        (lambda base_T_left: make_pose(base_T_left[:3, 3]), "give its optical frame"),
        (np.linalg.inv, "it looks inverted"),
    ],
)
def test_odometry_pipeline_reports_wrong_extrinsic_in_tf(corrupt, text_fragment):
    harness = PipelineHarness()
    harness.resolver.add_static_transforms(
        make_stub({"transforms": [make_transform("base_link", "left", corrupt(BASE_T_LEFT))]})
    )
    assert any(text_fragment in line for line in harness.send_events(0, 6).log), harness.log


@pytest.mark.parametrize("pause_s", [3, 60])
def test_odometry_pipeline_coasts_and_recovers_continuously_after_frame_gap(pause_s):
    harness = PipelineHarness().send_events(0, 2)
    harness.deliver(event for event in harness.simulator.generate_events(2.01, 2.5) if event[1] == "imu")
    coasting = harness.pipeline.predict(to_stamp_ns(2.5))
    assert coasting.state.odom_T_base[:3, 3] == pytest.approx(get_odom_T_base(2.5)[:3, 3], abs=0.05)
    for seconds in np.arange(2.52, 2 + pause_s, 0.02):
        harness.deliver([(seconds, "imu", harness.simulator.make_imu_sample(seconds))])
        harness.pipeline.feed_imu()
    lost = harness.pipeline.predict(harness.pipeline.synchronizer.last_imu_ns)
    assert (coasting.estimate.status, lost.estimate.status) == (Status.COASTING, Status.LOST)
    variances = [item.state.pose_covariance[0, 0] for item in (harness.outputs[-1], coasting, lost)]
    assert variances[0] < variances[1] < variances[2]
    harness.send_events(2 + pause_s, 5 + pause_s)
    assert harness.outputs[-1].estimate.status == Status.TRACKING
    assert np.linalg.norm(np.diff(harness.positions[-10:], axis=0), axis=1).max() < 0.15


def test_odometry_pipeline_uses_wheel_odometry_during_blackout():
    errors = []
    for has_wheels in False, True:
        harness = PipelineHarness(use_imu=False, wheel_velocity_sigma=0.01)
        harness.resolver.add_static_transforms(make_stub({"transforms": [make_transform("base_link", "axle", AXLE)]}))
        for seconds in np.arange(21) / 10:
            if has_wheels:
                harness.pipeline.add_twist(to_stamp_ns(seconds), "axle", compute_twist(seconds, AXLE), np.zeros((6, 6)))
            harness.deliver(
                [(seconds, "frame", harness.simulator.make_matches(seconds) if seconds < 0.8 else NO_MATCHES)]
            )
        errors.append(np.linalg.norm(harness.positions[-1] - get_odom_T_base(2)[:3, 3]))
    assert errors[1] < 0.2 * errors[0]
    assert harness.outputs[-1].state.twist[:3] == pytest.approx(compute_twist(2)[:3], abs=0.01)
    harness.pipeline.add_twist(to_stamp_ns(2.1), "trailer", np.zeros(6), np.eye(6))
    assert "'trailer'" in harness.log[-1]


def test_odometry_pipeline_reset_discards_queued_frames():
    harness = PipelineHarness().send_events(0, 1)
    harness.pipeline.synchronizer.add_frame(to_stamp_ns(1.05), make_stub(harness.simulator.make_matches(1.05)))
    harness.pipeline.reset(make_pose((3, 4, 0), (0, 0, 90)))
    assert harness.pipeline.predict(to_stamp_ns(1.02)) is None
    after = harness.send_events(1.01, 1.2).outputs[11]
    assert after.estimate.stamp_ns == to_stamp_ns(1.1)
    assert after.state.odom_T_base[:3, 3] == pytest.approx((3, 4, 0))
    assert after.state.odom_T_base[1, 0] > 0.95
    assert not after.estimate.inliers.any()


def test_odometry_pipeline_drops_invalid_frames_and_keeps_mask_order():
    harness = PipelineHarness().send_events(0, 1)
    too_many = NO_MATCHES | {"ids": np.arange(MAX_MATCHES + 1), "pixels": np.zeros(2 * MAX_MATCHES + 2)}
    corrupted = harness.simulator.make_matches(1.4)
    corrupted["pixels"][6], corrupted["ids"][8] = np.nan, corrupted["ids"][7]
    frames = {
        1.1: NO_MATCHES,
        1.2: too_many,
        1.3: harness.simulator.make_matches(1.3) | {"depths": [1.0]},
        1.4: corrupted,
    }
    harness.deliver(
        (time_s, event_type, frames[time_s] if event_type == "frame" else data)
        for time_s, event_type, data in harness.simulator.generate_events(1.01, 1.4)
    )
    empty, last = (output.estimate for output in harness.outputs[11:])
    assert harness.pipeline.diagnostics.counts["dropped frames"] == 2
    assert len(empty.inliers) == 0
    assert last.ids.tolist() == corrupted["ids"].tolist()
    assert not last.inliers[[3, 8]].any()
    assert last.inliers.mean() > 0.8


def inject_faults(events, rng, fraction):
    """Reorders, repeats, loses and corrupts a fraction of the messages."""
    result = []
    for index, (seconds, event_type, data) in enumerate(events):
        fault_index = rng.integers(5) if rng.random() < fraction else None
        if fault_index == 0:
            continue
        if fault_index == 1 and event_type == "imu":
            data = [*data[:5], rng.choice([np.nan, np.inf])]
        elif fault_index == 1:
            invalid_values = rng.choice([np.nan, np.inf, -1e30], len(data["pixels"]))
            data = data | {
                "pixels": np.where(rng.random(len(invalid_values)) < rng.random(), invalid_values, data["pixels"])
            }
        elif fault_index == 2:
            result.append((index + rng.integers(30), (seconds, event_type, data)))
        elif fault_index == 3:
            result.append((index - 0.5, (seconds + rng.choice([-1e3, 1e3, 1e6]) * rng.random(), event_type, data)))
        result.append((index + (rng.integers(30) if fault_index == 4 else 0), (seconds, event_type, data)))
    return [event for _, event in sorted(result, key=lambda item: item[0])]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.sampled_from([0.02, 0.1, 0.3]))
def test_odometry_pipeline_stays_finite_and_consistent_on_corrupted_stream(seed, fraction):
    harness = PipelineHarness(SensorSimulator(outlier_fraction=0.1, seed=seed))
    events = list(harness.simulator.generate_events(0, 3))
    harness.deliver(events[:2] + inject_faults(events[2:], np.random.default_rng(seed), fraction))
    assert len(harness.outputs) > 15
    assert harness.pipeline.restart_count == 0
    for output in harness.outputs:
        state, seconds = output.state, (output.estimate.stamp_ns - to_stamp_ns(0)) / 1e9
        assert np.isfinite(state.odom_T_base).all() and np.isfinite(state.twist).all()
        assert np.linalg.eigvalsh(state.pose_covariance).min() > 0
        if output.estimate.status == Status.TRACKING:
            error = np.linalg.norm((state.odom_T_base - get_odom_T_base(seconds))[:3, 3])
            assert error < 0.05 + 5 * np.sqrt(np.trace(state.pose_covariance[:3, :3]))


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "config").glob("*.yaml")), ids=lambda p: p.stem)
def test_settings_load_packaged_config_and_parameter_overrides_it(path):
    loaded = read_settings(Settings, {"config": path, "gyro_noise_density": 1, "use_sim_time": True})
    assert loaded.gyro_noise_density == 1.0
    assert loaded != Settings(gyro_noise_density=1)
