"""Draws a pose graph before and after its optimization."""

from pathlib import Path
from typing import Any

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from cunls_ros.solver.pose_graph import OptimizedGraph, PoseGraph


def plot_pose_graph(path: str | Path, graph: PoseGraph, result: OptimizedGraph) -> None:
    """A 3-D graph is projected along the axis of least variance."""
    deviations = result.poses[:, :-1, -1].std(axis=0)
    plot_axes = sorted(deviations.argsort()[-2:])
    layers: tuple[tuple[str, Any, Any], ...] = (
        ("rejected loops", ~result.inliers, {"color": "tab:red", "linewidth": 0.6, "alpha": 0.7}),
        ("inlier loops", result.inliers & ~graph.trusted, {"color": "tab:blue", "linewidth": 0.6}),
        ("odometry", graph.trusted, {"color": "black", "linewidth": 0.8}),
    )
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = {"Dead reckoning": result.initial_poses, "Optimized": result.poses}
    for axes, (title, poses) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, mask, style in layers:
            segments = poses[:, plot_axes, -1][graph.edges[mask]]
            axes.add_collection(LineCollection(segments, label=f"{name} ({len(segments)})", **style))
        axes.set(title=title, xlabel=f"{'xyz'[plot_axes[0]]} (m)", ylabel=f"{'xyz'[plot_axes[1]]} (m)", aspect="equal")
        axes.autoscale()
    figure.legend(handles=figure.axes[0].collections[:], loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=130)
