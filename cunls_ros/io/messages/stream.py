"""A sequence as the ROS messages that its sensors would have published."""

import heapq
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry import Camera
from cunls_ros.geometry.conversions import convert_poses_to_rows
from cunls_ros.io.camera_models import CAMERA_INFO_NAMES
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Floats, Frame, Imu, Sequence, Trajectory
from cunls_ros.sensors.timeline import split_at_time_jumps
from cunls_ros.sensors.timestamps import DropCallback

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

type Stream = Iterator[tuple[str, int, Any]]  # (topic, time in nanoseconds, message)

BODY_FRAME = "imu"


@cache
def get_typestore() -> "Typestore":
    """The message types of ROS 2 Jazzy."""
    from rosbags import typesys

    return typesys.get_typestore(typesys.Stores.ROS2_JAZZY)


def serialize_message(message: Any) -> bytes:
    """Encodes a message as CDR, which bags store and rclpy publishers accept."""
    return bytes(get_typestore().serialize_cdr(message, message.__msgtype__))


def make_message(type_name: str, *fields: Any) -> Any:
    """`type_name` has the form `package/Type`."""
    return get_typestore().types[type_name.replace("/", "/msg/")](*fields)


def make_header(stamp_ns: int, frame_id: str) -> Any:
    stamp = make_message("builtin_interfaces/Time", *divmod(stamp_ns, 1_000_000_000))
    return make_message("std_msgs/Header", stamp, frame_id)


def _make_pose(pose_type: str, position_type: str, row: Floats) -> Any:
    position = make_message(f"geometry_msgs/{position_type}", *row[:3])
    return make_message(f"geometry_msgs/{pose_type}", position, make_message("geometry_msgs/Quaternion", *row[3:]))


def _make_static_transforms(rig: Rig, stamp_ns: int) -> Any:
    transforms = [
        make_message(
            "geometry_msgs/TransformStamped",
            make_header(stamp_ns, BODY_FRAME),
            frame_id,
            _make_pose("Transform", "Vector3", convert_poses_to_rows(body_T_camera)),
        )
        for frame_id, body_T_camera in (("left_optical", rig.body_T_left), ("right_optical", rig.body_T_right))
        if body_T_camera is not None
    ]
    return make_message("tf2_msgs/TFMessage", transforms)


def _make_camera_info(header: Any, camera: Camera, baseline_m: float) -> Any:
    K = np.array([[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    P = np.c_[K, [-camera.fx * baseline_m, 0, 0]]
    model, distortion = CAMERA_INFO_NAMES.get(camera.model), camera.distortion
    if camera.model in ("pinhole", "radtan"):
        model = "rational_polynomial" if len(distortion) == 8 else "plumb_bob"
        distortion += (0.0,) * (5 - len(distortion))
    matrices = np.array(distortion), K.ravel(), np.eye(3).ravel(), P.ravel()
    full_roi = make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    return make_message("sensor_msgs/CameraInfo", header, camera.height, camera.width, model, *matrices, 0, 0, full_roi)


def _make_image(header: Any, pixels: NDArray[Any]) -> Any:
    encoding, step = "mono8" if pixels.dtype == np.uint8 else "32FC1", pixels.shape[1] * pixels.itemsize
    return make_message("sensor_msgs/Image", header, *pixels.shape, encoding, 0, step, pixels.ravel().view(np.uint8))


def _get_rectified_baseline_m(rig: Rig) -> float:
    """Zero unless the pair is rectified. P cannot express any other extrinsic, so only TF has it."""
    rectified_right_T_left = np.eye(4)
    rectified_right_T_left[0, 3] = x_m = float(rig.right_T_left[0, 3])
    return max(-x_m, 0.0) if np.allclose(rectified_right_T_left, rig.right_T_left, rtol=0, atol=1e-12) else 0.0


def _generate_camera_messages(rig: Rig, frames: Iterator[Frame]) -> Stream:
    baseline_m = _get_rectified_baseline_m(rig)
    for frame in frames:
        left_header = make_header(frame.stamp_ns, "left_optical")
        views = [("left", left_header, rig.left, 0.0, frame.left), ("depth", left_header, rig.left, 0.0, frame.depth)]
        if rig.right:
            views[1] = ("right", make_header(frame.stamp_ns, "right_optical"), rig.right, baseline_m, frame.right)
        for name, header, camera, offset_m, _ in views:
            yield f"/{name}/camera_info", frame.stamp_ns, _make_camera_info(header, camera, offset_m)
        for name, header, _, _, pixels in views:
            if pixels is not None:
                yield f"/{name}/image", frame.stamp_ns, _make_image(header, pixels)


def _generate_imu_messages(imu: Imu, lead_ns: int) -> Stream:
    identity, zero_covariance = make_message("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0), np.zeros(9)
    orientation_covariance = np.r_[-1.0, np.zeros(8)]  # -1 marks the orientation as unavailable
    for index in np.argsort(imu.stamps_ns, kind="stable"):
        gyro, accel = (make_message("geometry_msgs/Vector3", *each[index].tolist()) for each in (imu.gyro, imu.accel))
        header = make_header(stamp_ns := int(imu.stamps_ns[index]), BODY_FRAME)
        fields = header, identity, orientation_covariance, gyro, zero_covariance, accel, zero_covariance
        yield "/imu", max(stamp_ns - lead_ns, 0), make_message("sensor_msgs/Imu", *fields)


def _generate_ground_truth_messages(truth: Trajectory) -> Stream:
    for stamp_ns, row in zip(truth.stamps_ns.tolist(), convert_poses_to_rows(truth.world_T_body), strict=True):
        header, pose = make_header(stamp_ns, "world"), _make_pose("Pose", "Point", row)
        yield "/ground_truth", stamp_ns, make_message("geometry_msgs/PoseStamped", header, pose)


def get_topic_types(sequence: Sequence) -> dict[str, str]:
    """The message type of each topic of the sequence."""
    topics = {"/tf_static": "tf2_msgs/msg/TFMessage"}
    for name in ("left", "right" if sequence.rig.right else "depth"):
        topics |= {f"/{name}/image": "sensor_msgs/msg/Image", f"/{name}/camera_info": "sensor_msgs/msg/CameraInfo"}
    if len(sequence.imu):
        topics["/imu"] = "sensor_msgs/msg/Imu"
    if sequence.ground_truth:
        topics["/ground_truth"] = "geometry_msgs/msg/PoseStamped"
    return topics


def generate_messages(sequence: Sequence, on_drop: DropCallback = lambda *_: None) -> Stream:
    """Yields /tf_static, then all messages by camera time. At equal times the order is IMU, CameraInfo, images.

    Backward time jumps are preserved. Frames with invalid stamps are dropped.
    """
    rig, truth, has_started = sequence.rig, sequence.ground_truth, False
    for imu, frames in split_at_time_jumps(sequence.imu, sequence.frames(), on_drop):
        streams = [_generate_imu_messages(imu, rig.imu_lead_ns), _generate_camera_messages(rig, frames)]
        if truth and not has_started:
            streams.append(_generate_ground_truth_messages(truth))
        for topic, time_ns, message in heapq.merge(*streams, key=lambda item: item[1]):
            if not has_started:
                yield "/tf_static", time_ns, _make_static_transforms(rig, time_ns)
                has_started = True
            yield topic, time_ns, message
