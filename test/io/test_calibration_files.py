"""Kalibr chains and ROS camera_info files."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from bag_builder import make_pose, replace_pixels
from numpy.testing import assert_allclose

from cunls_ros.datasets import open_sequence
from cunls_ros.datasets.tartanair import BODY_T_OPTICAL
from cunls_ros.geometry import Camera
from cunls_ros.io.bag_writer import write_bag
from cunls_ros.io.calibration import load_calibration, read_calibration
from cunls_ros.io.camera_selection import ImageTopics

PINHOLE = {"camera_model": "pinhole", "intrinsics": [160, 160, 160, 120], "distortion_model": "none"}
STEREO_TOPICS = "/left/image", "/right/image"


def write_chain(directory, cameras, lens=PINHOLE, has_imu=True):
    """`cameras` has each camera's rostopic and its x in the left camera's frame."""
    chain, previous_x_m = {}, 0
    for index, (topic, x_m) in enumerate(cameras):
        chain[f"cam{index}"] = section = {**lens, "resolution": [320, 240], "rostopic": topic}
        if has_imu:
            section["T_cam_imu"] = np.linalg.inv(BODY_T_OPTICAL @ make_pose((x_m, 0, 0))).tolist()
            section["timeshift_cam_imu"] = index * 1e-4
        if index:
            section["T_cn_cnm1"] = make_pose((previous_x_m - x_m, 0, 0)).tolist()
        previous_x_m = x_m
    chain["imu0"] = {"gyroscope_noise_density": 2e-3, "accelerometer_noise_density": 2e-2}
    chain["imu0"] |= {"gyroscope_random_walk": 2e-5, "accelerometer_random_walk": 3e-3}
    (directory / "chain.yaml").write_text(yaml.safe_dump(chain))
    return directory / "chain.yaml"


def write_camera_info(path, K, D, R, P):
    matrices = {"camera_matrix": K, "distortion_coefficients": D, "rectification_matrix": R, "projection_matrix": P}
    content = {name: {"rows": len(each), "data": np.ravel(each).tolist()} for name, each in matrices.items()}
    path.write_text(
        yaml.safe_dump(content | {"image_width": 320, "image_height": 240, "distortion_model": "plumb_bob"})
    )
    return path


@pytest.mark.parametrize(
    ("cameras", "left_index"),
    [
        ([("/narrow/left/image", 0.05), ("/narrow/right/image", 0.17), ("/left/image", 0), ("/right/image", 0.25)], 2),
        ([("/right/image", 0.25), ("/left/image", 0)], 1),
        ([("/rear/image", -1), ("left/image_raw", 0), ("right/image_raw", 0.25)], 1),
        ([("/cam0/image_raw", 0), ("/cam1/image_raw", 0.25)], 0),
        ([("", 0), ("", 0.25)], 0),
    ],
)
def test_chain_cameras_are_selected_by_rostopic(stereo_bag, tmp_path, cameras, left_index):
    rig = open_sequence(stereo_bag.write(), calibration=write_chain(tmp_path, cameras)).rig
    assert_allclose(rig.body_T_left, stereo_bag.sequence.rig.body_T_left, atol=1e-12)
    assert_allclose(rig.body_T_right, stereo_bag.sequence.rig.body_T_right, atol=1e-12)
    assert rig.time_offset_s == left_index * 1e-4


@pytest.mark.parametrize(
    ("rostopics", "topics"),
    [
        (["/narrow/left/image", "/narrow/right/image"], ImageTopics(STEREO_TOPICS)),
        (["/left/image", "/rear/image"], ImageTopics(STEREO_TOPICS)),
        (["/left/image_raw", "/right/image_raw"], ImageTopics(("/left/image_rect", "/right/image_rect"))),
        (["/cam0/image_raw", "/cam1/image_raw", "/cam2/image_raw"], ImageTopics(STEREO_TOPICS)),
        (["/cam0/image_raw", "/cam1/image_raw"], ImageTopics(STEREO_TOPICS, recorded_names=["/cam0/image_raw"])),
    ],
)
def test_chain_of_other_cameras_is_rejected(tmp_path, rostopics, topics):
    path = write_chain(tmp_path, [(topic, 0.1 * index) for index, topic in enumerate(rostopics)])
    with pytest.raises(ValueError, match=f"come from {topics.names[0]} and .*cam0 has {rostopics[0]}"):
        read_calibration(path, True, topics)


def test_chain_with_contradictory_extrinsics_is_rejected(tmp_path):
    chain = yaml.safe_load((path := write_chain(tmp_path, zip(STEREO_TOPICS, (0, 0.25), strict=True))).read_text())
    chain["cam1"]["T_cn_cnm1"][0][3] = -0.12
    path.write_text(yaml.safe_dump(chain))
    with pytest.raises(ValueError, match=r"cam1: .*T_cam_imu gives 0.25 m .* T_cn_cnm1 gives 0.12 m"):
        load_calibration(path)


def test_camera_only_chain_runs_without_imu_and_tf(stereo_bag, run_odometry, tmp_path):
    path = write_chain(tmp_path, zip(STEREO_TOPICS, (0, 0.25), strict=True), has_imu=False)
    stereo_bag.pop_topic("/tf_static")
    (tmp_path / "rig.yaml").write_text("use_imu: false")
    report = run_odometry(stereo_bag.write(), "--calibration", path, "--config", tmp_path / "rig.yaml")
    assert report["accuracy"]["ate_m"] < 0.01
    with pytest.raises(ValueError, match=r"T_cam_imu is missing.*use_imu"):
        open_sequence(stereo_bag.path, calibration=path)
    assert_allclose(load_calibration(path, use_imu=False).body_T_right, make_pose((0.25, 0, 0)))


def test_camera_only_chain_takes_imu_extrinsic_from_recording(stereo_bag, simulated, euroc, tmp_path):
    path = write_chain(tmp_path, zip(STEREO_TOPICS, (0, 0.2), strict=True), has_imu=False)
    for source in stereo_bag.write(), simulated, euroc:
        sequence = open_sequence(source, calibration=path)
        assert_allclose(sequence.rig.body_T_right, BODY_T_OPTICAL @ make_pose((0.2, 0, 0)), atol=1e-12)
        assert len(sequence.imu) == len(stereo_bag.sequence.imu)


@pytest.mark.parametrize(
    ("projection", "intrinsics", "distortion_model", "coefficients", "expected_model", "expected_distortion"),
    [
        ("ds", [-0.17, 0.59, 200, 201], "none", [], "ds", (-0.17, 0.59)),
        ("eucm", [0.6, 1.1, 240, 241], "none", [], "eucm", (0.6, 1.1)),
        ("omni", [1.2, 520, 521], "radtan", [-0.1, 0.05, 1e-3, 0], "omni", (1.2, -0.1, 0.05, 1e-3, 0)),
        ("omni", [1.2, 520, 521], "none", [], "omni", (1.2,)),
        ("pinhole", [220, 221], "fov", [0.9], "fov", (0.9,)),
    ],
)
def test_wide_angle_chain_tracks_distorted_images_and_round_trips_through_bag(
    stereo_bag,
    run_odometry,
    tmp_path,
    projection,
    intrinsics,
    distortion_model,
    coefficients,
    expected_model,
    expected_distortion,
):
    camera = Camera(*intrinsics[-2:], 161, 119, 320, 240, expected_model, expected_distortion)
    source_pixels = camera.normalize(np.indices((240, 320))[::-1].reshape(2, -1).T) * 160 + (160, 120)
    source_map = source_pixels.reshape(240, 320, 2).astype(np.float32)
    for topic in STEREO_TOPICS:
        stereo_bag.map_topic(
            topic,
            lambda image: replace_pixels(
                image, cv2.remap(image.data.reshape(240, 320), source_map, None, cv2.INTER_CUBIC)
            ),
        )
    lens = {"camera_model": projection, "intrinsics": [*intrinsics, 161, 119], "distortion_model": distortion_model}
    path = write_chain(tmp_path, zip(STEREO_TOPICS, (0, 0.25), strict=True), lens | {"distortion_coeffs": coefficients})
    assert run_odometry(stereo_bag.write(), "--calibration", path)["accuracy"]["ate_m"] < 0.015
    write_bag(tmp_path / "copy", open_sequence(stereo_bag.path, calibration=path))
    assert open_sequence(tmp_path / "copy").rig.right == load_calibration(path).right == camera


@pytest.mark.parametrize("name", ["", "left.yaml"])
def test_camera_info_pair_matches_opencv_stereo_calibration(tmp_path, name):
    K, D = np.array([[200.0, 0, 158], [0, 201, 122], [0, 0, 1]]), np.array([-0.2, 0.05, 1e-3, -2e-3, 0.01])
    right_T_left = make_pose((-0.12, 0.004, 0.002), (0.02, -0.03, 0.01))
    R1, R2, P1, P2, *_ = cv2.stereoRectify(K, D, K, D, (320, 240), right_T_left[:3, :3], right_T_left[:3, 3:])
    write_camera_info(tmp_path / "left.yaml", K, D, R1, P1)
    write_camera_info(tmp_path / "right.yaml", K, D, R2, P2)
    rig = load_calibration(tmp_path / name, use_imu=False)
    assert rig.left == rig.right == Camera(200, 201, 158, 122, 320, 240, "radtan", D)
    assert_allclose(rig.right_T_left, right_T_left, atol=1e-9)
    rectified = read_calibration(tmp_path / name, is_rectified=True).rig
    assert rectified.left == Camera(P1[0, 0], P1[1, 1], P1[0, 2], P1[1, 2], 320, 240)


def test_single_camera_info_file_is_accepted_only_for_rgbd(rgbd_bag, simulated, tmp_path):
    K = np.array([[161.0, 0, 160], [0, 162, 120], [0, 0, 1]])
    path = write_camera_info(tmp_path / "camera.yaml", K, np.zeros(5), np.eye(3), np.c_[K, np.zeros(3)])
    rig = open_sequence(rgbd_bag.write(), calibration=path).rig
    assert rig.left == replace(rgbd_bag.sequence.rig.left, fx=161, fy=162)
    assert_allclose(rig.body_T_left, BODY_T_OPTICAL, atol=1e-12)
    with pytest.raises(ValueError, match=r"no right camera.*left.yaml and right.yaml"):
        open_sequence(simulated, calibration=path)


@pytest.mark.parametrize(
    "text", ["%YAML:1.0\nCamera.fx: 160\n", '{"cameras": []}', "[image]\n\nwidth\n640\n", "<storage/>"]
)
def test_unknown_calibration_format_lists_known_formats(tmp_path, text):
    (tmp_path / "calibration").write_text(text)
    with pytest.raises(ValueError, match=r"convert it to .*Kalibr.*EuRoC.*camera_info"):
        load_calibration(tmp_path / "calibration")
