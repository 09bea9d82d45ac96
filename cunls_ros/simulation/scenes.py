"""Simulated scenes with known answers. The PnP scene is that of cuNLS's benchmark."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from cunls_ros import factors
from cunls_ros.geometry import SE3, Array, Vector
from cunls_ros.solver import Problem, Sampled, States, Term

NOISE, THRESHOLD = 1e-3, 5e-3


class PnpScene(NamedTuple):
    points: Array
    observations: Array
    truth: Array
    inliers: Array


class ProblemFixture(NamedTuple):
    """A problem, its pose states, its sampled term, the true poses and the true inlier mask."""

    problem: Problem
    poses: States
    matches: Term
    truth: Array
    inliers: Array


def make_pose(rotation_vector: Array, translation: Array) -> Array:
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rotation_vector).as_matrix(), translation
    return pose


def draw_pose(rng: Generator) -> Array:
    return make_pose(rng.normal(0, 0.5, 3), rng.normal(0, 1, 3))


def perturb_pose(pose: Array, rng: Generator, angle_rad: float = 0.1, distance_m: float = 0.3) -> Array:
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    return make_pose(angle_rad * axis, distance_m * direction) @ pose


def transform_points(pose: Array, points: Array) -> Array:
    return points @ pose[:3, :3].T + pose[:3, 3]


def project_points(pose: Array, points: Array) -> Array:
    camera_points = transform_points(pose, points)
    return camera_points[:, :2] / camera_points[:, 2:]


def compute_pose_error(estimate: Array, truth: Array) -> tuple[float, float]:
    """The rotation error in degrees and the translation error in meters."""
    difference = estimate @ np.linalg.inv(truth)
    return np.degrees(Rotation.from_matrix(difference[:3, :3]).magnitude()), float(np.linalg.norm(difference[:3, 3]))


def is_pose_correct(estimate: Array, truth: Array) -> bool:
    """The benchmark's success criterion."""
    error_deg, error_m = compute_pose_error(estimate, truth)
    return error_deg < 0.5 and error_m < 0.05


def draw_outlier_mask(rng: Generator, count: int, outlier_ratio: float) -> Array:
    return rng.permutation(count) < round(outlier_ratio * count)


def draw_pnp_scene(
    rng: Generator,
    count: int = 300,
    outlier_ratio: float = 0.3,
    truth: Array = None,
    *,
    noise: float = NOISE,
    is_planar: bool = False,
    is_coherent: bool = False,
) -> PnpScene:
    """Outliers are uniform, with errors over 0.02. If `is_coherent`, they fit a pose 0.1 rad and 0.3 m away."""
    truth = draw_pose(rng) if truth is None else truth
    rays = np.column_stack([rng.uniform(-0.6, 0.6, (count, 2)), np.ones(count)])
    depths = 5 / (rays @ [*rng.uniform(-0.4, 0.4, 2), 1]) if is_planar else rng.uniform(2, 10, count)
    points = transform_points(np.linalg.inv(truth), rays * depths[:, None])
    observations = rays[:, :2] + rng.normal(0, noise, (count, 2))
    is_outlier = draw_outlier_mask(rng, count, outlier_ratio)
    if is_coherent:
        observations[is_outlier] += (project_points(perturb_pose(truth, rng, 0.1, 0.3), points) - rays[:, :2])[
            is_outlier
        ]
    needs_redraw = is_outlier & (not is_coherent)
    while needs_redraw.any():
        observations[needs_redraw] = rng.uniform(-0.6, 0.6, (needs_redraw.sum(), 2))
        needs_redraw &= np.linalg.norm(observations - rays[:, :2], axis=1) < 2e-2
    return PnpScene(points, observations, truth, ~is_outlier)


def draw_cloud_scene(
    rng: Generator, count: int = 300, outlier_ratio: float = 0.3, noise: float = 0.01
) -> tuple[Array, ...]:
    """Returns source, target, target_T_source and the true inlier mask."""
    source = rng.uniform(-1, 1, (count, 3))
    truth = make_pose(Rotation.random(random_state=rng).as_rotvec(), rng.normal(size=3))
    target = transform_points(truth, source) + rng.normal(0, noise, (count, 3))
    is_outlier = draw_outlier_mask(rng, count, outlier_ratio)
    target[is_outlier] = transform_points(truth, rng.uniform(-1, 1, (is_outlier.sum(), 3)))
    return source, target, truth, ~is_outlier


def draw_two_views(
    rng: Generator,
    count: int,
    baseline: float,
    is_planar: bool = False,
    half_width: float = 0.5,
    outlier_count: int = 0,
    noise: float = NOISE,
) -> tuple[Array, Array, Array]:
    """Normalized matches, each outlier after all inliers, and second_T_first with a unit translation.

    Depths are from 4 to 12.
    """
    direction = rng.normal(size=3)
    truth = make_pose(rng.normal(0, 0.1, 3), direction / np.linalg.norm(direction))
    rays = np.column_stack([rng.uniform(-half_width, half_width, (count, 2)), np.ones(count)])
    depths = 8 / (rays @ (*rng.uniform(-0.5, 0.5, 2), 1)) if is_planar else rng.uniform(4, 12, count)
    second_points = rays * depths[:, None] @ truth[:3, :3].T + baseline * truth[:3, 3]
    matches = np.array([rays[:, :2], second_points[:, :2] / second_points[:, 2:]]) + rng.normal(0, noise, (2, count, 2))
    first, second = np.concatenate([matches, rng.uniform(-half_width, half_width, (2, outlier_count, 2))], axis=1)
    return first, second, truth


def make_pnp_problem(scene: PnpScene, initial_pose: Array, **term_options: Any) -> ProblemFixture:
    """`term_options` is passed to `Problem.add`."""
    pose, problem = States(SE3, initial_pose), Problem()
    matches = problem.add(factors.PnP(*scene[:2]), pose, **{"role": Sampled(THRESHOLD), **term_options})
    return ProblemFixture(problem, pose, matches, scene.truth, scene.inliers)


def draw_rig_problem(
    rng: Generator, pose_count: int, count: int = 1000, outlier_ratio: float = 0.3, sigma: float = 1e-3
) -> ProblemFixture:
    """Cameras with equal match counts, chained by exact always-on Between factors with standard deviation `sigma`."""
    scenes = [draw_pnp_scene(rng, count // pose_count, outlier_ratio) for _ in range(pose_count)]
    true_poses, permutation = (
        np.array([scene.truth for scene in scenes]),
        rng.permutation(count // pose_count * pose_count),
    )
    points, observations, inliers = (
        np.concatenate([scene[index] for scene in scenes])[permutation] for index in (0, 1, 3)
    )
    states, problem = States(SE3, [perturb_pose(truth, rng) for truth in true_poses]), Problem()
    cameras = states[permutation // (count // pose_count)]
    matches = problem.add(factors.PnP(points, observations), cameras, sigma=NOISE, role=Sampled(THRESHOLD / NOISE))
    problem.add(factors.Between(np.linalg.inv(true_poses[:-1]) @ true_poses[1:]), states[:-1], states[1:], sigma=sigma)
    return ProblemFixture(problem, states, matches, true_poses, inliers)


def draw_inertial_problem(rng: Generator, count: int = 300, outlier_ratio: float = 0.3) -> ProblemFixture:
    """Two frames 0.1 s apart, D = 30: stereo matches in the second; the IMU, its bias walk and priors always on."""
    first_pose, velocity, gravity = draw_pose(rng), rng.normal(size=3), np.array([0, 0, -9.81])
    rate, acceleration, times = rng.normal(0, 0.5, 3), rng.normal(size=3), (np.arange(10) + 0.5) / 100
    attitudes = Rotation.from_matrix(first_pose[:3, :3]) * Rotation.from_rotvec(times[:, None] * rate)
    gyro = rate + rng.normal(0, 2e-2, (10, 3))
    accel = attitudes.inv().apply(acceleration - gravity) + rng.normal(0, 2e-1, (10, 3))
    preintegrated = factors.preintegrate(0.01, gyro, accel, gyro_noise_density=2e-3, accel_noise_density=2e-2)
    truth = first_pose @ make_pose(rate / 10, np.zeros(3))
    truth[:3, 3] += velocity / 10 + acceleration / 200

    scene = draw_pnp_scene(rng, count, outlier_ratio, np.linalg.inv(truth))
    right_T_left = make_pose(np.zeros(3), (-0.11, 0, 0))
    disparity = project_points(right_T_left @ scene.truth, scene.points) - project_points(scene.truth, scene.points)
    right = scene.observations + disparity + rng.normal(0, NOISE / 10, (count, 2))
    stereo = factors.StereoProjection(scene.points, np.hstack([scene.observations, right]), np.eye(4), right_T_left)

    means = first_pose, velocity, np.zeros(6)
    before, after = (list(map(States, (SE3, Vector(3), Vector(6)), means)) for _ in range(2))
    problem = Problem()
    matches = problem.add(stereo, after[0], sigma=NOISE, role=Sampled(7.0))
    problem.add(factors.Imu(preintegrated), *before[:2], *after[:2], before[2])
    problem.add(factors.BiasWalk(np.full(6, 1e-4)), before[2], after[2])
    for state, sigma in zip(before, (1e-3, 5e-2, 1e-2), strict=True):
        problem.add(factors.Prior(state.values), state, sigma=sigma)
    return ProblemFixture(problem, after[0], matches, truth, scene.inliers)
