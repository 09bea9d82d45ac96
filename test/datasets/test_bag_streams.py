"""Images and IMU samples as drivers publish them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from bag_builder import BagBuilder, make_pose, make_tf_message, replace_pixels
from numpy.testing import assert_allclose, assert_array_equal

from cunls_ros.datasets import open_sequence
from cunls_ros.io.messages.stream import make_header, make_message
from cunls_ros.sensors.imu_merger import ImuMerger
from cunls_ros.sensors.pairing import pair_images
from cunls_ros.simulation.simulator import simulate_sequence

MS = 1_000_000


def test_16_bit_images_with_offset_track_accurately(stereo_bag, run_odometry):
    for topic in "/left/image", "/right/image":
        stereo_bag.map_topic(
            topic,
            lambda image: replace_pixels(image, image.data.reshape(240, 320) + np.uint16(21000), encoding="mono16"),
        )
    assert run_odometry(stereo_bag.write())["accuracy"]["ate_m"] < 0.01


@pytest.mark.parametrize("step", [2, 4])
def test_registered_depth_is_resampled_to_left_image(rgbd_bag, run_odometry, step):
    def scale_info(info):
        scale = np.array([[1 / step], [1 / step], [1]])
        matrices = {name: (getattr(info, name).reshape(3, -1) * scale).ravel() for name in "kp"}
        return replace(info, width=320 // step, height=240 // step, **matrices)

    rgbd_bag.map_topic("/depth/camera_info", scale_info)
    rgbd_bag.map_topic(
        "/depth/image", lambda image: replace_pixels(image, image.data.view("f4").reshape(240, 320)[::step, ::step])
    )
    depth, expected = (next(each.frames()).depth for each in (open_sequence(rgbd_bag.write()), rgbd_bag.sequence))
    errors = np.abs(depth / expected - 1)[:-step, :-step]
    assert np.isfinite(errors).mean() > 0.9
    assert np.nanmedian(errors) < 1e-4 and np.nanpercentile(errors, 99.9) < 0.03
    assert run_odometry(rgbd_bag.path)["accuracy"]["ate_m"] < 0.01


def test_smaller_depth_without_camera_info_names_both_resolutions(rgbd_bag):
    rgbd_bag.pop_topic("/depth/camera_info")
    rgbd_bag.map_topic("/depth/image", lambda image: replace_pixels(image, np.ones((120, 160), np.float32)))
    with pytest.raises(ValueError, match="depth image is 160x120, but the left camera is 320x240"):
        list(open_sequence(rgbd_bag.write()).frames())


@pytest.mark.parametrize("roi_type", ["rectified roi", "raw roi"])
def test_rectified_image_with_do_rectify_gets_matching_principal_point(rgbd_bag, roi_type):
    K, D = np.array([[190.0, 0, 150], [0, 190, 125], [0, 0, 1]]), np.array([-0.1, 0.02, 0, 0, 0])
    P = rgbd_bag.get_messages("/left/camera_info")[0].p.reshape(3, 4)
    corners = cv2.undistortPoints(np.float64([[[40, 20]], [[300, 20]], [[40, 220]], [[300, 220]]]), K, D, P=P)[:, 0]
    (x0, y0), (x1, y1) = np.ceil(corners.min(axis=0)).astype(int), np.floor(corners.max(axis=0)).astype(int)
    if roi_type == "raw roi":
        x0, y0, x1, y1 = 40, 20, 300, 220
    roi = make_message("sensor_msgs/RegionOfInterest", 40, 20, 200, 260, True)
    for name, dtype in ("left", "u1"), ("depth", "f4"):
        rgbd_bag.map_topic(f"/{name}/camera_info", lambda info: replace(info, k=K.ravel(), d=D, roi=roi))
        images = rgbd_bag.pop_topic(f"/{name}/image")
        crops = [
            (stamp, replace_pixels(each, each.data.view(dtype).reshape(240, 320)[y0:y1, x0:x1]))
            for stamp, each in images
        ]
        rgbd_bag.add_topic(f"/{name}/image_rect", crops)
    sequence = open_sequence(rgbd_bag.write())
    left = sequence.rig.left
    assert (left.fx, left.cx, left.cy, left.width, left.height) == (160, 160 - x0, 120 - y0, x1 - x0, y1 - y0)
    assert_array_equal(next(sequence.frames()).depth, next(rgbd_bag.sequence.frames()).depth[y0:y1, x0:x1])


@pytest.mark.parametrize("delay_ms", [-150, 0, 150])
def test_pairing_selects_nearest_stamp_in_any_arrival_order(delay_ms):
    rng = np.random.default_rng(0)
    left_ms = np.delete(1000 + np.arange(300) * 33 + rng.integers(-3, 4, 300), np.s_[100:109])
    depth_ms = np.delete(1000 + np.arange(290) * 34 + rng.integers(-3, 4, 290), np.s_[200:203])
    items = [(int(ms) * MS, is_left, ms) for is_left, stream in ((True, left_ms), (False, depth_ms)) for ms in stream]
    items.sort(key=lambda item: item[2] + delay_ms * item[1])
    nearest_ms = depth_ms[np.abs(left_ms[:, None] - depth_ms).argmin(axis=1)]
    expected = [(ms, depth if abs(depth - ms) <= 25 else None) for ms, depth in zip(left_ms, nearest_ms, strict=True)]
    assert [(left, depth) for _, left, depth in pair_images(items, 25 * MS)] == expected


def test_unsynchronized_depth_with_gap_is_paired_by_default(run_odometry, tmp_path):
    source = simulate_sequence(tmp_path / "room", seconds=2, seed=1, width=320, height=240, frame_rate_hz=30)
    bag, rng = BagBuilder(source, tmp_path / "bag", mode="rgbd"), np.random.default_rng(0)
    bag.pop_topic("/imu")
    for name in "left", "depth":
        images = bag.pop_topic(f"/{name}/image")
        del images[30:38]
        if name == "depth":
            offsets_ns = np.round(15 * MS * np.cos(np.arange(len(images)) / 12) + rng.uniform(-MS, MS, len(images)))
            stamps_ns = [stamp_ns + int(offset) for (stamp_ns, _), offset in zip(images, offsets_ns, strict=True)]
            images = [
                (stamp_ns, replace(image, header=make_header(stamp_ns, "left_optical")))
                for stamp_ns, (_, image) in zip(stamps_ns, images, strict=True)
            ]
        bag.add_topic(f"/{name}/image", images)
    assert all(frame.depth is not None for frame in open_sequence(bag.write()).frames())
    report = run_odometry(bag.path)
    assert (report["frames"], report["dropped_frames"], report["status"]["COASTING"]) == (52, 0, 0)
    assert report["accuracy"]["ate_m"] < 0.01


def test_separate_gyro_and_accelerometer_topics_are_merged(stereo_bag, run_odometry):
    imu_T_accel, zero = (
        make_pose(rotation_vector=(0, 0, np.pi / 2)),
        make_message("geometry_msgs/Vector3", 0.0, 0.0, 0.0),
    )
    samples = stereo_bag.pop_topic("/imu")
    stereo_bag.add_topic("/gyro/sample", [(stamp, replace(each, linear_acceleration=zero)) for stamp, each in samples])
    imu = stereo_bag.sequence.imu
    for stamp_ns, accel in zip(imu.stamps_ns[::2].tolist(), imu.accel[::2] @ imu_T_accel[:3, :3], strict=True):
        fields = {"angular_velocity": zero, "linear_acceleration": make_message("geometry_msgs/Vector3", *accel)}
        message = replace(samples[0][1], header=make_header(stamp_ns, "accel"), **fields)
        stereo_bag.add_topic("/accel/sample", [(stamp_ns + 30 * MS, message)])
    stereo_bag.add_topic("/tf_static", [(2, make_tf_message(2, ("imu", "accel", imu_T_accel)))])
    merged = open_sequence(stereo_bag.write()).imu
    assert_array_equal(merged.stamps_ns, imu.stamps_ns)
    assert_array_equal(merged.gyro, imu.gyro)
    expected = [np.interp(imu.stamps_ns, imu.stamps_ns[::2], axis[::2]) for axis in imu.accel.T]
    assert_allclose(merged.accel.T, expected, atol=1e-9)
    assert run_odometry(stereo_bag.path)["accuracy"]["ate_m"] < 0.015


@pytest.mark.parametrize("accel_delay_ms", [-40, 0, 40])
def test_imu_merger_skips_accelerometer_gap_and_follows_time_jump(accel_delay_ms):
    gyro_ms, accel_ms = range(1, 990, 5), [ms for ms in range(0, 1000, 16) if not 400 < ms < 640]
    events = sorted([(ms, True, ms) for ms in gyro_ms] + [(ms + accel_delay_ms, False, ms) for ms in accel_ms])
    merger, samples = ImuMerger(), []
    for _, is_gyro, ms in events * 2:
        samples += merger.add_gyro(ms * MS, (ms, 0, 0)) if is_gyro else merger.add_accel(ms * MS, (2 * ms, 0, 0))
    expected_ms = [ms for ms in gyro_ms if not 400 < ms < 640] * 2
    assert [stamp_ns // MS for stamp_ns, _ in samples] == expected_ms
    assert_allclose([readings for _, readings in samples], np.outer(expected_ms, (1, 0, 0, 2, 0, 0)))
