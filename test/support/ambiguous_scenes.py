"""Random scenes that are degenerate, ambiguous or nearly so. Each returns a result, the truth and its manifold."""

import numpy as np
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.simulation.scenes import draw_two_views, make_pose, project_points, transform_points

CAMERA = np.array([[500.0, 0, 320], [0, 500, 240], [0, 0, 1]])


def draw_log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def draw_count(rng, low=6, high=400):
    return int(draw_log_uniform(rng, low, high))


def draw_outlier_count(rng, count):
    return int(count * rng.choice([0, 0, 0.3, 1.0]))


def solve_pnp(rng, device, points, truth, point_noise=0.0, copy_count=1):
    noise, outlier_count = draw_log_uniform(rng, 0.2, 1), draw_outlier_count(rng, len(points))
    pixels = 500 * project_points(truth, points) + (320, 240) + rng.normal(0, noise, (len(points), 2))
    extent = np.abs(points).max()
    points = np.vstack(
        [points + rng.normal(0, point_noise, points.shape), rng.uniform(-extent, extent, (outlier_count, 3))]
    )
    pixels = np.vstack([pixels, rng.uniform(0, (640, 480), (outlier_count, 2))]).repeat(copy_count, axis=0)
    threshold = rng.uniform(3.5, 8) * np.hypot(noise, 500 * point_noise / truth[2, 3])
    result = cr.estimate_pose(points.repeat(copy_count, axis=0), pixels, threshold, camera=CAMERA, device=device)
    return result, truth, cr.SE3


def draw_line(rng, thickness):
    """Along an axis, nearly so, or in any direction."""
    rotation = Rotation.from_rotvec(rng.normal(0, rng.choice([0, 0.01, 2]), 3))
    return rotation.apply(
        rng.uniform(-1, 1, (draw_count(rng), 3)) * np.roll([1, thickness, thickness], rng.integers(3))
    )


def draw_pose(rng, distance):
    return make_pose(Rotation.random(rng=rng).as_rotvec(), (*rng.normal(0, 0.05 * distance, 2), distance))


def solve_collinear_pnp(rng, device):
    return solve_pnp(rng, device, draw_line(rng, 0), draw_pose(rng, 5), rng.choice([0, 0.002, 0.005, 0.02]))


def solve_thin_pnp(rng, device):
    return solve_pnp(
        rng, device, draw_line(rng, draw_log_uniform(rng, 0.003, 0.3)), draw_pose(rng, 5), rng.choice([0, 0.005])
    )


def solve_planar_pnp(rng, device):
    points = rng.uniform(-0.12, 0.12, (draw_count(rng), 3)) * (1, 1, rng.choice([0, 0, 0.01, 0.1]))
    distance = draw_log_uniform(rng, 0.5, 6)
    return solve_pnp(
        rng, device, points, make_pose(rng.normal(0, 0.4, 3), (*rng.normal(0, 0.1 * distance, 2), distance))
    )


def solve_square_marker(rng, device):
    points, distance = np.array([[1, 1, 0], [1, -1, 0], [-1, -1, 0], [-1, 1, 0]]) * 0.08, draw_log_uniform(rng, 0.5, 4)
    return solve_pnp(
        rng, device, points, make_pose(rng.normal(0, 0.4, 3), (*rng.normal(0, 0.1 * distance, 2), distance))
    )


def solve_duplicated_pnp(rng, device):
    return solve_pnp(rng, device, rng.uniform(-1, 1, (draw_count(rng, 3), 3)), draw_pose(rng, 5), 0, rng.integers(2, 9))


def solve_thin_registration(rng, device):
    source, truth = draw_line(rng, rng.choice([0, draw_log_uniform(rng, 0.003, 0.3)])), draw_pose(rng, 1)
    target, outliers = transform_points(truth, source), rng.uniform(-1, 1, (2, draw_outlier_count(rng, len(source)), 3))
    source, target = (each + rng.normal(0, 0.005, each.shape) for each in (source, target))
    source, target = np.vstack([source, outliers[0]]), np.vstack([target, transform_points(truth, outliers[1])])
    method = rng.choice(["ransac", "gnc-tls"])
    return cr.register_points(source, target, rng.uniform(0.028, 0.06), str(method), device=device), truth, cr.SE3


def solve_two_views(rng, device, baseline, **options):
    count = draw_count(rng, 15)
    first, second, truth = draw_two_views(rng, count, baseline, outlier_count=draw_outlier_count(rng, count), **options)
    return cr.estimate_relative_pose(first, second, rng.uniform(3e-3, 5e-3), device=device), truth, cr.UnitSE3


def solve_pure_rotation(rng, device):
    return solve_two_views(rng, device, 0.0)


def solve_short_baseline(rng, device):
    return solve_two_views(rng, device, draw_log_uniform(rng, 0.01, 0.5))


def solve_planar_two_views(rng, device):
    return solve_two_views(rng, device, draw_log_uniform(rng, 0.3, 2), is_planar=True)


def solve_narrow_two_views(rng, device):
    return solve_two_views(rng, device, draw_log_uniform(rng, 0.3, 2), half_width=draw_log_uniform(rng, 0.05, 0.3))


def solve_general_two_views(rng, device):
    return solve_two_views(rng, device, draw_log_uniform(rng, 0.5, 2))


SCENES = [
    function
    for name, function in list(globals().items())
    if name.startswith("solve_") and function.__code__.co_argcount == 2
]


def compute_chi_squared(result, truth, manifold):
    """Of the true pose under the reported covariance."""
    if manifold is cr.UnitSE3:  # its tangent does not reach beyond 90 degrees
        error, cosine = manifold.local(result.pose, truth), np.clip(result.pose[:3, 3] @ truth[:3, 3], -1, 1)
        error[3:] *= np.sign(cosine) * np.arccos(cosine) / np.linalg.norm(error[3:])
    else:
        error = manifold.local(result.pose, truth)
    return error @ np.linalg.solve(result.covariance, error)
