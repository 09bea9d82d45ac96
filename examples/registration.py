"""Aligns two point clouds in map coordinates from matches of which 80% are outliers."""

import numpy as np
from scipy.spatial.transform import Rotation

import cunls_ros as cr

rng = np.random.default_rng(0)
source = rng.uniform(-1, 1, (1000, 3))
target = Rotation.from_rotvec((1.0, -2.0, 0.5)).apply(source) + rng.normal((450_000, 5_400_000, 300), 0.01, (1000, 3))
target[200:] = rng.permutation(target[200:])

result = cr.register_points(source, target, threshold=0.05)

distances = np.linalg.norm(source @ result.pose[:3, :3].T + result.pose[:3, 3] - target, axis=1)
print(f"{result.inliers.sum()} inliers; the mean distance of the true matches is {distances[:200].mean() * 1e3:.0f} mm")
assert result.success and result.inliers[:200].all()
