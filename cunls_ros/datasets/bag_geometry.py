"""A bag's rig and the extrinsic of its ground truth, from CameraInfo, TF and an optional calibration file."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cunls_ros.datasets.bag_topics import Topics, find_camera_info_topic
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.geometry import Camera
from cunls_ros.io import messages
from cunls_ros.io.bag_reader import BagReader
from cunls_ros.io.calibration import Calibration, read_calibration
from cunls_ros.io.camera_selection import ImageTopics
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.messages import TransformTree
from cunls_ros.io.messages.camera_info import is_calibrated
from cunls_ros.sensors.imu_merger import get_accel_rotation
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Floats

_MAX_CAMERA_INFO_COUNT = 10


@dataclass
class FrameIds:
    """The TF frames in the bag's messages. A field is None if there is no such message."""

    imu: str | None = None
    accel: str | None = None
    truth: str | None = None
    left: str | None = None
    right: str | None = None


@dataclass(frozen=True, eq=False)
class BagGeometry:
    rig: Rig
    is_body_imu: bool  # otherwise the body is the left camera, and the IMU cannot be used
    has_imu_calibration: bool  # the extrinsic, the noise and the time offset come from a calibration file
    depth_camera: Camera | None
    imu_R_accel: Floats | None
    truth_T_body: Floats
    truth_error: str  # why `truth_T_body` is unknown; empty if it is known


def _read_camera_info(reader: BagReader, topic: str | None, camera_name: str) -> Any:
    """The first calibrated message, since some drivers publish empty ones at startup."""
    info = None
    for *_, info in islice(reader.read_messages(topic), _MAX_CAMERA_INFO_COUNT):
        if is_calibrated(info):
            break
    if info is None:
        hint = f"set {camera_name}_camera_info_topic, or give --calibration"
        raise ValueError(f"there is no CameraInfo for the {camera_name} images; {hint}")
    return info


def _read_camera_infos(reader: BagReader, topics: Topics, options: SourceOptions) -> dict[str, Any]:
    """The keys are "left", and "right" or "depth". The depth camera's CameraInfo is optional."""
    left_topic = find_camera_info_topic(reader.topic_types, topics.left or "", options.left_info_topic)
    infos = {"left": _read_camera_info(reader, left_topic, "left")}
    name, requested = ("right", options.right_info_topic) if topics.is_stereo else ("depth", options.depth_info_topic)
    secondary_topic = find_camera_info_topic(reader.topic_types, topics.secondary or "", requested)
    if topics.is_stereo or secondary_topic:
        infos[name] = _read_camera_info(reader, secondary_topic, name)
    return infos


def _read_transforms(reader: BagReader, frame_ids: FrameIds) -> TransformTree:
    """Reads /tf_static, and also /tf if a required pair of frames is not connected without it."""
    tf_topics = [topic for topic, type_name in reader.topic_types.items() if type_name.lower().endswith("tfmessage")]
    tree = TransformTree()
    for *_, message in reader.read_messages(*(topic for topic in tf_topics if topic.endswith("/tf_static"))):
        tree.add_static(message)
    pairs = [(frame_ids.imu, frame_ids.left), (frame_ids.left, frame_ids.right), (frame_ids.imu, frame_ids.accel)]
    pairs += (frame_ids.truth, frame_ids.imu), (frame_ids.truth, frame_ids.left)
    missing_pairs = [
        (first, second) for first, second in pairs if first and second and not tree.is_connected(first, second)
    ]
    if missing_pairs:
        for pair in missing_pairs:
            tree.monitor_pair(*pair)
        for *_, message in reader.read_messages(*(topic for topic in tf_topics if topic.endswith("/tf"))):
            tree.add_dynamic(message)
    return tree


def _lookup_imu_T_left(tree: TransformTree, frame_ids: FrameIds, needs_imu: bool) -> Floats | None:
    """None if TF does not have it. A moving link between the two frames is an error only if `needs_imu`."""
    if not (frame_ids.imu and frame_ids.left and tree.is_connected(frame_ids.imu, frame_ids.left)):
        return None
    try:
        return tree.lookup_transform(frame_ids.imu, frame_ids.left)
    except messages.MovingTransformError:
        if needs_imu:
            raise
        return None


def _lookup_truth_T_body(tree: TransformTree, truth_frame: str | None, body_frame: str | None) -> tuple[Floats, str]:
    """The transform and an empty string, or the identity and an error message."""
    try:
        return tree.lookup_transform(truth_frame, body_frame or "") if truth_frame else np.eye(4), ""
    except (messages.MissingTransformError, messages.MovingTransformError) as error:
        return np.eye(4), f"the ground truth's child_frame_id is {truth_frame!r}, and {error}"


def _make_recorded_rig(infos: dict[str, Any], tree: TransformTree, imu_frame: str | None, is_rectified: bool) -> Rig:
    if imu_frame == "":
        raise ValueError("the IMU's messages have no frame_id; set imu_frame")
    try:
        return messages.make_rig_from_messages(
            infos["left"], infos.get("right"), tree, imu_frame, rectified=is_rectified
        )
    except messages.MissingTransformError as error:
        raise ValueError(f"{error}; record /tf_static, or give --calibration") from None


def _apply_rectified_rois(reader: BagReader, topics: Topics, infos: dict[str, Any], rig: Rig) -> Rig:
    for name, topic in ("left", topics.left), ("right", topics.secondary):
        if topic and name in infos and messages.has_rectified_roi(infos[name]):
            with add_error_context(topic):
                shape = messages.convert_image_to_gray(reader.read_first_message(topic)).shape
                changes: Any = {name: messages.apply_rectified_roi(getattr(rig, name), infos[name], shape)}
            rig = replace(rig, **changes)
    return rig


def _read_calibration_file(path: Path, reader: BagReader, topics: Topics, is_rectified: bool) -> Calibration:
    names = tuple(filter(None, (topics.left, topics.secondary if topics.is_stereo else None)))
    image_topics = ImageTopics(names, recorded_names=reader.topic_types) if topics.left and topics.secondary else None
    return read_calibration(path, topics.is_stereo if topics.secondary else None, image_topics, is_rectified)


def read_geometry(
    reader: BagReader, topics: Topics, frame_ids: FrameIds, default_body_frame: str | None, options: SourceOptions
) -> BagGeometry:
    """`frame_ids` has the IMU's and the ground truth's frames. `default_body_frame` replaces a missing IMU's frame."""
    is_rectified = options.rectified or messages.is_rectified_topic(topics.left or "")
    calibration = (
        _read_calibration_file(options.calibration, reader, topics, is_rectified) if options.calibration else None
    )
    infos = {} if calibration else _read_camera_infos(reader, topics, options)
    has_imu_calibration = bool(calibration and calibration.has_imu_extrinsic)
    imu_frame = options.imu_frame or frame_ids.imu
    frame_ids = replace(frame_ids, imu=default_body_frame if imu_frame is None else imu_frame)
    if not (has_imu_calibration and frame_ids.imu):
        left, right = infos.get("left") or reader.read_first_message(topics.left), infos.get("right")
        frame_ids = replace(frame_ids, left=left and left.header.frame_id, right=right and right.header.frame_id)
    tree = _read_transforms(reader, frame_ids)

    # An unused IMU need not be connected to the camera. If it is not, the left camera is the body.
    needs_imu = options.use_imu and imu_frame is not None
    imu_T_left = _lookup_imu_T_left(tree, frame_ids, needs_imu)
    is_body_imu = needs_imu or has_imu_calibration or imu_T_left is not None
    if calibration:
        rig = calibration.make_rig(imu_T_left, needs_imu)
    else:
        rig = _make_recorded_rig(infos, tree, frame_ids.imu if is_body_imu else None, is_rectified)
    depth_camera = messages.check_depth_info(rig.left, infos["depth"]) if "depth" in infos else None
    if is_rectified:
        rig = _apply_rectified_rois(reader, topics, infos, rig)
    body_frame = frame_ids.imu if is_body_imu and frame_ids.imu else frame_ids.left
    truth_T_body, truth_error = _lookup_truth_T_body(tree, frame_ids.truth, body_frame)
    if frame_ids.truth and has_imu_calibration and not frame_ids.imu:
        truth_T_body = truth_T_body @ np.linalg.inv(rig.body_T_left)
    imu_R_accel = get_accel_rotation(tree, frame_ids.imu, frame_ids.accel)
    return BagGeometry(rig, is_body_imu, has_imu_calibration, depth_camera, imu_R_accel, truth_T_body, truth_error)
