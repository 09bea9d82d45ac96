"""The odometry node with a driver that has separate gyro and accelerometer topics, and its links on /tf."""

import numpy as np
from cunls_ros.msg import FeatureMatches
from nav_msgs.msg import Odometry
from ros_load import get_node_command
from ros_test_node import RosTestNode, build_message, compute_pose_errors, make_imu_message, start_process
from sensor_msgs.msg import CameraInfo, Imu
from sensor_simulator import (
    BASE_T_LEFT,
    BASELINE,
    SensorSimulator,
    get_odom_T_base,
    make_camera_info,
    make_pose,
    make_transform,
    to_stamp_ns,
)
from tf2_msgs.msg import TFMessage

LINKS = ("base_link", "imu", make_pose()), ("base_link", "mount", BASE_T_LEFT), ("mount", "left", make_pose())


def test_node_merges_imu_topics_and_reads_nested_links_from_tf():
    test_node, simulator = RosTestNode("load"), SensorSimulator()
    parameters = "-p", "gyro_topic:=gyro", "-p", "accel_topic:=accel", "-p", "max_wait_ms:=20000.0"
    with start_process(*get_node_command("cpu"), *parameters, "-p", "imu_qos:=DEFAULT"):
        gyro, accel = (test_node.create_publisher(Imu, topic) for topic in ("gyro", "accel"))
        matches = test_node.create_publisher(FeatureMatches, "matches")
        odometry = test_node.record(Odometry, "odometry")
        cameras = {name: test_node.create_publisher(CameraInfo, f"{name}/camera_info") for name in ("left", "right")}
        test_node.spin_for(1)
        for name, baseline in ("left", 0.0), ("right", BASELINE):
            cameras[name].publish(build_message(CameraInfo, make_camera_info(name, baseline)))
        gyro.publish(make_imu_message([0.0] * 6, to_stamp_ns(-0.01)))
        tf = test_node.create_publisher(TFMessage, "/tf")
        for _ in range(5):
            tf.publish(build_message(TFMessage, {"transforms": [make_transform(*link) for link in LINKS]}))
            test_node.spin_for(0.1)
        for seconds, event_type, data in simulator.generate_events(0, 2):
            if event_type == "frame":
                matches.publish(build_message(FeatureMatches, data, to_stamp_ns(seconds)))
                continue
            gyro.publish(make_imu_message([*data[:3], 0.0, 0.0, 0.0], to_stamp_ns(seconds)))
            if round(seconds * 100) % 2 == 0:
                accel.publish(make_imu_message([0.0, 0.0, 0.0, *data[3:]], to_stamp_ns(seconds)))
        test_node.wait_until(lambda: len(odometry) == 21, "a pose for each frame")
    test_node.close()
    assert {message.child_frame_id for message in odometry} == {"base_link"}
    assert np.less(compute_pose_errors(odometry[-1].pose.pose, get_odom_T_base(2)), (0.03, 1.0)).all()
