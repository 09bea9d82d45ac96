import shutil

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import Trajectory, open_sequence
from cunls_ros.datasets.synthetic_imu import ACCEL_BIAS, GYRO_BIAS, make_imu
from cunls_ros.evaluation.metrics import interpolate_trajectory
from cunls_ros.sensors.pairing import pair_images
from cunls_ros.simulation.simulator import simulate_sequence


def compute_optical_flow(source, target, pixels, expected):
    """OpenCV's Lucas-Kanade, initialized one pixel from the expected positions."""
    start = np.float32(expected + 0.7)
    return cv2.calcOpticalFlowPyrLK(source, target, pixels, start, maxLevel=0, flags=cv2.OPTFLOW_USE_INITIAL_FLOW)[0]


def compute_reprojection_errors_px(path, **options):
    """The median reprojection errors into the right image and into the next left image."""
    stereo, rgbd = (open_sequence(path, mode=mode, **options) for mode in ("stereo", "rgbd"))
    rig, (first, second, *_) = stereo.rig, stereo.frames()
    pixels = cv2.goodFeaturesToTrack(first.left, 100, 0.01, 8)[:, 0]
    depths = next(rgbd.frames()).depth[*pixels.astype(int).T[::-1]]
    points = np.c_[np.c_[rig.left.normalize(pixels), np.ones(len(pixels))] * depths[:, None], np.ones(len(pixels))]
    cameras = stereo.ground_truth.world_T_body[:2] @ rig.body_T_left
    for image, target_T_left in ((first.right, rig.right_T_left), (second.left, np.linalg.solve(*cameras[::-1]))):
        expected = rig.left.project((points @ target_T_left.T)[:, :3])
        yield np.nanmedian(np.linalg.norm(compute_optical_flow(first.left, image, pixels, expected) - expected, axis=1))


def test_simulated_images_depth_and_poses_agree(simulated):
    assert max(compute_reprojection_errors_px(simulated)) < 0.2


def test_real_v2_images_depth_and_poses_agree(shared_data):
    assert max(compute_reprojection_errors_px(shared_data / "tartanair_v2_stereo_imu/P000", make_imu=True)) < 0.6


def test_simulation_is_determined_by_seed(tmp_path):
    def read_simulated_files(name, seed):
        directory = simulate_sequence(tmp_path / name, 0.2, seed, width=64, height=64)
        return [path.read_bytes() for path in sorted(directory.rglob("*.*"))]

    first, repeated, other = read_simulated_files("a", 3), read_simulated_files("b", 3), read_simulated_files("c", 4)
    assert first == repeated
    assert sum(a == b for a, b in zip(first, other, strict=True)) == 2  # the camera's and the IMU's times


def test_synthetic_imu_matches_analytic_values_on_horizontal_circle():
    seconds, rate, radius = np.arange(600) / 10, 0.5, 3.0
    poses = np.tile(np.eye(4), (600, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(np.outer(rate * seconds, (0, 0, 1))).as_matrix()
    poses[:, :3, 3] = radius * poses[:, :3, 0]
    roll_90_deg = np.eye(4)
    roll_90_deg[:3, :3] = Rotation.from_rotvec([np.pi / 2, 0, 0]).as_matrix()
    trajectory = Trajectory(np.arange(1, 601) * 10**8, poses @ roll_90_deg)
    imu = make_imu(trajectory, seed=0)
    assert_allclose(imu.gyro.mean(axis=0) - GYRO_BIAS, [0, rate, 0], atol=1e-3)
    assert_allclose(imu.accel.mean(axis=0) - ACCEL_BIAS, [-radius * rate**2, 9.81, 0], atol=1e-2)
    assert_allclose(np.r_[imu.gyro.std(axis=0), imu.accel.std(axis=0)], [0.02] * 3 + [0.2] * 3, rtol=0.04)
    assert_array_equal(make_imu(trajectory, seed=0).gyro, imu.gyro)
    assert (make_imu(trajectory, seed=1).gyro != imu.gyro).all()


def test_tartanair_v1_gets_synthetic_imu_and_note(simulated, tmp_path):
    original = open_sequence(simulated, mode="rgbd")
    frame = next(original.frames())
    depth = frame.depth.copy()
    depth[0, 0] = 40800  # the sky
    for name in ("image_left", "depth_left"):
        (tmp_path / name).mkdir()
    cv2.imwrite(str(tmp_path / "image_left/000002_left.png"), np.dstack([frame.left] * 3))
    np.save(tmp_path / "depth_left/000002_left_depth.npy", depth)
    shutil.copy(simulated / "pose_lcam_front.txt", tmp_path / "pose_left.txt")
    sequence = open_sequence(tmp_path, imu_seed=1)
    (actual,) = sequence.frames()
    assert (actual.stamp_ns, actual.right, sequence.rig.right) == (200_000_001, None, None)
    assert_array_equal(actual.left, frame.left)
    assert_array_equal(actual.depth.ravel(), [np.nan, *depth.ravel()[1:]])
    assert_allclose(sequence.imu.accel, original.imu.accel, atol=1e-6)
    assert "synthetic" in sequence.notes[0]
    assert sequence.imu.accel.mean(axis=0)[2] == pytest.approx(-9.7, abs=0.5)  # z is down


def modify_array(path, function):
    np.save(path, function(np.load(path)))


@pytest.mark.parametrize(
    ("name", "function", "pattern"),
    [
        ("gyro", lambda values: values[::-1], "its gyro differs"),
        ("acc", lambda values: values / 9.81, "its accelerometer differs"),
        ("cam_time", lambda values: values[:-3], "for 27 frames, but there are 30 poses"),
    ],
)
def test_tartanair_rejects_mismatched_imu_unless_make_imu_is_set(copy, name, function, pattern):
    modify_array(copy / f"imu/{name}.npy", function)
    with pytest.raises(ValueError, match=f"does not belong.*{pattern}.*--make-imu"):
        open_sequence(copy)
    assert len(open_sequence(copy, make_imu=True).imu) == 291


def test_tartanair_corrects_inverted_gravity_sign(copy):
    original = open_sequence(copy)
    _, poses = interpolate_trajectory(original.ground_truth, original.imu.stamps_ns)
    modify_array(copy / "imu/acc.npy", lambda values: values - 2 * 9.81 * poses[:, 2, :3])
    sequence = open_sequence(copy)
    assert_allclose(sequence.imu.accel, original.imu.accel, atol=0.05)
    assert "wrong sign" in sequence.notes[-1]


def test_tartanair_accepts_real_imu_only_with_matching_poses(shared_data, tmp_path):
    source = shared_data / "tartanair_v2_stereo_imu/P000"
    with pytest.raises(ValueError, match="860 frames, but there are 1360 poses"):
        open_sequence(source)
    (tmp_path / "imu").symlink_to(source / "imu")
    np.savetxt(tmp_path / "pose_lcam_front.txt", np.loadtxt(source / "pose_lcam_front.txt")[:860])
    with pytest.raises(ValueError, match="its gyro differs"):
        open_sequence(tmp_path, images=False)
    rows = np.r_[0:8590:10, -1]
    positions, angles = (np.load(source / f"imu/{name}_global.npy")[rows] for name in ("pos", "ori"))
    np.savetxt(tmp_path / "pose_lcam_front.txt", np.c_[positions, Rotation.from_euler("XYZ", angles).as_quat()])
    sequence = open_sequence(tmp_path, images=False)
    assert sequence.notes == ()
    assert_array_equal(sequence.imu.accel[:-1], np.load(source / "imu/acc.npy"))
    assert_array_equal(sequence.imu.stamps_ns[::10], sequence.ground_truth.stamps_ns)


def test_euroc_preserves_stamps_and_tolerates_missing_right_image(simulated, euroc):
    list_path = euroc / "mav0/cam1/data.csv"
    list_path.write_text("".join(line for line in list_path.read_text().splitlines(True) if ",4.png" not in line))
    original, sequence = open_sequence(simulated), open_sequence(euroc)
    assert_array_equal(sequence.imu.stamps_ns - 1_403_636_579_763_555_584, original.imu.stamps_ns)
    assert_array_equal(sequence.imu.accel, original.imu.accel)
    assert_allclose(sequence.ground_truth.world_T_body, original.ground_truth.world_T_body, atol=1e-12)
    for index, (actual, frame) in enumerate(zip(sequence.frames(), original.frames(), strict=True)):
        assert_array_equal(actual.right, None if index == 4 else frame.right)


def test_pairing_accepts_any_interleaving_and_small_stamp_differences():
    lefts = [(stamp, True, f"L{stamp}") for stamp in (100, 200, 300, 400)]
    rights = [(stamp, False, f"R{stamp}") for stamp in (50, 101, 299, 400)]
    expected = [(100, "L100", "R101"), (200, "L200", None), (300, "L300", "R299"), (400, "L400", "R400")]
    for items in (lefts + rights, rights + lefts, sorted(lefts + rights)):
        assert list(pair_images(items, tolerance_ns=5)) == expected
