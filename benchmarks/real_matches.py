"""Accuracy and inliers on real matches, against PoseLib and OpenCV, over many seeds.

DIRECTORY contains tless/ (T-LESS by Hodan et al., from Progressive-X) and rigid_pose_example/ (from Graph-Cut RANSAC).
Inliers are counted from each method's pose, with the same rule for all methods.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import poselib
from benchmark_solver import make_poselib_options
from timing import measure_median_us

import cunls_ros as cr
from cunls_ros.simulation.scenes import compute_pose_error, make_pose, project_points, transform_points


def print_table(
    title: str,
    methods: dict[str, Callable[[int], Any]],
    compute_errors: Any,
    threshold: float,
    true_poses: Any,
    seeds: int,
) -> None:
    print(f"\n| {title} | inliers | MSAC score | error, deg | position error | us |\n|---|--:|--:|--:|--:|--:|")
    for name, method in methods.items():
        rows = []
        for pose in map(method, range(seeds)):
            pose_errors = min(
                (compute_pose_error(pose, truth)[0], np.linalg.norm((pose - truth)[:3, 3])) for truth in true_poses
            )
            truncated = np.minimum(compute_errors(pose) / threshold, 1)
            rows.append([(compute_errors(pose) <= threshold).sum(), truncated @ truncated, *pose_errors])
        inliers, score, degrees, distance = np.mean(rows, axis=0)
        us = measure_median_us(functools.partial(method, 0))
        print(f"| {name} | {inliers:.1f} | {score:.1f} | {degrees:.2f} | {distance:.3g} | {us:,.0f} |", flush=True)


def benchmark_tless(directory: Path, threshold: float, seeds: int, device: str) -> None:
    rows, K = (
        np.loadtxt(directory / "tless.txt", skiprows=1),
        np.loadtxt(directory / "tless_intrinsics.txt").reshape(3, 3),
    )
    true_poses = [
        np.vstack([each.reshape(3, 4), (0, 0, 0, 1)]) for each in np.loadtxt(directory / "tless_poses.txt", skiprows=1)
    ]
    pixels, points = rows[:, :2].copy(), rows[:, 2:].copy()
    camera = {"model": "PINHOLE", "width": 720, "height": 540, "params": K[(0, 1, 0, 1), (0, 1, 2, 2)]}

    def solve_with_poselib(options: dict[str, Any]) -> Any:
        return np.vstack([poselib.estimate_absolute_pose(pixels, points, camera, options, {})[0].Rt, (0, 0, 0, 1)])

    def solve_with_opencv(seed: int, use_usac: bool) -> Any:
        order, usac = np.random.default_rng(seed).permutation(len(points)), cv2.UsacParams()  # OpenCV's seed is fixed
        usac.threshold, usac.confidence, usac.maxIterations = threshold, 0.999, 32768
        if use_usac:
            rotation, translation = cv2.solvePnPRansac(points[order], pixels[order], K.copy(), None, params=usac)[2:4]
        else:
            options = {
                "iterationsCount": 32768,
                "reprojectionError": threshold,
                "confidence": 0.999,
                "flags": cv2.SOLVEPNP_AP3P,
            }
            rotation, translation = cv2.solvePnPRansac(points[order], pixels[order], K, None, **options)[1:3]
        return make_pose(rotation.ravel(), translation.ravel())

    def compute_errors(pose: Any) -> Any:
        return np.linalg.norm(project_points(pose, points) @ K[:2, :2] + K[:2, 2] - pixels, axis=1)

    methods = {
        "cunls_ros": lambda seed: cr.estimate_pose(points, pixels, threshold, camera=K, seed=seed, device=device).pose,
        "PoseLib, defaults": lambda seed: solve_with_poselib({"max_reproj_error": threshold, "seed": seed}),
        "PoseLib, tuned for speed": lambda seed: solve_with_poselib(make_poselib_options(threshold) | {"seed": seed}),
        "OpenCV": lambda seed: solve_with_opencv(seed, use_usac=False),
        "OpenCV USAC": lambda seed: solve_with_opencv(seed, use_usac=True),
    }
    print_table(
        f"T-LESS at {threshold} px; mm from the nearer true pose", methods, compute_errors, threshold, true_poses, seeds
    )


def benchmark_registration(directory: Path, threshold: float, seeds: int, device: str) -> None:
    rows, truth = (
        np.loadtxt(directory / "rigid_pose_example_points.txt"),
        np.loadtxt(directory / "rigid_pose_example_gt.txt"),
    )
    source, target = rows[:, :3].copy(), rows[:, 3:6].copy()

    def solve_with_opencv(seed: int) -> Any:
        """OpenCV's 3-D RANSAC is affine, so a rigid transform is then fitted to its inliers."""
        order = np.random.default_rng(seed).permutation(len(source))
        mask = cv2.estimateAffine3D(source[order], target[order], ransacThreshold=threshold, confidence=0.999)[2]
        inliers = order[mask.ravel() > 0]
        rotation = cv2.estimateAffine3D(source[inliers], target[inliers], force_rotation=True)[0][:, :3]
        return np.vstack(
            [np.column_stack([rotation, (target[inliers] - source[inliers] @ rotation.T).mean(0)]), (0, 0, 0, 1)]
        )

    def compute_errors(pose: Any) -> Any:
        return np.linalg.norm(transform_points(pose, source) - target, axis=1)

    methods = {
        "cunls_ros": lambda seed: cr.register_points(source, target, threshold, seed=seed, device=device).pose,
        "OpenCV": solve_with_opencv,
    }
    print_table(f"3-D matches at {threshold} m", methods, compute_errors, threshold, [truth], seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    for threshold in (4, 6, 8):
        benchmark_tless(arguments.directory / "tless", threshold, arguments.seeds, arguments.device)
    for threshold_m in (0.05, 0.1):
        benchmark_registration(
            arguments.directory / "rigid_pose_example", threshold_m, arguments.seeds, arguments.device
        )


if __name__ == "__main__":
    main()
