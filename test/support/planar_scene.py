"""Renders a textured plane from a moving camera, so that every pixel's true trajectory is known."""

from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from cunls_ros.geometry import Camera
from cunls_ros.sensors.rig import Rig

PINHOLE = Camera(250, 250, 160, 120, 321, 243)
BARREL = replace(PINHOLE, model="radtan", distortion=(-0.28, 0.07, 1e-3, -1e-3))
FISHEYE = replace(PINHOLE, fx=190, fy=190, model="equidistant", distortion=(0.01, -0.005, 0, 0))
PLANE_Z_M, TEXEL_SIZE_M, FRAME_INTERVAL_NS = 2.0, 0.005, 50_000_000


def make_pose(rotation_vector=(0, 0, 0), position=(0, 0, 0)):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rotation_vector).as_matrix(), position
    return pose


def make_noise_texture(seed):
    noise = np.random.default_rng(seed).normal(size=(3, 1024, 1024)).astype(np.float32)
    return 120 + 50 * sum(
        cv2.GaussianBlur(octave, (0, 0), sigma) * sigma for octave, sigma in zip(noise, (3, 7, 20), strict=True)
    )


def make_grid_texture():
    """A repetitive texture with a period of 32 texels."""
    is_line = np.arange(1024) % 32 < 3
    return cv2.GaussianBlur(np.where(is_line | is_line[:, None], 150, 170).astype(np.float32), (0, 0), 1.5)


NOISE_TEXTURE = make_noise_texture(0)


def make_rig(camera=PINHOLE):
    body_T_left = make_pose((1.2, -1.2, 1.2), (0.02, 0, 0.01))
    return Rig(camera, body_T_left, camera, body_T_left @ make_pose((0.01, -0.02, 0.015), (0.11, 0.002, 0)))


def intersect_plane(camera, world_T_camera, pixels):
    """The points of the plane at `pixels`, and their depths."""
    rays = np.insert(camera.normalize(pixels), 2, 1, axis=1) @ world_T_camera[:3, :3].T
    depths = (PLANE_Z_M - world_T_camera[2, 3]) / rays[:, 2]
    return world_T_camera[:3, 3] + rays * depths[:, None], depths


def project_points(camera, world_T_camera, points):
    return camera.project((points - world_T_camera[:3, 3]) @ world_T_camera[:3, :3])


def render_plane(camera, world_T_camera, texture=NOISE_TEXTURE):
    """A grayscale image and a depth image."""
    shape = camera.height, camera.width
    points, depths = intersect_plane(camera, world_T_camera, np.indices(shape)[::-1].reshape(2, -1).T)
    texels = (points[:, :2] / TEXEL_SIZE_M + 512).reshape(*shape, 2).astype(np.float32)
    image = cv2.remap(texture, texels, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return image.clip(0, 255).round().astype(np.uint8), depths.reshape(shape).astype(np.float32)


def track_sequence(tracker, poses, texture=NOISE_TEXTURE, apply_exposure=lambda index, image: image, gyro_scale=1.0):
    """Returns the matches for each of the left camera's `poses`. A rig without a right camera is RGB-D."""
    rig, frames = tracker.rig, []
    for index, world_T_left in enumerate(poses):
        rotation = Rotation.from_matrix(poses[max(index - 1, 0)][:3, :3].T @ world_T_left[:3, :3]).as_rotvec()
        gyro = np.tile(rig.body_T_left[:3, :3] @ rotation / (FRAME_INTERVAL_NS * 1e-9) * gyro_scale, (50, 1))
        imu_stamps_ns = FRAME_INTERVAL_NS * index + np.arange(1, 51) * FRAME_INTERVAL_NS // 50
        tracker.add_imu(imu_stamps_ns, gyro, np.zeros((50, 3)))
        left, depth = render_plane(rig.left, world_T_left, texture)
        secondary = {"depth": depth}
        if rig.right:
            secondary = {"right": render_plane(rig.right, world_T_left @ np.linalg.inv(rig.right_T_left), texture)[0]}
        frames.append(tracker.track(FRAME_INTERVAL_NS * (index + 1), apply_exposure(index, left), **secondary))
    return frames


def compute_drift_px(camera, poses, frames):
    """The last frame's errors in pixels, for the tracks that are also in the first frame."""
    _, first_rows, last_rows = np.intersect1d(frames[0].ids, frames[-1].ids, return_indices=True)
    points, _ = intersect_plane(camera, poses[0], frames[0].pixels[first_rows])
    return np.linalg.norm(project_points(camera, poses[-1], points) - frames[-1].pixels[last_rows], axis=1)


def make_sinusoidal_path(frame_count):
    phases = np.arange(frame_count)[:, None] * (0.31, 0.23, 0.17, 0.37, 0.29, 0.13)
    return [make_pose(row[:3] * (0.06, 0.08, 0.3), row[3:] * (0.1, 0.1, 0.3)) for row in np.sin(phases)]
