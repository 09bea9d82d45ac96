"""Converts results to rclpy messages, and back.

A message's constructor creates every submessage, even those passed to it, so frequent messages are filled in place.
"""

from array import array
from typing import Any

import numpy as np
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry
from numpy.typing import ArrayLike
from sensor_msgs.msg import PointField
from sensor_msgs_py.point_cloud2 import create_cloud, dtype_from_fields

from cunls_ros.geometry.conversions import compute_quaternion, convert_rows_to_poses
from cunls_ros.io.messages import get_pose_row, get_stamp_ns
from cunls_ros.msg import FeatureMatches, InlierMask
from cunls_ros.nodes.base_state import Array, BaseState
from cunls_ros.odometry import Estimate, Status
from cunls_ros.sensors.measurements import Matches

_LANDMARK_FIELDS = [
    *(
        PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32, count=1)
        for index, name in enumerate("xyz")
    ),
    PointField(name="id", offset=12, datatype=PointField.UINT32, count=1),
    PointField(name="inlier", offset=16, datatype=PointField.UINT8, count=1),
]
_LANDMARK_BYTES = 20
_LANDMARK_DTYPE = dtype_from_fields(_LANDMARK_FIELDS, _LANDMARK_BYTES)


def _create_array(type_code: str, values: ArrayLike | None) -> Any:
    """rclpy accepts an array of the right type directly, and checks any other sequence element by element."""
    return array(type_code, b"" if values is None else np.asarray(values).astype(type_code).tobytes())


def set_time(time: Any, stamp_ns: int) -> None:
    time.sec, time.nanosec = divmod(stamp_ns, 1_000_000_000)


def create_stamped_message(message_type: Any, stamp_ns: int, frame_id: str) -> Any:
    message = message_type()
    set_time(message.header.stamp, stamp_ns)
    message.header.frame_id = frame_id
    return message


def set_pose(pose: Any, a_T_b: Array) -> None:
    position, rotation = pose.position, pose.orientation
    position.x, position.y, position.z = a_T_b[:3, 3].tolist()
    rotation.x, rotation.y, rotation.z, rotation.w = compute_quaternion(a_T_b)


def read_pose(pose: Any) -> Array:
    return convert_rows_to_poses(get_pose_row(pose.position, pose.orientation))


def create_matches_message(header: Any, matches: Matches) -> Any:
    return FeatureMatches(
        header=header,
        ids=_create_array("I", matches.ids),
        pixels=_create_array("f", matches.pixels),
        right_pixels=_create_array("f", matches.right_pixels),
        depths=_create_array("f", matches.depths),
        levels=_create_array("B", matches.levels),
    )


def create_mask_message(header: Any, ids: ArrayLike, inliers: ArrayLike) -> Any:
    return InlierMask(header=header, ids=_create_array("I", ids), inliers=_create_array("B", inliers))


def create_odometry_message(stamp_ns: int, odom_frame: str, base_frame: str, state: BaseState) -> Any:
    message = create_stamped_message(Odometry, stamp_ns, odom_frame)
    message.child_frame_id, message.pose.covariance = base_frame, state.pose_covariance.ravel()
    set_pose(message.pose.pose, state.odom_T_base)
    linear, angular = message.twist.twist.linear, message.twist.twist.angular
    linear.x, linear.y, linear.z, angular.x, angular.y, angular.z = state.twist.tolist()
    message.twist.covariance = state.twist_covariance.ravel()
    return message


def create_transform_message(odometry: Any) -> Any:
    message = TransformStamped(header=odometry.header, child_frame_id=odometry.child_frame_id)
    position, translation = odometry.pose.pose.position, message.transform.translation
    translation.x, translation.y, translation.z = position.x, position.y, position.z
    message.transform.rotation = odometry.pose.pose.orientation
    return message


def create_landmarks_message(header: Any, estimate: Estimate, odom_T_world: Array) -> Any:
    has_landmark = np.isfinite(estimate.landmarks).all(axis=1)
    points = np.zeros(np.count_nonzero(has_landmark), _LANDMARK_DTYPE)
    points["x"], points["y"], points["z"] = (
        estimate.landmarks[has_landmark] @ odom_T_world[:3, :3].T + odom_T_world[:3, 3]
    ).T
    points["id"], points["inlier"] = estimate.ids[has_landmark], estimate.inliers[has_landmark]
    return create_cloud(header, _LANDMARK_FIELDS, points, _LANDMARK_BYTES)


def set_status(status: Any, estimate: Estimate) -> None:
    """Fills the fields of an OdometryStatus that come from the estimate."""
    set_time(status.header.stamp, estimate.stamp_ns)
    set_pose(status.imu_pose, estimate.world_T_body)
    status.state, status.matches = int(estimate.status), len(estimate.ids)
    status.inliers = int(np.count_nonzero(estimate.inliers))
    status.solve_seconds, status.time_offset_seconds = float(estimate.solve_seconds), float(estimate.time_offset_s)
    status.imu_pose_covariance, status.imu_velocity = estimate.covariance.ravel(), estimate.velocity
    status.gyro_bias, status.accel_bias = estimate.gyro_bias, estimate.accel_bias


def read_estimate(status: Any, mask: Any) -> Estimate:
    """The fields of an `Estimate` that the result files contain. The others are NaN."""
    return Estimate(
        stamp_ns=get_stamp_ns(status),
        status=Status(status.state),
        world_T_body=read_pose(status.imu_pose),
        velocity=status.imu_velocity,
        angular_velocity=np.full(3, np.nan),
        gyro_bias=status.gyro_bias,
        accel_bias=status.accel_bias,
        covariance=status.imu_pose_covariance.reshape(6, 6),
        velocity_covariance=np.full((3, 3), np.nan),
        ids=np.array(mask.ids, np.int64),
        inliers=np.array(mask.inliers, bool),
        landmarks=np.full((len(mask.ids), 3), np.nan),
        solve_seconds=status.solve_seconds,
        time_offset_s=status.time_offset_seconds,
        faults=tuple(status.faults),
    )
