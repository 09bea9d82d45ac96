"""A textured room with pillars, rendered by ray casting."""

from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry import Camera
from cunls_ros.sensors.sequence import Floats

type FloatImage = NDArray[np.float32]

_ROOM_BOUNDS = np.array([[-5.0, -4.0, -1.5], [5.0, 4.0, 2.0]])  # minimum and maximum, z up
_CLEARANCE_M = 2.4  # minimum distance of a pillar from the z axis
_PILLAR_COUNT, _TEXEL_M, _TILE_SIZE, _LEVEL_COUNT = 7, 0.0125, 1024, 4
_BRIGHTNESS = np.array([1.0, 0.85, 0.7], np.float32)  # by the axis of a face's normal


def _make_texture(rng: np.random.Generator) -> FloatImage:
    """An atlas with one column of tiles per axis, and one row per blur level to prevent aliasing."""
    tiles = np.full((_TILE_SIZE, 3 * _TILE_SIZE), 128, np.uint8)
    for side, count in ((60, 1500), (24, 6000), (10, 9000)):
        corners, sizes = rng.integers(-side, tiles.shape[::-1], (count, 2)), rng.integers(side // 2, side, (count, 2))
        for box, shade in zip(np.c_[corners, sizes].tolist(), rng.integers(20, 250, count).tolist(), strict=True):
            cv2.rectangle(tiles, box, (shade,), cv2.FILLED)
    blurred = [cv2.GaussianBlur(tiles, (0, 0), 0.7 * 2**level) for level in range(_LEVEL_COUNT)]
    return np.concatenate(blurred, dtype=np.float32)


class Room:
    def __init__(self, camera: Camera, rng: np.random.Generator) -> None:
        self._camera, self._texture = camera, _make_texture(rng)
        self._x = ((np.arange(camera.width) - camera.cx) / camera.fx).astype(np.float32)
        self._y = ((np.arange(camera.height) - camera.cy) / camera.fy).astype(np.float32)[:, None]
        self._pillars = []
        for angle in (np.arange(_PILLAR_COUNT) + rng.uniform(0, 0.6, _PILLAR_COUNT)) * 2 * np.pi / _PILLAR_COUNT:
            half_size = rng.uniform(0.2, 0.4, 2)
            radius = _CLEARANCE_M + np.hypot(*half_size) + rng.uniform(0, 0.5)
            center, top = radius * np.array([np.cos(angle), np.sin(angle)]), rng.uniform(-0.3, 2.0)
            self._pillars.append(np.array([[*center - half_size, _ROOM_BOUNDS[0, 2]], [*center + half_size, top]]))

    def render(self, world_T_camera: Floats) -> tuple[NDArray[np.uint8], FloatImage]:
        """The gray image and the z-depth."""
        rotation, origin = world_T_camera[:3, :3].astype(np.float32), world_T_camera[:3, 3].astype(np.float32)
        rays = np.stack([row[0] * self._x + (row[1] * self._y + row[2]) for row in rotation])
        depth, axis = self._cast_rays(world_T_camera, rays)
        x, y, z = (rays * depth + origin[:, None, None]) * np.float32(1 / _TEXEL_M) + np.float32(_TILE_SIZE / 2)
        is_x_face, is_z_face = axis == 0, axis == 2
        u, v = np.where(is_x_face, y, x) + axis * np.float32(_TILE_SIZE), np.where(is_z_face, y, z)
        # A pixel's footprint on a slanted face is anisotropic; the blur level follows the geometric mean of its axes.
        incidence = np.abs(np.where(is_x_face, rays[0], np.where(is_z_face, rays[2], rays[1]))) + np.float32(1e-3)
        texels = depth / np.sqrt(incidence) * np.float32(1 / (self._camera.fx * _TEXEL_M))
        level = np.log2(texels).clip(0, _LEVEL_COUNT - 1.001)
        lower = np.floor(level)
        fine, coarse = (
            cv2.remap(self._texture, u, v + (lower + offset) * _TILE_SIZE, cv2.INTER_LINEAR) for offset in (0, 1)
        )
        return ((fine + (level - lower) * (coarse - fine)) * _BRIGHTNESS[axis] + 0.5).astype(np.uint8), depth

    def _cast_rays(self, world_T_camera: Floats, rays: FloatImage) -> tuple[FloatImage, NDArray[np.uint8]]:
        """Each ray's depth, and the axis of the face that it hits."""
        origin = world_T_camera[:3, 3]
        inverse_rays = 1 / np.where(rays == 0, np.float32(1e-12), rays)

        def intersect_slabs(box: Floats, roi: tuple[slice, slice]) -> list[FloatImage]:
            return [inverse_rays[:, *roi] * (corner - origin).astype(np.float32)[:, None, None] for corner in box]

        def get_face_axis(distances: FloatImage, hit_depth: FloatImage) -> NDArray[np.uint8]:
            return np.asarray((distances[0] != hit_depth) * (1 + (distances[1] != hit_depth).view(np.uint8)), np.uint8)

        exits = np.maximum(*intersect_slabs(_ROOM_BOUNDS, np.s_[:, :]))
        depth = exits.min(axis=0)
        axis = get_face_axis(exits, depth)
        for box in self._pillars:
            if roi := self._compute_roi(world_T_camera, box):
                low, high = intersect_slabs(box, roi)
                entries = np.minimum(low, high)
                entry = entries.max(axis=0)
                is_hit = (entry > 0) & (entry < np.maximum(low, high).min(axis=0)) & (entry < depth[roi])
                np.copyto(axis[roi], get_face_axis(entries, entry), where=is_hit)
                np.copyto(depth[roi], entry, where=is_hit)
        return depth, axis

    def _compute_roi(self, world_T_camera: Floats, box: Floats) -> tuple[slice, slice] | None:
        """The image region that may contain a box, or None if the box is not visible."""
        corners = (np.array(list(product(*box.T))) - world_T_camera[:3, 3]) @ world_T_camera[:3, :3]
        x, _, z = corners.T
        if (z <= 0).all() or (x > z * self._x[-1]).all() or (x < z * self._x[0]).all():
            return None
        if (z <= 0.01).any():
            return np.s_[:, :]
        pixels = self._camera.project(corners)
        (left, top), (right, bottom) = pixels.min(axis=0).clip(0).astype(int), pixels.max(axis=0).clip(0).astype(int)
        return np.s_[top : bottom + 2, left : right + 2]
