"""Parses serialized (CDR) IMU messages.

rclpy's deserializer takes about 25 us a message instead of 1 us, which at 400 Hz exceeds the nodes' CPU budget.
"""

from struct import Struct

# A message begins with four bytes, of which the second gives the byte order, and then its header.
STAMP_BYTES, BYTES_AFTER_STAMP = slice(4, 12), slice(12, None)
_HEADER_FORMATS = Struct(">4xiII"), Struct("<4xiII")
_READING_FORMATS = Struct(">104x3d72x3d"), Struct("<104x3d72x3d")  # skips the orientation and the covariances


def parse_imu(data: bytes) -> tuple[int, bytes, tuple[float, ...]]:
    """A sensor_msgs/Imu's stamp in nanoseconds, its frame_id, and its gyro and accelerometer readings."""
    seconds, nanoseconds, length = _HEADER_FORMATS[data[1] & 1].unpack_from(data)
    end = 16 + length
    readings = _READING_FORMATS[data[1] & 1].unpack_from(data, end + (4 - end) % 8)
    return seconds * 1_000_000_000 + nanoseconds, data[16 : end - 1], readings
