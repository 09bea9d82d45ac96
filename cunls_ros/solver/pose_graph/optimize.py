"""Robust pose-graph optimization: graduated non-convexity, then a local search over the set of accepted loops."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cunls_ros.factors import Between
from cunls_ros.solver.interface import Termination
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.options import GncOptions
from cunls_ros.solver.pose_graph.false_alarms import FalseAlarmControl
from cunls_ros.solver.pose_graph.graph import PoseGraph
from cunls_ros.solver.pose_graph.initialization import compute_dead_reckoning, is_ambiguous
from cunls_ros.solver.pose_graph.loop_selection import NEGLIGIBLE_COST, AdaptiveThreshold, compute_loop_costs
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.roles import AlwaysOn, Sampled
from cunls_ros.solver.sparse.optimizer import SparseOptimizer
from cunls_ros.solver.states import States

# A fast GNC schedule suffices, since the local search corrects its errors.
_OPTIONS = GncOptions(mu_step=3.0, inner_iterations=1)
_MAX_ITERATIONS, _MAX_SEARCH_ITERATIONS = 100, 50
_MAX_REJECTIONS = 3  # per loop; prevents cycles


@dataclass(frozen=True, eq=False)
class OptimizedGraph:
    """Costs are half the sum of the squared, whitened residuals. After a failure the poses are the initial ones."""

    success: bool
    termination: Termination
    poses: Any = field(repr=False)
    initial_poses: Any = field(repr=False)  # by dead reckoning
    inliers: Any = field(repr=False)  # a mask of the edges
    errors: Any = field(repr=False)  # the square root of each loop's added chi-squared; NaN for an untested edge
    threshold: float  # on the errors
    initial_cost: float  # of all edges
    final_cost: float  # of the inliers

    @property
    def rejected(self) -> Any:
        """The indices of the rejected edges."""
        return np.flatnonzero(~self.inliers)


def create_graph_problem(graph: PoseGraph, threshold: float = 1.0) -> tuple[Problem, States]:
    """Creates the graph's problem, initialized by dead reckoning. Its terms are the loops, then the trusted edges."""
    poses, problem = (
        States(graph.group, compute_dead_reckoning(graph), constant=graph.constant_poses),
        Problem(np.float64),
    )
    roots = graph.sqrt_information
    for rows, role in ((~graph.trusted, Sampled(threshold)), (graph.trusted, AlwaysOn())):
        first, second = graph.edges[rows].T
        problem.add(Between(graph.steps[rows]), poses[first], poses[second], role=role, sqrt_information=roots[rows])
    return problem, poses


class _LoopSearch:
    """Searches for the accepted loops and the poses with the minimum truncated cost."""

    def __init__(self, problem: Problem, graph: PoseGraph, threshold: float | None) -> None:
        self.optimizer = SparseOptimizer(Layout(problem, has_roles=True), _OPTIONS)
        self.system = self.optimizer.system
        self.accepted = self.system.weights[: self.system.sampled_count]
        self.threshold_sq = threshold * threshold if threshold and len(self.accepted) else math.inf
        self.costs = np.full(len(self.accepted), np.nan)
        self._adaptive_threshold = AdaptiveThreshold(graph) if threshold is None and len(self.accepted) else None

    @property
    def truncated_cost(self) -> float:
        loops, odometry = np.split(self.system.squares, [self.system.sampled_count])
        return float(np.minimum(loops, self.threshold_sq).sum() + odometry.sum())

    def run_gnc(self, graph: PoseGraph) -> None:
        thresholds_sq: Any = self.threshold_sq
        if self._adaptive_threshold:
            # Dead reckoning used these loops to connect the odometry segments.
            self.accepted[:] = self.system.squares[: self.system.sampled_count] <= NEGLIGIBLE_COST
            loop_costs = compute_loop_costs(self.optimizer)
            self.threshold_sq = self._adaptive_threshold.compute_initial(loop_costs.costs)
            thresholds_sq = self.threshold_sq
            self._false_alarms = FalseAlarmControl(graph, loop_costs, self._adaptive_threshold.stated_threshold)
            if self._adaptive_threshold.has_high_costs:
                thresholds_sq = np.minimum(thresholds_sq, self._false_alarms.compute_initial_thresholds())
        if self.threshold_sq < math.inf:
            self.optimizer.run_gnc(_OPTIONS, thresholds_sq, is_anchored=True)
        self.accepted[:] = self.system.squares[: self.system.sampled_count] <= thresholds_sq

    def refine_loop_set(self) -> bool:
        """Rejects the loops of highest cost, or else accepts those of low cost. Returns whether that converged."""
        rejection_counts = np.zeros(len(self.accepted), int)
        for iteration in range(_MAX_SEARCH_ITERATIONS + 1):
            has_converged = self.optimizer.optimize(_MAX_ITERATIONS).has_converged
            if self.threshold_sq == math.inf or iteration == _MAX_SEARCH_ITERATIONS:
                break
            loop_costs, is_accepted = compute_loop_costs(self.optimizer), self.accepted > 0
            thresholds_sq = (
                self._adaptive_threshold.compute_next(loop_costs, is_accepted)
                if self._adaptive_threshold
                else np.array(self.threshold_sq)
            )
            self.threshold_sq, self.costs = float(thresholds_sq.max()), loop_costs.costs
            if self._adaptive_threshold:
                thresholds_sq = self._false_alarms.adjust_thresholds(thresholds_sq, loop_costs, is_accepted)
                self.threshold_sq = float(
                    self.costs[is_accepted & (self.costs <= thresholds_sq)].max(initial=self.threshold_sq)
                )
            excess = self.costs / thresholds_sq
            if (max_excess := excess[is_accepted].max(initial=0)) > 1:
                # A false loop also raises its neighbors' costs, so they are evaluated again without it.
                is_rejected = is_accepted & (excess > max(1, max_excess / 2))
                self.accepted[is_rejected], rejection_counts = 0, rejection_counts + is_rejected
            elif (is_candidate := ~is_accepted & (excess <= 1) & (rejection_counts < _MAX_REJECTIONS)).any():
                # Loops that were rejected together may contradict each other, so only the cheaper half is readmitted.
                readmitted = np.flatnonzero(is_candidate & (rejection_counts > 0))
                is_candidate[readmitted[np.argsort(excess[readmitted])[(len(readmitted) + 1) // 2 :]]] = False
                self.accepted[is_candidate] = 1
            elif (
                self._adaptive_threshold
                and (is_rejected := self._false_alarms.find_chance_consensus(self.costs, is_accepted)).any()
            ):
                self.accepted[is_rejected], rejection_counts[is_rejected] = 0, _MAX_REJECTIONS
            else:
                break
        return has_converged and iteration < _MAX_SEARCH_ITERATIONS

    def try_poses(self, poses: States, values: Any) -> bool:
        """Switches to these poses if their truncated cost is lower, and returns whether it did."""
        previous, cost = self.system.x, self.truncated_cost
        poses.values = values
        self.system.read_states()
        if self.truncated_cost < 0.999 * cost:
            self.accepted[:] = self.system.squares[: self.system.sampled_count] <= self.threshold_sq
            return True
        self.system.evaluate(previous)
        return False


def optimize_pose_graph(graph: PoseGraph, threshold: float | None = None) -> OptimizedGraph:
    """Rejects each loop that would add more than `threshold` squared to the sum of squares, and fits the rest.

    By default the threshold adapts to the residuals. `math.inf` accepts every loop.
    """
    if threshold is not None and not threshold > 0:
        raise ValueError(f"threshold must be positive, got {threshold}")
    problem, poses = create_graph_problem(graph)
    start, search = poses.values, _LoopSearch(problem, graph, threshold)
    system, initial_cost = search.system, search.system.cost / 2
    if system.skipped_count or not math.isfinite(initial_cost):
        raise ValueError("the graph's steps or information are too large: the initial cost overflows")
    search.run_gnc(graph)
    has_converged = search.refine_loop_set()
    if graph.poses is not None and search.try_poses(poses, graph.poses):
        has_converged = search.refine_loop_set()
    inliers, errors = graph.trusted.copy(), np.full(len(graph.edges), np.nan)
    inliers[~graph.trusted], errors[~graph.trusted] = search.accepted > 0, np.sqrt(search.costs)
    threshold = math.sqrt(search.threshold_sq)
    if (is_degenerate := not search.optimizer.is_determined()) or is_ambiguous(graph, inliers):
        failure = Termination.DEGENERATE if is_degenerate else Termination.NO_CONSENSUS
        return OptimizedGraph(False, failure, start, start, inliers, errors, threshold, initial_cost, initial_cost)
    search.optimizer.commit()
    end = Termination.CONVERGED if has_converged else Termination.MAX_ITERATIONS
    return OptimizedGraph(True, end, poses.values, start, inliers, errors, threshold, initial_cost, system.cost / 2)
