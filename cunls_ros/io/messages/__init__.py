"""Conversions of ROS messages. They only read attributes, so they accept both rclpy's and rosbags' messages."""

from cunls_ros.io.camera_selection import is_rectified_topic
from cunls_ros.io.messages.camera_info import (
    apply_rectified_roi,
    check_depth_info,
    has_rectified_roi,
    make_camera_from_info,
    make_rig_from_messages,
)
from cunls_ros.io.messages.fields import get_pose_row, get_stamp_ns
from cunls_ros.io.messages.images import convert_image_to_gray, convert_image_to_meters
from cunls_ros.io.messages.stream import generate_messages, get_topic_types, get_typestore, serialize_message
from cunls_ros.io.messages.transforms import MissingTransformError, MovingTransformError, TransformTree

__all__ = [
    "MissingTransformError",
    "MovingTransformError",
    "TransformTree",
    "apply_rectified_roi",
    "check_depth_info",
    "convert_image_to_gray",
    "convert_image_to_meters",
    "generate_messages",
    "get_pose_row",
    "get_stamp_ns",
    "get_topic_types",
    "get_typestore",
    "has_rectified_roi",
    "is_rectified_topic",
    "make_camera_from_info",
    "make_rig_from_messages",
    "serialize_message",
]
