"""Simulated sequences in the formats of TUM RGB-D and TUM-VI."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import open_sequence
from cunls_ros.datasets.tartanair import BODY_T_OPTICAL
from cunls_ros.geometry import Camera
from cunls_ros.sensors.rig import ImuNoise
from cunls_ros.simulation.room import Room
from cunls_ros.simulation.simulator import generate_flight_poses

FREIBURG3_CAMERA = Camera(535.4, 539.2, 320.1, 247.6, 640, 480)
COLOR_STAMPS_US = 1_305_031_452_791_721 + np.arange(28) * 33_333
DEPTH_INDICES = [index for index in range(12, 26) if index not in (20, 21)]
TUM_VI_NOISE = ImuNoise(2e-3, 2e-2, 2.2e-5, 8.6e-4)


def format_seconds(stamp_us):
    return "{}.{:06}".format(*divmod(stamp_us, 10**6))


@pytest.fixture(scope="module")
def rendered_rgbd_path(tmp_path_factory):
    """The depth stream starts late, ends early, has a gap, and is stamped 14 ms after the color stream."""
    path, rng = tmp_path_factory.mktemp("tum") / "rgbd_dataset_freiburg3_room", np.random.default_rng(0)
    room, poses = Room(FREIBURG3_CAMERA, rng), generate_flight_poses(np.arange(28) / 30, rng) @ BODY_T_OPTICAL
    header = "# images\n# file: 'rgbd_dataset_freiburg3_room.bag'\n# timestamp filename\n"
    texts = {"rgb": header, "depth": header, "groundtruth": "# ground truth\n# timestamp tx ty tz qx qy qz qw\n"}

    def write_image(name, stamp_us, image):
        (path / name).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path / (file_name := f"{name}/{format_seconds(stamp_us)}.png")), image)
        texts[name] += f"{format_seconds(stamp_us)} {file_name}\n"

    for index, (stamp_us, pose) in enumerate(zip(COLOR_STAMPS_US, poses, strict=True)):
        image, depth = room.render(pose)
        depth[0, :2] = 0, 2.5
        write_image("rgb", stamp_us, np.dstack([image] * 3))
        if index in DEPTH_INDICES:
            write_image("depth", stamp_us + 14_000, (depth * 5000).round().astype(np.uint16))
        values = *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()
        texts["groundtruth"] += f"{format_seconds(stamp_us)} {' '.join(f'{value:.4f}' for value in values)}\n"
    for name, text in texts.items():
        (path / f"{name}.txt").write_text(text)
    return path


@pytest.fixture
def rgbd_path(rendered_rgbd_path, tmp_path):
    return shutil.copytree(rendered_rgbd_path, tmp_path / "renamed")


def remove_comments(path):
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith("#")))


def test_rgbd_frames_span_depth_stream_with_exact_stamps_and_metric_depth(rendered_rgbd_path):
    sequence = open_sequence(rendered_rgbd_path)
    frames = list(sequence.frames())
    assert_array_equal([frame.stamp_ns for frame in frames], COLOR_STAMPS_US[12:27] * 1000)
    # Frames 20 and 26 are paired with the previous depth image, 19 ms earlier.
    assert [frame.depth is not None for frame in frames] == [True] * 9 + [False] + [True] * 5
    assert_array_equal(frames[0].depth[0, :2], [np.nan, 2.5])
    assert_array_equal(sequence.ground_truth.stamps_ns, COLOR_STAMPS_US * 1000)
    assert sequence.notes[0].endswith("are skipped: 13.")


def test_rgbd_sequence_runs_without_imu_in_camera_frame(rendered_rgbd_path, run_odometry):
    report = run_odometry(rendered_rgbd_path)
    assert (report["frames"], report["inertial"]) == (15, False)
    assert report["accuracy"]["final_error_m"] < 0.01 < 0.1 < report["accuracy"]["path_m"]


@pytest.mark.parametrize(
    ("name", "fx", "k1"),
    [("rgbd_dataset_freiburg1_xyz", 517.306408, (0.262383,)), ("fr2_desk", 520.90862, (0.231222,)), ("a", 535.4, ())],
)
def test_rgbd_intrinsics_are_selected_by_directory_name_or_else_by_header(rgbd_path, name, fx, k1):
    camera = open_sequence(rgbd_path.rename(rgbd_path.with_name(name))).rig.left
    assert (camera.fx, camera.distortion[:1]) == (fx, k1)


def test_rgbd_sequence_of_unknown_sensor_needs_calibration(rgbd_path, euroc):
    for name in "rgb", "depth", "groundtruth":
        remove_comments(rgbd_path / f"{name}.txt")
    with pytest.raises(ValueError, match=r"freiburg1, freiburg2 or freiburg3.*--calibration"):
        open_sequence(rgbd_path)
    sequence = open_sequence(rgbd_path, calibration=euroc)
    assert (sequence.rig.left.fx, sequence.rig.right, sequence.frame_count) == (160, None, 15)
    assert_allclose(sequence.rig.body_T_left, np.eye(4), atol=1e-12)
    assert sequence.ground_truth.stamps_ns[0] == COLOR_STAMPS_US[0] * 1000


def test_rgbd_ground_truth_is_optional(rgbd_path):
    (rgbd_path / "groundtruth.txt").unlink()
    assert open_sequence(rgbd_path).ground_truth is None


def test_rgbd_reader_reports_wrong_mode_unpaired_depth_and_missing_image(rgbd_path):
    with pytest.raises(ValueError, match="TUM RGB-D has no right camera"):
        open_sequence(rgbd_path, mode="stereo")
    with pytest.raises(ValueError, match=r"no stamp in depth.txt is within 10 ms"):
        open_sequence(rgbd_path, depth_tolerance_ns=10_000_000)
    min((rgbd_path / "depth").iterdir()).unlink()
    with pytest.raises(FileNotFoundError, match=r"depth.txt, line 4: there is no image"):
        open_sequence(rgbd_path)


@pytest.fixture
def tum_vi_path(euroc):
    """The EuRoC fixture with 16-bit images, its calibration in dso/, and no ground truth for frames 10 to 19."""
    root, rig, chain = euroc / "mav0", open_sequence(euroc).rig, {}
    for name, body_T_camera in ("cam0", rig.body_T_left), ("cam1", rig.body_T_right):
        (root / name / "sensor.yaml").unlink()
        chain[name] = {"intrinsics": [160, 160, 160, 120], "resolution": [320, 240], "distortion_model": "none"}
        chain[name] |= {"T_cam_imu": np.linalg.inv(body_T_camera).tolist(), "rostopic": f"/{name}/image_raw"}
        for path in (root / name / "data").iterdir():
            cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_UNCHANGED) * np.uint16(256))
    (euroc / "dso").mkdir()
    (euroc / "dso/camchain.yaml").write_text(yaml.safe_dump(chain))
    (euroc / "dso/imu_config.yaml").write_text(
        "rostopic: /imu0\n#gyroscope_noise_density: 0.00008\ngyroscope_noise_density: 0.002  # rad/s^0.5\n"
        "accelerometer_noise_density: 0.02\ngyroscope_random_walk: 0.000022\naccelerometer_random_walk: 0.00086"
    )
    truth_path = (root / "state_groundtruth_estimate0").rename(root / "mocap0") / "data.csv"
    lines = truth_path.read_text().splitlines(True)
    truth_path.write_text("".join(lines[:11] + lines[21:]))
    return euroc


@pytest.mark.parametrize("subdirectory", ["", "mav0"])
def test_tum_vi_uses_dso_calibration_and_imu_noise(simulated, tum_vi_path, subdirectory):
    expected, rig = open_sequence(simulated).rig, open_sequence(tum_vi_path / subdirectory).rig
    assert (rig.left, rig.right, rig.imu_noise) == (expected.left, expected.right, TUM_VI_NOISE)
    assert_allclose([rig.body_T_left, rig.body_T_right], [expected.body_T_left, expected.body_T_right], atol=1e-12)


def test_tum_vi_run_scores_only_frames_with_ground_truth(tum_vi_path, run_odometry):
    report = run_odometry(tum_vi_path)
    assert (report["frames"], report["accuracy"]["scored_frames"], report["inertial"]) == (30, 20, True)
    assert report["accuracy"]["ate_m"] < 0.01


def test_tum_vi_supplies_extrinsic_and_noise_to_camera_only_calibration(tum_vi_path, tmp_path):
    camera = {"intrinsics": [161, 160, 160, 120], "resolution": [320, 240], "distortion_model": "none"}
    right_T_left = [[1, 0, 0, -0.2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    (path := tmp_path / "chain.yaml").write_text(
        yaml.safe_dump({"cam0": camera, "cam1": camera | {"T_cn_cnm1": right_T_left}})
    )
    expected, sequence = open_sequence(tum_vi_path), open_sequence(tum_vi_path, calibration=path)
    assert (sequence.rig.left, sequence.rig.imu_noise) == (replace(expected.rig.left, fx=161), TUM_VI_NOISE)
    assert_allclose([sequence.rig.body_T_left, sequence.rig.right_T_left], [BODY_T_OPTICAL, right_T_left], atol=1e-12)
    assert len(sequence.imu) == len(expected.imu)
