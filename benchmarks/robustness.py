"""cuNLS's PnP benchmark, simulated: how often each method ends within 0.5 degrees and 0.05 m, by outlier ratio."""

import argparse
import itertools
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import matplotlib.pyplot as plt
import numpy as np
from benchmark_solver import make_pnp_peers

import cunls_ros as cr
from cunls_ros.simulation.scenes import THRESHOLD, draw_pnp_scene, is_pose_correct, make_pnp_problem, perturb_pose

MATCH_COUNT = 1000
INITIAL_ERRORS = ((0.05, 0.15), (0.1, 0.3), (0.3, 0.8))
SCENES = {
    "uniform outliers": ({}, range(0, 100, 10)),
    "planar scene": ({"is_planar": True}, range(0, 100, 10)),
    "outliers fit a second pose": ({"is_coherent": True}, (10, 20, 30, 40, 45)),
}
LOSSES = {"least squares": None, "Huber": cr.Huber(THRESHOLD), "Cauchy": cr.Cauchy(THRESHOLD)}


def run_trials(
    name: str, percent: int, seeds: range, peer_seeds: int, device: str
) -> dict[str, list[tuple[bool, float]]]:
    """For each method and seed: whether the pose is correct, and the inlier recall (cunls_ros only)."""
    cv2.setNumThreads(1)
    ransac, minimizer = cr.RansacGaussNewtonMinimizer(device=device), cr.LevenbergMarquardtMinimizer(device=device)
    placeholder_scene = draw_pnp_scene(np.random.default_rng(0))
    problems = {label: make_pnp_problem(placeholder_scene, np.eye(4), loss=loss) for label, loss in LOSSES.items()}
    outcomes = defaultdict(list)
    for seed in seeds:
        rng = np.random.default_rng([seed, percent])
        scene = draw_pnp_scene(rng, MATCH_COUNT, percent / 100, **SCENES[name][0])
        initial_poses = [perturb_pose(scene.truth, rng, *error) for error in INITIAL_ERRORS]
        result = cr.estimate_pose(*scene[:2], THRESHOLD, device=device, seed=seed)
        outcomes["cunls_ros, no initial pose"].append(
            (is_pose_correct(result.pose, scene.truth), result.inliers[scene.inliers].mean())
        )
        for (angle_rad, distance_m), initial_pose in zip(INITIAL_ERRORS, initial_poses, strict=True):
            problem, pose, matches, *_ = problems["least squares"]
            matches.update(*scene[:2])
            pose.values = initial_pose
            recall = ransac.minimize(problem, seed).inlier_mask(matches)[scene.inliers].mean()
            outcomes[f"cunls_ros, from {angle_rad} rad and {distance_m} m"].append(
                (is_pose_correct(pose.values, scene.truth), recall)
            )
        if seed < peer_seeds:
            for label, (problem, pose, matches, *_) in problems.items():
                matches.update(*scene[:2])
                pose.values = initial_poses[1]
                minimizer.minimize(problem)
                outcomes[label].append((is_pose_correct(pose.values, scene.truth), np.nan))
            for label, call in itertools.islice(make_pnp_peers(*scene[:2]).items(), 2):
                outcomes[label].append((is_pose_correct(call(), scene.truth), np.nan))
    return outcomes


def plot_success_rates(means: dict[str, dict[str, Any]], path: Path, caption: str) -> None:
    figure, panels = plt.subplots(1, len(SCENES), figsize=(11, 3.6), sharey=True, layout="constrained")
    for panel, (name, methods) in zip(panels, means.items(), strict=True):
        minima = np.min([values for label, values in methods.items() if label.startswith("cunls_ros")], axis=0)
        panel.plot(
            SCENES[name][1],
            100 * minima[:, 0],
            color="#76b900",
            linewidth=5,
            label="cunls_ros, worst initialization",
        )
        peers = [(label, values) for label, values in methods.items() if not label.startswith("cunls_ros")]
        for (label, values), marker in zip(peers, "osv^x", strict=True):
            panel.plot(SCENES[name][1], 100 * values[:, 0], marker=marker, markersize=4, linewidth=1, label=label)
        panel.set(title=name, xlabel="outliers, %")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("success, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(caption, fontsize=10)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--peer-trials", type=int, default=100)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, help="default: all cores")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    cells, chunk_count = [(name, percent) for name, (_, percents) in SCENES.items() for percent in percents], 4
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        futures = {
            cell: [
                pool.submit(
                    run_trials,
                    *cell,
                    range(offset, arguments.trials, chunk_count),
                    arguments.peer_trials,
                    arguments.device,
                )
                for offset in range(chunk_count)
            ]
            for cell in reversed(cells)
        }
    means: dict[str, dict[str, Any]] = {}
    for name, (_, percents) in SCENES.items():
        chunks = [[future.result() for future in futures[name, percent]] for percent in percents]
        means[name] = {
            label: np.array([np.mean([each for chunk in cell for each in chunk[label]], axis=0) for cell in chunks])
            for label in chunks[0][0]
        }
        print(f"\n{name:34}" + "".join(f"{percent:6}%" for percent in percents) + "  minimum inlier recall")
        for label, values in means[name].items():
            recall = f"  {values[:, 1].min():.2%}" if label.startswith("cunls_ros") else ""
            print(f"{label:34}" + "".join(f"{100 * rate:7.1f}" for rate in values[:, 0]) + recall)
    if arguments.plot:
        counts = f"{arguments.trials:,} trials per point for cunls_ros and {arguments.peer_trials} for the others"
        plot_success_rates(means, arguments.plot, f"PnP on {MATCH_COUNT:,} simulated matches, {counts}")


if __name__ == "__main__":
    main()
