"""Fits a circle to points, of which 60% are outliers, with a custom factor."""

import numpy as np

import cunls_ros as cr


@cr.factor(cr.Vector(2), cr.Vector(1))  # the states come first, then one row of each array
def circle_distance(center, radius, point):
    return [cr.math.norm(point - center) - radius[0]]


rng = np.random.default_rng(0)
angles = rng.uniform(0, 2 * np.pi, 200)
circle = (1, -2) + 3 * np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.01, (200, 2))
points = np.vstack([circle, rng.uniform(-6, 6, (300, 2))])

center, radius = cr.States(cr.Vector(2), [0, 0]), cr.States(cr.Vector(1), [1])
assert cr.check_jacobians(circle_distance(points), center, radius)

problem = cr.Problem()
term = problem.add(circle_distance(points), center, radius, sigma=0.01, role=cr.Sampled(quantile=0.99))
summary = cr.RansacLevenbergMarquardtMinimizer().minimize(problem)

print(f"center {center.values.round(3)}, radius {radius.values.round(3)}, {summary.inlier_mask(term).sum()} inliers")
assert summary.success and np.allclose([*center.values, *radius.values], [1, -2, 3], atol=0.01)
