"""Camera models: raw pixels to rays and back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros import math
from cunls_ros.backend import rowwise
from cunls_ros.backend.autodiff import substitute
from cunls_ros.backend.trace import flatten
from cunls_ros.geometry import matrices
from cunls_ros.geometry.linearize import compute_jacobian
from cunls_ros.geometry.manifold import Array, Vector

type Distortion = Callable[[Any, Any, Array], Array]

_MAX_SIDE_PX, _NEWTON_STEPS, _CONVERGED_PX = 16384, 10, 1e-4


def _distort_radtan(x: Any, y: Any, coefficients: Array) -> Array:
    k1, k2, p1, p2, k3, k4, k5, k6 = coefficients
    r2 = x * x + y * y
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def _distort_equidistant(x: Any, y: Any, coefficients: Array) -> Array:
    radius = math.sqrt(x * x + y * y + 1e-24)
    angle = math.atan(radius)
    scale = angle * matrices.evaluate_polynomial(angle * angle, [1, *coefficients[:4]]) / radius
    return x * scale, y * scale


def _divide_by_depth(x: Any, y: Any, depth: Any) -> Array:
    depth = math.where(depth > 0, depth, math.nan)
    return x / depth, y / depth


def _distort_double_sphere(x: Any, y: Any, coefficients: Array) -> Array:
    """Usenko et al., "The Double Sphere Camera Model", 2018."""
    xi, alpha = coefficients[:2]
    r2 = x * x + y * y
    z = xi * math.sqrt(r2 + 1) + 1
    return _divide_by_depth(x, y, alpha * math.sqrt(r2 + z * z) + (1 - alpha) * z)


def _distort_extended_unified(x: Any, y: Any, coefficients: Array) -> Array:
    """Khomutenko et al., "An Enhanced Unified Camera Model", 2016."""
    alpha, beta = coefficients[:2]
    return _divide_by_depth(x, y, alpha * math.sqrt(beta * (x * x + y * y) + 1) + 1 - alpha)


def _distort_omnidirectional(x: Any, y: Any, coefficients: Array) -> Array:
    """Mei and Rives, 2007: the unified model with parameter xi, followed by radial-tangential distortion."""
    x, y = _divide_by_depth(x, y, coefficients[0] * math.sqrt(x * x + y * y + 1) + 1)
    return _distort_radtan(x, y, [*coefficients[1:5], 0, 0, 0, 0])


def _distort_field_of_view(x: Any, y: Any, coefficients: Array) -> Array:
    """Devernay and Faugeras, 2001. The limit for w = 0 is the pinhole model."""
    w, radius = math.maximum(coefficients[0], 1e-9), math.sqrt(x * x + y * y + 1e-24)
    scale = math.atan(2 * radius * math.tan(w / 2)) / (w * radius)
    return x * scale, y * scale


# Each model's distortion of normalized coordinates, and its valid numbers of coefficients.
MODELS = {
    "pinhole": (_distort_radtan, (0,)),
    "radtan": (_distort_radtan, (4, 5, 8)),
    "equidistant": (_distort_equidistant, (4,)),
    "ds": (_distort_double_sphere, (2,)),
    "eucm": (_distort_extended_unified, (2,)),
    "omni": (_distort_omnidirectional, (1, 5)),
    "fov": (_distort_field_of_view, (1,)),
}
# The name, minimum and maximum of a model's leading coefficients.
_COEFFICIENT_RANGES = {
    "ds": (("xi", -0.999, 1.0), ("alpha", 0.0, 1.0)),
    "eucm": (("alpha", 0.0, 1.0), ("beta", 0.0, np.inf)),
    "omni": (("xi", 0.0, np.inf),),
    "fov": (("w", 0.0, 3.14),),
}


def _to_pixel(distort: Distortion, intrinsics: Array, point: Array) -> Array:
    return np.array(distort(point[0], point[1], intrinsics[4:])) * intrinsics[:2] + intrinsics[2:4]


def _project(distort: Distortion, intrinsics: Array, point: Array) -> Array:
    return _to_pixel(distort, intrinsics, point[:2] / math.where(point[2] > 0, point[2], math.nan))


def unproject(distort: Distortion, intrinsics: Array, pixel: Array) -> tuple[Array, Array]:
    """Traces a pixel's normalized coordinates by Newton's method, and the pixel's Jacobian with respect to them."""
    # The model is differentiated once, with the pixel's symbols as placeholders for the point.
    value = _to_pixel(distort, intrinsics, pixel)
    model = flatten([value, compute_jacobian(value, (Vector(2), pixel))])
    point = (pixel - intrinsics[2:4]) / intrinsics[:2]
    for _ in range(_NEWTON_STEPS):
        linearization = np.array(substitute(model, list(pixel), list(point)))
        error, point_jacobian = linearization[:2] - pixel, linearization[2:].reshape(2, 2)
        point = point - matrices.invert_matrix(point_jacobian) @ error
    is_valid = (
        (error @ error < _CONVERGED_PX**2)
        & (matrices.compute_determinant(point_jacobian) > 0)
        & (point_jacobian[0, 0] > 0)
    )
    return math.where(is_valid, point, math.nan), point_jacobian


@functools.cache
def _compile_for_model(function: Callable[..., Any], distort: Distortion) -> Callable[..., Any]:
    """The intrinsics are an input, so all cameras of a model share one kernel."""
    return rowwise(functools.partial(function, distort), shared=1)


@dataclass(frozen=True)
class Camera:
    """Intrinsics in optical axes (x right, y down, z forward).

    `distortion` holds OpenCV's coefficients for "radtan" and "equidistant", and Kalibr's for the others:
    (xi, alpha) for "ds", (alpha, beta) for "eucm", (xi,) or (xi, k1, k2, p1, p2) for "omni", and (w,) for "fov".
    """

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    model: str = "pinhole"
    distortion: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "distortion", tuple(float(value) for value in self.distortion))
        for name in "fx", "fy", "cx", "cy", "width", "height":
            object.__setattr__(self, name, (int if name in ("width", "height") else float)(getattr(self, name)))
        if not np.isfinite(values := [self.fx, self.fy, self.cx, self.cy, *self.distortion]).all():
            raise ValueError(f"fx, fy, cx, cy and distortion must be finite, got {values}")
        if min(self.fx, self.fy) <= 0:
            raise ValueError(f"focal lengths must be positive, got {self.fx}, {self.fy}: is the camera calibrated?")
        if not (0 < self.width <= _MAX_SIDE_PX and 0 < self.height <= _MAX_SIDE_PX):
            raise ValueError(f"image sides must be 1 to {_MAX_SIDE_PX} pixels, got {self.width} x {self.height}")
        if self.model not in MODELS:
            raise ValueError(f"unknown camera model {self.model!r}; choose from {', '.join(MODELS)}")
        if len(self.distortion) not in (counts := MODELS[self.model][1]):
            expected = " or ".join(map(str, counts))
            raise ValueError(f"a {self.model} camera takes {expected} coefficients, got {len(self.distortion)}")
        for (name, low, high), value in zip(_COEFFICIENT_RANGES.get(self.model, ()), self.distortion, strict=False):
            if not low <= value <= high:
                raise ValueError(f"{name} of the {self.model} model must be between {low} and {high}, got {value}")

    @property
    def distort(self) -> Distortion:
        return MODELS[self.model][0]

    @functools.cached_property
    def intrinsics(self) -> NDArray[np.float64]:
        """fx, fy, cx, cy and eight coefficients."""
        return np.array([self.fx, self.fy, self.cx, self.cy, *self.distortion, *[0.0] * (8 - len(self.distortion))])

    @functools.cached_property
    def paraxial_scale(self) -> float:
        """Pixels per radian at the principal point, divided by the focal length: 1 except for ds, omni and fov."""
        step = 1e-9
        return round(float(self.distort(step, 0.0, self.intrinsics[4:])[0]) / step, 6)

    def project(self, points: ArrayLike) -> NDArray[np.float64]:
        """Raw pixels (n, 2) of points (n, 3) in the camera's frame; NaN behind the camera."""
        return np.asarray(_compile_for_model(_project, self.distort)(self.intrinsics, np.reshape(points, (-1, 3))))

    def normalize(self, pixels: ArrayLike) -> NDArray[np.float64]:
        """Normalized coordinates (n, 2) of raw pixels (n, 2); NaN where the model has no inverse."""
        return self.unproject(pixels)[0]

    def unproject(self, pixels: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns `normalize(pixels)`, and the Jacobian (n, 2, 2) of each pixel with respect to that result."""
        points, jacobians = _compile_for_model(unproject, self.distort)(self.intrinsics, np.reshape(pixels, (-1, 2)))
        return points, jacobians
