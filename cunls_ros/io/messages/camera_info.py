"""CameraInfo and TF to a `Rig`."""

from dataclasses import replace
from typing import Any

import numpy as np

from cunls_ros.geometry import Camera
from cunls_ros.io.baseline import MIN_BASELINE_M, check_baseline_range, check_baselines_agree
from cunls_ros.io.camera_models import make_camera
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.messages.transforms import MissingTransformError, TransformTree
from cunls_ros.sensors.rig import ImuNoise, Rig
from cunls_ros.sensors.sequence import Floats

_ROI_TOLERANCE_PX = 2  # implementations round the rectified ROI differently


def _get_array(info: Any, name: str) -> Floats:
    """ROS 1 names CameraInfo's matrices in uppercase."""
    return np.array(getattr(info, name if hasattr(info, name) else name.upper()), np.float64)


def is_calibrated(info: Any) -> bool:
    return bool(_get_array(info, "k")[0])


def _get_intrinsics(info: Any, is_rectified: bool) -> tuple[Floats, int, int]:
    """(fx, fy, cx, cy), the width and the height, after the ROI and the binning."""
    name = "p" if is_rectified and _get_array(info, "p").any() else "k"
    matrix = _get_array(info, name).reshape(3, -1)
    if not matrix[0, 0]:
        raise ValueError(f"CameraInfo's {name.upper()} is zero: the camera is not calibrated")
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    size = (info.roi.width or info.width, info.roi.height or info.height) // binning
    focal, center = matrix.diagonal()[:2], matrix[:2, 2] - (info.roi.x_offset, info.roi.y_offset)
    return np.r_[focal / binning, center / binning], size[0], size[1]


def make_camera_from_info(info: Any, rectified: bool = False) -> Camera:
    """Uses K and D for raw images, and P without distortion for rectified ones."""
    model, distortion = ("none", np.empty(0)) if rectified else (info.distortion_model, _get_array(info, "d"))
    return make_camera(*_get_intrinsics(info, rectified), model, distortion)


def has_rectified_roi(info: Any) -> bool:
    return bool(info.roi.width and getattr(info.roi, "do_rectify", False))


def apply_rectified_roi(camera: Camera, info: Any, image_shape: tuple[int, ...]) -> Camera:
    """The rectified `camera`, moved to REP-104's rectified ROI if the image has that ROI's size.

    With `roi.do_rectify`, REP-104 crops the rectified image to the rectangle inside the raw ROI's rectified corners,
    whereas image_proc keeps the raw ROI's offset and size. Only the image size distinguishes the two.
    """
    height, width = image_shape
    if (width, height) == (camera.width, camera.height) or not has_rectified_roi(info):
        return camera
    raw_corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * (camera.width, camera.height)
    rays = np.c_[make_camera_from_info(info).normalize(raw_corners), np.ones(4)]
    corners = camera.project(rays @ _get_rectified_T_raw(info)[:3, :3].T)
    binning = np.maximum([info.binning_x, info.binning_y], 1)
    start = np.ceil(np.array([corners[[0, 2], 0].min(), corners[:2, 1].min()]) * binning - 1e-6) / binning
    stop = np.array([corners[[1, 3], 0].max(), corners[2:, 1].max()])
    if not np.abs(stop - start - (width, height)).max() <= _ROI_TOLERANCE_PX:
        raise ValueError(
            f"the image is {width}x{height}, but CameraInfo's roi is {camera.width}x{camera.height}, and "
            f"{stop[0] - start[0]:.0f}x{stop[1] - start[1]:.0f} after roi.do_rectify"
        )
    return replace(camera, cx=camera.cx - start[0], cy=camera.cy - start[1], width=width, height=height)


def check_depth_info(left: Camera, depth_info: Any) -> Camera:
    """The depth camera, which may have another resolution. Raises ValueError unless it is registered to `left`."""
    candidates = [make_camera(*_get_intrinsics(depth_info, use_p), "none", np.empty(0)) for use_p in (False, True)]
    for depth in candidates:
        scale = np.tile([left.width / depth.width, left.height / depth.height], 2)
        # Drivers scale the principal point about a pixel's center or about its corner.
        tolerance_px = np.abs(scale - 1) * (0, 0, 0.5, 0.5)
        if np.allclose(left.intrinsics[:4], depth.intrinsics[:4] * scale, rtol=0.02, atol=tolerance_px):
            return depth
    depth_text, left_text = (
        f"{each.width}x{each.height}, fx {each.fx:g}, fy {each.fy:g}, cx {each.cx:g}, cy {each.cy:g}"
        for each in (candidates[0], left)
    )
    raise ValueError(
        f"the depth camera ({depth_text}) has another field of view than the left camera ({left_text}); "
        "use depth that is registered to it, such as aligned_depth_to_color"
    )


def _get_rectified_T_raw(info: Any) -> Floats:
    pose = np.eye(4)
    if (rotation := _get_array(info, "r").reshape(3, 3)).any():
        pose[:3, :3] = rotation
    return pose


def _get_rectified_position(info: Any) -> Floats:
    """The rectified camera's position, from P[3] = -fx * x and P[7] = -fy * y."""
    P = _get_array(info, "p").reshape(3, 4)
    return np.array([-P[0, 3] / P[0, 0], -P[1, 3] / P[1, 1], 0]) if P[0, 0] and P[1, 1] else np.zeros(3)


def _resolve_stereo_extrinsic(left_info: Any, right_info: Any, tree: TransformTree) -> Floats:
    """left_T_right of the raw cameras."""
    rectified_left_T_right = np.eye(4)
    rectified_left_T_right[:3, 3] = translation = _get_rectified_position(right_info) - _get_rectified_position(
        left_info
    )
    try:
        from_tf = tree.lookup_transform(left_info.header.frame_id, right_info.header.frame_id)
    except MissingTransformError:
        if not translation.any():
            raise
        from_tf = np.eye(4)
    if not translation.any():
        check_baseline_range(from_tf, "TF")
        return from_tf
    from_p = _get_rectified_T_raw(left_info).T @ rectified_left_T_right @ _get_rectified_T_raw(right_info)
    # Many drivers give both images the left camera's frame, and then TF has no baseline.
    if np.linalg.norm(from_tf[:3, 3]) >= MIN_BASELINE_M:
        check_baselines_agree(from_p, "CameraInfo's P", from_tf, "TF")
    if translation[0] < 0:
        raise ValueError(
            f"the stereo baseline is {translation[0]:.3f} m: the right camera's P[3] must be -fx * baseline, so either "
            "its sign is wrong or left and right are swapped"
        )
    check_baseline_range(from_p, "CameraInfo's P")
    return np.asarray(from_p)


def make_rig_from_messages(
    left_info: Any,
    right_info: Any | None,
    tree: TransformTree,
    imu_frame: str | None,
    *,
    rectified: bool = False,
    imu_noise: ImuNoise | None = None,
) -> Rig:
    """The rig whose body is `imu_frame`, or the left camera if that is None.

    The baseline comes from the right camera's P, and from TF where P has none; both must agree. Raises
    MissingTransformError if a TF link is missing, and ValueError for an invalid calibration.
    """

    def apply_rectification(body_T_raw: Floats, info: Any) -> Floats:
        return body_T_raw @ _get_rectified_T_raw(info).T if rectified else body_T_raw

    left_frame, noise = left_info.header.frame_id, imu_noise or ImuNoise()
    with add_error_context("the left camera"):
        left = make_camera_from_info(left_info, rectified)
    body_T_left = tree.lookup_transform(left_frame if imu_frame is None else imu_frame, left_frame)
    if right_info is None:
        return Rig(left, apply_rectification(body_T_left, left_info), imu_noise=noise)
    with add_error_context("the right camera"):
        right = make_camera_from_info(right_info, rectified)
    left_T_right = _resolve_stereo_extrinsic(left_info, right_info, tree)
    return Rig(
        left,
        apply_rectification(body_T_left, left_info),
        right,
        apply_rectification(body_T_left @ left_T_right, right_info),
        noise,
    )
