"""The tracker node's logic with the real tracker, and without ROS."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from sensor_simulator import BASELINE, HEIGHT, WIDTH, make_camera_info, make_stub, to_stamp_ns

from cunls_ros.nodes.tracker_pipeline import TrackerPipeline
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.settings import Settings

TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 255, (60, 80), np.uint8), (WIDTH, HEIGHT))


def make_image(pixels, encoding="mono8"):
    height, width = pixels.shape
    layout = {"height": height, "width": width, "step": pixels.strides[0], "is_bigendian": 0}
    return make_stub({"encoding": encoding, "data": pixels.tobytes(), **layout})


def make_tracker_pipeline(is_stereo):
    log = []
    pipeline = TrackerPipeline(Settings(device="cpu", use_imu=False, max_wait_ms=0), Diagnostics(log.append))
    pipeline.resolver.add_camera_info("left", make_stub(make_camera_info()))
    if is_stereo:
        pipeline.resolver.add_camera_info("right", make_stub(make_camera_info("right", BASELINE)))
    return pipeline, log


def track_frame(pipeline, seconds, left, **secondaries):
    for name, message in secondaries.items():
        pipeline.synchronizer.add_secondary(name, to_stamp_ns(seconds + 0.001), message)
    pipeline.synchronizer.add_frame(to_stamp_ns(seconds), left)
    return (output := pipeline.process_next_frame()) and output.matches


def test_tracker_pipeline_pairs_images_1_ms_apart_and_tracks_unpaired_image():
    pipeline, log = make_tracker_pipeline(is_stereo=True)
    pair = track_frame(pipeline, 0, make_image(TEXTURE), right=make_image(np.roll(TEXTURE, -12, axis=1)))
    assert np.nanmedian(pair.pixels - pair.right_pixels, axis=0) == pytest.approx((12, 0), abs=0.1)
    single = track_frame(pipeline, 0.1, make_image(TEXTURE))
    assert single.right_pixels is None
    assert np.isin(pair.ids, single.ids).mean() > 0.9
    assert log == []


@pytest.mark.parametrize(("encoding", "value"), [("16UC1", np.uint16(2500)), ("32FC1", np.float32(2.5))])
def test_tracker_pipeline_converts_depth_to_meters_and_ignores_holes(encoding, value):
    depth = np.full((HEIGHT, WIDTH), value)
    depth[:, : WIDTH // 2] = 0
    matches = track_frame(
        make_tracker_pipeline(is_stereo=False)[0], 0, make_image(TEXTURE), depth=make_image(depth, encoding)
    )
    assert np.unique(matches.depths[matches.pixels[:, 0] > WIDTH / 2 + 5]) == pytest.approx([2.5])
    assert set(np.isnan(matches.depths[matches.pixels[:, 0] < WIDTH / 2 - 5])) == {True}


def test_tracker_pipeline_reports_wrong_image_size_and_continues():
    pipeline, log = make_tracker_pipeline(is_stereo=True)
    assert track_frame(pipeline, 0, make_image(TEXTURE[::2, ::2].copy())) is None
    assert "(240, 320)" in log[0] and "(480, 640)" in log[0]
    assert len(track_frame(pipeline, 0.1, make_image(TEXTURE)).ids) > 100


# It runs in a separate process, where no other test has loaded a kernel.
NO_COMPILER_PROGRAM = """
import os, sys
from test_odometry_pipeline import *
from test_tracker_pipeline import *
harness, (pipeline, _) = PipelineHarness(), make_tracker_pipeline(is_stereo=False)
os.environ.update(CXX="no-such-compiler", CUNLS_ROS_CACHE=sys.argv[1])
for model, distortion in ("equidistant", [0.01, 0, 0, 0]), ("rational_polynomial", [0.001] * 8):
    lens = {"distortion_model": model, "d": np.array(distortion)}
    left_info, right_info = (make_stub(make_camera_info("left", baseline) | lens) for baseline in (0, 0.2))
    harness.resolver.add_camera_info("right", right_info)
    pipeline.resolver.add_camera_info("left", left_info)
    depth = make_image(np.ones(TEXTURE.shape, "f4"), "32FC1")
    assert len(track_frame(pipeline, len(distortion) / 40, make_image(TEXTURE), depth=depth).ids)
    harness.resolver.add_camera_info("left", left_info)
    harness.pipeline.add_twist(to_stamp_ns(0), "", np.zeros(6), np.eye(6))
    assert harness.send_events(0, 2).pipeline.predict(to_stamp_ns(2.05))
"""


def test_pipelines_need_no_compiler_after_construction_for_any_calibration(tmp_path):
    paths = os.pathsep.join(map(str, (Path(__file__).parent, Path(__file__).parents[2], *sys.path)))
    subprocess.run(
        [sys.executable, "-c", NO_COMPILER_PROGRAM, tmp_path], env=os.environ | {"PYTHONPATH": paths}, check=True
    )
