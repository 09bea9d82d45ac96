"""The nodes on a robot: a best-effort driver, QoS overrides, remapping, simulated time, and how they start and end."""

import os
import signal
import struct
import time
from array import array
from pathlib import Path

import numpy as np
import psutil
import pytest
from cunls_ros.msg import FeatureMatches, OdometryStatus
from nav_msgs.msg import Odometry
from nav_msgs.msg import Path as PathMessage
from rclpy.serialization import serialize_message
from ros_load import get_node_command
from ros_test_node import (
    LAUNCH_SCRIPT,
    STARTUP_TIMEOUT_S,
    RosTestNode,
    build_message,
    get_xyz,
    make_imu_message,
    run_process,
    start_process,
)
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, Imu
from sensor_simulator import HEIGHT, WIDTH, SensorSimulator, compute_twist, to_stamp_ns

from cunls_ros.backend import get_cuda_error
from cunls_ros.io.socket_buffer import get_socket_buffer_error
from cunls_ros.nodes.cdr import parse_imu
from cunls_ros.nodes.conversions import set_time

CONFIG = """
/**:
  ros__parameters:
    max_features: 20
    qos_overrides:
      /robot/odometry:
        publisher: {reliability: best_effort}
      /robot/matches.subscription.reliability: best_effort
"""


@pytest.mark.parametrize("frame", ["", "imu", "imu_", "camera_imu_optical_frame", "capteur_à_l'arrière"])
def test_parse_imu_matches_rclpy(frame):
    message = make_imu_message([1.0, -2.0, 3.0, 4.0, 5.0, -6.0], to_stamp_ns(1.25))
    message.header.frame_id = frame
    assert parse_imu(serialize_message(message)) == (to_stamp_ns(1.25), frame.encode(), (1, -2, 3, 4, 5, -6))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    (config := tmp_path_factory.mktemp("robot") / "config.yaml").write_text(CONFIG)
    test_node = RosTestNode("robot")
    with start_process(LAUNCH_SCRIPT, "vio.launch.py", "namespace:=robot", f"config:={config}") as test_node.launch:
        test_node.wait_until(
            lambda: all(map(test_node.node.count_subscribers, ("matches", "left/image"))), "nodes", STARTUP_TIMEOUT_S
        )
        yield test_node
    test_node.close()


@pytest.mark.skipif(bool(get_socket_buffer_error()), reason=str(get_socket_buffer_error()))
def test_nodes_lose_no_large_images_or_imu_samples_from_best_effort_driver(robot):
    simulator, imu = SensorSimulator(), robot.create_publisher(Imu, "imu", reliable=False)
    cameras = [robot.create_publisher(Image, f"{name}/image", reliable=False) for name in ("left", "right")]
    matches = robot.record(FeatureMatches, "matches")
    robot.wait_until(lambda: imu.get_subscription_count() == 2, "both nodes")
    robot.publish_calibration(simulator)
    image = Image(width=WIDTH, height=HEIGHT, step=3 * WIDTH, encoding="rgb8")
    image.data.frombytes(np.random.default_rng(0).bytes(3 * WIDTH * HEIGHT))
    data = bytearray(serialize_message(image))
    for seconds, event_type, sample in simulator.generate_events(0, 2):
        if event_type == "imu":
            imu.publish(make_imu_message(sample, to_stamp_ns(seconds)))
            continue
        struct.pack_into("<iI", data, 4, *divmod(to_stamp_ns(seconds), 10**9))
        for camera in cameras:
            camera.publish(bytes(data))
        robot.wait_until(lambda: len(matches) > round(10 * seconds), "the frame's matches")  # noqa: B023
    assert all(len(item.right_pixels) for item in matches)
    for name in "tracker_node", "odometry_node":
        counts = robot.get_counts(name)
        assert (counts["frames"], counts["IMU samples"], counts.get("dropped in transport")) == (21, 201, None)


def test_node_reports_messages_lost_in_transport(robot):
    (tracker,) = (item for item in psutil.Process(robot.launch.pid).children() if "tracker_node" in item.cmdline()[1])
    camera = robot.create_publisher(Image, "right/image", reliable=False)
    robot.spin_for(1)
    camera.publish(Image())
    robot.spin_for(0.2)
    large = serialize_message(Image(data=array("B", bytes(10**6))))
    tracker.suspend()
    for _ in range(60):
        camera.publish(large)
    tracker.resume()
    robot.spin_for(0.2)
    camera.publish(Image())
    robot.wait_for_diagnostic("tracker_node", "/robot/right/image lost messages")


def test_nodes_use_sensor_data_qos_unless_config_overrides_it(robot):
    def get_reliabilities(endpoints):
        return {item.qos_profile.reliability.name for item in endpoints if item.node_name != "test_node"}

    robot.create_publisher(Imu, "imu", reliable=True)
    robot.spin_for(1)
    for topic in "imu", "left/image", "matches":
        assert get_reliabilities(robot.node.get_subscriptions_info_by_topic(f"/robot/{topic}")) == {"BEST_EFFORT"}
    assert get_reliabilities(robot.node.get_publishers_info_by_topic("/robot/odometry")) == {"BEST_EFFORT"}
    assert get_reliabilities(robot.node.get_publishers_info_by_topic("/robot/pose")) == {"RELIABLE"}


def test_launch_ends_nodes_on_sigterm(robot):
    def get_running_nodes():
        return [item for item in nodes if item.is_running() and item.status() != psutil.STATUS_ZOMBIE]

    nodes = psutil.Process(robot.launch.pid).children()
    assert len(get_running_nodes()) == 2
    robot.launch.terminate()
    robot.wait_until(lambda: not get_running_nodes(), "the nodes to end")


def test_odometry_node_supports_remapping_sim_time_wheels_and_path_limit():
    test_node, simulator = RosTestNode("load"), SensorSimulator()
    remappings = [
        argument for item in ("imu:=raw/imu", "matches:=custom", "odometry:=vio") for argument in ("-r", item)
    ]
    values = "use_sim_time:=true", "wheel_odometry_topic:=wheels", "max_wait_ms:=300", "path_max_size:=5"
    parameters = [argument for item in values for argument in ("-p", item)]
    with start_process(*get_node_command("auto"), *remappings, *parameters) as process:
        matches, imu = test_node.create_publisher(FeatureMatches, "custom"), test_node.create_publisher(Imu, "raw/imu")
        wheels, clock = test_node.create_publisher(Odometry, "wheels"), test_node.create_publisher(Clock, "/clock")
        odometry, statuses = test_node.record(Odometry, "vio"), test_node.record(OdometryStatus, "status")
        paths = test_node.record(PathMessage, "path")
        test_node.publish_calibration(simulator)
        test_node.wait_for_diagnostic("odometry_node", "waiting for /load/wheels")

        def publish_clock(seconds):
            message = Clock()
            set_time(message.clock, to_stamp_ns(seconds))
            clock.publish(message)

        # In the last second there are no matches and no IMU samples.
        for seconds, event_type, data in simulator.generate_events(0, 2.5):
            if event_type == "imu":
                if seconds <= 1.5:
                    imu.publish(make_imu_message(data, to_stamp_ns(seconds)))
                continue
            publish_clock(seconds)
            twist = np.reshape(compute_twist(seconds), (2, 3)).tolist()
            linear, angular = (dict(zip("xyz", half, strict=True)) for half in twist)
            wheels.publish(
                build_message(
                    Odometry, {"twist": {"twist": {"linear": linear, "angular": angular}}}, to_stamp_ns(seconds)
                )
            )
            test_node.spin_for(0.02)
            matches.publish(build_message(FeatureMatches, data if seconds <= 1.5 else {}, to_stamp_ns(seconds)))
            test_node.wait_until(lambda: len(odometry) > round(10 * seconds), "a pose")  # noqa: B023
        assert np.linalg.norm(get_xyz(odometry[-1].twist.twist.linear) - compute_twist(2.5)[:3]) < 0.1

        test_node.spin_for(1)
        assert max(len(item.poses) for item in paths) == 5
        assert all(item.has_frame for item in statuses), "while the clock is stopped, no frame is missing"
        publish_clock(9)
        test_node.wait_until(lambda: statuses[-1].state == OdometryStatus.LOST, "the status LOST by simulated time")
        process.send_signal(signal.SIGINT)
        log = process.communicate(timeout=60)[0]
    test_node.close()
    assert process.returncode == 0
    assert f"for cpu ({get_cuda_error()})" in log if get_cuda_error() else "for cuda" in log
    assert log.index("preparing the kernels") < log.index("ready after") < log.index("waiting for")


@pytest.mark.parametrize("override", ["reliability:=sometimes", "depth:=deep"])
def test_node_reports_invalid_qos_override(override):
    status, log = run_process(*get_node_command("cpu"), "-p", f"qos_overrides./imu.subscription.{override}")
    assert (status, f"qos_overrides./imu.subscription.{override.partition(':')[0]} must be" in log) == (2, True), log


def test_node_reports_missing_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path))
    status, log = run_process(*get_node_command("cpu"))
    assert (status, "sudo apt install g++" in log, "Traceback" in log) == (1, True, False), log


@pytest.mark.parametrize("stage", ["numpy", "compiler"])
def test_node_exits_cleanly_on_ctrl_c_during_startup(tmp_path, monkeypatch, stage):
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path))
    with start_process(*get_node_command("cpu")) as process:
        maps, node = Path(f"/proc/{process.pid}/maps"), psutil.Process(process.pid)
        while process.poll() is None and not ("numpy" in maps.read_text() if stage == "numpy" else node.children()):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        log = process.communicate(timeout=STARTUP_TIMEOUT_S)[0]
    assert (process.returncode, "Traceback" in log, "FATAL" in log) == (0, False, False), log
