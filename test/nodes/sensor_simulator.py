"""A simulated robot with a stereo camera and an IMU, with a known trajectory and known outliers."""

from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

PERIOD_S = 20  # the trajectory is periodic
START_NS = 1_700_000_000 * 10**9
FOCAL, WIDTH, HEIGHT, BASELINE = 320.0, 640, 480, 0.2


def make_pose(position=(0, 0, 0), degrees=(0, 0, 0)):
    """Degrees are roll, pitch and yaw."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), position
    return matrix


BASE_T_LEFT = make_pose((0.1, 0.1, 0.2), (-90, 0, -90))


def to_stamp_ns(seconds):
    return START_NS + round(seconds * 1e9)


def get_odom_T_base(seconds):
    """Starts at rest at the origin, level, and then moves sinusoidally."""
    wave = np.sin(np.array([4, 3, 5, 4, 5, 3]) * np.pi / PERIOD_S * seconds) ** 4
    return make_pose(wave[:3] * (1.5, -1.0, 0.3), wave[3:] * (6, -5, 40))


def compute_twist(seconds, base_T_frame=None, step=1e-4):
    """Linear and angular velocity of a frame on the robot in its own axes, by central differences."""
    before, now, after = (get_odom_T_base(seconds + k * step) for k in (-1, 0, 1))
    if base_T_frame is not None:
        before, now, after = before @ base_T_frame, now @ base_T_frame, after @ base_T_frame
    rotation = Rotation.from_matrix(before[:3, :3].T @ after[:3, :3]).as_rotvec()
    return np.r_[now[:3, :3].T @ (after - before)[:3, 3], rotation] / (2 * step)


def make_transform(parent, child, parent_T_child):
    (x, y, z), rotation = parent_T_child[:3, 3].tolist(), Rotation.from_matrix(parent_T_child[:3, :3]).as_quat()
    link = {"translation": {"x": x, "y": y, "z": z}, "rotation": dict(zip("xyzw", rotation.tolist(), strict=True))}
    return {"header": {"frame_id": parent}, "child_frame_id": child, "transform": link}


def make_camera_info(frame="left", baseline=0.0):
    K = np.array([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]])
    matrices = {"k": K.ravel(), "r": np.eye(3).ravel(), "p": np.c_[K, (-FOCAL * baseline, 0, 0)].ravel()}
    window = {"width": WIDTH, "height": HEIGHT, "binning_x": 0, "binning_y": 0}
    roi = dict.fromkeys(("x_offset", "y_offset", "width", "height"), 0)
    lens = {"distortion_model": "plumb_bob", "d": np.zeros(5)}
    return {"header": {"frame_id": frame}, "roi": roi, **lens, **window, **matrices}


def make_stub(fields):
    """Nested dictionaries as an object with a message's attributes, for the tests that run without ROS."""
    if isinstance(fields, dict):
        return SimpleNamespace(**{name: make_stub(value) for name, value in fields.items()})
    return [make_stub(item) for item in fields] if isinstance(fields, list) else fields


class SensorSimulator:
    def __init__(self, base_T_imu=None, outlier_fraction=0.0, seed=0):
        self.base_T_imu, self.outlier_fraction = np.eye(4) if base_T_imu is None else base_T_imu, outlier_fraction
        self.rng = np.random.default_rng(seed)
        self.landmarks = self.rng.uniform((4, -6, -2.5), (8, 9, 3), (220, 3))
        self.outlier_masks = {}  # by frame stamp

    def make_static_transforms(self):
        links = make_transform("base_link", "imu", self.base_T_imu), make_transform("base_link", "left", BASE_T_LEFT)
        return {"transforms": list(links)}

    def make_imu_sample(self, seconds, step=1e-3):
        before, now, after = (get_odom_T_base(seconds + k * step) @ self.base_T_imu for k in (-1, 0, 1))
        force = now[:3, :3].T @ ((before - 2 * now + after)[:3, 3] / step**2 + (0, 0, 9.81))
        gyro = Rotation.from_matrix(before[:3, :3].T @ after[:3, :3]).as_rotvec() / (2 * step)
        return (np.r_[gyro, force] + self.rng.normal(0, [2e-3] * 3 + [2e-2] * 3)).tolist()

    def make_matches(self, seconds):
        left_T_odom = np.linalg.inv(get_odom_T_base(seconds) @ BASE_T_LEFT)
        points = self.landmarks @ left_T_odom[:3, :3].T + left_T_odom[:3, 3]
        left = FOCAL * points[:, :2] / points[:, 2:] + (WIDTH / 2, HEIGHT / 2)
        ids = np.flatnonzero((points[:, 2] > 1) & (left > 0).all(axis=1) & (left < (WIDTH, HEIGHT)).all(axis=1))
        stereo_pixels = np.c_[left, left - np.outer(FOCAL * BASELINE / points[:, 2], (1, 0))][ids]
        stereo_pixels += self.rng.normal(0, 0.2, stereo_pixels.shape)
        is_outlier = self.rng.random(len(ids)) < (self.outlier_fraction if seconds > 0.3 else 0)
        offsets = self.rng.uniform(15, 60, (is_outlier.sum(), 2)) * self.rng.choice((-1, 1), (is_outlier.sum(), 2))
        stereo_pixels[is_outlier] += np.tile(offsets, 2)
        self.outlier_masks[to_stamp_ns(seconds)] = is_outlier
        pixels, right_pixels = (half.astype(np.float32).ravel() for half in np.hsplit(stereo_pixels, 2))
        return {
            "ids": ids.astype(np.uint32),
            "pixels": pixels,
            "right_pixels": right_pixels,
            "depths": [],
            "levels": [],
        }

    def generate_events(self, begin, end, imu_hz=100, frame_hz=10):
        """(seconds, "imu" or "frame", data), in time order."""
        for index in range(round(begin * imu_hz), round(end * imu_hz) + 1):
            yield index / imu_hz, "imu", self.make_imu_sample(index / imu_hz)
            if index % (imu_hz // frame_hz) == 0:
                yield index / imu_hz, "frame", self.make_matches(index / imu_hz)
