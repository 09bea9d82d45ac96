"""Subscribes to 2D-3D or 3D-3D correspondences. Publishes a pose with its covariance, and the inlier mask."""

import time
from collections import deque
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from numpy.typing import NDArray
from sensor_msgs.msg import CameraInfo, PointCloud2
from sensor_msgs_py.point_cloud2 import dtype_from_fields

from cunls_ros.io.messages import get_stamp_ns, make_camera_from_info
from cunls_ros.msg import InlierMask
from cunls_ros.nodes import conversions
from cunls_ros.nodes.node import Node, run_node
from cunls_ros.nodes.pose_estimator import PoseEstimator, PoseSettings, PoseWithCovariance
from cunls_ros.nodes.transport import get_large_input_profile

_QUEUE_SIZE, _PRIOR_QUEUE_SIZE, _SILENCE_TIMEOUT_S = 10, 200, 3.0


def read_cloud(cloud: Any) -> NDArray[np.void]:
    """sensor_msgs_py's own reader ignores the padding at the end of a row."""
    try:
        dtype = dtype_from_fields(cloud.fields, cloud.point_step).newbyteorder(">" if cloud.is_bigendian else "<")
        strides = max(cloud.row_step, cloud.width * cloud.point_step), cloud.point_step
        return np.ndarray((cloud.height, cloud.width), dtype, cloud.data, strides=strides).reshape(-1)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the cloud's fields and sizes do not fit its data ({error})") from None


class PoseNode(Node[PoseSettings]):
    def __init__(self) -> None:
        super().__init__("pose_node", PoseSettings)
        self._estimator = self.build_engine(lambda: PoseEstimator(self.settings), self.settings.device)
        self._pose_publisher = self.create_publisher(PoseWithCovarianceStamped, "pose", _QUEUE_SIZE)
        self._mask_publisher = self.create_publisher(InlierMask, "inliers", _QUEUE_SIZE)
        self._clouds: deque[tuple[float, Any]] = deque(maxlen=_QUEUE_SIZE)
        self._priors: deque[tuple[int, str, PoseWithCovariance]] = deque(maxlen=_PRIOR_QUEUE_SIZE)
        self._camera_info: Any = None
        self.subscribe(CameraInfo, "camera_info", self._on_camera_info, self.settings.qos, 2)
        if self.settings.use_prior:
            self.subscribe(PoseWithCovarianceStamped, "prior", self._on_prior, self.settings.qos, _PRIOR_QUEUE_SIZE)
        self._cloud_subscription = self.subscribe(
            PointCloud2, "correspondences", self._on_cloud, self.settings.qos, _QUEUE_SIZE
        )
        self._start_s = time.monotonic()

    def check_faults(self) -> None:
        """Clouds may be infrequent, so the topic is reported only until its first message."""
        if self._cloud_subscription.received_count:
            self.diagnostics.clear_fault("silence")
        elif time.monotonic() - self._start_s > _SILENCE_TIMEOUT_S:
            self.diagnostics.report_fault("silence", self._cloud_subscription.silence_message)

    def process_next(self) -> bool:
        if not self._clouds:
            return False
        arrival_s, cloud = self._clouds.popleft()
        try:
            self._process_cloud(cloud)
        except ValueError as error:
            self.diagnostics.report_drop("clouds", str(error))
        self.max_latency_s = max(self.max_latency_s, time.monotonic() - arrival_s)
        return True

    def _process_cloud(self, cloud: Any) -> None:
        rows = read_cloud(cloud)
        frame_id = self.settings.map_frame if self.settings.output == "sensor" else cloud.header.frame_id
        names, prior = rows.dtype.names or (), self._find_prior(get_stamp_ns(cloud), frame_id)
        has_pixels = self._camera_info and "u" in names
        camera = make_camera_from_info(self._camera_info, self.settings.rectified_images) if has_pixels else None
        result, inliers = self._estimator.estimate(rows, camera, prior)
        if result:
            message = conversions.create_stamped_message(PoseWithCovarianceStamped, get_stamp_ns(cloud), frame_id)
            conversions.set_pose(message.pose.pose, result.pose)
            message.pose.covariance = result.covariance.ravel()
            self._pose_publisher.publish(message)
            self.diagnostics.counts["poses"] += 1
        else:
            suffix = " and the prior; check the prior and its covariance" if prior else ""
            self.diagnostics.report_fault("no pose", f"no pose fits enough of the {len(rows)} correspondences{suffix}")
        ids = rows["id"] if "id" in names else np.arange(len(rows))
        self._mask_publisher.publish(conversions.create_mask_message(cloud.header, ids, inliers))

    def _find_prior(self, time_ns: int, frame_id: str) -> PoseWithCovariance | None:
        if not self._priors:
            return None
        prior_ns, prior_frame_id, prior = min(self._priors, key=lambda entry: abs(entry[0] - time_ns))
        if prior_frame_id != frame_id:
            self.diagnostics.report_fault(
                "prior", f"the prior is ignored: it is in {prior_frame_id!r}, and must be in {frame_id!r}"
            )
            return None
        return prior if abs(prior_ns - time_ns) <= self.settings.prior_max_age_ms * 1e6 else None

    def _on_camera_info(self, info: Any) -> None:
        self._camera_info = info

    def _on_prior(self, message: Any) -> None:
        covariance = message.pose.covariance.reshape(6, 6)
        try:
            if not (np.isfinite(covariance).all() and np.linalg.eigvalsh(covariance).min() > 0):
                raise ValueError("a prior's covariance must be positive definite")
            prior = PoseWithCovariance(conversions.read_pose(message.pose.pose), covariance)
            self._priors.append((get_stamp_ns(message), message.header.frame_id, prior))
        except ValueError as error:
            self.diagnostics.report_drop("priors", str(error))

    def _on_cloud(self, cloud: Any) -> None:
        self.diagnostics.counts["clouds"] += 1
        if len(self._clouds) == _QUEUE_SIZE:
            self.diagnostics.report_drop("clouds", "the queue is full; lower the rate")
        self._clouds.append((time.monotonic(), cloud))


def main() -> int:
    return run_node(PoseNode, get_large_input_profile())
