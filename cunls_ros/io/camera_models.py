"""Cameras from the model names and coefficients that calibration tools and drivers write."""

import functools
import re

import numpy as np

from cunls_ros.geometry import Camera
from cunls_ros.geometry.camera import MODELS
from cunls_ros.io.errors import CalibrationConflictError
from cunls_ros.sensors.sequence import Floats

# CameraInfo's distortion_model for each camera model. ROS defines only the first two.
CAMERA_INFO_NAMES = {
    "radtan": "plumb_bob",
    "equidistant": "equidistant",
    "ds": "double_sphere",
    "eucm": "eucm",
    "omni": "omni_radtan",
    "fov": "fov",
}
_MODEL_ALIASES = {
    **{name: model for model, name in CAMERA_INFO_NAMES.items()},
    **dict.fromkeys(("radtan", "radial_tangential", "rational_polynomial", "brown_conrady"), "radtan"),
    **dict.fromkeys(("equi", "fisheye", "kannala_brandt"), "equidistant"),
    **dict.fromkeys(("none", "", "pinhole"), "pinhole"),
}
_RADTAN_NAMES = "k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"
# Valid calibrations are often not invertible in the corners, or outside a fisheye's image circle.
_MAX_FOLDED_FRACTION, _MAX_CHECKED_ANGLE_RAD = 0.05, np.radians(75)
_AZIMUTH_COUNT, _ANGLE_COUNT, _GRID_SIDE = 72, 150, 48


@functools.lru_cache(maxsize=16)
def _compute_folded_fraction(camera: Camera) -> float:
    """The fraction of the image beyond the first fold, where the Jacobian's determinant stops being positive."""
    azimuths = np.arange(_AZIMUTH_COUNT)[:, None] * (2 * np.pi / _AZIMUTH_COUNT)
    radii = np.tan(np.linspace(0, _MAX_CHECKED_ANGLE_RAD, _ANGLE_COUNT))
    x, y, step = radii * np.cos(azimuths), radii * np.sin(azimuths), 1e-6
    with np.errstate(all="ignore"):
        points, shifted_x, shifted_y = (
            np.array(camera.distort(x + dx, y + dy, camera.intrinsics[4:])) for dx, dy in ((0, 0), (step, 0), (0, step))
        )
        grad_x, grad_y = shifted_x - points, shifted_y - points
        is_regular = np.logical_and.accumulate(grad_x[0] * grad_y[1] > grad_x[1] * grad_y[0], axis=1)
    fold_radii = np.where(is_regular[:, -1], np.inf, np.where(is_regular, np.hypot(*points), 0).max(axis=1))
    grid = (np.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE
    u, v = np.meshgrid((grid * camera.width - camera.cx) / camera.fx, (grid * camera.height - camera.cy) / camera.fy)
    azimuth_indices = np.round(np.arctan2(v, u) * (_AZIMUTH_COUNT / (2 * np.pi))).astype(int) % _AZIMUTH_COUNT
    return float((np.hypot(u, v) > fold_radii[azimuth_indices]).mean())


def _check_invertible(camera: Camera, model_name: str) -> None:
    if (fraction := _compute_folded_fraction(camera)) > _MAX_FOLDED_FRACTION:
        names = _RADTAN_NAMES if camera.model == "radtan" else [f"D[{index}]" for index in range(8)]
        values = ", ".join(f"{name} = {value:g}" for name, value in zip(names, camera.distortion, strict=False))
        raise CalibrationConflictError(
            f"the {model_name} distortion coefficients ({values}) are not invertible over {fraction:.0%} of the "
            f"{camera.width}x{camera.height} image; check that they belong to this model and resolution, or recalibrate"
        )


def make_camera(intrinsics: Floats, width: int, height: int, model_name: str, distortion: Floats) -> Camera:
    """A camera from (fx, fy, cx, cy) and a distortion model under any of its aliases."""
    if (model := _MODEL_ALIASES.get(re.sub("[- ]", "_", model_name.strip().lower()))) is None:
        known_names = ", ".join(["rational_polynomial", *CAMERA_INFO_NAMES.values()])
        raise ValueError(f"distortion model {model_name!r} is not supported; use one of {known_names}")
    if model == "pinhole" and distortion.any():
        raise CalibrationConflictError(
            f"distortion model {model_name!r} has no coefficients, but they are {distortion.tolist()}; set their model"
        )
    if model == "radtan" and not distortion.any():
        model = "pinhole"
    # Drivers pad the coefficients with zeros: to 5 even for a fisheye, and to 14 for the rational model.
    for count in reversed(MODELS[model][1]):
        distortion = distortion if distortion[count:].any() else distortion[:count]
    fx, fy, cx, cy = intrinsics
    camera = Camera(fx, fy, cx, cy, width, height, model, tuple(distortion))
    _check_invertible(camera, model_name)
    return camera
