"""The simulated sequence, written in the formats of KITTI's odometry benchmark and raw data."""

import shutil

import cv2
import numpy as np
import pytest
from bag_builder import make_pose
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import open_sequence
from cunls_ros.evaluation.metrics import interpolate_trajectory
from cunls_ros.geometry import Camera

K = np.array([[160.0, 0, 160], [0, 160, 120], [0, 0, 1]])
COLOR_OFFSET_M = np.array([-0.06, 0.002, -0.005])  # camera 2 in camera 0's frame
CAMERA_POSITIONS_M = np.array([[0, 0, 0], [0.25, 0, 0], COLOR_OFFSET_M, COLOR_OFFSET_M + np.array([0.25, 0, 0])])
PROJECTIONS = [K @ np.c_[np.eye(3), -position] for position in CAMERA_POSITIONS_M]
EPOCH_NS = 1_317_042_272_351_950_336
LEFT_CAMERAS = pytest.mark.parametrize("left_index", [0, 2], ids=["gray", "color"])


def write_calibration(path, **matrices):
    lines = (f"{name}: {' '.join(f'{value:.12e}' for value in np.ravel(each))}\n" for name, each in matrices.items())
    path.write_text("calib_time: 09-Jan-2012 13:57:47\n" + "".join(lines))


def write_images(sequence, directories, digit_count, is_color):
    for directory in directories:
        directory.mkdir(parents=True)
    for index, frame in enumerate(sequence.frames()):
        for directory, image in zip(directories, (frame.left, frame.right), strict=True):
            cv2.imwrite(str(directory / f"{index:0{digit_count}}.png"), np.dstack([image] * 3) if is_color else image)


def write_odometry_sequence(source, root, left_index=0):
    """The simulated cameras become cameras `left_index` and `left_index + 1`."""
    sequence, path = open_sequence(source), root / "sequences/07"
    write_images(sequence, [path / f"image_{left_index + side}" for side in (0, 1)], 6, is_color=left_index == 2)
    write_calibration(path / "calib.txt", **{f"P{index}": P for index, P in enumerate(PROJECTIONS)})
    np.savetxt(path / "times.txt", np.arange(sequence.frame_count) / 10, "%e")
    poses = sequence.ground_truth.world_T_body @ sequence.rig.body_T_left @ make_pose(-CAMERA_POSITIONS_M[left_index])
    (root / "poses").mkdir()
    np.savetxt(root / "poses/07.txt", np.linalg.solve(poses[0], poses)[:, :3].reshape(-1, 12), "%e")
    return path


def write_stamps(path, stamps_ns):
    dates = np.datetime_as_string((stamps_ns + EPOCH_NS).astype("datetime64[ns]"))
    path.write_text("".join(f"{date.replace('T', ' ')}\n" for date in dates))


def write_oxts(directory, sequence, stride):
    imu = sequence.imu.select_rows(slice(None, None, stride))
    poses, records = interpolate_trajectory(sequence.ground_truth, imu.stamps_ns)[1], np.zeros((len(imu), 30))
    east_m, north_m, up_m = poses[:, :3, 3].T
    records[:, 0] = 49 + np.degrees(north_m / 6378137)
    records[:, 1] = 8.4 + np.degrees(east_m / 6378137 / np.cos(np.radians(49)))
    records[:, 2], records[:, 5:2:-1] = 112 + up_m, Rotation.from_matrix(poses[:, :3, :3]).as_euler("ZYX")
    records[:, 11:14], records[:, 17:20] = imu.accel, imu.gyro
    (directory / "data").mkdir(parents=True)
    for index, record in enumerate(records):
        np.savetxt(directory / f"data/{index:010}.txt", record[None])
    write_stamps(directory / "timestamps.txt", imu.stamps_ns)


def write_raw_drive(source, root, left_index=0, oxts_stride=10):
    sequence, path = open_sequence(source), root / "2011_09_26/2011_09_26_drive_0001_sync"
    directories = [path / f"image_0{left_index + side}/data" for side in (0, 1)]
    write_images(sequence, directories, 10, is_color=left_index == 2)
    for directory in directories:
        write_stamps(directory.with_name("timestamps.txt"), sequence.ground_truth.stamps_ns)
    write_oxts(path / "oxts", sequence, oxts_stride)
    rectification, velo_T_imu = (
        make_pose(rotation_vector=(0.02, -0.03, 0.01)),
        make_pose((-0.8, 0.3, -0.8), (0.1, 0, 0)),
    )
    imu_T_cam0 = sequence.rig.body_T_left @ make_pose(-CAMERA_POSITIONS_M[left_index]) @ rectification
    for name, pose in ("imu_to_velo", velo_T_imu), ("velo_to_cam", np.linalg.inv(velo_T_imu @ imu_T_cam0)):
        write_calibration(path.parent / f"calib_{name}.txt", R=pose[:3, :3], T=pose[:3, 3])
    matrices = {f"P_rect_0{index}": P for index, P in enumerate(PROJECTIONS)}
    matrices |= {f"S_rect_0{index}": (320, 240) for index in range(4)}
    write_calibration(path.parent / "calib_cam_to_cam.txt", R_rect_00=rectification[:3, :3], **matrices)
    return path


@pytest.fixture
def odometry_path(simulated, tmp_path):
    return write_odometry_sequence(simulated, tmp_path)


@pytest.fixture
def drive_path(simulated, tmp_path):
    return write_raw_drive(simulated, tmp_path)


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@LEFT_CAMERAS
def test_odometry_sequence_runs_in_camera_0_frame_from_stamp_zero(simulated, tmp_path, run_odometry, left_index):
    sequence = open_sequence(path := write_odometry_sequence(simulated, tmp_path, left_index))
    assert sequence.rig.left == sequence.rig.right == Camera(160, 160, 160, 120, 320, 240)
    expected_extrinsics = [make_pose(position) for position in CAMERA_POSITIONS_M[left_index : left_index + 2]]
    assert_allclose([sequence.rig.body_T_left, sequence.rig.body_T_right], expected_extrinsics, atol=1e-12)
    assert [frame.stamp_ns for frame in sequence.frames()] == [1, *range(10**8, 30 * 10**8, 10**8)]
    report = run_odometry(path)
    assert (report["frames"], report["accuracy"]["scored_frames"], report["inertial"]) == (30, 30, False)
    assert report["accuracy"]["ate_m"] < 0.01 and report["accuracy"]["final_error_m"] < 0.02


@pytest.mark.parametrize("write_source", [write_odometry_sequence, write_raw_drive])
def test_to_bag_preserves_first_frame_and_body_frame_without_imu(simulated, tmp_path, cli, write_source):
    expected = open_sequence(path := write_source(simulated, tmp_path, left_index=2))
    assert cli("to-bag", path, tmp_path / "bag")[0] == 0
    actual = open_sequence(tmp_path / "bag")
    assert [frame.stamp_ns for frame in actual.frames()] == [frame.stamp_ns for frame in expected.frames()]
    assert (actual.frame_count, len(actual.imu)) == (30, 0)
    assert_allclose(actual.rig.body_T_left, expected.rig.body_T_left, atol=1e-12)
    assert_allclose(actual.rig.body_T_right, expected.rig.body_T_right, atol=1e-12)
    assert_allclose(actual.ground_truth.world_T_body, expected.ground_truth.world_T_body, atol=1e-12)


def test_odometry_poses_are_found_next_to_sequence_and_are_optional(odometry_path, tmp_path, monkeypatch):
    poses_directory = (tmp_path / "poses").rename(tmp_path / "sequences/poses")
    monkeypatch.chdir(odometry_path)
    assert len(open_sequence(".").ground_truth) == 30
    shutil.rmtree(poses_directory)
    assert open_sequence(".").ground_truth is None


def test_odometry_frames_keep_their_stamps_when_images_are_missing(odometry_path):
    (odometry_path / "image_0/000001.png").unlink()
    (odometry_path / "image_1/000002.png").unlink()
    sequence = open_sequence(odometry_path)
    _, second, third, *_ = sequence.frames()
    assert (second.stamp_ns, second.right, third.right.shape) == (200_000_000, None, (240, 320))
    assert sequence.notes == ("times.txt has 30 stamps, but there are only 29 left images.",)


def test_odometry_pose_count_mismatch_is_noted(odometry_path, tmp_path):
    np.savetxt(tmp_path / "poses/07.txt", np.loadtxt(tmp_path / "poses/07.txt")[:20])
    sequence = open_sequence(odometry_path)
    assert len(sequence.ground_truth) == 20
    assert "20 poses for 30 stamps" in sequence.notes[0]


def test_odometry_calibration_option_keeps_ground_truth_body_frame(odometry_path, euroc):
    replace_text(odometry_path / "calib.txt", "-4.000000000000e+01", "-8.0e+01")
    rig = open_sequence(odometry_path, calibration=euroc).rig
    assert_allclose([rig.body_T_left, rig.body_T_right], [np.eye(4), make_pose((0.25, 0, 0))], atol=1e-12)


@pytest.mark.parametrize(
    ("name", "old", "new", "pattern"),
    [
        ("calib.txt", "P1:", "Q1:", "calib.txt: P1 is missing"),
        ("calib.txt", "P0: 1.600000000000e+02", "P0:", "calib.txt: P0 must contain 12 finite numbers"),
        ("calib.txt", "-4.000000000000e+01", "-4e+04", "baseline of 250 m"),
        ("calib.txt", "-4.000000000000e+01", "0", "calib.txt: the stereo baseline is zero"),
        ("times.txt", "2.900000e+00\n", "", r"times.txt has 29 stamps, but there is an image .*000029.png"),
        ("times.txt", "2.000000e-01", "nan", "times.txt, line 3: time_s must be a decimal number"),
        ("../../poses/07.txt", "1.000000e+00", "2", "07.txt, line 1: expected the 12 entries of a rigid 3x4 pose"),
    ],
)
def test_odometry_reader_reports_invalid_file(odometry_path, name, old, new, pattern):
    replace_text(odometry_path / name, old, new)
    with pytest.raises(ValueError, match=pattern):
        open_sequence(odometry_path)


def test_odometry_reader_needs_stereo_images(odometry_path):
    with pytest.raises(ValueError, match="KITTI has no depth images"):
        open_sequence(odometry_path, mode="rgbd")
    shutil.rmtree(odometry_path / "image_1")
    with pytest.raises(FileNotFoundError, match=r"no stereo images.*image_1, or in .*image_3"):
        open_sequence(odometry_path)


@LEFT_CAMERAS
def test_raw_drive_runs_in_oxts_frame_without_10_hz_imu(simulated, tmp_path, run_odometry, left_index):
    original, sequence = (
        open_sequence(simulated),
        open_sequence(path := write_raw_drive(simulated, tmp_path, left_index)),
    )
    assert_allclose(sequence.rig.body_T_left, original.rig.body_T_left, atol=1e-9)
    assert_allclose(sequence.rig.body_T_right, original.rig.body_T_right, atol=1e-9)
    poses = original.ground_truth.world_T_body
    assert_allclose(sequence.ground_truth.world_T_body, make_pose(-poses[0, :3, 3]) @ poses, atol=1e-5)
    assert_array_equal([frame.stamp_ns for frame in sequence.frames()], original.ground_truth.stamps_ns + EPOCH_NS)
    report = run_odometry(path)
    assert (report["frames"], report["inertial"], "its rate is 10 Hz" in report["notes"][0]) == (30, False, True)
    assert report["accuracy"]["ate_m"] < 0.01


def test_raw_drive_has_imu_when_oxts_is_at_full_rate(simulated, tmp_path):
    expected, sequence = (
        open_sequence(simulated).imu,
        open_sequence(write_raw_drive(simulated, tmp_path, oxts_stride=1)),
    )
    assert_array_equal(sequence.imu.stamps_ns, expected.stamps_ns + EPOCH_NS)
    assert_array_equal([sequence.imu.gyro, sequence.imu.accel], [expected.gyro, expected.accel])
    assert sequence.notes == ()


@pytest.mark.parametrize("name", ["2011_09_26_calib", "2011_09_26_calib/2011_09_26"])
def test_raw_calibration_is_found_in_separately_extracted_archive(drive_path, tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    for path in list(drive_path.parent.glob("calib_*.txt")):
        path.rename(tmp_path / name / path.name)
    assert open_sequence(drive_path).rig.right_T_left[0, 3] == pytest.approx(-0.25)
    shutil.rmtree(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=r"calib_cam_to_cam.txt is missing"):
        open_sequence(drive_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "pattern"),
    [
        ("../calib_cam_to_cam.txt", "S_rect_00: 3.2", "S_rect_00: 3.0", r"is 320x240, but .* 300x240.*_sync"),
        ("../calib_imu_to_velo.txt", "R: 1.0", "R: 2.0", "calib_imu_to_velo.txt: R is not a rigid transform"),
        ("image_00/timestamps.txt", "2011-09-26 ", "", "timestamps.txt, line 1: expected YYYY-MM-DD"),
        ("oxts/data/0000000003.txt", " 0.000000000000000000e+00", "", "0000000003.txt: expected 30 numbers, got 29"),
        ("oxts/timestamps.txt", "2011-09-26 13:04:32.351950337\n", "", "29 stamps, but there is a record"),
    ],
)
def test_raw_reader_reports_invalid_file(drive_path, name, old, new, pattern):
    replace_text(drive_path / name, old, new)
    with pytest.raises(ValueError, match=pattern):
        open_sequence(drive_path)
