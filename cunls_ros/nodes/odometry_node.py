"""Subscribes to FeatureMatches and the IMU. Publishes odometry, TF, the inlier mask, the status and the landmarks."""

import time
from collections import deque
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry, Path
from sensor_msgs.msg import PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from cunls_ros.io.messages import get_stamp_ns
from cunls_ros.msg import FeatureMatches, InlierMask, OdometryStatus
from cunls_ros.nodes import conversions
from cunls_ros.nodes.node import run_node
from cunls_ros.nodes.odometry_pipeline import OdometryOutput, OdometryPipeline
from cunls_ros.nodes.sensor_node import SensorNode
from cunls_ros.nodes.transport import RECEIVER_PROFILE
from cunls_ros.odometry import Status
from cunls_ros.srv import SetPose

_FRAME_TIMEOUT_S, _PATH_PERIOD_S = 0.5, 0.5
_QUEUE_SIZE = 200


class OdometryNode(SensorNode[OdometryPipeline]):
    def __init__(self) -> None:
        super().__init__("odometry_node", OdometryPipeline)
        create_publisher = self.create_publisher
        self._odometry_publisher = create_publisher(Odometry, "odometry", _QUEUE_SIZE)
        self._imu_rate_publisher = create_publisher(Odometry, "odometry_imu_rate", _QUEUE_SIZE)
        self._pose_publisher = create_publisher(PoseStamped, "pose", _QUEUE_SIZE)
        self._mask_publisher = create_publisher(InlierMask, "inliers", _QUEUE_SIZE)
        self._status_publisher = create_publisher(OdometryStatus, "status", _QUEUE_SIZE)
        self._landmarks_publisher = create_publisher(PointCloud2, "landmarks", 10)
        self._path_publisher = create_publisher(Path, "path", 1)
        self._tf_publisher = (
            create_publisher(TFMessage, "/tf", _QUEUE_SIZE) if self.settings.publish_odom_to_base_tf else None
        )
        self._path_poses: deque[Any] = deque(maxlen=self.settings.path_max_size)
        self._last_path_s, self._path_restart_count = 0.0, 0
        self._status_message = conversions.create_stamped_message(OdometryStatus, 0, self.settings.odom_frame)
        self._status_message.device = self.pipeline.stage.engine.device
        self._state: Status | None = None
        self._predicted_ns = self._frame_clock_ns = 0
        self._base_frame = ""
        self.handle.create_service(Trigger, "~/reset", self._on_reset)
        self.handle.create_service(SetPose, "~/set_pose", self._on_set_pose)
        self.handle.create_service(Trigger, "~/pause", self._on_pause)
        self.handle.create_service(Trigger, "~/resume", self._on_resume)
        self._wheel_subscription = None
        if topic := self.settings.wheel_odometry_topic:
            self._wheel_subscription = self.subscribe(
                Odometry, topic, self._on_wheel_odometry, self.settings.imu_qos, _QUEUE_SIZE
            )
        self._last_wheel_s, self._has_imu_rate_subscriber = time.monotonic(), False
        self.subscribe_inputs(FeatureMatches, "matches")

    def on_frame(self, message: Any) -> None:
        if len(message.right_pixels):
            self.pipeline.resolver.enable_stereo()
        super().on_frame(message)

    def has_pending_work(self) -> bool:
        return super().has_pending_work() or self._has_imu_rate_subscriber

    def process_next(self) -> bool:
        if output := self.pipeline.process_next_frame():
            self._publish_frame(output)
        elif self._has_imu_rate_subscriber and self.pipeline.synchronizer.imu_horizon_ns != self._predicted_ns:
            self._predicted_ns = self.pipeline.synchronizer.imu_horizon_ns
            if prediction := self.pipeline.predict(self._predicted_ns):
                self._imu_rate_publisher.publish(self._create_odometry_message(prediction))
        return output is not None

    def check_faults(self) -> None:
        super().check_faults()
        self._has_imu_rate_subscriber = bool(self._imu_rate_publisher.get_subscription_count())
        if self._wheel_subscription and time.monotonic() - self._last_wheel_s > self.settings.silence_timeout_s:
            self.diagnostics.report_fault("wheels", self._wheel_subscription.silence_message)
        timeout_s = max(_FRAME_TIMEOUT_S, self.settings.max_wait_ms / 1e3)
        if self.is_paused:
            self.diagnostics.report_fault("paused", "paused; call the resume service to continue")
        elif (last_output := self.pipeline.last_output) and self.time_since_frame_s > timeout_s:
            # Measured in ROS time, so that pausing a bag does not change the status to LOST.
            clock_ns = self.handle.get_clock().now().nanoseconds - self._frame_clock_ns if self._frame_clock_ns else 0
            elapsed_ns = max(clock_ns, self.pipeline.synchronizer.imu_horizon_ns - last_output.estimate.stamp_ns)
            prediction = self.pipeline.predict(last_output.estimate.stamp_ns + elapsed_ns)
            if prediction and elapsed_ns > _FRAME_TIMEOUT_S * 1e9:
                self._publish_status(prediction, 0.0)

    def get_failure(self) -> str:
        return "lost: too few inliers for longer than lost_after_s" if self._state is Status.LOST else ""

    def _create_odometry_message(self, output: OdometryOutput) -> Any:
        frame_ids = self.settings.odom_frame, output.base_frame
        return conversions.create_odometry_message(output.estimate.stamp_ns, *frame_ids, output.state)

    def _publish_frame(self, output: OdometryOutput) -> None:
        assert output.frame
        estimate, odometry = output.estimate, self._create_odometry_message(output)
        self._odometry_publisher.publish(odometry)
        latency_s = time.monotonic() - output.frame.arrival_s
        pose = PoseStamped(header=odometry.header, pose=odometry.pose.pose)
        if self._tf_publisher and self._tf_publisher.get_subscription_count():
            self._tf_publisher.publish(TFMessage(transforms=[conversions.create_transform_message(odometry)]))
        if self._pose_publisher.get_subscription_count():
            self._pose_publisher.publish(pose)
        if self._mask_publisher.get_subscription_count():
            header = output.frame.data.header
            self._mask_publisher.publish(conversions.create_mask_message(header, estimate.ids, estimate.inliers))
        if self._landmarks_publisher.get_subscription_count():
            self._landmarks_publisher.publish(
                conversions.create_landmarks_message(odometry.header, estimate, output.odom_T_world)
            )
        self._publish_status(output, latency_s)
        self._extend_path(pose)
        self.diagnostics.counts["poses"] += 1
        self.max_latency_s = max(self.max_latency_s, latency_s)
        self._frame_clock_ns = self.handle.get_clock().now().nanoseconds
        if output.base_frame != self._base_frame:
            self._base_frame = output.base_frame
            self.logger.info(f"publishing the pose of {output.base_frame} in {self.settings.odom_frame}")

    def _publish_status(self, output: OdometryOutput, latency_s: float) -> None:
        self._state = output.estimate.status
        if self._state is Status.COASTING:
            cause = "too few inliers" if output.frame else "no frames arrive"
            self.diagnostics.report_fault("coasting", f"coasting: {cause}")
        if self._status_publisher.get_subscription_count():
            message = self._status_message
            conversions.set_status(message, output.estimate)
            message.faults = [f"{name}: {fault}" for name, fault in self.diagnostics.active_faults.items()]
            message.has_frame, message.latency_seconds = output.frame is not None, latency_s
            message.dropped_frames = self.diagnostics.counts["dropped frames"]
            message.restarts = self.pipeline.restart_count
            self._status_publisher.publish(message)

    def _extend_path(self, pose: Any) -> None:
        if self._path_restart_count != self.pipeline.restart_count:
            self._path_restart_count = self.pipeline.restart_count
            self._path_poses.clear()
        self._path_poses.append(pose)
        if time.monotonic() - self._last_path_s >= _PATH_PERIOD_S and self._path_publisher.get_subscription_count():
            self._last_path_s = time.monotonic()
            self._path_publisher.publish(Path(header=pose.header, poses=list(self._path_poses)))

    def _on_wheel_odometry(self, message: Any) -> None:
        self._last_wheel_s = time.monotonic()
        linear, angular = message.twist.twist.linear, message.twist.twist.angular
        twist = np.array([linear.x, linear.y, linear.z, angular.x, angular.y, angular.z])
        covariance = message.twist.covariance.reshape(6, 6)
        self.pipeline.add_twist(get_stamp_ns(message), message.child_frame_id, twist, covariance)

    def _on_reset(self, _: Any, response: Any) -> Any:
        self.pipeline.reset()
        response.success = True
        return response

    def _on_set_pose(self, request: Any, response: Any) -> Any:
        try:
            self.pipeline.reset(conversions.read_pose(request.pose))
            response.success = True
        except ValueError as error:
            response.message = str(error)
        return response

    def _on_pause(self, _: Any, response: Any) -> Any:
        self.is_paused = response.success = True
        self.pipeline.synchronizer.discard_frames()
        return response

    def _on_resume(self, _: Any, response: Any) -> Any:
        if self.is_paused:
            self.is_paused = False
            self.diagnostics.clear_fault("paused")
            self.pipeline.restart(is_continuous=True)
        response.success = True
        return response


def main() -> int:
    return run_node(OdometryNode, RECEIVER_PROFILE)
