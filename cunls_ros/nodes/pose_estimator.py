"""The pose node's logic: estimates from correspondences, and an optional prior, a pose with ROS's covariance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cunls_ros as cr
from cunls_ros.backend import Target, build_on_device
from cunls_ros.config import Parameters, number, switch
from cunls_ros.geometry import Camera
from cunls_ros.nodes.base_state import (
    Array,
    convert_to_ros_covariance,
    convert_to_tangent_covariance,
    transform_covariance,
)
from cunls_ros.settings import DEVICES, QOS_PROFILES, string_field

MAX_CORRESPONDENCES = 1_000_000
_POINT_FIELDS, _SENSOR_FIELDS = ("x", "y", "z"), ("sensor_x", "sensor_y", "sensor_z")
_PIXEL_FIELDS, _RAY_FIELDS = ("u", "v"), ("xn", "yn")


@dataclass(frozen=True)
class PoseSettings(Parameters):
    device: str = string_field("auto", "The compute device; auto selects CUDA if it is usable.", DEVICES)
    output: str = string_field(
        "sensor", "The sensor's pose in the map, or the object's in the sensor.", ("sensor", "object")
    )
    map_frame: str = string_field("map", "The frame of x, y and z when the output is the sensor's pose.")
    threshold_px: float = number(3.0, 1e-3, 1e3, "Largest error of an inlier given as u, v.")
    threshold_normalized: float = number(5e-3, 1e-6, 1.0, "Largest error of an inlier given as xn, yn.")
    threshold_m: float = number(0.05, 1e-6, 1e3, "Largest error of an inlier given as a point.")
    rectified_images: bool = switch(False, "u and v follow CameraInfo's P, without distortion.")
    use_prior: bool = switch(False, "Fuse the poses that arrive on the prior topic.")
    prior_max_age_ms: float = number(100.0, 0.0, 3.6e6, "Largest time between a prior and the correspondences.")
    qos: str = string_field("AUTO", "QoS of the inputs.", QOS_PROFILES)
    seed: int = number(0, 0, 2**31 - 1, "Seed of RANSAC's samples.")


@dataclass(frozen=True, eq=False)
class PoseWithCovariance:
    """A pose in the convention of the parameter `output`, with its covariance in ROS's order and axes."""

    pose: Array
    covariance: Array


def _stack_columns(rows: NDArray[np.void], names: tuple[str, ...]) -> Array:
    return np.column_stack([rows[name] for name in names]).astype(np.float64)


class PoseEstimator:
    """Solves in a frame centered on the points, so that the covariance is accurate far from the map's origin."""

    def __init__(self, settings: PoseSettings) -> None:
        self.settings = settings
        self.device_reason = build_on_device(settings.device, self._build_kernels)

    def _build_kernels(self, target: Target) -> None:
        settings, self.device = self.settings, target.name
        # A prior may constrain only some directions, so it does not reduce the sample size, and is not linearized.
        options: dict[str, Any] = {"sample_size": 3, "linearize_always_on": False}
        self._ransac = cr.RansacGaussNewtonMinimizer(device=self.device, seed=settings.seed, **options)
        # The one-call solvers have no build step, so a small problem of each type builds their kernels.
        points = np.random.default_rng(0).uniform(1, 2, (20, 3))
        for observations in points, points[:, :2] / points[:, 2:]:
            self._solve(
                points, observations, 0.01, PoseWithCovariance(np.eye(4), np.eye(6)) if settings.use_prior else None
            )

    def estimate(
        self, rows: NDArray[np.void], camera: Camera | None, prior: PoseWithCovariance | None = None
    ) -> tuple[PoseWithCovariance | None, NDArray[np.bool_]]:
        """The pose, or None if there is no consensus, and the inlier mask."""
        if len(rows) > MAX_CORRESPONDENCES:
            raise ValueError(f"the cloud has {len(rows)} correspondences; the limit is {MAX_CORRESPONDENCES}")
        observations, threshold = self._get_observations(rows, camera)
        points = _stack_columns(rows, _POINT_FIELDS)
        if len(finite_points := points[np.isfinite(points).all(axis=1)]) < 3:
            return None, np.zeros(len(rows), bool)
        model_T_local = np.eye(4)
        model_T_local[:3, 3] = center = np.median(finite_points[:: 1 + len(finite_points) // 1000], axis=0)
        local_prior = None if prior is None else self._convert_prior_to_local(prior, model_T_local)
        result, inliers = self._solve(points - center, observations, threshold, local_prior)
        if result is None:
            return None, inliers
        if self.settings.output == "object":
            sensor_T_model = result.pose @ np.linalg.inv(model_T_local)
            return PoseWithCovariance(
                sensor_T_model, convert_to_ros_covariance(result.pose, result.covariance, -center)
            ), inliers
        model_T_sensor = model_T_local @ np.linalg.inv(result.pose)
        covariance = convert_to_ros_covariance(
            model_T_sensor, transform_covariance(result.pose, result.covariance), np.zeros(3)
        )
        return PoseWithCovariance(model_T_sensor, covariance), inliers

    def _get_observations(self, rows: NDArray[np.void], camera: Camera | None) -> tuple[Array, float]:
        names, settings = set(rows.dtype.names or ()), self.settings
        if names >= {*_POINT_FIELDS, *_SENSOR_FIELDS}:
            return _stack_columns(rows, _SENSOR_FIELDS), settings.threshold_m
        if names >= {*_POINT_FIELDS, *_RAY_FIELDS}:
            return _stack_columns(rows, _RAY_FIELDS), settings.threshold_normalized
        if not names >= {*_POINT_FIELDS, *_PIXEL_FIELDS}:
            choices = " or ".join(", ".join(group) for group in (_PIXEL_FIELDS, _RAY_FIELDS, _SENSOR_FIELDS))
            raise ValueError(f"the cloud needs the fields x, y, z and {choices}; it has {', '.join(sorted(names))}")
        if camera is None:
            raise ValueError("u and v need a CameraInfo on camera_info, and none has arrived")
        focal_px = (camera.fx + camera.fy) * camera.paraxial_scale / 2
        return camera.normalize(_stack_columns(rows, _PIXEL_FIELDS)), settings.threshold_px / focal_px

    def _convert_prior_to_local(self, prior: PoseWithCovariance, model_T_local: Array) -> PoseWithCovariance:
        """sensor_T_local, with the covariance of its right tangent."""
        covariance = convert_to_tangent_covariance(prior.pose, prior.covariance)
        if self.settings.output == "object":
            return PoseWithCovariance(
                prior.pose @ model_T_local, transform_covariance(np.linalg.inv(model_T_local), covariance)
            )
        local_T_sensor = np.linalg.inv(model_T_local) @ prior.pose
        return PoseWithCovariance(np.linalg.inv(local_T_sensor), transform_covariance(local_T_sensor, covariance))

    def _solve(
        self, points: Array, observations: Array, threshold: float, prior: PoseWithCovariance | None
    ) -> tuple[PoseWithCovariance | None, NDArray[np.bool_]]:
        solve = cr.register_points if observations.shape[1] == 3 else cr.estimate_pose
        result = solve(points, observations, threshold, device=self.device, seed=self.settings.seed)
        if prior is None:
            return PoseWithCovariance(result.pose, result.covariance) if result.success else None, result.inliers
        # Relative to a prior, the matches need a weight: the threshold is taken as three standard deviations.
        problem, pose = cr.Problem(), cr.States(cr.SE3, result.pose if result.success else prior.pose)
        batch = (cr.factors.PointToPoint if observations.shape[1] == 3 else cr.factors.PnP)(points, observations)
        matches = problem.add(batch, pose, sigma=threshold / 3, role=cr.Sampled(3.0))
        sqrt_information = np.linalg.inv(np.linalg.cholesky(prior.covariance))
        problem.add(cr.factors.Prior(prior.pose, sqrt_information), pose, role=cr.AlwaysOn())
        summary = self._ransac.minimize(problem)
        return PoseWithCovariance(pose.values, summary.covariance) if summary.success else None, summary.inlier_mask(
            matches
        )
