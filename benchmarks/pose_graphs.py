"""Times `cunls-ros pose-graph` against GTSAM's GncLMOptimizer as whole commands, on graphs with false loops.

    python benchmarks/pose_graphs.py DIRECTORY [--tune]

DIRECTORY contains intel.g2o, CSAIL.g2o and parking-garage.g2o. Errors are against the optimum of the uncorrupted graph.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import cunls_ros as cr
from cunls_ros.datasets import read_g2o, write_g2o
from cunls_ros.evaluation.metrics import compute_ate
from cunls_ros.simulation.graph_scenes import FALSE_LOOP_TYPES, corrupt_loops, simulate_graph
from cunls_ros.solver.pose_graph.initialization import compute_dead_reckoning
from cunls_ros.solver.pose_graph.optimize import create_graph_problem

METHODS = ("default", "gnc-tls", "gnc-gm", "least-squares")
OUTLIER_RATIOS = {"intel": (0.1, 0.3, 0.5, 0.7, 0.9), "CSAIL": (0.1, 0.3, 0.5, 0.7, 0.9), "parking-garage": (0.1,)}
# In standard deviations. `--tune` compares each with its half and its double.
TUNED_THRESHOLDS = {"intel": 1.0, "CSAIL": 2.0, "parking-garage": 0.2}
FIRST_SEED = 1000  # lower seeds were used to tune both solvers


@functools.cache
def _solve_clean_graph(path):
    graph = read_g2o(path) if path else simulate_graph(1000)[0]
    return graph, cr.optimize_pose_graph(graph, math.inf)


def run_trial(path, outlier_ratio, seed, method="default", outlier_type="measurement"):
    """The error in meters of one of METHODS on a g2o file, or on a simulated graph if `path` is None.

    "gnc-tls" and "gnc-gm" are plain `GncMinimizer`s, with the threshold that is tuned for the graph.
    """
    graph, optimum = _solve_clean_graph(path)
    corrupted_graph, _ = corrupt_loops(graph, outlier_ratio, FIRST_SEED + seed, outlier_type)
    if method in ("default", "least-squares"):
        poses = cr.optimize_pose_graph(corrupted_graph, None if method == "default" else math.inf).poses
    else:
        problem, states = create_graph_problem(corrupted_graph, TUNED_THRESHOLDS.get(path and Path(path).stem, 4.0))
        cr.GncMinimizer(loss=method.removeprefix("gnc-")).minimize(problem)
        poses = states.values
    return compute_ate(poses, optimum.poses)


def _get_child_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class GraphBenchmark:
    """One input file, initialized by dead reckoning. GTSAM's results on it are cached in `cache_directory`."""

    def __init__(self, cache_directory, path, outlier_ratio, seed, outlier_type):
        graph, optimum = _solve_clean_graph(path)
        self.graph, self.is_true = corrupt_loops(graph, outlier_ratio, seed, outlier_type)
        self.cache_directory, self.reference_poses = cache_directory, optimum.poses
        self.input_path, self.output_path = cache_directory / "in.g2o", cache_directory / "out.g2o"
        write_g2o(self.input_path, replace(self.graph, poses=compute_dead_reckoning(self.graph)))

    def run_cunls_ros(self):
        return self._run_command("-m", "cunls_ros", "pose-graph", self.input_path, self.output_path)

    def run_gtsam(self, threshold):
        digest = hashlib.sha256(self.input_path.read_bytes()).hexdigest()[:16]
        if not (cache_path := self.cache_directory / f"{digest}-{threshold}.json").exists():
            script, dimensions = Path(__file__).with_name("pose_graphs_peer.py"), self.graph.steps.shape[1] - 1
            result = self._run_command(script, self.input_path, self.output_path, dimensions, threshold)
            cache_path.write_text(json.dumps(result))
        return json.loads(cache_path.read_text())

    def compute_oracle_error(self):
        """The error of least squares on only the true edges."""
        return compute_ate(cr.optimize_pose_graph(self.graph.only(self.is_true), math.inf).poses, self.reference_poses)

    def _run_command(self, *arguments):
        """The error of the command's output, and its CPU seconds on one thread."""
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.cache_directory / "bytecode")}
        start_s = _get_child_cpu_seconds()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL, env=environment)
        seconds = _get_child_cpu_seconds() - start_s
        return compute_ate(read_g2o(self.output_path).poses, self.reference_poses), seconds


def tune_threshold(cache_directory, path, ratios, seeds, outlier_type):
    for threshold in (TUNED_THRESHOLDS[path.stem] * factor for factor in (0.5, 1, 2)):
        errors = [
            [GraphBenchmark(cache_directory, path, ratio, seed, outlier_type).run_gtsam(threshold)[0] for seed in seeds]
            for ratio in ratios
        ]
        print(f"{path.stem}, threshold {threshold}: errors {np.round(errors, 3).tolist()}", flush=True)


def compare_solvers(cache_directory, path, ratios, seeds, outlier_type):
    warm_up = GraphBenchmark(cache_directory, path, 0, 0, outlier_type)
    warm_up.run_cunls_ros()
    warm_up.run_gtsam(1e6)
    for ratio in (0, *ratios):
        rows, threshold = [], TUNED_THRESHOLDS[path.stem] if ratio else math.inf
        for seed in seeds if ratio else seeds[:1]:
            benchmark = GraphBenchmark(cache_directory, path, ratio, FIRST_SEED + seed, outlier_type)
            rows.append([benchmark.compute_oracle_error(), *benchmark.run_cunls_ros(), *benchmark.run_gtsam(threshold)])
        (oracle_m, error_m, seconds, gtsam_m, gtsam_s), maxima = np.median(rows, axis=0), np.max(rows, axis=0)
        print(
            f"| {path.stem} | {ratio:.0%} | {oracle_m:.3f} | {error_m:.3f} ({maxima[1]:.3f}) "
            f"| {gtsam_m:.3f} ({maxima[3]:.3f}) | {seconds:.2f} | {gtsam_s:.2f} | {gtsam_s / seconds:.1f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--graphs", nargs="+", choices=OUTLIER_RATIOS, default=list(OUTLIER_RATIOS))
    parser.add_argument("--ratios", nargs="+", type=float, help="fractions of the loop closures that are corrupted")
    parser.add_argument("--kind", choices=FALSE_LOOP_TYPES, default=FALSE_LOOP_TYPES[0], help="the type of false loop")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", type=Path, help="a directory that caches GTSAM's results")
    parser.add_argument("--tune", action="store_true", help="compare thresholds for GTSAM, on the tuning seeds")
    arguments = parser.parse_args()
    if not arguments.tune:
        print("| graph | false | oracle, m | cunls_ros, m (max) | GTSAM, m (max) | cunls_ros, s | GTSAM, s | ratio |")
        print("|---" * 8 + "|")
    run_graph = tune_threshold if arguments.tune else compare_solvers
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.graphs:
            path, ratios = arguments.directory / f"{name}.g2o", arguments.ratios or OUTLIER_RATIOS[name]
            run_graph(cache_directory, path, ratios, range(arguments.seeds), arguments.kind)


if __name__ == "__main__":
    main()
