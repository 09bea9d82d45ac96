"""Publishes to and subscribes from the nodes' topics, for the tests that run over DDS."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import rclpy
from ament_index_python import get_package_share_path
from diagnostic_msgs.msg import DiagnosticArray
from launch.actions import GroupAction, IncludeLaunchDescription
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rosidl_runtime_py import set_message_fields
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, Imu
from sensor_simulator import BASELINE, make_camera_info
from tf2_msgs.msg import TFMessage

STARTUP_TIMEOUT_S = 180  # a cold start compiles kernels
LAUNCH_SCRIPT = Path(__file__).parents[2] / "scripts/launch"


def include_launch_file(file, **arguments):
    path = get_package_share_path("cunls_ros") / "launch" / file
    return GroupAction([IncludeLaunchDescription(str(path), launch_arguments=arguments.items())])


@contextmanager
def start_process(*arguments):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_process(*arguments):
    with start_process(*arguments) as process:
        output = process.communicate(timeout=STARTUP_TIMEOUT_S)[0]
    return process.returncode, output


def build_message(message_type, fields, time_ns=None):
    def to_builtin(value):
        if isinstance(value, dict):
            return {name: to_builtin(item) for name, item in value.items()}
        return value.tolist() if isinstance(value, np.ndarray) else value

    message = message_type()
    set_message_fields(message, to_builtin(fields))
    if time_ns is not None:
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(time_ns, 10**9)
    return message


def make_imu_message(sample, time_ns):
    gyro, accel = (dict(zip("xyz", half, strict=True)) for half in (sample[:3], sample[3:]))
    return build_message(
        Imu, {"header": {"frame_id": "imu"}, "angular_velocity": gyro, "linear_acceleration": accel}, time_ns
    )


def get_stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def get_xyz(vector):
    return [vector.x, vector.y, vector.z]


def compute_pose_errors(message, truth):
    """The distance in meters and the angle in degrees between a Pose and a matrix."""
    rotation = Rotation.from_quat([*get_xyz(message.orientation), message.orientation.w])
    difference = rotation * Rotation.from_matrix(truth[:3, :3]).inv()
    return np.linalg.norm(get_xyz(message.position) - truth[:3, 3]), np.degrees(difference.magnitude())


class RosTestNode:
    def __init__(self, namespace, executor=SingleThreadedExecutor):
        self.context = rclpy.Context()
        rclpy.init(context=self.context, signal_handler_options=rclpy.SignalHandlerOptions.NO)
        self.node = rclpy.create_node("test_node", namespace=namespace, context=self.context)
        self.executor = executor(context=self.context)
        self.executor.add_node(self.node)
        self.reports = []
        self.node.create_subscription(DiagnosticArray, "/diagnostics", lambda m: self.reports.extend(m.status), 10)

    def close(self):
        self.executor.shutdown()
        self.node.destroy_node()
        self.context.shutdown()

    def wait_until(self, predicate, description, seconds=30):
        deadline = time.monotonic() + seconds
        while not predicate():
            assert time.monotonic() < deadline, f"timed out waiting for {description}"
            self.executor.spin_once(0.02)

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline, "the duration to elapse", seconds + 30)

    def record(self, message_type, topic):
        messages = []
        subscription = self.node.create_subscription(message_type, topic, messages.append, 2000)
        self.wait_until(subscription.get_publisher_count, f"a publisher of {topic}", STARTUP_TIMEOUT_S)
        return messages

    def create_publisher(self, message_type, topic, reliable=True, **qos):
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        publisher = self.node.create_publisher(
            message_type, topic, QoSProfile(depth=2000, reliability=reliability, **qos)
        )
        self.wait_until(publisher.get_subscription_count, f"a subscriber of {topic}", STARTUP_TIMEOUT_S)
        return publisher

    def publish_calibration(self, simulator, binning=0):
        """Publishes once, latched, as some drivers do."""
        latched = {"durability": DurabilityPolicy.TRANSIENT_LOCAL}
        self.create_publisher(TFMessage, "/tf_static", **latched).publish(
            build_message(TFMessage, simulator.make_static_transforms())
        )
        for name, baseline in ("left", 0.0), ("right", BASELINE):
            info = build_message(
                CameraInfo, make_camera_info(name, baseline) | {"binning_x": binning, "binning_y": binning}
            )
            self.create_publisher(CameraInfo, f"{name}/camera_info", **latched).publish(info)
        self.spin_for(1)

    def get_reports(self, node):
        return [item for item in self.reports if item.name == f"{self.node.get_namespace()}/{node}"]

    def wait_for_diagnostic(self, node, text_fragment):
        def find_report():
            return next((item for item in self.get_reports(node) if text_fragment in item.message), None)

        self.wait_until(find_report, f"a diagnostic with {text_fragment!r}")
        return find_report()

    def get_counts(self, node):
        """A node's counters, from a report made after this call."""
        self.spin_for(0.2)
        self.reports.clear()
        self.wait_until(lambda: len(self.get_reports(node)) > 1, "diagnostics")
        return {item.key: float(item.value) for item in self.get_reports(node)[-1].values}

    def call(self, message_type, service, **fields):
        client = self.node.create_client(message_type, service)
        self.wait_until(client.service_is_ready, service)
        future = client.call_async(build_message(message_type.Request, fields))
        self.wait_until(future.done, f"a response from {service}")
        return future.result()
