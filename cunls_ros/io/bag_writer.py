"""Writes a sequence as a ROS 2 bag, without ROS."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rosbags import interfaces, rosbag2

from cunls_ros.io import messages
from cunls_ros.io.atomic_io import create_directory_atomically
from cunls_ros.io.bag_metadata import BagMetadata, encode_bag_metadata
from cunls_ros.io.messages.stream import BODY_FRAME
from cunls_ros.sensors.sequence import Sequence


def _make_latched_qos() -> interfaces.Qos:
    """With this profile, `ros2 bag play` delivers /tf_static to subscribers that start later."""
    unset = interfaces.QosTime(0, 0)
    policies = interfaces.QosReliability.RELIABLE, interfaces.QosDurability.TRANSIENT_LOCAL
    liveliness = interfaces.QosLiveliness.AUTOMATIC
    return interfaces.Qos(interfaces.QosHistory.KEEP_LAST, 1, *policies, unset, unset, liveliness, unset, False)


def write_bag(path: str | Path, sequence: Sequence, stream: Iterable[tuple[str, int, Any]] | None = None) -> None:
    """Writes a rosbag2 directory with MCAP storage. `stream` replaces the sequence's own messages."""
    metadata = BagMetadata(sequence.rig.imu_noise, sequence.rig.time_offset_s, sequence.notes, BODY_FRAME)
    with (
        create_directory_atomically(Path(path)) as staged_path,
        rosbag2.Writer(staged_path, version=8, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer,
    ):
        for key, value in encode_bag_metadata(metadata).items():
            writer.set_custom_data(key, value)
        connections = {
            topic: writer.add_connection(
                topic,
                message_type,
                typestore=messages.get_typestore(),
                offered_qos_profiles=[_make_latched_qos()] if topic == "/tf_static" else [],
            )
            for topic, message_type in messages.get_topic_types(sequence).items()
        }
        offset_ns = previous_ns = 0
        for topic, time_ns, message in messages.generate_messages(sequence) if stream is None else stream:
            # Bags are read in order of recording time, which must keep increasing when the stamps jump back.
            if time_ns < previous_ns:
                offset_ns += previous_ns - time_ns + 1
            writer.write(connections[topic], time_ns + offset_ns, messages.serialize_message(message))
            previous_ns = time_ns
