"""Selects the cameras of a Kalibr chain by their `rostopic`."""

import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cunls_ros.io.errors import CalibrationConflictError

# kalibr_bagcreater gives these names to the images of any rig, so they identify no camera.
_GENERIC_TOPIC = re.compile(r"/cam\d+/image_raw")


@dataclass(frozen=True)
class ImageTopics:
    """The image topics that a calibration is used with."""

    names: tuple[str, ...]  # the left topic, and the right one unless the rig is RGB-D
    is_exact: bool = True  # false for names that may be remapped, and for a data set's directories
    recorded_names: Collection[str] = ()  # all topics of the bag


def is_rectified_topic(topic: str) -> bool:
    """By ROS's naming: `image_rect`, `image_rect_color`, `rect/image`."""
    return any(word in ("rect", "rectified") for word in topic.lower().replace("/", "_").split("_"))


def _normalize_topic(topic: str) -> str:
    return "/" + topic.strip().lstrip("/").removesuffix("/compressed")


def _find_camera(rostopics: Mapping[str, str], topic: str) -> str | None:
    """The camera whose rostopic is `topic`, or else the one whose namespace is a suffix of the topic's."""
    if exact_names := [name for name, rostopic in rostopics.items() if rostopic == topic]:
        return exact_names[0] if len(exact_names) == 1 else None
    similar_names = [
        name
        for name, rostopic in rostopics.items()
        if posixpath.dirname(topic).endswith(posixpath.dirname(rostopic))
        and is_rectified_topic(rostopic) == is_rectified_topic(topic)
    ]
    return similar_names[0] if len(similar_names) == 1 else None


def select_cameras(rostopics: Mapping[str, str], topics: ImageTopics | None) -> list[str]:
    """The names of the left and, if there is one, the right camera. `rostopics` has "" for a camera without one."""
    default_names = list(rostopics)[: len(topics.names) if topics else 2]
    declared_topics = {name: _normalize_topic(rostopic) for name, rostopic in rostopics.items() if rostopic}
    if topics is None or not declared_topics:
        return default_names
    matches = [_find_camera(declared_topics, _normalize_topic(topic)) for topic in topics.names[: len(default_names)]]
    if len(selected_names := list(dict.fromkeys(filter(None, matches)))) == len(default_names):
        return selected_names
    recorded_topics = set(map(_normalize_topic, topics.recorded_names))
    unidentified_names = {
        name
        for name in default_names
        if name not in declared_topics
        or not topics.is_exact
        or (
            len(rostopics) <= 2
            and _GENERIC_TOPIC.fullmatch(declared_topics[name])
            and declared_topics[name] not in recorded_topics
        )
    }
    if all(
        match == name or (not match and name in unidentified_names)
        for match, name in zip(matches, default_names, strict=True)
    ):
        return default_names
    cameras = ", ".join(f"{name} has {rostopic}" for name, rostopic in declared_topics.items())
    raise CalibrationConflictError(
        f"the images come from {' and '.join(topics.names)}, but the chain's rostopics are other cameras ({cameras}); "
        "select those topics, or correct the rostopic entries"
    )
