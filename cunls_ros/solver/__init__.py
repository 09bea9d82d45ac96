"""Least-squares problems, their minimizers, and the one-call solvers."""

from cunls_ros.solver.certificates import Certificate, certify_registration, certify_shape
from cunls_ros.solver.check import JacobianCheck, check_jacobians
from cunls_ros.solver.interface import Termination
from cunls_ros.solver.losses import Arctan, Cauchy, GemanMcClure, Huber, Loss, SoftL1, Tukey
from cunls_ros.solver.minimizers import (
    GaussNewtonMinimizer,
    GncMinimizer,
    LevenbergMarquardtMinimizer,
    RansacGaussNewtonMinimizer,
    RansacLevenbergMarquardtMinimizer,
)
from cunls_ros.solver.pose import Found, estimate_pose, estimate_relative_pose
from cunls_ros.solver.pose_graph import OptimizedGraph, PoseGraph, optimize_pose_graph
from cunls_ros.solver.problem import Problem
from cunls_ros.solver.registration import register_mesh, register_points
from cunls_ros.solver.roles import AlwaysOn, Sampled
from cunls_ros.solver.shape import FoundShape, align_shape
from cunls_ros.solver.states import States
from cunls_ros.solver.summary import RansacSummary, Summary
from cunls_ros.solver.term import Term

__all__ = [
    "AlwaysOn",
    "Arctan",
    "Cauchy",
    "Certificate",
    "Found",
    "FoundShape",
    "GaussNewtonMinimizer",
    "GemanMcClure",
    "GncMinimizer",
    "Huber",
    "JacobianCheck",
    "LevenbergMarquardtMinimizer",
    "Loss",
    "OptimizedGraph",
    "PoseGraph",
    "Problem",
    "RansacGaussNewtonMinimizer",
    "RansacLevenbergMarquardtMinimizer",
    "RansacSummary",
    "Sampled",
    "SoftL1",
    "States",
    "Summary",
    "Term",
    "Termination",
    "Tukey",
    "align_shape",
    "certify_registration",
    "certify_shape",
    "check_jacobians",
    "estimate_pose",
    "estimate_relative_pose",
    "optimize_pose_graph",
    "register_mesh",
    "register_points",
]
