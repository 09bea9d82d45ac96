"""2-D and 3-D pose graphs with trusted odometry and possibly false loop closures."""

from cunls_ros.solver.pose_graph.graph import PoseGraph
from cunls_ros.solver.pose_graph.optimize import OptimizedGraph, optimize_pose_graph

__all__ = ["OptimizedGraph", "PoseGraph", "optimize_pose_graph"]
