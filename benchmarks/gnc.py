"""Repeats the four experiments of the paper on graduated non-convexity, and plots error against outlier ratio.

    python benchmarks/gnc.py DIRECTORY [--out gnc.png] [--seeds 20]

DIRECTORY contains, at any depth, the Stanford bunny (bun_zipper*.ply), intel.g2o and CSAIL.g2o. Meshes and shapes are
synthetic. It exits with 1 if a method fails at or below its target ratio.
"""

import argparse
import functools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pose_graphs
from matplotlib.figure import Figure
from timing import describe_hardware
from tqdm import tqdm

import cunls_ros as cr
from cunls_ros.simulation import shapes
from cunls_ros.solver.registration import create_mesh_problem
from cunls_ros.solver.shape import create_shape_problem

THRESHOLD_M, THRESHOLD_PX = 0.04, 4.0  # four standard deviations of the noise
FIRST_SEED = 1000  # lower seeds were used for development
RATIOS = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)
METHODS = ("gnc-tls", "gnc-gm", "ransac")
COLORS = {"gnc-tls": "skyblue", "gnc-gm": "C1", "ransac": "black", "default": "C2", "least-squares": "C7"}


class Experiment(NamedTuple):
    title: str
    run_trial: Callable  # (ratio, seed, method) -> (error, seconds)
    ratios: tuple[float, ...]
    target_ratio: float  # the error must stay within max_error up to this ratio
    methods: tuple[str, ...] = METHODS
    required_methods: tuple[str, ...] = METHODS[:2]
    max_error: float = 3.0
    unit: str = "rotation error, degrees"


def _solve_with_ransac(build_problem, groups, threshold, initial_value):
    """RANSAC has no closed form for these, so each hypothesis is optimized from the identity rotation."""
    problem, state, terms = build_problem()
    for term, arrays in zip(terms if isinstance(terms, list) else [terms], groups, strict=True):
        term.update(*arrays)
        term.role = cr.Sampled(threshold)
    state.values = initial_value
    summary = cr.RansacGaussNewtonMinimizer(device="cpu", hypothesis_iterations=15).minimize(problem)
    return cr.Found(summary, state.values, None)


_get_mesh_problem, _get_shape_problem = functools.cache(create_mesh_problem), functools.cache(create_shape_problem)


def _solve_cloud(matches, method):
    return cr.register_points(*matches, THRESHOLD_M, method, device="cpu")


def _solve_mesh(matches, method):
    if method == "ransac":
        return _solve_with_ransac(_get_mesh_problem, matches, THRESHOLD_M, np.eye(4))
    return cr.register_mesh(*matches, threshold=THRESHOLD_M, method=method, device="cpu")


def _solve_shape(matches, method):
    if method == "ransac":
        points, pixels = matches
        initial_value = np.column_stack([np.eye(2, 3) * pixels.std(axis=0).mean() / points.std(), pixels.mean(axis=0)])
        return _solve_with_ransac(_get_shape_problem, [matches], THRESHOLD_PX, initial_value)
    return cr.align_shape(*matches, THRESHOLD_PX, method, device="cpu")


def _run_rotation_trial(make_scene, solve, ratio, seed, method):
    """A solve that reports failure counts as an error of 180 degrees."""
    scene = make_scene(np.random.default_rng(FIRST_SEED + seed), ratio)
    solve(scene.matches, method)
    start_time = time.process_time()
    result = solve(scene.matches, method)
    seconds = time.process_time() - start_time
    return shapes.compute_rotation_error(result.pose, scene.truth) if result.success else 180.0, seconds


def _run_graph_trial(path, ratio, seed, method):
    return pose_graphs.run_trial(path, ratio, seed, method), math.nan


def _find_file(directory, pattern):
    return min(directory.rglob(pattern), default=None) or sys.exit(f"no {pattern} under {directory}")


def make_experiments(directory):
    bunny = cv2.loadPointCloud(str(_find_file(directory, "bun_zipper*.ply")))[0].reshape(-1, 3).astype(float)
    cloud = shapes.scale_to_unit_cube(bunny)
    clouds = {
        count: lambda rng, ratio, count=count: shapes.draw_cloud_matches(rng, cloud, count, ratio)
        for count in (100, 1000)
    }
    rotation_cases = [
        ("Bunny, 100 matches", clouds[100], _solve_cloud, (*RATIOS, 0.95), 0.8),
        ("Bunny, 1,000 matches", clouds[1000], _solve_cloud, (*RATIOS, 0.95, 0.98, 0.99), 0.95),
        ("Synthetic meshes, 200 matches", shapes.draw_mesh_matches, _solve_mesh, RATIOS, 0.8),
        ("Synthetic shapes, 50 matches", shapes.draw_shape_matches, _solve_shape, RATIOS, 0.7),
    ]
    rotation_experiments = [
        Experiment(title, functools.partial(_run_rotation_trial, make_scene, solve), ratios, target_ratio)
        for title, make_scene, solve, ratios, target_ratio in rotation_cases
    ]
    return rotation_experiments + [
        Experiment(
            f"Pose graph: {name}",
            functools.partial(_run_graph_trial, _find_file(directory, f"{name}.g2o")),
            ratios=(0.1, 0.4, 0.7, 0.8, 0.9),
            target_ratio=target_ratio,
            methods=pose_graphs.METHODS,
            required_methods=("default",),
            max_error=0.5,
            unit="position error, m",
        )
        for name, target_ratio in (("intel", 0.8), ("CSAIL", 0.9))
    ]


def _compute_95th_percentile(errors):
    """Over the last axis, which is the seed."""
    return np.quantile(errors, 0.95, axis=-1, method="inverted_cdf")


def run_experiment(experiment, seeds):
    """For each method, the errors and the seconds, by ratio and seed."""
    return {
        method: np.moveaxis(
            [[experiment.run_trial(ratio, seed, method) for seed in range(seeds)] for ratio in experiment.ratios], -1, 0
        )
        for method in tqdm(experiment.methods, experiment.title, leave=False, disable=None)
    }


def print_results(experiment, results):
    """Prints a row for each method, and returns whether all required methods reach the target ratio."""
    target_index, has_passed = experiment.ratios.index(experiment.target_ratio), True
    for method, (errors, seconds) in results.items():
        is_within_limit = np.logical_and.accumulate(_compute_95th_percentile(errors) <= experiment.max_error)
        has_passed &= method not in experiment.required_methods or is_within_limit[target_index]
        highest_ratio = f"{experiment.ratios[is_within_limit.sum() - 1]:.0%}" if is_within_limit[0] else "none"
        ms = "" if np.isnan(seconds).any() else f"{1e3 * np.median(seconds[target_index]):.2f}"
        cells = (
            f"{experiment.target_ratio:.0%}",
            highest_ratio,
            f"{np.median(errors[target_index]):.3g}",
            f"{_compute_95th_percentile(errors[target_index]):.3g}",
            ms,
        )
        print(f"| {experiment.title} | {method} | {' | '.join(cells)} |", flush=True)
    return has_passed


def plot_results(axes, experiment, results):
    percent = 100 * np.array(experiment.ratios)
    for (method, (errors, _)), width in zip(results.items(), (4.5, 2.5, 1, 1), strict=False):  # curves often coincide
        median, color = np.median(errors, axis=1), COLORS[method]
        axes.plot(percent, median, marker="o", markersize=width + 2, linewidth=width, color=color, label=method)
        axes.fill_between(percent, median, _compute_95th_percentile(errors), color=color, alpha=0.12, linewidth=0)
    axes.axhline(experiment.max_error, color="black", linewidth=0.6, linestyle=":")
    axes.axvline(100 * experiment.target_ratio, color="black", linewidth=0.6, linestyle=":")
    axes.set(title=experiment.title, xlabel="outliers, %", ylabel=experiment.unit, yscale="log")
    axes.legend(fontsize=8)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, default=Path("gnc.png"))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.seeds < 1 or not arguments.out.parent.is_dir():
        parser.error("--seeds must be positive, and the directory of --out must exist")
    experiments, figure, has_passed = make_experiments(arguments.directory), Figure((11, 6), layout="constrained"), True
    figure.suptitle(f"Median of {arguments.seeds} seeds, shaded up to the 95th percentile. Dotted: the target.")
    print(describe_hardware())
    print(f"\n| experiment | method | target | passes up to | median | 95th percentile | ms |\n{'|---' * 7}|")
    for axes, experiment in zip(figure.subplots(2, 3).T.flat, experiments, strict=True):
        results = run_experiment(experiment, arguments.seeds)
        has_passed &= print_results(experiment, results)
        plot_results(axes, experiment, results)
    figure.savefig(arguments.out, dpi=80)
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
