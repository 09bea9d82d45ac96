"""Manifolds and camera models."""

from cunls_ros.geometry.camera import Camera
from cunls_ros.geometry.manifold import Array, Group, Manifold, Vector
from cunls_ros.geometry.matrices import skew
from cunls_ros.geometry.poses import SE2, SE3, Sim2, Sim3, UnitSE3, make_homogeneous, transform
from cunls_ros.geometry.projective import SL3, SL4
from cunls_ros.geometry.rotations import SO2, SO3

__all__ = [
    "SE2",
    "SE3",
    "SL3",
    "SL4",
    "SO2",
    "SO3",
    "Array",
    "Camera",
    "Group",
    "Manifold",
    "Sim2",
    "Sim3",
    "UnitSE3",
    "Vector",
    "make_homogeneous",
    "skew",
    "transform",
]
