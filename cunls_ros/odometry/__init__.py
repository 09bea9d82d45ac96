"""Stereo and RGB-D visual-inertial odometry, without ROS."""

from cunls_ros.odometry.estimate import Estimate, Status
from cunls_ros.odometry.odometry import Odometry

__all__ = ["Estimate", "Odometry", "Status"]
