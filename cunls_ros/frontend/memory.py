"""The image kernel's buffers. All are allocated once, so that a frame allocates only its result."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from cunls_ros.backend import Buffer, Target
from cunls_ros.backend.arrays import get_address
from cunls_ros.backend.cuda import import_cupy
from cunls_ros.frontend.layout import MAX_LEVELS, TEMPLATE_BYTES, Arguments
from cunls_ros.frontend.structures import TILE_SIDE_PX, Corner
from cunls_ros.frontend.tracks import TrackStructure
from cunls_ros.frontend.warps import RAY_TABLE_STEP_PX
from cunls_ros.geometry.camera import Camera
from cunls_ros.sensors.rig import Rig

_MIN_SIDE_PX, _MAX_PIXEL_COUNT = 32, 2**26
_MIN_LEVEL_SIDE_PX = 16
_RIGHT_LEVEL_COUNT = 2  # stereo matching reads levels 0 and 1
_UPLOAD_PADDING_BYTES = 16  # a GPU copies an image in chunks of this size


def _compute_ray_table(camera: Camera) -> NDArray[np.float32]:
    """Unit rays (rows, columns, 3) that cover the image. They are NaN where the camera model has no inverse."""
    axes = (np.arange(side // RAY_TABLE_STEP_PX + 2) * RAY_TABLE_STEP_PX for side in (camera.width, camera.height))
    pixels = np.stack(np.meshgrid(*axes), axis=-1)
    rays = np.insert(camera.normalize(pixels), 2, 1.0, axis=1)
    return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True), np.float32).reshape(*pixels.shape[:2], 3)


class TrackerMemory:
    """Owns the buffers that `arguments` points to. `tracks` and `corners` are mapped, since the host also uses them."""

    def __init__(self, rig: Rig, slot_count: int, target: Target) -> None:
        self._target, self._is_cuda = target, target.name == "cuda"
        self._buffers: list[Buffer] = []
        self._staging_images: dict[str, Buffer] = {}
        self.arguments = arguments = Arguments(slot_count=slot_count)
        pyramid_bytes = self._add_camera("left", rig.left, MAX_LEVELS)
        arguments.previous_pyramid = self._allocate_buffer(pyramid_bytes).address
        if rig.right is not None:
            self._add_camera("right", rig.right, _RIGHT_LEVEL_COUNT)
            right_T_left = rig.right_T_left
            arguments.baseline = tuple(right_T_left[:3, 3])
            arguments.right_R_left = tuple(map(tuple, right_T_left[:3, :3]))

        tile_columns, tile_rows = -(-rig.left.width // TILE_SIDE_PX), -(-rig.left.height // TILE_SIDE_PX)
        arguments.tile_columns, arguments.tile_rows = tile_columns, tile_rows
        # Four planes of level 1, and padding: the peak search of the last tiles reads one row past the last plane.
        plane_bytes = 4 * arguments.left.strides[1] * (2 * TILE_SIDE_PX * tile_rows + 2)
        arguments.corner_planes = self._allocate_buffer(plane_bytes).address
        arguments.templates = self._allocate_buffer(slot_count * TEMPLATE_BYTES).address
        arguments.barrier = self._allocate_buffer(4).address
        self.corners = target.allocate_mapped(tile_columns * tile_rows * ctypes.sizeof(Corner))
        self.tracks = target.allocate_mapped(slot_count * ctypes.sizeof(TrackStructure))
        arguments.corners, arguments.tracks = self.corners.address, self.tracks.address

    def _allocate_buffer(self, size_bytes: int) -> Buffer:
        self._buffers.append(self._target.allocate(size_bytes))
        return self._buffers[-1]

    def _add_camera(self, name: str, camera: Camera, max_level_count: int) -> int:
        """Fills the `CameraBuffers` of that name. Returns the size of its pyramid in bytes."""
        width, height = camera.width, camera.height
        if min(width, height) < _MIN_SIDE_PX or width * height > _MAX_PIXEL_COUNT:
            raise ValueError(
                f"rig.{name} must have sides of at least {_MIN_SIDE_PX} pixels and at most {_MAX_PIXEL_COUNT:,} pixels "
                f"in total, got {width} x {height}"
            )
        buffers, float_count = getattr(self.arguments, name), 0
        buffers.width, buffers.height = width, height
        buffers.level_count = sum(min(width, height) >> level >= _MIN_LEVEL_SIDE_PX for level in range(max_level_count))
        for level in range(buffers.level_count):
            # With an odd number of cache lines per row, the rows of a patch map to different cache sets.
            buffers.offsets[level], buffers.strides[level] = float_count, 16 * (((width >> level) // 16 + 1) | 1)
            float_count += buffers.strides[level] * (height >> level)
        buffers.pyramid = self._allocate_buffer(4 * float_count).address

        rays = _compute_ray_table(camera)
        buffers.ray_rows, buffers.ray_columns = rays.shape[:2]
        ray_table, buffers.rays = self._allocate_buffer(rays.nbytes)
        if self._is_cuda:
            ray_table.set(rays.reshape(-1).view(np.uint8))
            import_cupy().cuda.get_current_stream().synchronize()
            buffers.device_image = self._allocate_buffer(width * height + _UPLOAD_PADDING_BYTES).address
            staging, address = self._target.allocate_mapped(width * height + _UPLOAD_PADDING_BYTES)
            self._staging_images[name] = Buffer(staging[: width * height].reshape(height, width), address)
        else:
            ray_table[:] = rays.reshape(-1).view(np.uint8)
        return 4 * float_count

    def map_image(self, name: str, image: NDArray[np.uint8]) -> int:
        """The address at which the target can read a C-contiguous image. It is valid while `image` exists."""
        if not self._is_cuda:
            return get_address(image)
        staging, address = self._staging_images[name]
        staging[...] = image
        return address
