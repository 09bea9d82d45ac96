"""Resolves the rig, and its pose on the robot, from CameraInfo and TF or from a calibration file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry import Camera
from cunls_ros.io.calibration import Calibration, read_calibration
from cunls_ros.io.camera_selection import ImageTopics
from cunls_ros.io.errors import CalibrationConflictError
from cunls_ros.io.messages import (
    MissingTransformError,
    TransformTree,
    apply_rectified_roi,
    check_depth_info,
    is_rectified_topic,
    make_rig_from_messages,
)
from cunls_ros.sensors.imu_merger import get_accel_rotation
from cunls_ros.sensors.rig import Rig
from cunls_ros.settings import Settings


@dataclass(frozen=True, eq=False)
class ResolvedRig:
    rig: Rig
    base_frame: str
    body_T_base: NDArray[np.float64]
    depth_camera: Camera | None = None
    imu_R_accel: NDArray[np.float64] | None = None


def is_same_rig(first: Rig, second: Rig) -> bool:
    poses = (first.body_T_left, second.body_T_left), (first.right_T_left, second.right_T_left)
    return (first.left, first.right, first.time_offset_s) == (second.left, second.right, second.time_offset_s) and all(
        np.allclose(*pair) for pair in poses
    )


def _get_geometry(info: Any) -> tuple[Any, ...]:
    """The fields that define the camera. A CameraInfo arrives with every image, usually with only a new stamp."""
    matrices = (bytes(matrix) for matrix in (info.k, info.d, info.r, info.p))
    window = info.width, info.height, info.binning_x, info.binning_y, info.roi
    return info.header.frame_id, info.distortion_model, *window, *matrices


class RigResolver:
    """`has_changed` is set whenever `resolve` may return another result."""

    def __init__(self, settings: Settings) -> None:
        self.has_changed, self.is_transform_missing = True, False
        self.tree = TransformTree(min_sample_count=2)  # one sample on /tf cannot show that a link moves
        self.is_rectified = settings.rectified_images or is_rectified_topic(settings.left_image_topic)
        self._settings = settings
        self._file_calibration: Calibration | None = None
        self._conflict_error = ""
        self._camera_frame: str | None = None
        self._accel_frame: str | None = None
        if settings.calibration:
            topics = settings.left_image_topic, settings.right_image_topic
            self._file_calibration = self._read_calibration(topics, is_exact=topics[0] != Settings.left_image_topic)
        self._is_stereo, self._rectified_topic = settings.mode == "stereo", ""
        self._imu_frame: str | None = settings.imu_frame or None
        self._infos: dict[str, Any] = {}
        self._geometries: dict[str, tuple[Any, ...]] = {}

    def add_camera_info(self, camera: str, info: Any) -> None:
        """`camera` is "left", "right" or "depth"."""
        if (geometry := _get_geometry(info)) != self._geometries.get(camera):
            self._infos[camera], self._geometries[camera], self.has_changed = info, geometry, True
            if camera == "right":
                self.enable_stereo()

    def add_static_transforms(self, message: Any) -> None:
        self.tree.add_static(message)
        self.has_changed = True

    def add_dynamic_transforms(self, message: Any) -> None:
        """Takes /tf, where some drivers, such as the ZED's, publish constant links. The node's output is ignored."""
        self.has_changed |= self.tree.add_dynamic(message, ignored_parent=self._settings.odom_frame)

    @property
    def is_baseline_unchecked(self) -> bool:
        """Whether both CameraInfo messages are known, but TF does not link their frames."""
        frames = [self._infos[camera].header.frame_id for camera in ("left", "right") if camera in self._infos]
        return len(frames) == 2 and not self.tree.is_connected(*frames)

    def check_image_topics(self, left_topic: str, right_topic: str) -> None:
        """Takes the tracker's topics after remapping, which must select the same cameras as the parameters do."""
        if self._file_calibration is None:
            return
        remapped = self._read_calibration((left_topic, right_topic), is_exact=True)
        if remapped and not is_same_rig(remapped.rig, self._file_calibration.rig):
            self._conflict_error = (
                f"{left_topic} is another camera of {self._settings.calibration} than left_image_topic "
                f"{self._settings.left_image_topic}; set the image topics as parameters instead of remapping them"
            )

    def fit_rig_to_images(self, rig: Rig, left_shape: tuple[int, ...], right_shape: tuple[int, ...] | None) -> Rig:
        """The rig for rectified images that are cropped as `roi.do_rectify` says; otherwise `rig` itself."""
        if self._file_calibration or not self.is_rectified:
            return rig
        left, right = apply_rectified_roi(rig.left, self._infos["left"], left_shape), rig.right
        if right and right_shape:
            right = apply_rectified_roi(right, self._infos["right"], right_shape)
        return rig if left is rig.left and right is rig.right else replace(rig, left=left, right=right)

    def set_camera_frame(self, frame_id: str) -> None:
        if self._camera_frame is None:
            self._camera_frame, self.has_changed = frame_id, True

    def set_accel_frame(self, frame_id: str) -> None:
        if self._accel_frame is None:
            self._accel_frame, self.has_changed = frame_id, True

    def set_imu_frame(self, frame_id: str) -> None:
        if self._imu_frame is None:
            self._imu_frame, self.has_changed = frame_id, True

    def enable_stereo(self) -> None:
        if self._settings.mode == "auto" and not self._is_stereo:
            self._is_stereo = self.has_changed = True

    def require_undistorted(self, rectified_topic: str) -> None:
        """For rectified images without `rectified_images`: `resolve` then rejects a CameraInfo with distortion."""
        self._rectified_topic = rectified_topic

    def resolve(self) -> ResolvedRig:
        """Raises a ValueError that describes the missing or invalid input."""
        self.has_changed = self.is_transform_missing = False
        try:
            return self._resolve_rig()
        except MissingTransformError as error:
            self.is_transform_missing = True
            raise ValueError(f"waiting for /tf_static: {error}; publish it, or give a calibration file") from None

    def _read_calibration(self, topics: tuple[str, str], is_exact: bool) -> Calibration | None:
        """A malformed file raises ValueError. A contradictory one is reported by `resolve`, as CameraInfo is."""
        is_stereo = {"auto": None, "stereo": True, "rgbd": False}[self._settings.mode]
        image_topics = ImageTopics(topics[:1] if is_stereo is False else topics, is_exact)
        try:
            return read_calibration(Path(self._settings.calibration), is_stereo, image_topics, self.is_rectified)
        except CalibrationConflictError as error:
            self._conflict_error = str(error)
            return None

    def _resolve_rig(self) -> ResolvedRig:
        settings, depth_camera, camera_frame = self._settings, None, None
        if self._conflict_error:
            raise ValueError(self._conflict_error)
        if self._file_calibration and self._file_calibration.has_imu_extrinsic:
            if settings.base_frame and not self._imu_frame:
                raise ValueError("waiting for the IMU's frame_id, to find base_frame in TF; or set imu_frame")
            rig, body_frame = self._file_calibration.rig, self._imu_frame or "imu"
        elif self._file_calibration:
            if (camera_frame := self._camera_frame) is None:
                raise ValueError(f"waiting for a frame, to find the camera in TF: {settings.calibration} has no IMU")
            body_frame = self._get_body_frame(camera_frame := camera_frame or "left_optical")
            rig = self._file_calibration.make_rig(
                self.tree.lookup_transform(body_frame, camera_frame), settings.use_imu
            )
        else:
            left = self._get_camera_info("left")
            right = self._get_camera_info("right") if self._is_stereo else None
            body_frame = self._get_body_frame(camera_frame := left.header.frame_id)
            if self._rectified_topic and any(left.d):
                raise ValueError(
                    f"{self._rectified_topic} is rectified according to its name: set rectified_images to true"
                )
            rig = make_rig_from_messages(left, right, self.tree, body_frame, rectified=self.is_rectified)
            if right is None and "depth" in self._infos:
                depth_camera = check_depth_info(rig.left, self._infos["depth"])
        base_frame = settings.base_frame or self.tree.find_root(body_frame, settings.odom_frame, camera_frame)
        body_T_base = self.tree.lookup_transform(body_frame, base_frame)
        imu_R_accel = get_accel_rotation(self.tree, self._imu_frame, self._accel_frame)
        return ResolvedRig(settings.apply_time_offset(rig), base_frame, body_T_base, depth_camera, imu_R_accel)

    def _get_body_frame(self, camera_frame: str) -> str:
        """Without an IMU nothing measures gravity, so the base is the body frame and defines the horizontal plane."""
        if not self._settings.use_imu:
            root = self.tree.find_root(camera_frame, self._settings.odom_frame)
            return self._settings.imu_frame or self._settings.base_frame or root
        if self._imu_frame is None:
            raise ValueError(
                f"waiting for the IMU on {self._settings.gyro_topic or self._settings.imu_topic}; for separate topics "
                "set gyro_topic and accel_topic, and without an IMU set use_imu to false"
            )
        if not self._imu_frame:
            raise ValueError("the IMU's messages have no frame_id; set imu_frame")
        return self._imu_frame

    def _get_camera_info(self, camera: str) -> Any:
        if camera not in self._infos:
            topic = getattr(self._settings, f"{camera}_camera_info_topic")
            raise ValueError(f"waiting for CameraInfo on {topic}; check the topic, or give a calibration file")
        return self._infos[camera]
