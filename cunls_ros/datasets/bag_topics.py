"""Identifies a bag's camera, IMU and ground-truth topics."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass

from cunls_ros.datasets.source_options import SourceOptions

_IMAGE_TYPES = ("Image", "CompressedImage")
_POSE_TYPES = ("PoseStamped", "PoseWithCovarianceStamped", "Odometry", "TransformStamped")
_LEFT_PATTERN, _RIGHT_PATTERN = r"left|cam0|infra1|fisheye1|lcam", r"right|cam1|infra2|fisheye2|rcam"
_TRUTH_PATTERN = r"ground_?truth|(^|[/_])gt([/_]|$)"


@dataclass(frozen=True)
class Topics:
    """A field is None if the bag has no such topic."""

    left: str | None
    secondary: str | None  # the right or the depth image
    is_stereo: bool
    imu: str | None  # only the gyro, if `accel` is set
    truth: str | None
    accel: str | None = None


def _filter_by_type(topic_types: Mapping[str, str], *type_names: str) -> list[str]:
    return sorted(topic for topic, full_name in topic_types.items() if full_name.rpartition("/")[2] in type_names)


def _filter_by_name(pattern: str, topics: list[str], namespace: str = "") -> list[str]:
    return [topic for topic in topics if re.search(pattern, topic.removeprefix(namespace), re.IGNORECASE)]


def _strip_transport(topic: str) -> str:
    return re.sub(r"/compressed(Depth)?$", "", topic)


def _select_topic(role: str, requested: str | None, candidates: list[str], allowed: list[str]) -> str | None:
    """The requested topic, which must be in `allowed`, or else the only one of `candidates`."""
    if requested:
        for topic in allowed:
            if requested.lstrip("/") in (name := topic.lstrip("/"), _strip_transport(name)):
                return topic
        raise ValueError(f"there is no {role} topic {requested}; the choices are: {', '.join(allowed) or 'none'}")
    if len(candidates) > 1:
        raise ValueError(f"choose the {role} topic with --{role.lower()}-topic: {', '.join(candidates)}")
    return candidates[0] if candidates else None


def _find_camera_topics(image_topics: list[str], options: SourceOptions) -> tuple[str | None, str | None, bool]:
    """The left topic, the secondary topic, and whether they are a stereo pair."""
    # A compressed copy of a raw topic is not a separate candidate.
    distinct_topics = [topic for topic in image_topics if _strip_transport(topic) not in set(image_topics) - {topic}]
    # A common namespace, such as /depthai/ or /right_arm/, is excluded from the name patterns.
    namespace = posixpath.commonpath([f"/{topic}" for topic in distinct_topics]) if len(distinct_topics) > 1 else ""
    depth_topics = _filter_by_name("depth", distinct_topics, namespace)
    intensity_topics = [topic for topic in distinct_topics if topic not in depth_topics]
    right_topics = _filter_by_name(_RIGHT_PATTERN, intensity_topics, namespace)
    prefers_stereo = options.right_topic or (not options.depth_topic and (right_topics or not depth_topics))
    if options.mode == "stereo" or (options.mode == "auto" and prefers_stereo):
        left_topics = _filter_by_name(_LEFT_PATTERN, intensity_topics, namespace)
        left = _select_topic("left", options.left_topic, left_topics, image_topics)
        stem = re.sub(_LEFT_PATTERN, "", left or "")
        right_topics = [topic for topic in right_topics if re.sub(_RIGHT_PATTERN, "", topic) == stem] or right_topics
        return left, _select_topic("right", options.right_topic, right_topics, image_topics), True
    depth_topics = _filter_by_name("aligned|registered", depth_topics) or depth_topics
    depth = _select_topic("depth", options.depth_topic, depth_topics, image_topics)
    left_topics = [topic for topic in intensity_topics if topic not in right_topics]
    if alignment := re.search(r"aligned_depth_to_(\w+)", depth or ""):
        left_topics = _filter_by_name(alignment[1], left_topics) or left_topics
    return _select_topic("left", options.left_topic, left_topics, image_topics), depth, False


def _find_imu_topics(imu_topics: list[str], options: SourceOptions) -> tuple[str | None, str | None]:
    """A combined topic and None, or else the gyro's and the accelerometer's topics."""
    gyro_names, accel_names = (set(_filter_by_name(pattern, imu_topics)) for pattern in ("gyr", r"(^|[/_])acc"))
    gyro_topics, accel_topics = sorted(gyro_names - accel_names), sorted(accel_names - gyro_names)
    combined_topics = [topic for topic in imu_topics if topic not in gyro_topics + accel_topics]
    is_split_requested = bool(options.gyro_topic or options.accel_topic)
    if not is_split_requested and (options.imu_topic or combined_topics or not (gyro_topics and accel_topics)):
        return _select_topic("IMU", options.imu_topic, combined_topics or imu_topics, imu_topics), None
    gyro = _select_topic("gyro", options.gyro_topic, gyro_topics, imu_topics)
    accel = _select_topic("accel", options.accel_topic, accel_topics, imu_topics)
    if not (gyro and accel):
        raise ValueError(f"give both --gyro-topic and --accel-topic; the choices are: {', '.join(imu_topics)}")
    return gyro, accel


def find_topics(topic_types: Mapping[str, str], options: SourceOptions) -> Topics:
    """Raises a ValueError that lists the candidates if a role has several."""
    image_topics, pose_topics = _filter_by_type(topic_types, *_IMAGE_TYPES), _filter_by_type(topic_types, *_POSE_TYPES)
    left, secondary, is_stereo = _find_camera_topics(image_topics, options)
    if options.images and not (left and secondary):
        raise ValueError(
            "name the cameras with --left-topic and either --right-topic or --depth-topic; "
            f"the image topics are: {', '.join(image_topics) or 'none'}"
        )
    imu, accel = _find_imu_topics(_filter_by_type(topic_types, "Imu"), options)
    truth = _select_topic("truth", options.truth_topic, _filter_by_name(_TRUTH_PATTERN, pose_topics), pose_topics)
    return Topics(left, secondary, is_stereo, imu, truth, accel)


def find_camera_info_topic(
    topic_types: Mapping[str, str], image_topic: str, requested: str | None = None
) -> str | None:
    """The requested topic if the bag has it, or else `camera_info` in the image's namespace or in its parent."""
    namespace = image_topic.rpartition("/")[0]
    candidates = [requested, f"/{requested}"] if requested else []
    candidates += f"{namespace}/camera_info", f"{namespace.rpartition('/')[0]}/camera_info"
    return next((topic for topic in candidates if topic in _filter_by_type(topic_types, "CameraInfo")), None)
