"""Estimates a camera's pose from 2-D to 3-D matches, of which 70% are outliers, without an initial guess."""

import numpy as np

import cunls_ros as cr

rng = np.random.default_rng(0)
camera_T_world = cr.SE3.exp([0.3, -0.2, 0.1, 0.5, -1.0, 2.0])  # rotation first, then translation
rays = np.column_stack([rng.uniform(-0.6, 0.6, (1000, 2)), np.ones(1000)])
points = (rays * rng.uniform(2, 10, (1000, 1)) - camera_T_world[:3, 3]) @ camera_T_world[:3, :3]
observations = rays[:, :2] + rng.normal(0, 1e-3, (1000, 2))  # normalized image coordinates
observations[300:] = rng.uniform(-0.6, 0.6, (700, 2))

result = cr.estimate_pose(points, observations, threshold=5e-3)

error = cr.SE3.local(result.pose, camera_T_world)
error_deg, error_m = np.degrees(np.linalg.norm(error[:3])), np.linalg.norm(error[3:])
print(f"{result.inliers.sum()} inliers; error {error_deg:.3f} degrees and {error_m * 1e3:.1f} mm")
print("standard deviations in rad and m:", np.sqrt(np.diag(result.covariance)).round(5))
assert result.success and error_m < 0.01
