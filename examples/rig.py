"""Estimates five camera poses that always-on between factors connect. Half of the matches are outliers."""

import numpy as np

import cunls_ros as cr

rng = np.random.default_rng(0)
cameras_T_world = np.array([cr.SE3.exp(rng.normal(0, 0.5, 6)) for _ in range(5)])
steps = np.linalg.inv(cameras_T_world[:-1]) @ cameras_T_world[1:]
camera_indices = np.repeat(np.arange(5), 200)  # of each match
rays = np.column_stack([rng.uniform(-0.6, 0.6, (1000, 2)), np.ones(1000)])
camera_points = np.column_stack([rays * rng.uniform(2, 10, (1000, 1)), np.ones(1000)])
points = (np.linalg.inv(cameras_T_world)[camera_indices] @ camera_points[:, :, None])[:, :3, 0]
observations = rays[:, :2] + rng.normal(0, 1e-3, (1000, 2))
observations[::2] = rng.uniform(-0.6, 0.6, (500, 2))

poses = cr.States(cr.SE3, [cr.SE3.retract(pose, rng.normal(0, 0.05, 6)) for pose in cameras_T_world])
problem = cr.Problem()
matches = problem.add(cr.factors.PnP(points, observations), poses[camera_indices], sigma=1e-3, role=cr.Sampled(5))
problem.add(cr.factors.Between(steps), poses[:-1], poses[1:], sigma=1e-3)
summary = cr.RansacGaussNewtonMinimizer().minimize(problem)

max_error_m = np.linalg.norm(poses.values[:, :3, 3] - cameras_T_world[:, :3, 3], axis=1).max()
print(f"{summary.inlier_mask(matches).sum()} inliers; maximum error {max_error_m * 1e3:.1f} mm")
assert summary.success and max_error_m < 0.01
