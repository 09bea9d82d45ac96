"""ROS 2 bags (MCAP and sqlite3) and ROS 1 bags."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from cunls_ros.datasets.bag_geometry import FrameIds, read_geometry
from cunls_ros.datasets.bag_topics import Topics, find_topics
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.geometry import Camera
from cunls_ros.io import messages
from cunls_ros.io.bag_metadata import read_bag_metadata
from cunls_ros.io.bag_reader import BagReader, open_bag_reader
from cunls_ros.io.depth_resampling import resample_depth
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.images import check_image_size
from cunls_ros.sensors.imu_merger import ImuMerger, Sample
from cunls_ros.sensors.pairing import get_tolerance_ns, pair_images
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Frame, FrameDecoder, Imu, Sequence, Trajectory, make_trajectory

DESCRIPTION = "a bag (metadata.yaml, .mcap, .db3 or .bag)"

_SUFFIXES = (".mcap", ".db3", ".bag")
_CLOCK_SAMPLE_COUNT = 9


def _get_ground_truth_row(message: Any) -> tuple[float, ...]:
    if hasattr(message, "transform"):
        return messages.get_pose_row(message.transform.translation, message.transform.rotation)
    pose = getattr(message.pose, "pose", message.pose)
    return messages.get_pose_row(pose.position, pose.orientation)


def _read_motion(reader: BagReader, topics: Topics) -> tuple[Imu, Trajectory | None, FrameIds]:
    """Reads the IMU, the ground truth and their frame ids in one pass."""
    imu_buffer, truth_buffer, frame_ids, merger = bytearray(), bytearray(), FrameIds(), ImuMerger()
    for topic, _, message in reader.read_messages(topics.imu, topics.accel, topics.truth):
        stamp_ns = messages.get_stamp_ns(message)
        if topic == topics.truth:
            frame_ids.truth = getattr(message, "child_frame_id", None) or None
            truth_buffer += struct.pack("=q7d", stamp_ns, *_get_ground_truth_row(message))
            continue
        gyro, accel = ((each.x, each.y, each.z) for each in (message.angular_velocity, message.linear_acceleration))
        new_samples: list[Sample]
        if topic == topics.imu:
            frame_ids.imu = message.header.frame_id
            new_samples = merger.add_gyro(stamp_ns, gyro) if topics.accel else [(stamp_ns, gyro + accel)]
        else:
            frame_ids.accel, new_samples = message.header.frame_id, merger.add_accel(stamp_ns, accel)
        for stamp_ns, readings in new_samples:
            imu_buffer += struct.pack("=q6d", stamp_ns, *readings)
    samples = np.frombuffer(imu_buffer, [("stamp_ns", np.int64), ("gyro", np.float64, 3), ("accel", np.float64, 3)])
    poses = np.frombuffer(truth_buffer, [("stamp_ns", np.int64), ("row", np.float64, 7)])
    imu = Imu(samples["stamp_ns"], samples["gyro"], samples["accel"])
    return imu, make_trajectory(poses["stamp_ns"], poses["row"]), frame_ids


def _measure_clock_offset_ns(reader: BagReader, topic: str) -> int:
    """The median of header stamp minus recording time, over the topic's first messages."""
    first_messages = islice(reader.read_messages(topic), _CLOCK_SAMPLE_COUNT)
    return median_low([messages.get_stamp_ns(message) - time_ns for _, time_ns, message in first_messages] or [0])


def _decode_frame(
    rig: Rig, depth_camera: Camera | None, topics: Topics, stamp_ns: int, left: Any, secondary: Any
) -> Frame:
    with add_error_context(f"{topics.left} at {stamp_ns / 1e9:.3f} s"):
        image = check_image_size(messages.convert_image_to_gray(left), rig.left)
    if secondary is None:
        return Frame(stamp_ns, image)
    with add_error_context(f"{topics.secondary} at {stamp_ns / 1e9:.3f} s"):
        if rig.right:
            return Frame(stamp_ns, image, check_image_size(messages.convert_image_to_gray(secondary), rig.right))
        depth = messages.convert_image_to_meters(secondary)
        return Frame(stamp_ns, image, depth=resample_depth(depth, depth_camera, rig.left))


def _find_storage_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix in _SUFFIXES)


def can_open(path: Path) -> bool:
    if path.is_dir():
        return (path / "metadata.yaml").exists() or bool(_find_storage_files(path))
    return path.suffix in _SUFFIXES


def open(path: Path, options: SourceOptions) -> Sequence:
    if path.is_dir() and not (path / "metadata.yaml").exists():
        example = _find_storage_files(path)[0]
        raise ValueError(f"{path} has no metadata.yaml; run `ros2 bag reindex`, or name a file such as {example}")
    with open_bag_reader(path) as reader:
        topics, metadata = find_topics(reader.topic_types, options), read_bag_metadata(path)
        imu, truth, frame_ids = _read_motion(reader, topics)
        if topics.accel and options.use_imu and not len(imu):
            raise ValueError(f"the stamps of {topics.imu} and {topics.accel} do not overlap; stamp both from one clock")
        geometry = read_geometry(reader, topics, frame_ids, metadata.body_frame, options)
        frame_count, imu_lead_ns = reader.count_messages(topics.left), 0
        if topics.imu and topics.left:
            imu_lead_ns = _measure_clock_offset_ns(reader, topics.imu) - _measure_clock_offset_ns(reader, topics.left)
    rig, notes = geometry.rig, metadata.notes
    if metadata.imu_noise and not geometry.has_imu_calibration:
        rig = replace(rig, imu_noise=metadata.imu_noise, time_offset_s=metadata.time_offset_s)
    if not geometry.is_body_imu:
        imu = Imu()
    elif geometry.imu_R_accel is not None:
        imu = replace(imu, accel=imu.accel @ geometry.imu_R_accel.T)
    if truth and geometry.truth_error:
        truth, notes = None, (*notes, f"Nothing is scored: {geometry.truth_error}.")
    elif truth:
        truth = Trajectory(truth.stamps_ns, truth.world_T_body @ geometry.truth_T_body)
    tolerance_ns = get_tolerance_ns(topics.is_stereo, options.sync_tolerance_ns, options.depth_tolerance_ns)

    def generate_decoders() -> Iterator[FrameDecoder]:
        with open_bag_reader(path) as reader:
            images = reader.read_messages(topics.left, topics.secondary)
            stamped_images = ((messages.get_stamp_ns(image), topic == topics.left, image) for topic, _, image in images)
            for frame in pair_images(stamped_images, tolerance_ns):
                yield partial(_decode_frame, rig, geometry.depth_camera, topics, *frame)

    return Sequence(path, rig, imu, frame_count, generate_decoders, truth, notes, imu_lead_ns)
