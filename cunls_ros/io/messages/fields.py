"""The stamp and pose fields of messages."""

from typing import Any


def get_stamp_ns(message: Any) -> int:
    """The stamp in a message's header."""
    return int(message.header.stamp.sec) * 1_000_000_000 + int(message.header.stamp.nanosec)


def get_pose_row(position: Any, quaternion: Any) -> tuple[float, ...]:
    return position.x, position.y, position.z, quaternion.x, quaternion.y, quaternion.z, quaternion.w
