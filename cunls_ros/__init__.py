"""Robust least squares and visual-inertial odometry, on the GPU and the CPU."""

import pkgutil

from cunls_ros import factors, math
from cunls_ros.backend import TraceError
from cunls_ros.config import Config
from cunls_ros.factors import Shared, factor
from cunls_ros.frontend.culling import CullingTracker
from cunls_ros.frontend.tracker import Tracker
from cunls_ros.geometry import SE2, SE3, SL3, SL4, SO2, SO3, Camera, Manifold, Sim2, Sim3, UnitSE3, Vector
from cunls_ros.odometry import Estimate, Odometry, Status
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import ImuNoise, Rig
from cunls_ros.solver import (
    AlwaysOn,
    Arctan,
    Cauchy,
    Certificate,
    Found,
    FoundShape,
    GaussNewtonMinimizer,
    GemanMcClure,
    GncMinimizer,
    Huber,
    JacobianCheck,
    LevenbergMarquardtMinimizer,
    Loss,
    OptimizedGraph,
    PoseGraph,
    Problem,
    RansacGaussNewtonMinimizer,
    RansacLevenbergMarquardtMinimizer,
    RansacSummary,
    Sampled,
    SoftL1,
    States,
    Summary,
    Term,
    Termination,
    Tukey,
    align_shape,
    certify_registration,
    certify_shape,
    check_jacobians,
    estimate_pose,
    estimate_relative_pose,
    optimize_pose_graph,
    register_mesh,
    register_points,
)

# In a ROS workspace the generated `cunls_ros.msg` lives in another folder than this source.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

__all__ = [
    "SE2",
    "SE3",
    "SL3",
    "SL4",
    "SO2",
    "SO3",
    "AlwaysOn",
    "Arctan",
    "Camera",
    "Cauchy",
    "Certificate",
    "Config",
    "CullingTracker",
    "Estimate",
    "Found",
    "FoundShape",
    "GaussNewtonMinimizer",
    "GemanMcClure",
    "GncMinimizer",
    "Huber",
    "ImuNoise",
    "JacobianCheck",
    "LevenbergMarquardtMinimizer",
    "Loss",
    "Manifold",
    "Matches",
    "Odometry",
    "OptimizedGraph",
    "PoseGraph",
    "Problem",
    "RansacGaussNewtonMinimizer",
    "RansacLevenbergMarquardtMinimizer",
    "RansacSummary",
    "Rig",
    "Sampled",
    "Shared",
    "Sim2",
    "Sim3",
    "SoftL1",
    "States",
    "Status",
    "Summary",
    "Term",
    "Termination",
    "TraceError",
    "Tracker",
    "Tukey",
    "UnitSE3",
    "Vector",
    "align_shape",
    "certify_registration",
    "certify_shape",
    "check_jacobians",
    "estimate_pose",
    "estimate_relative_pose",
    "factor",
    "factors",
    "math",
    "optimize_pose_graph",
    "register_mesh",
    "register_points",
]
