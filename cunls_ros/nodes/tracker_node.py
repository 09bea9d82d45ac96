"""Subscribes to images, and publishes FeatureMatches."""

import time
from collections import deque
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from sensor_msgs.msg import CompressedImage, Image

from cunls_ros.io.messages import convert_image_to_gray, get_stamp_ns, is_rectified_topic
from cunls_ros.msg import FeatureMatches, InlierMask
from cunls_ros.nodes.conversions import create_matches_message
from cunls_ros.nodes.node import run_node
from cunls_ros.nodes.sensor_node import SensorNode
from cunls_ros.nodes.tracker_pipeline import TrackerOutput, TrackerPipeline
from cunls_ros.nodes.transport import get_large_input_profile

_INLIER_BGR, _OUTLIER_BGR = (80, 220, 0), (40, 40, 255)


def draw_matches(output: TrackerOutput, inliers: NDArray[np.uint8]) -> NDArray[Any]:
    """Green dots for inliers and red crosses for outliers."""
    image = cv2.cvtColor(convert_image_to_gray(output.frame.data), cv2.COLOR_GRAY2BGR)
    for pixel, is_inlier in zip(output.image_pixels.round().astype(int).tolist(), inliers, strict=True):
        if is_inlier:
            cv2.circle(image, pixel, 3, _INLIER_BGR, cv2.FILLED)
        else:
            cv2.drawMarker(image, pixel, _OUTLIER_BGR, cv2.MARKER_TILTED_CROSS, 7, 2)
    return image


class TrackerNode(SensorNode[TrackerPipeline]):
    def __init__(self) -> None:
        super().__init__("tracker_node", TrackerPipeline)
        settings, queue_size = self.settings, self.settings.image_buffer_size
        self._matches_publisher = self.create_publisher(FeatureMatches, "matches", queue_size)
        self._debug_publisher = self.create_publisher(Image, "debug_image", 2)
        self._outputs_awaiting_mask: deque[TrackerOutput] = deque(maxlen=queue_size)
        self.subscribe(InlierMask, "inliers", self._on_mask, settings.image_qos, queue_size)
        for name in settings.secondary_streams:
            self.subscribe(
                *self._get_image_topic(name), partial(self._on_secondary_image, name), settings.image_qos, queue_size
            )
        self.subscribe_inputs(*self._get_image_topic("left"))
        # The odometry node cannot see a remapping of the images, and would undistort their matches a second time.
        resolver, left_topic = self.pipeline.resolver, self.frame_subscription.topic
        if is_rectified_topic(left_topic) and not (resolver.is_rectified or settings.calibration):
            resolver.require_undistorted(left_topic)
        resolver.check_image_topics(left_topic, self.handle.resolve_topic_name(settings.right_image_topic))

    def process_next(self) -> bool:
        if (output := self.pipeline.process_next_frame()) is None:
            return False
        self._matches_publisher.publish(create_matches_message(output.frame.data.header, output.matches))
        self.max_latency_s = max(self.max_latency_s, time.monotonic() - output.frame.arrival_s)
        self.diagnostics.counts["frames tracked"] += 1
        if self._debug_publisher.get_subscription_count():
            self._outputs_awaiting_mask.append(output)
        return True

    def _get_image_topic(self, name: str) -> tuple[Any, str]:
        topic = getattr(self.settings, f"{name}_image_topic")
        if topic.endswith(("/compressed", "/compressedDepth")):
            return CompressedImage, topic
        if self.settings.image_transport == "compressed" and name != "depth":
            return CompressedImage, self.handle.resolve_topic_name(topic) + "/compressed"
        return Image, topic

    def _on_secondary_image(self, name: str, message: Any) -> None:
        if name == "right":
            self.pipeline.resolver.enable_stereo()
        elif self.pipeline.resolved and self.pipeline.resolved.rig.right:
            return  # a stereo rig's depth would only fill the queue
        self.pipeline.synchronizer.add_secondary(name, get_stamp_ns(message), message)

    def _on_mask(self, mask: Any) -> None:
        self.pipeline.stage.engine.feed_back(get_stamp_ns(mask), mask.ids, mask.inliers)
        for output in self._outputs_awaiting_mask:
            if output.frame.stamp_ns == get_stamp_ns(mask) and len(output.matches.ids) == len(mask.inliers):
                pixels = draw_matches(output, np.asarray(mask.inliers))
                height, width, _ = pixels.shape
                image = Image(header=mask.header, height=height, width=width, encoding="bgr8", step=3 * width)
                image.data.frombytes(pixels.tobytes())
                self._debug_publisher.publish(image)
                self._outputs_awaiting_mask.remove(output)
                return


def main() -> int:
    return run_node(TrackerNode, get_large_input_profile())
