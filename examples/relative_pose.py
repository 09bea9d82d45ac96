"""Estimates the relative pose of two views from pixel matches, of which 40% are outliers."""

import numpy as np

import cunls_ros as cr

rng = np.random.default_rng(0)
points = rng.uniform((-3, -2, 4), (3, 2, 12), (500, 3))  # in the first camera's frame
camera = cr.Camera(500, 500, 320, 240, 640, 480)


def simulate_matches(second_T_first, second_camera):
    first = camera.project(points) + rng.normal(0, 0.5, (500, 2))
    second = second_camera.project(points @ second_T_first[:3, :3].T + second_T_first[:3, 3])
    second[300:] = rng.uniform(0, (second_camera.width, second_camera.height), (200, 2))
    return first, second + rng.normal(0, 0.5, (500, 2))


def check_result(name, result, second_T_first):
    direction = second_T_first[:3, 3] / np.linalg.norm(second_T_first[:3, 3])  # two views do not determine the scale
    rotation_error_deg = np.degrees(np.linalg.norm(cr.SO3.local(result.pose[:3, :3], second_T_first[:3, :3])))
    direction_error_deg = np.degrees(np.linalg.norm(result.pose[:3, 3] - direction))
    print(
        f"{name}: {result.inliers.sum()} inliers; "
        f"error {rotation_error_deg:.2f} degrees in rotation and {direction_error_deg:.2f} in direction"
    )
    assert result.success and rotation_error_deg < 0.3 and direction_error_deg < 1.5


second_T_first = cr.SE3.exp([0.02, -0.1, 0.03, 1.0, 0.1, 0.3])

# One moving camera. The threshold is on the Sampson distance, in pixels.
result = cr.estimate_relative_pose(*simulate_matches(second_T_first, camera), threshold=1.5, camera=camera)
check_result("one camera", result, second_T_first)

# Two different cameras, one of them with distortion.
wide_camera = cr.Camera(450, 450, 376, 240, 752, 480, "radtan", (-0.1, 0.02, 0, 0))
matches = simulate_matches(second_T_first, wide_camera)
check_result("two cameras", cr.estimate_relative_pose(*matches, 1.5, (camera, wide_camera)), second_T_first)

# Without a translation, its direction is undetermined.
result = cr.estimate_relative_pose(*simulate_matches(cr.SE3.exp([0.02, -0.1, 0.03, 0, 0, 0]), camera), 1.5, camera)
print("pure rotation:", result.summary.termination)
assert result.summary.termination == "degenerate"
