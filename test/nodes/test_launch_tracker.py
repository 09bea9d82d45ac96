"""Compressed images from a driver with its own topic names, through both nodes, without lock-step."""

import tempfile
import unittest
from pathlib import Path

import cv2
import launch_testing
import numpy as np
from launch import LaunchDescription
from launch_testing.actions import ReadyToTest
from nav_msgs.msg import Odometry
from ros_test_node import RosTestNode, get_stamp_ns, get_xyz, include_launch_file
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CompressedImage, Image
from tf2_msgs.msg import TFMessage

from cunls_ros.datasets import open_sequence
from cunls_ros.io.messages import generate_messages, get_topic_types, serialize_message
from cunls_ros.simulation.simulator import simulate_sequence

CONFIG = """
image_transport: compressed
right_image_topic: right/image/compressed
imu_topic: driver/imu
max_wait_ms: 5000
publish_odom_to_base_tf: false
"""


def generate_test_description():
    directory = tempfile.TemporaryDirectory()
    config = Path(directory.name, "rig.yaml")
    config.write_text(CONFIG, "utf-8-sig", newline="\r\n")  # as Notepad saves it
    nodes = include_launch_file("vio.launch.py", config=str(config), namespace="camera")
    return LaunchDescription([nodes, ReadyToTest()]), {"directory": directory}


class TestTracker(unittest.TestCase):
    def test_nodes_publish_poses_and_debug_image_from_compressed_images(self, directory):
        self.addCleanup(directory.cleanup)
        sequence = open_sequence(simulate_sequence(Path(directory.name, "sequence"), seconds=2, width=320, height=240))
        test_node = RosTestNode("camera")
        self.addCleanup(test_node.close)
        odometry, debug_images = test_node.record(Odometry, "odometry"), test_node.record(Image, "debug_image")
        test_node.wait_until(lambda: test_node.node.count_subscribers("/camera/matches"), "the odometry node")
        publishers = {}
        for topic, message_type in get_topic_types(sequence).items():
            if topic.endswith("/image"):
                publishers[topic] = test_node.create_publisher(CompressedImage, f"{topic[1:]}/compressed")
            elif topic.endswith(("camera_info", "imu")):
                publishers[topic] = test_node.create_publisher(
                    get_message(message_type), topic[1:].replace("imu", "driver/imu")
                )
        tf_publisher = test_node.node.create_publisher(TFMessage, "/tf", 10)
        test_node.spin_for(1)

        for topic, stamp, message in generate_messages(sequence):
            if topic == "/tf_static":
                extrinsics = serialize_message(message)
            elif topic.endswith("/image"):
                png = cv2.imencode(".png", message.data.reshape(message.height, message.width))[1]
                image = CompressedImage(format="mono8; png compressed", data=png.tobytes())
                image.header.stamp.sec, image.header.stamp.nanosec = divmod(stamp, 10**9)
                publishers[topic].publish(image)
                test_node.spin_for(0.01)
            elif topic in publishers:
                publishers[topic].publish(serialize_message(message))
        # This driver gives its extrinsics on /tf, and late.
        test_node.wait_until(lambda: tf_publisher.publish(extrinsics) or len(odometry) == 20, "a pose for every frame")

        truth = sequence.ground_truth
        assert [get_stamp_ns(item) for item in odometry] == truth.stamps_ns.tolist()
        distances = np.linalg.norm([get_xyz(item.pose.pose.position) for item in odometry], axis=1)
        expected = np.linalg.norm(truth.world_T_body[:, :3, 3] - truth.world_T_body[0, :3, 3], axis=1)
        assert expected.max() > 0.3 and np.abs(distances - expected).max() < 0.05
        test_node.wait_until(
            lambda: debug_images and get_stamp_ns(debug_images[-1]) == get_stamp_ns(odometry[-1]),
            "the last debug image",
        )
        blue, green, red = np.array(debug_images[-1].data, int).reshape(240, 320, 3).T
        assert ((green > red + 100) & (green > blue + 100)).sum() > 500

        def get_reliabilities(topic):
            subscribers = test_node.node.get_subscriptions_info_by_topic(topic)
            return {item.qos_profile.reliability.name for item in subscribers}

        assert get_reliabilities("/camera/left/image/compressed") == {"RELIABLE"}
        assert [info.node_name for info in test_node.node.get_publishers_info_by_topic("/tf")] == ["test_node"]


@launch_testing.post_shutdown_test()
class TestExit(unittest.TestCase):
    def test_nodes_exit_cleanly(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
