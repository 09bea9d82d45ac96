"""Simulated feature tracks and IMU readings along analytic paths, and error metrics for the resulting estimates."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.geometry.conversions import compute_yaw_alignment

START_NS = 1_700_000_000 * 10**9
FIRST_OBSERVATION, CORRECT, SWAPPED, SHIFTED, DYNAMIC = range(-1, 4)  # labels of matches
# The columns of the simulator's track table. _PRIORITY is a fixed random number that selects the shifted tracks.
_ID, _POINT, _DRIFT, _IS_DYNAMIC, _PRIORITY = 0, slice(1, 4), slice(4, 6), 6, 7


def make_pose(rotation_vector=(0, 0, 0), translation=(0, 0, 0)):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rotation_vector).as_matrix(), translation
    return pose


CAMERA = cr.Camera(450, 455, 370, 245, 752, 480, "radtan", (-0.27, 0.07, 2e-4, -1e-4))
BODY_T_LEFT = make_pose(1.2092 * np.array([-1, 1, -1]), (0.08, 0.05, -0.02))  # the optical axis is the body's x
STEREO = cr.Rig(CAMERA, BODY_T_LEFT, CAMERA, BODY_T_LEFT @ make_pose((0.004, -0.01, 0.002), (0.11, 0.001, 0)))
RGBD = cr.Rig(cr.Camera(380, 380, 320, 240, 640, 480), BODY_T_LEFT)


def sinusoidal_path(times_s, speed=1.0, translation_scale=1.0):
    """Yaw, pitch, roll and position at each time. The body is already moving at time 0."""
    frequencies, phases = [0.45, 1.1, 1.4, 0.5, 0.7, 0.9], [0, 1, 2, 0, 1, 2]
    amplitudes = np.r_[1.0, 0.2, 0.15, np.multiply([1.5, 1.0, 0.4], translation_scale)]
    return amplitudes * np.sin(np.outer(times_s * speed, frequencies) + phases)


def static_path(times_s):
    return np.tile([0.3, 0.1, -0.05, 0, 0, 0], (len(times_s), 1))


def get_statuses(estimates):
    return {estimate.status for estimate in estimates}


def get_poses(estimates):
    return np.array([estimate.world_T_body for estimate in estimates])


def get_fault_names(estimates):
    return {fault.partition(":")[0] for estimate in estimates for fault in estimate.faults}


def _sample_poses(path, times_s):
    values, poses = path(times_s), np.tile(np.eye(4), (len(times_s), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_euler("ZYX", values[:, :3]).as_matrix(), values[:, 3:]
    return poses


def _convert_to_stamps(times_s):
    return START_NS + np.round(np.multiply(times_s, 1e9)).astype(np.int64)


def _project_points(camera, world_T_camera, points):
    """Returns the pixels, which are NaN outside the field of view, and the depths."""
    local = (points - world_T_camera[:3, 3]) @ world_T_camera[:3, :3]
    pixels, depths, max_slope = camera.project(local), local[:, 2], 5 if camera.model == "equidistant" else 1.5
    is_visible = ((pixels > 2) & (pixels < (camera.width - 2, camera.height - 2))).all(axis=1)
    is_visible &= (depths > 0.3) & (np.hypot(*local.T[:2]) < max_slope * depths)
    return np.where(is_visible[:, None], pixels, np.nan), depths


@dataclass(frozen=True)
class FaultInterval:
    """Corruption of the matches from `begin_s` to `end_s`."""

    begin_s: float = 0
    end_s: float = np.inf
    swapped_fraction: float = 0  # of the matches, which get another track's pixels
    shifted_fraction: float = 0  # of the tracks, which are 28 px off in every second frame
    object_fraction: float = 0  # of the image, in which new tracks lie on one dynamic object
    velocity: tuple = (0, 0, 0)  # of that object
    acceleration: tuple = (0, 0, 0)
    motion_delay_s: float = 0  # until it starts to move
    is_blackout: bool = False


@dataclass
class SimulatedSequence:
    duration_s: float
    path: object = sinusoidal_path
    rig: cr.Rig = STEREO
    faults: tuple = ()
    seed: int = 0
    frame_hz: int = 20
    imu_hz: int = 200
    track_count: int = 150
    ranges: tuple = (1.5, 7.0)  # of new points, in m
    plane_x_m: float = 0  # if nonzero, every point lies on this plane
    noise_px: float = 0.3
    drift_px: float = 0.05  # per frame
    loss_probability: float = 0.03  # per track and frame
    imu_noise: cr.ImuNoise = field(default_factory=cr.ImuNoise)
    bias: tuple = (0.01, -0.02, 0.03, 0.05, -0.08, 0.06)
    has_bias_walk: bool = True

    def __post_init__(self):
        self.times_s = np.arange(round(self.duration_s * self.frame_hz)) / self.frame_hz
        self.true_poses, self.labels = _sample_poses(self.path, self.times_s), []
        self.imu_times_s = np.arange(-10, round(self.duration_s * self.imu_hz) + 10) / self.imu_hz
        self.imu_stamps_ns = _convert_to_stamps(self.imu_times_s)
        self.gyro, self.accel = self._simulate_imu()

    def _simulate_imu(self):
        rng, step_s, noise = np.random.default_rng([self.seed, 1]), 1e-3, self.imu_noise
        before, now, after = (_sample_poses(self.path, self.imu_times_s + offset) for offset in (-step_s, 0, step_s))
        gyro = Rotation.from_matrix(before[:, :3, :3].swapaxes(1, 2) @ after[:, :3, :3]).as_rotvec() / (2 * step_s)
        specific_force = (before - 2 * now + after)[:, :3, 3] / step_s**2 + (0, 0, 9.81)
        white_sigmas = np.repeat([noise.gyro_noise_density, noise.accel_noise_density], 3) * self.imu_hz**0.5
        walk_sigmas = np.repeat([noise.gyro_random_walk, noise.accel_random_walk], 3) / self.imu_hz**0.5
        errors = self.bias + rng.normal(0, white_sigmas, (len(now), 6))
        errors += self.has_bias_walk * rng.normal(0, walk_sigmas, (len(now), 6)).cumsum(0)
        return gyro + errors[:, :3], np.einsum("nji,nj->ni", now[:, :3, :3], specific_force) + errors[:, 3:]

    def generate_frames(self):
        """Yields each frame's `Matches`, and appends their labels to `labels`."""
        rng, tracks, next_id, self.labels = np.random.default_rng([self.seed, 2]), np.empty((0, 8)), 0, []
        for index, (time_s, pose) in enumerate(zip(self.times_s, self.true_poses, strict=True)):
            fault = next((fault for fault in self.faults if fault.begin_s <= time_s < fault.end_s), FaultInterval())
            world_T_left = pose @ self.rig.body_T_left
            old_tracks = self._advance_tracks(rng, tracks, fault, time_s, world_T_left)
            new_count = 0 if fault.is_blackout else self.track_count - len(old_tracks)
            new_ids, next_id = next_id + np.arange(new_count), next_id + new_count
            tracks = np.r_[old_tracks, self._create_tracks(rng, new_ids, fault, world_T_left)]

            values, labels = self._measure_tracks(rng, tracks, pose), np.where(tracks[:, _IS_DYNAMIC], DYNAMIC, CORRECT)
            is_shifted = (tracks[:, _PRIORITY] < fault.shifted_fraction) & (index % 2 == 1)
            values[is_shifted, 0:4:2], labels[is_shifted] = values[is_shifted, 0:4:2] + 28, SHIFTED
            swapped = rng.permutation(len(tracks))[: round(fault.swapped_fraction * len(tracks))]
            values[swapped], labels[swapped] = values[np.roll(swapped, 1)], SWAPPED
            labels[len(old_tracks) :] = FIRST_OBSERVATION
            self.labels.append(labels)
            secondary = {"right_pixels": values[:, 2:4]} if self.rig.right else {"depths": values[:, 4]}
            yield cr.Matches(_convert_to_stamps(time_s), tracks[:, _ID].astype(int), values[:, :2], **secondary)

    def _advance_tracks(self, rng, tracks, fault, time_s, world_T_left):
        """Moves the object's points, adds drift, and returns the tracks that continue."""
        if (motion_s := time_s - fault.begin_s - fault.motion_delay_s) > 0:
            velocity = np.add(fault.velocity, np.multiply(fault.acceleration, motion_s))
            tracks[:, _POINT] += np.outer(tracks[:, _IS_DYNAMIC], velocity) / self.frame_hz
        tracks[:, _DRIFT] += rng.normal(0, self.drift_px, (len(tracks), 2))
        is_kept = np.isfinite(_project_points(self.rig.left, world_T_left, tracks[:, _POINT])[0][:, 0])
        is_kept &= rng.random(len(tracks)) > self.loss_probability
        return tracks[is_kept & (tracks[:, _IS_DYNAMIC] <= (fault.object_fraction > 0)) & (not fault.is_blackout)]

    def _create_tracks(self, rng, ids, fault, world_T_left):
        camera, count = self.rig.left, len(ids)
        pixels = rng.uniform(10, (camera.width - 10, camera.height - 10), (count, 2))
        points = np.c_[camera.normalize(pixels), np.ones(count)]
        points *= (rng.uniform(*self.ranges, count) / np.linalg.norm(points, axis=1))[:, None]
        if self.plane_x_m:
            points *= ((self.plane_x_m - world_T_left[0, 3]) / (points @ world_T_left[0, :3]))[:, None]
        points = points @ world_T_left[:3, :3].T + world_T_left[:3, 3]
        is_dynamic = pixels[:, 0] < fault.object_fraction * camera.width
        return np.c_[ids, points, np.zeros((count, 2)), is_dynamic, rng.random(count)]

    def _measure_tracks(self, rng, tracks, pose):
        """Rows of left pixel, right pixel and depth. The last two are missing in 10% of the rows."""
        rig, points, count = self.rig, tracks[:, _POINT], len(tracks)
        left, depths = _project_points(rig.left, pose @ rig.body_T_left, points)
        right = _project_points(rig.right, pose @ rig.body_T_right, points)[0] if rig.right else left
        pixels = np.c_[left, right] + np.tile(tracks[:, _DRIFT], 2) + rng.normal(0, self.noise_px, (count, 4))
        values = np.c_[pixels, 1 / (1 / depths + rng.normal(0, 2e-3, count))]
        values[rng.random(count) < 0.1, 2:] = np.nan
        return values

    def create_odometry(self, config=None, device="cpu", rig=None):
        """An `Odometry` that has received all IMU samples."""
        odometry = cr.Odometry(rig or self.rig, config, device)
        odometry.add_imu(self.imu_stamps_ns, self.gyro, self.accel)
        return odometry

    def run_odometry(self, config=None, device="cpu", rig=None):
        return list(map(self.create_odometry(config, device, rig).process, self.generate_frames()))

    def compute_velocity(self, time_s):
        """The true velocity in the world frame."""
        return np.diff(self.path(time_s + np.array([0, 1e-5])), axis=0)[0, 3:] / 1e-5

    def compute_errors(self, estimates, align_tilt=False):
        """Right-tangent errors (n, 6), after aligning the first pose's position, yaw and optionally tilt."""
        poses = get_poses(estimates)
        truth = _sample_poses(self.path, np.array([estimate.stamp_ns - START_NS for estimate in estimates]) * 1e-9)
        alignment = truth[0] @ np.linalg.inv(poses[0]) if align_tilt else compute_yaw_alignment(truth[0], poses[0])
        errors = np.linalg.inv(alignment @ poses) @ truth
        return np.c_[Rotation.from_matrix(errors[:, :3, :3]).as_rotvec(), errors[:, :3, 3]]

    def get_max_error_m(self, estimates, align_tilt=False):
        return np.linalg.norm(self.compute_errors(estimates, align_tilt)[:, 3:], axis=1).max()

    def compute_nees(self, estimates):
        """The normalized estimation error squared of each pose. Its mean is 6 for a consistent covariance."""
        errors = self.compute_errors(estimates)[..., None]
        return (errors * np.linalg.solve([estimate.covariance for estimate in estimates], errors)).sum(axis=(1, 2))

    def get_inlier_fraction(self, estimates, label):
        inliers = np.concatenate([estimate.inliers for estimate in estimates])
        return inliers[np.concatenate(self.labels) == label].mean()
