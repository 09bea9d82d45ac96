"""The nodes' calibration from /tf, from files and from unusual CameraInfo, without ROS."""

import numpy as np
import pytest
import yaml
from sensor_simulator import (
    BASE_T_LEFT,
    BASELINE,
    FOCAL,
    HEIGHT,
    WIDTH,
    get_odom_T_base,
    make_camera_info,
    make_pose,
    make_stub,
    make_transform,
    to_stamp_ns,
)
from test_odometry_pipeline import PipelineHarness, get_true_positions
from test_tracker_pipeline import TEXTURE, make_image, make_tracker_pipeline, track_frame

from cunls_ros.nodes.tracker_pipeline import TrackerPipeline
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.settings import Settings


def make_harness_without_tf(**parameters):
    harness = PipelineHarness(is_calibrated=False, **parameters)
    harness.resolver.add_camera_info("left", make_stub(make_camera_info()))
    harness.resolver.add_camera_info("right", make_stub(make_camera_info("right", BASELINE)))
    harness.resolver.set_imu_frame("imu")
    return harness


def run_with_dynamic_tf(harness, get_links):
    for event in harness.simulator.generate_events(0, 2):
        if event[1] == "frame":
            links = [make_transform(*link) for link in get_links(event[0])]
            for link in links:
                link["header"]["stamp"] = dict(
                    zip(("sec", "nanosec"), divmod(to_stamp_ns(event[0]), 10**9), strict=True)
                )
            harness.resolver.add_dynamic_transforms(make_stub({"transforms": links}))
        harness.deliver([event])
    return harness


def write_chain(directory, topics, has_imu=True):
    """Each camera is `BASELINE` to the right of the one before it, and the last two are the simulated stereo pair."""
    chain = {}
    for index, topic in enumerate(topics):
        section = {"intrinsics": [FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2], "resolution": [WIDTH, HEIGHT]}
        section |= {"distortion_model": "none", "rostopic": topic, "T_cn_cnm1": make_pose((-BASELINE, 0, 0)).tolist()}
        imu_T_camera = BASE_T_LEFT @ make_pose((BASELINE * (index + 2 - len(topics)), 0, 0))
        chain[f"cam{index}"] = section | ({"T_imu_cam": imu_T_camera.tolist()} if has_imu else {})
    (directory / "chain.yaml").write_text(yaml.safe_dump(chain))
    return str(directory / "chain.yaml")


def test_resolver_finds_base_through_nested_constant_links_on_tf():
    def get_links(seconds):
        sensor_links = (
            ("base_link", "imu", make_pose()),
            ("base_link", "mount", BASE_T_LEFT),
            ("mount", "left", make_pose()),
        )
        return ("map", "base_link", get_odom_T_base(seconds)), *sensor_links

    harness = run_with_dynamic_tf(make_harness_without_tf(), get_links)
    assert {output.base_frame for output in harness.outputs} == {"base_link"}
    assert harness.positions == pytest.approx(get_true_positions(21), abs=0.02)


@pytest.mark.parametrize(("parent", "start_s"), [("world", 0), ("mocap", 1)])
def test_resolver_uses_imu_as_base_under_moving_parent(parent, start_s):
    def get_links(seconds):
        parent_T_imu = make_pose((3, 1, 0), (0, 0, 40)) @ get_odom_T_base(seconds + start_s)
        return (parent, "imu", parent_T_imu), (parent, "left", parent_T_imu @ BASE_T_LEFT)

    harness = run_with_dynamic_tf(make_harness_without_tf(), get_links)
    assert {output.base_frame for output in harness.outputs} == {"imu"}
    assert harness.positions == pytest.approx(get_true_positions(21), abs=0.02)


def test_resolver_stops_output_and_reports_moving_joint():
    def get_links(seconds):
        return ("imu", "pan", make_pose(degrees=(0, 0, 30 * max(seconds - 1, 0)))), ("pan", "left", BASE_T_LEFT)

    harness = run_with_dynamic_tf(make_harness_without_tf(), get_links)
    assert len(harness.outputs) == 11
    assert "moving links between them: imu -> pan" in harness.get_error()


def test_node_reports_contradictory_baseline_and_recovers():
    harness = PipelineHarness()
    harness.resolver.add_static_transforms(
        make_stub({"transforms": [make_transform("left", "right", make_pose((0.07, 0, 0)))]})
    )
    assert harness.send_events(0, 0.5).outputs == []
    assert "P gives 0.2 m (right camera at 0.2, 0, 0), but TF gives 0.07 m" in harness.get_error()
    harness.resolver.add_static_transforms(
        make_stub({"transforms": [make_transform("left", "right", make_pose((BASELINE, 0, 0)))]})
    )
    assert len(harness.send_events(0.51, 1).outputs) == 11


def test_node_reports_non_invertible_distortion():
    harness = PipelineHarness()
    harness.resolver.add_camera_info(
        "left", make_stub(make_camera_info() | {"d": np.array([12.0, -30, 21, 11.9, -29.6])})
    )
    assert "k1 = 12, k2 = -30, p1 = 21" in harness.get_error()


def test_node_selects_chain_cameras_by_topic_and_reports_other_cameras(tmp_path):
    path = write_chain(tmp_path, ["/rear/image", "/a/image", "/b/image"])
    harness = PipelineHarness(
        is_calibrated=False, calibration=path, left_image_topic="/a/image", right_image_topic="/b/image"
    )
    assert harness.send_events(0, 2).positions == pytest.approx(get_true_positions(21), abs=0.02)
    assert harness.pipeline.rig.body_T_left == pytest.approx(BASE_T_LEFT)
    harness = PipelineHarness(
        is_calibrated=False, calibration=path, left_image_topic="/c/image", right_image_topic="/d/image"
    )
    assert harness.send_events(0, 0.5).outputs == []
    assert "come from /c/image and /d/image, but the chain's rostopics are other cameras" in harness.get_error()
    harness = PipelineHarness(is_calibrated=False, calibration=path)
    harness.resolver.check_image_topics("/a/image", "/b/image")
    assert "instead of remapping" in harness.get_error()


@pytest.mark.parametrize("use_imu", [False, True])
def test_resolver_mounts_camera_only_chain_by_tf(tmp_path, use_imu):
    path = write_chain(tmp_path, ["left/image", "right/image"], has_imu=False)
    harness = PipelineHarness(calibration=path, use_imu=use_imu)
    harness.resolver.set_camera_frame("left")
    assert harness.send_events(0, 2).positions == pytest.approx(get_true_positions(21), abs=0.02)


def test_tracker_resamples_depth_at_half_resolution():
    pipeline, log = make_tracker_pipeline(is_stereo=False)
    pipeline.resolver.add_camera_info("depth", make_stub(make_camera_info() | {"binning_x": 2, "binning_y": 2}))
    depth = np.tile(1 / (0.2 + np.arange(0, WIDTH, 2, dtype=np.float32) / 1000), (HEIGHT // 2, 1))
    matches = track_frame(pipeline, 0, make_image(TEXTURE), depth=make_image(depth, "32FC1"))
    assert matches.depths == pytest.approx(1 / (0.2 + matches.pixels[:, 0] / 1000), rel=1e-3)
    assert log == []


def test_tracker_publishes_rectified_roi_matches_in_raw_roi_pixels():
    # P magnifies by 1.25, so the raw ROI from (120, 80) to (520, 400) becomes (70, 40) to (570, 440).
    info = make_camera_info() | {
        "roi": {"x_offset": 120, "y_offset": 80, "width": 400, "height": 320, "do_rectify": True}
    }
    info["p"][[0, 5]] *= 1.25
    results = []
    for geometry in info, make_camera_info() | {"width": 500, "height": 400}:
        settings = Settings(device="cpu", use_imu=False, max_wait_ms=0, rectified_images=True)
        pipeline = TrackerPipeline(settings, Diagnostics(pytest.fail))
        pipeline.resolver.add_camera_info("left", make_stub(geometry))
        results.append(track_frame(pipeline, 0, make_image(TEXTURE[40:440, 70:570].copy())).pixels)
    assert results[0] == pytest.approx(results[1] + (70 - 120, 40 - 80), abs=1e-3)
