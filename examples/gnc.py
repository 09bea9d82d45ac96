"""Graduated non-convexity: three problems that need no guess, a custom factor, and a custom weighted solver."""

import numpy as np
from scipy.spatial.transform import Rotation

import cunls_ros as cr

rng = np.random.default_rng(0)
rotation, translation = Rotation.from_rotvec((1.0, -2.0, 0.5)), np.array([0.3, -0.2, 1.0])


def simulate_matches(count, outlier_count):
    """Source and target points. The last `outlier_count` matches are shuffled."""
    source = rng.uniform(-0.5, 0.5, (count, 3))
    target = rotation.apply(source) + translation + rng.normal(0, 0.01, (count, 3))
    target[-outlier_count:] = rng.permutation(target[-outlier_count:])
    return source, target


def compute_error_deg(estimate):
    return np.degrees((Rotation.from_matrix(estimate[:3, :3]).inv() * rotation).magnitude())


# Point clouds, with 95% outliers.
cloud = cr.register_points(*simulate_matches(1000, 950), threshold=0.04, method="gnc-tls")
print(f"cloud: {cloud.inliers.sum()} inliers, error {compute_error_deg(cloud.pose):.2f} degrees")
assert cloud.success and compute_error_deg(cloud.pose) < 2

# A mesh's vertices, edges (with directions) and faces (with normals), with 70% outliers.
points = simulate_matches(40, 28)
lines, planes = ((*simulate_matches(80, 56), rng.normal(size=(80, 3))) for _ in range(2))
mesh = cr.register_mesh(points, lines, planes, threshold=0.04)
print(f"mesh: {mesh.inliers.planes.sum()} inlier planes, error {compute_error_deg(mesh.pose):.2f} degrees")
assert mesh.success and compute_error_deg(mesh.pose) < 2

# A shape under weak perspective, with 60% outliers.
key_points, transformed_points = simulate_matches(50, 30)
view = cr.align_shape(key_points, 100 * transformed_points[:, :2], threshold=4.0)
print(f"shape: scale {view.scale:.1f}, shift {view.shift.round(1)}")
assert view.success and compute_error_deg(view.rotation) < 2

# A line, with 60% outliers: first as a factor, then with NumPy as the weighted solver.
x = rng.uniform(-1, 1, 200)
y = np.where(rng.random(200) < 0.6, rng.uniform(-5, 5, 200), 2 * x + 1 + rng.normal(0, 0.02, 200))


@cr.factor(cr.Vector(2))
def line(model, point):
    return [model[0] * point[0] + model[1] - point[1]]


model, problem = cr.States(cr.Vector(2), [0, 0]), cr.Problem()
problem.add(line(np.column_stack([x, y])), model, role=cr.Sampled(0.06))
summary = cr.GncMinimizer(loss="tls").minimize(problem)
print(f"line as a factor: {model.values.round(2)}")
assert summary.success and np.allclose(model.values, [2, 1], atol=0.02)


def fit_line(weights):
    coefficients = np.polyfit(x, y, 1, w=np.sqrt(weights))
    return coefficients, np.polyval(coefficients, x) - y


result = cr.GncMinimizer().graduate(fit_line, len(x), threshold=0.06)
print(f"line by NumPy: {result.model.round(2)}")
assert np.allclose(result.model, [2, 1], atol=0.02)
