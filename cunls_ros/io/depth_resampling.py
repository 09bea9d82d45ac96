"""Registered depth whose resolution differs from the left image's."""

import cv2
import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry import Camera
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.images import check_image_size

_MAX_CURVATURE = 0.05  # second difference of the inverse depth, relative to it; zero on any plane


def resample_depth(depth: NDArray[np.float32], depth_camera: Camera | None, left: Camera) -> NDArray[np.float32]:
    """The depth at each left pixel. Depth edges become NaN, since interpolation would create false depths there."""
    height, width = depth.shape
    if (width, height) == (left.width, left.height):
        return depth
    if depth_camera is None:
        raise ValueError(
            f"the depth image is {width}x{height}, but the left camera is {left.width}x{left.height}; depth at "
            "another resolution needs its CameraInfo, and no calibration file"
        )
    with add_error_context("the depth camera"):
        inverse_depth = 1 / check_image_size(depth, depth_camera)
    curvature = cv2.Laplacian(inverse_depth, cv2.CV_32F, borderType=cv2.BORDER_REPLICATE)
    inverse_depth[np.abs(curvature) > _MAX_CURVATURE * inverse_depth] = np.nan
    scale_x, scale_y = depth_camera.fx / left.fx, depth_camera.fy / left.fy
    left_to_depth = np.array(
        [[scale_x, 0, depth_camera.cx - scale_x * left.cx], [0, scale_y, depth_camera.cy - scale_y * left.cy]]
    )
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (left.width, left.height)
    resampled = cv2.warpAffine(inverse_depth, left_to_depth, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(1 / resampled, np.float32)
