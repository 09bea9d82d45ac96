"""The solver's rows of the speed table, on simulated scenes."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import poselib
from timing import ResultTable, measure_median_us, run_floor_benchmark

import cunls_ros as cr
from cunls_ros.backend.cuda import import_cupy
from cunls_ros.simulation import scenes
from cunls_ros.simulation.scenes import THRESHOLD, is_pose_correct

FOCAL = 500.0
K = np.diag([FOCAL, FOCAL, 1])
CAMERA = {"model": "PINHOLE", "width": 1000, "height": 1000, "params": [FOCAL, FOCAL, 0, 0]}


@cr.factor(cr.SE3)
def user_pnp(camera_T_world: Any, point: Any, observation: Any) -> Any:
    camera_point = camera_T_world[:3, :3] @ point + camera_T_world[:3, 3]
    return camera_point[:2] / cr.math.where(camera_point[2] > 0, camera_point[2], cr.math.nan) - observation


def make_user_problem(scene: scenes.PnpScene, initial_value: Any) -> scenes.ProblemFixture:
    pose, problem = cr.States(cr.SE3, initial_value), cr.Problem()
    return scenes.ProblemFixture(
        problem, pose, problem.add(user_pnp(*scene[:2]), pose, role=cr.Sampled(THRESHOLD)), *scene[2:]
    )


def make_homography_problem(source: Any, target: Any) -> tuple[cr.Problem, cr.States, cr.Term]:
    H, problem = cr.States(cr.SL3, np.eye(3)), cr.Problem()
    return problem, H, problem.add(cr.factors.Homography(source, target), H, role=cr.Sampled(2.5))


def make_poselib_options(threshold: float) -> dict[str, Any]:
    """The same confidence as cunls_ros, and no minimum iteration count: PoseLib's fastest comparable setting."""
    return {"max_reproj_error": threshold, "min_iterations": 1, "success_prob": 0.999, "dyn_num_trials_mult": 1.0}


def make_pnp_peers(points: Any, observations: Any) -> dict[str, Any]:
    """Calls that each return camera_T_world."""
    points, pixels, threshold = np.float64(points), FOCAL * np.float64(observations), FOCAL * THRESHOLD
    usac = cv2.UsacParams()
    usac.threshold, usac.confidence, usac.maxIterations = threshold, 0.999, 32768

    def convert_opencv_pose(has_succeeded: bool, rotation: Any, translation: Any) -> Any:
        return scenes.make_pose(rotation.ravel(), translation.ravel()) if has_succeeded else np.eye(4)

    def solve_with_poselib() -> Any:
        pose = poselib.estimate_absolute_pose(pixels, points, CAMERA, make_poselib_options(threshold), {})[0]
        return np.vstack([pose.Rt, (0, 0, 0, 1)])

    ap3p = {"iterationsCount": 32768, "reprojectionError": threshold, "confidence": 0.999, "flags": cv2.SOLVEPNP_AP3P}
    return {
        "PoseLib": solve_with_poselib,
        "OpenCV": lambda: convert_opencv_pose(*cv2.solvePnPRansac(points, pixels, K, None, **ap3p)[:3]),
        "OpenCV USAC": lambda: convert_opencv_pose(
            *np.array(cv2.solvePnPRansac(points, pixels, K.copy(), None, params=usac), object)[[0, 2, 3]]
        ),
    }


def _make_scene(count: int, outlier_ratio: float, is_resident: bool = False) -> tuple[scenes.PnpScene, Any]:
    rng = np.random.default_rng(count + 1)
    scene, array_module = scenes.draw_pnp_scene(rng, count, outlier_ratio), import_cupy() if is_resident else np
    points, observations = (array_module.asarray(each, "f4") for each in scene[:2])
    return scene._replace(points=points, observations=observations), scenes.perturb_pose(scene.truth, rng)


def _time_problem(
    table: ResultTable, name: str, fixture: scenes.ProblemFixture, minimizer: Any, floor: float | None = None
) -> None:
    initial_values = {each.states: each.states.values for term in fixture.problem.terms for each in term.selections}

    def solve_problem() -> None:
        for states, initial_value in initial_values.items():
            states.array = initial_value  # resets the initial value without timing its validation
        minimizer.minimize(fixture.problem)

    us = measure_median_us(solve_problem)
    table.add_row(
        name,
        us,
        all(map(is_pose_correct, fixture.poses.values.reshape(-1, 4, 4), fixture.truth.reshape(-1, 4, 4))),
        floor,
    )


def _time_estimate(
    table: ResultTable, device: str, count: int, outlier_ratio: float, floor: float | None, include_peers: bool
) -> None:
    scene, _ = _make_scene(count, outlier_ratio)
    calls = make_pnp_peers(*scene[:2]) if include_peers else {}
    peers = {name: measure_median_us(call) for name, call in calls.items() if is_pose_correct(call(), scene.truth)}

    def solve_problem() -> Any:
        return cr.estimate_pose(scene.points, scene.observations, THRESHOLD, device=device).pose

    name = f"`estimate_pose`, host arrays, {count:,} at {outlier_ratio:.0%}"
    table.add_row(name, measure_median_us(solve_problem), is_pose_correct(solve_problem(), scene.truth), floor, peers)


def _time_common_cases(table: ResultTable, device: str) -> None:
    ransac, is_resident = cr.RansacGaussNewtonMinimizer(device=device), device == "cuda"
    scene, initial_value = _make_scene(1000, 0.3, is_resident)
    _time_problem(
        table,
        "RANSAC-LM, 1,000",
        scenes.make_pnp_problem(scene, initial_value),
        cr.RansacLevenbergMarquardtMinimizer(device=device),
    )
    _time_problem(table, "a user's factor, 1,000", make_user_problem(scene, initial_value), ransac)
    _time_problem(
        table, "numeric Jacobians, 1,000", scenes.make_pnp_problem(scene, initial_value, jacobian="numeric"), ransac
    )
    _time_problem(table, "1,000 at 90%", scenes.make_pnp_problem(*_make_scene(1000, 0.9, is_resident)), ransac)
    for count in (1000, 1_000_000):
        fixture = scenes.make_pnp_problem(*_make_scene(count, 0.3, is_resident), loss=cr.Cauchy(THRESHOLD))
        _time_problem(
            table, f"LM with a Cauchy loss, {count:,}", fixture, cr.LevenbergMarquardtMinimizer(device=device)
        )
    rng = np.random.default_rng(0)
    _time_problem(table, "inertial RANSAC, D = 30, host arrays, 300", scenes.draw_inertial_problem(rng), ransac)
    _time_problem(table, "rig of 10 poses, host arrays, 1,000", scenes.draw_rig_problem(rng, 10), ransac)


def _time_batch(table: ResultTable, device: str) -> None:
    rng, is_resident = np.random.default_rng(0), device == "cuda"
    points, observations, true_poses, _ = map(
        np.array, zip(*(scenes.draw_pnp_scene(rng) for _ in range(1000)), strict=True)
    )
    data = [(import_cupy() if is_resident else np).asarray(each, "f4") for each in (points, observations)]
    is_correct = all(map(is_pose_correct, cr.estimate_pose(*data, THRESHOLD, device=device).pose, true_poses))
    table.add_row(
        "1,000 problems of 300 in one call",
        measure_median_us(lambda: cr.estimate_pose(*data, THRESHOLD, device=device)),
        is_correct,
    )


def _time_homography(table: ResultTable, count: int, outlier_ratio: float) -> None:
    rng = np.random.default_rng(count)
    source, is_outlier = rng.uniform(0, 1000, (count, 2)), rng.permutation(count) < outlier_ratio * count
    exact = cv2.perspectiveTransform(source[None], np.array([[0.9, 0.2, 40], [-0.1, 1.1, -25], [1e-4, -5e-5, 1]]))[0]
    target = np.where(is_outlier[:, None], rng.uniform(0, 1000, (count, 2)), exact + rng.normal(0, 0.5, (count, 2)))
    problem, H, matches = make_homography_problem(source, target)
    minimizer = cr.RansacGaussNewtonMinimizer(device="cpu", start="closed_form")

    def solve_with_cunls_ros() -> Any:
        matches.update(source, target)
        H.values = np.eye(3)
        minimizer.minimize(problem)
        return H.values

    def make_opencv_call(method: int) -> Any:
        return lambda: cv2.findHomography(source, target, method, 2.5, maxIters=32768, confidence=0.999)[0]

    def is_close(estimate: Any) -> bool:
        return bool(np.abs(cv2.perspectiveTransform(source[None], estimate)[0] - exact).max() < 1)

    calls = {f"OpenCV {name}": make_opencv_call(getattr(cv2, name)) for name in ("USAC_FAST", "USAC_DEFAULT")}
    calls["PoseLib"] = lambda: poselib.estimate_homography(source, target, make_poselib_options(2.5), {})[0]
    peers = {name: measure_median_us(call, 0.1) for name, call in calls.items() if is_close(call())}
    table.add_row(
        f"homography, {count:,} at {outlier_ratio:.0%}",
        measure_median_us(solve_with_cunls_ros),
        is_close(solve_with_cunls_ros()),
        peers=peers,
    )


def _time_relative_pose(table: ResultTable, device: str, count: int, outlier_ratio: float) -> None:
    """The mean over ten scenes. OpenCV's time excludes recoverPose."""
    rng, inlier_count = np.random.default_rng(count), round(count * (1 - outlier_ratio))
    pairs = [scenes.draw_two_views(rng, inlier_count, 1.0, outlier_count=count - inlier_count) for _ in range(10)]
    pixels = [(FOCAL * first, FOCAL * second) for first, second, _ in pairs]
    options = make_poselib_options(1.5) | {"max_epipolar_error": 1.5}
    calls = {
        "cunls_ros": lambda *pair: cr.estimate_relative_pose(*pair, 1.5, K, device=device),
        "PoseLib": lambda *pair: poselib.estimate_relative_pose(*pair, CAMERA, CAMERA, options, {}),
        "OpenCV USAC": lambda *pair: cv2.findEssentialMat(*pair, K, cv2.USAC_ACCURATE, 0.999, 1.5, 32768),
    }
    times = {
        name: float(np.mean([measure_median_us(functools.partial(call, *pair), 0.02) for pair in pixels]))
        for name, call in calls.items()
        if device == "cpu" or name == "cunls_ros"
    }
    errors = [
        scenes.compute_pose_error(calls["cunls_ros"](*pair).pose, each[2])
        for pair, each in zip(pixels, pairs, strict=True)
    ]
    is_correct = (np.max(errors, axis=0) < (1, 0.1)).all()
    table.add_row(
        f"`estimate_relative_pose`, {count:,} at {outlier_ratio:.0%}", times.pop("cunls_ros"), is_correct, peers=times
    )


def _time_open3d(source: Any, target: Any, truth: Any) -> dict[str, float]:
    """Open3D's correspondence RANSAC with and without its checkers, if it is installed and its pose is correct."""
    if not importlib.util.find_spec("open3d"):
        return {}
    import open3d

    tools, vectors = open3d.pipelines.registration, open3d.utility
    clouds = [open3d.geometry.PointCloud(vectors.Vector3dVector(each)) for each in (source, target)]
    pairs = vectors.Vector2iVector(np.arange(len(source), dtype=np.int32).repeat(2).reshape(-1, 2))
    solve_problem = functools.partial(tools.registration_ransac_based_on_correspondence, *clouds, pairs, 0.05)
    criteria = tools.RANSACConvergenceCriteria(32768, 0.999)
    checks = [tools.CorrespondenceCheckerBasedOnEdgeLength(0.9), tools.CorrespondenceCheckerBasedOnDistance(0.05)]

    def solve_and_refit(checkers: list[Any]) -> Any:
        """Open3D returns a minimal sample's pose, so it is solve_and_refit to the inliers."""
        estimate = solve_problem(checkers=checkers, criteria=criteria).transformation
        inliers = np.asarray(pairs)[np.linalg.norm(scenes.transform_points(estimate, source) - target, axis=1) < 0.05]
        return tools.TransformationEstimationPointToPoint().compute_transformation(
            *clouds, vectors.Vector2iVector(inliers)
        )

    calls = {
        "Open3D": functools.partial(solve_and_refit, []),
        "Open3D, with checkers": functools.partial(solve_and_refit, checks),
    }
    return {name: measure_median_us(call, 0.1) for name, call in calls.items() if is_pose_correct(call(), truth)}


def _time_registration(table: ResultTable, count: int, outlier_ratio: float) -> None:
    source, target, truth, _ = scenes.draw_cloud_scene(np.random.default_rng(count), count, outlier_ratio)
    affine_us = measure_median_us(lambda: cv2.estimateAffine3D(source, target, ransacThreshold=0.05, confidence=0.999))
    peers = {"OpenCV, affine_us": affine_us} | _time_open3d(source, target, truth)
    for method in ("ransac", "gnc-tls"):
        solve_problem = functools.partial(cr.register_points, source, target, 0.05, method, device="cpu")
        name = f"`register_points`, {method}, {count:,} at {outlier_ratio:.0%}"
        table.add_row(name, measure_median_us(solve_problem), is_pose_correct(solve_problem().pose, truth), peers=peers)


def benchmark_gpu(table: ResultTable, floor_directory: Path | None) -> None:
    program = "import pnp_floor; pnp_floor.time_gpu()"
    floors_us = run_floor_benchmark(
        floor_directory, program, r"n= *(\d+) resident +([\d.]+) us +host-to-host +([\d.]+) us"
    )
    resident_floors, host_floors = (
        {int(key[0]): float(key[1]) if k else us for key, us in floors_us.items()} for k in (1, 0)
    )
    table.start_section("GPU: RANSAC PnP, 30% outliers, data resident, unless stated")
    for count in (1000, 10_000, 100_000, 1_000_000):
        fixture = scenes.make_pnp_problem(*_make_scene(count, 0.3, is_resident=True))
        _time_problem(
            table, f"{count:,}", fixture, cr.RansacGaussNewtonMinimizer(device="cuda"), resident_floors.get(count)
        )
    for count in (300, 1000, 3000, 10_000, 100_000, 1_000_000):
        _time_estimate(table, "cuda", count, 0.3, host_floors.get(count), include_peers=False)
    for count, outlier_ratio in (300, 0.4), (1000, 0.7):
        _time_relative_pose(table, "cuda", count, outlier_ratio)
    _time_common_cases(table, "cuda")
    _time_batch(table, "cuda")


def benchmark_cpu(table: ResultTable, floor_directory: Path | None) -> None:
    """On one core, as the peers and the floor are."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    _time_single_core(table, floor_directory)
    os.sched_setaffinity(0, cores)
    table.start_section(f"CPU, {len(cores)} cores")
    _time_estimate(table, "cpu", 1_000_000, 0.3, None, include_peers=False)
    _time_batch(table, "cpu")


def _time_single_core(table: ResultTable, floor_directory: Path | None) -> None:
    floor = run_floor_benchmark(floor_directory, "import pnp_floor_cpu", r"n= *(\d+) outliers (\d+%) +floor (\d+) us")
    table.start_section("One CPU core: RANSAC PnP, 30% outliers, unless stated")
    for count in (1000, 10_000):
        fixture = scenes.make_pnp_problem(*_make_scene(count, 0.3))
        _time_problem(
            table, f"{count:,}", fixture, cr.RansacGaussNewtonMinimizer(device="cpu"), floor.get((str(count), "30%"))
        )
    for count, outlier_ratio in (
        (100, 0.3),
        (1000, 0.3),
        (3000, 0.3),
        (10_000, 0.3),
        (100_000, 0.3),
        (1000, 0.7),
        (300, 0.8),
        (1000, 0.9),
    ):
        _time_estimate(
            table, "cpu", count, outlier_ratio, floor.get((str(count), f"{outlier_ratio:.0%}")), include_peers=True
        )
    for count, outlier_ratio in (
        (100, 0.3),
        (1000, 0.3),
        (1000, 0.5),
        (1000, 0.7),
        (1000, 0.9),
        (10_000, 0.3),
        (10_000, 0.7),
    ):
        _time_homography(table, count, outlier_ratio)
    for count, outlier_ratio in (100, 0.3), (1000, 0.3), (1000, 0.7), (10_000, 0.3):
        _time_registration(table, count, outlier_ratio)
    for count, outlier_ratio in (100, 0.3), (300, 0.4), (1000, 0.3), (1000, 0.7), (10_000, 0.3):
        _time_relative_pose(table, "cpu", count, outlier_ratio)
    _time_common_cases(table, "cpu")
