"""The built-in factors, one family per file, and the decorator for user-defined factors."""

from cunls_ros.factors.alignment import PointToLine, PointToPlane, PointToPoint
from cunls_ros.factors.base import Ambiguity, Batch, ClosedForm, Factor, Shared, factor
from cunls_ros.factors.between import Between
from cunls_ros.factors.imu import BiasWalk, Imu, preintegrate
from cunls_ros.factors.motion import ConstantVelocity
from cunls_ros.factors.prior import Prior
from cunls_ros.factors.projection import FocalPnP, PnP, Reprojection, RigPnP
from cunls_ros.factors.rig_projection import DepthProjection, MonoProjection, StereoProjection
from cunls_ros.factors.shape import WeakPerspective
from cunls_ros.factors.two_view import Epipolar, Homography

__all__ = [
    "Ambiguity",
    "Batch",
    "Between",
    "BiasWalk",
    "ClosedForm",
    "ConstantVelocity",
    "DepthProjection",
    "Epipolar",
    "Factor",
    "FocalPnP",
    "Homography",
    "Imu",
    "MonoProjection",
    "PnP",
    "PointToLine",
    "PointToPlane",
    "PointToPoint",
    "Prior",
    "Reprojection",
    "RigPnP",
    "Shared",
    "StereoProjection",
    "WeakPerspective",
    "factor",
    "preintegrate",
]
