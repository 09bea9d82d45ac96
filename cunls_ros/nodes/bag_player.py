"""Plays a recording as a camera and an IMU would publish it, and can save the odometry node's results."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rclpy.qos import DurabilityPolicy, QoSProfile
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from cunls_ros.datasets import Sequence
from cunls_ros.evaluation.results import Results
from cunls_ros.evaluation.run_report import format_summary, get_run_details
from cunls_ros.io.messages import generate_messages, get_stamp_ns, get_topic_types, serialize_message
from cunls_ros.msg import InlierMask, OdometryStatus
from cunls_ros.nodes.conversions import read_estimate, set_time
from cunls_ros.nodes.node import Node, run_node
from cunls_ros.nodes.replay import PlayerSettings
from cunls_ros.nodes.transport import PUBLISHER_PROFILE
from cunls_ros.pipeline import MAX_FRAMES_IN_FLIGHT
from cunls_ros.sensors.timestamps import FRAME_POLICY

_BURST_MESSAGES, _BURST_PAUSE_S = 500, 0.1  # keeps IMU samples without frames from overflowing a queue
_CLOCK_STEP_NS = 10_000_000
_DISCOVERY_DELAY_S, _PROGRESS_PERIOD_S = 0.5, 5.0
_RESULT_TIMEOUT_S, _LAST_RESULT_TIMEOUT_S = 30.0, 5.0
_IMAGE_QUEUE_SIZE, _QUEUE_SIZE = 50, 4000


class BagPlayer(Node[PlayerSettings]):
    def __init__(self) -> None:
        super().__init__("bag_player", PlayerSettings)
        self._receives_results = self.settings.lock_step or bool(self.settings.out)
        self._in_flight_stamps_ns: deque[int] = deque()  # stamps of the frames that have no result yet
        self._partial_results: dict[int, dict[type, Any]] = {}
        self._results: Results | None = None
        self._exit_stack = ExitStack()
        if self._receives_results:
            for message_type, topic in (OdometryStatus, "status"), (InlierMask, "inliers"):
                self.subscribe(message_type, topic, self._on_result, "DEFAULT", 200)
        self._clock_publisher = self.handle.create_publisher(Clock, "/clock", 1)
        self._sequence, self.settings = self.settings.open_recording()
        self._publishers = {
            topic: self._create_topic_publisher(topic, message_type)
            for topic, message_type in get_topic_types(self._sequence).items()
        }

    def run(self) -> None:
        for note in self._sequence.notes:
            self.logger.info(note)
        if self.settings.out:
            Path(self.settings.out).mkdir(parents=True, exist_ok=True)
        with self._exit_stack:
            self._wait_for_subscribers()
            self._play_sequence(self._sequence)
            self._finish_replay()
        if self._results:
            for line in f"{format_summary(self._results.report)}\nresults in {self.settings.out}".splitlines():
                self.logger.info(line)

    def _create_topic_publisher(self, topic: str, message_type: str) -> Any:
        if topic == "/tf_static":
            latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
            return self.handle.create_publisher(get_message(message_type), topic, latched_qos)
        depth = _IMAGE_QUEUE_SIZE if topic.endswith("/image") else _QUEUE_SIZE
        return self.handle.create_publisher(get_message(message_type), topic.lstrip("/"), depth)

    def _wait_until(self, predicate: Callable[[], object], timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while self.is_running and not predicate() and (remaining_s := deadline_s - time.monotonic()) > 0:
            self.spin_once(min(remaining_s, 0.05))
        return not self.is_running or bool(predicate())

    def _sleep(self, seconds: float) -> None:
        self._wait_until(lambda: False, seconds)

    def _wait_for_subscribers(self) -> None:
        """The nodes subscribe to their frames last, once their kernels are ready."""
        topics = [self.handle.resolve_topic_name(name) for name in ("left/image", "matches")]
        while self._receives_results and not self._wait_until(
            lambda: all(map(self.handle.count_subscribers, topics)), 20.0
        ):
            self.logger.info(f"waiting for subscribers of {' and '.join(topics)}")
        self._sleep(_DISCOVERY_DELAY_S)

    def _play_sequence(self, sequence: Sequence) -> None:
        due_s = last_log_s = time.monotonic()
        clock, clock_ns, burst_count = Clock(), 0, 0
        for topic, time_ns, message in generate_messages(sequence, partial(self.diagnostics.report_drop, "frames")):
            if time_ns < clock_ns:
                self._drain_results()  # the jump makes the nodes discard their queued frames
            if not 0 <= (step_ns := time_ns - clock_ns) < _CLOCK_STEP_NS:
                if self.settings.rate and 0 < step_ns < FRAME_POLICY.max_gap_ns:
                    due_s += step_ns / 1e9 / self.settings.rate
                    self._sleep(due_s - time.monotonic())
                set_time(clock.clock, clock_ns := time_ns)
                self._clock_publisher.publish(clock)
            if topic == "/left/image":
                burst_count = 0
                self._begin_frame(time_ns)
            elif self.settings.lock_step and (burst_count := burst_count + 1) % _BURST_MESSAGES == 0:
                self._sleep(_BURST_PAUSE_S)
            if not self.is_running:
                return
            self._publishers[topic].publish(serialize_message(message))
            if time.monotonic() - last_log_s > _PROGRESS_PERIOD_S:
                last_log_s = time.monotonic()
                self.logger.info(f"frame {self.diagnostics.counts['frames']} of {sequence.frame_count}")

    def _begin_frame(self, time_ns: int) -> None:
        self.spin_once(0.0)
        if self.settings.lock_step:
            self._wait_for_results(MAX_FRAMES_IN_FLIGHT - 1)
        if self._receives_results:
            self._in_flight_stamps_ns.append(time_ns)
        self.diagnostics.counts["frames"] += 1

    def _wait_for_results(self, max_in_flight_count: int) -> None:
        if not self._wait_until(lambda: len(self._in_flight_stamps_ns) <= max_in_flight_count, _RESULT_TIMEOUT_S):
            raise TimeoutError(f"no result arrived for {_RESULT_TIMEOUT_S:.0f} s; see the nodes' warnings")

    def _drain_results(self) -> None:
        """The last frame's stamp may still be pending in the nodes, so its result is optional."""
        if self.settings.lock_step:
            self._wait_for_results(1)
        self._wait_until(lambda: not self._in_flight_stamps_ns, _LAST_RESULT_TIMEOUT_S)
        self._in_flight_stamps_ns.clear()

    def _finish_replay(self) -> None:
        self._drain_results()
        self._sleep(0.2)  # lets DDS send the last messages
        if self.is_running and self._receives_results and not self.diagnostics.counts["results"]:
            raise TimeoutError("no frame gave a result; the nodes' warnings give the cause")
        if self._results:
            self._results.details["interrupted"] = not self.is_running
            counts = self.diagnostics.counts
            self._results.details["dropped_frames"] = counts["dropped frames"] + counts["frames"] - counts["results"]

    def _on_result(self, message: Any) -> None:
        """A frame's result is a status and a mask, which arrive in either order."""
        if isinstance(message, OdometryStatus) and not message.has_frame:
            return
        messages = self._partial_results.setdefault(time_ns := get_stamp_ns(message), {})
        messages[type(message)] = message
        if len(messages) == 2:
            del self._partial_results[time_ns]
            while time_ns in self._in_flight_stamps_ns and self._in_flight_stamps_ns.popleft() != time_ns:
                pass  # results arrive in order, so earlier frames will get none
            self.diagnostics.counts["results"] += 1
            if self.settings.out:
                self._save_result(messages[OdometryStatus], messages[InlierMask])

    def _save_result(self, status: Any, mask: Any) -> None:
        """The files are created at the first result, so a replay that never starts leaves existing files unchanged."""
        if self._results is None:
            sequence = self._sequence
            details = get_run_details(sequence, self.settings, status.device)
            results = Results(self.settings.out, sequence.ground_truth, sequence.notes, details)
            self._results = self._exit_stack.enter_context(results)
        self._results.add(read_estimate(status, mask))


def main() -> int:
    return run_node(BagPlayer, PUBLISHER_PROFILE)
