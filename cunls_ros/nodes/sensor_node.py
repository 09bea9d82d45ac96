"""The subscriptions that the tracker node and the odometry node share."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, Imu
from tf2_msgs.msg import TFMessage

from cunls_ros.io.messages import get_stamp_ns
from cunls_ros.nodes.cdr import BYTES_AFTER_STAMP, parse_imu
from cunls_ros.nodes.live_pipeline import LivePipeline
from cunls_ros.nodes.node import Node
from cunls_ros.nodes.subscription import Subscription
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.imu_merger import ImuMerger, Sample
from cunls_ros.settings import Settings

_TF_QOS = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)


class SensorNode[P: LivePipeline[Any, Any]](Node[Settings]):
    def __init__(self, name: str, create_pipeline: Callable[[Settings, Diagnostics], P]) -> None:
        super().__init__(name, Settings)
        self.pipeline = self.build_engine(
            lambda: create_pipeline(self.settings, self.diagnostics), self.settings.device
        )
        self.is_paused = False
        self._right_info_subscription: Subscription | None = None
        self._tf_subscription: Any = None
        self._baseline_deadline_s: float | None = None
        self._imu_merger = ImuMerger()
        self._serialized_infos: dict[str, bytes] = {}
        self._last_frame_s = time.monotonic()

    def subscribe_inputs(self, message_type: Any, topic: str) -> None:
        """Subscribes to the calibration, the IMU and, last, the frames."""
        settings, resolver = self.settings, self.pipeline.resolver
        create_silent_callbacks = partial(SubscriptionEventCallbacks, use_default_callbacks=False)
        # The second profile is for a bag that plays /tf_static without latching it.
        for qos in QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL), qos_profile_sensor_data:
            self.handle.create_subscription(
                TFMessage, "/tf_static", resolver.add_static_transforms, qos, event_callbacks=create_silent_callbacks()
            )
        if not settings.calibration:
            for camera in "left", *settings.secondary_streams:
                info_topic = getattr(settings, f"{camera}_camera_info_topic")
                callback = partial(self._on_camera_info, camera)
                subscription = self.subscribe(CameraInfo, info_topic, callback, settings.image_qos, 2, is_raw=True)
                if camera == "right":
                    self._right_info_subscription = subscription
        if settings.use_imu:
            callbacks = {settings.imu_topic: self._on_imu}
            if settings.gyro_topic:
                callbacks = {settings.gyro_topic: self._on_gyro, settings.accel_topic: self._on_accel}
            for imu_topic, imu_callback in callbacks.items():
                self.subscribe(Imu, imu_topic, imu_callback, settings.imu_qos, settings.imu_buffer_size, is_raw=True)
        self.frame_subscription = self.subscribe(
            message_type, topic, self.on_frame, settings.image_qos, settings.image_buffer_size
        )

    @property
    def time_since_frame_s(self) -> float:
        return time.monotonic() - self._last_frame_s

    def on_frame(self, message: Any) -> None:
        self._last_frame_s = time.monotonic()
        self.pipeline.resolver.set_camera_frame(message.header.frame_id)
        # The right CameraInfo may arrive after the first frame, which must not select the RGB-D mode.
        is_first_frame = self.frame_subscription.received_count == 1
        if is_first_frame and self._right_info_subscription and self._right_info_subscription.has_publisher:
            self.pipeline.resolver.enable_stereo()
        if not self.is_paused:
            self.pipeline.synchronizer.add_frame(get_stamp_ns(message), message)

    def has_pending_work(self) -> bool:
        return self.pipeline.synchronizer.has_frames

    def check_faults(self) -> None:
        self.pipeline.check_faults()
        self._update_tf_subscription()
        if self.time_since_frame_s < self.settings.silence_timeout_s:
            self.diagnostics.clear_fault("silence")
        else:
            self.diagnostics.report_fault("silence", self.frame_subscription.silence_message)

    def _update_tf_subscription(self) -> None:
        """/tf has a high rate, so it is read only while a link is missing or in use, or to check the baseline."""
        resolver, now_s = self.pipeline.resolver, time.monotonic()
        is_needed = resolver.is_transform_missing or resolver.tree.uses_dynamic_links
        if resolver.is_baseline_unchecked:
            self._baseline_deadline_s = self._baseline_deadline_s or now_s + self.settings.silence_timeout_s
            is_needed |= now_s < self._baseline_deadline_s
        if is_needed and self._tf_subscription is None:
            callback = resolver.add_dynamic_transforms
            self._tf_subscription = self.handle.create_subscription(TFMessage, "/tf", callback, _TF_QOS)
        elif self._tf_subscription and not is_needed:
            self.handle.destroy_subscription(self._tf_subscription)
            self._tf_subscription = None

    def _on_camera_info(self, camera: str, data: bytes) -> None:
        if data[BYTES_AFTER_STAMP] != self._serialized_infos.get(camera):
            self._serialized_infos[camera] = data[BYTES_AFTER_STAMP]
            self.pipeline.resolver.add_camera_info(camera, deserialize_message(data, CameraInfo))

    def _on_imu(self, data: bytes) -> None:
        if not self.is_paused:
            time_ns, frame_id, readings = parse_imu(data)
            self.pipeline.resolver.set_imu_frame(frame_id.decode(errors="replace"))
            self.pipeline.synchronizer.add_imu(time_ns, readings)

    def _on_gyro(self, data: bytes) -> None:
        time_ns, frame_id, readings = parse_imu(data)
        self.pipeline.resolver.set_imu_frame(frame_id.decode(errors="replace"))
        self._add_merged_samples(self._imu_merger.add_gyro(time_ns, readings[:3]))

    def _on_accel(self, data: bytes) -> None:
        time_ns, frame_id, readings = parse_imu(data)
        self.pipeline.resolver.set_accel_frame(frame_id.decode(errors="replace"))
        self._add_merged_samples(self._imu_merger.add_accel(time_ns, readings[3:]))

    def _add_merged_samples(self, samples: list[Sample]) -> None:
        if not self.is_paused:
            for sample in samples:
                self.pipeline.synchronizer.add_imu(*sample)
