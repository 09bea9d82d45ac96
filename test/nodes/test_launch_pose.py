"""The pose node over DDS, with 40% wrong correspondences."""

import unittest

import launch_testing
import numpy as np
from cunls_ros.msg import InlierMask
from geometry_msgs.msg import PoseWithCovarianceStamped
from launch import LaunchDescription
from launch_ros.actions import Node
from launch_testing.actions import ReadyToTest
from ros_test_node import RosTestNode, build_message, compute_pose_errors, get_stamp_ns
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, PointCloud2, PointField
from sensor_msgs_py.point_cloud2 import create_cloud
from sensor_simulator import FOCAL, HEIGHT, WIDTH, make_camera_info, make_pose, to_stamp_ns
from std_msgs.msg import Header

MAP_T_CAMERA = make_pose((20, -7, 1), (-90, 0, 40))


def generate_test_description():
    node = Node(package="cunls_ros", executable="pose_node", namespace="locate", parameters=[{"use_prior": True}])
    return LaunchDescription([node, ReadyToTest()])


def make_cloud(seconds, outlier_count):
    rng = np.random.default_rng(0)
    local = rng.uniform((-2, -2, 4), (2, 2, 8), (100, 3))
    pixels = FOCAL * local[:, :2] / local[:, 2:] + (WIDTH / 2, HEIGHT / 2) + rng.normal(0, 0.3, (100, 2))
    pixels[:outlier_count] = rng.uniform(0, HEIGHT, (outlier_count, 2))
    rows = np.c_[local @ MAP_T_CAMERA[:3, :3].T + MAP_T_CAMERA[:3, 3], pixels].astype(np.float32)
    fields = [
        PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32, count=1)
        for index, name in enumerate("xyzuv")
    ]
    message = create_cloud(Header(frame_id="camera"), fields, rows)
    message.header.stamp.sec = to_stamp_ns(seconds) // 10**9
    return message


class TestPose(unittest.TestCase):
    def test_pose_node_matches_ground_truth_and_survives_invalid_clouds(self):
        test_node = RosTestNode("locate")
        self.addCleanup(test_node.close)
        clouds = test_node.create_publisher(PointCloud2, "correspondences")
        priors = test_node.create_publisher(PoseWithCovarianceStamped, "prior")
        poses, masks = test_node.record(PoseWithCovarianceStamped, "pose"), test_node.record(InlierMask, "inliers")
        infos = test_node.create_publisher(CameraInfo, "camera_info")
        test_node.wait_for_diagnostic("pose_node", "waiting for /locate/correspondences")
        test_node.spin_for(1)  # discovery reaches the two ends at different times
        infos.publish(build_message(CameraInfo, make_camera_info("camera")))
        orientation = dict(zip("xyzw", Rotation.from_matrix(MAP_T_CAMERA[:3, :3]).as_quat().tolist(), strict=True))
        mean = {"position": {"x": 20.0, "y": -7.0, "z": 1.0}, "orientation": orientation}
        prior = {"header": {"frame_id": "map"}, "pose": {"pose": mean, "covariance": 1e-8 * np.eye(6).ravel()}}
        priors.publish(build_message(PoseWithCovarianceStamped, prior, to_stamp_ns(4)))
        test_node.spin_for(0.3)

        truncated = make_cloud(1, outlier_count=0)
        truncated.width += 1
        for message in (
            truncated,
            make_cloud(2, outlier_count=100),
            make_cloud(3, outlier_count=40),
            make_cloud(4, outlier_count=40),
        ):
            clouds.publish(message)
        test_node.wait_until(lambda: (len(masks), len(poses)) == (3, 2), "three masks and two poses")

        assert [(get_stamp_ns(item), item.header.frame_id) for item in poses] == [
            (to_stamp_ns(t), "map") for t in (3, 4)
        ]
        assert not any(masks[0].inliers)
        for result, mask in zip(poses, masks[1:], strict=True):
            distance_m, degrees = compute_pose_errors(result.pose.pose, MAP_T_CAMERA)
            assert distance_m < 0.02 and degrees < 0.2
            assert (list(mask.ids), list(mask.inliers)) == (list(range(100)), [0] * 40 + [1] * 60)
        assert poses[1].pose.covariance[0] < 0.1 * poses[0].pose.covariance[0]

        infos.publish(CameraInfo())  # uncalibrated, which matters only to pixels
        test_node.spin_for(0.3)
        rays = make_cloud(5, outlier_count=100)
        rays.fields[3].name, rays.fields[4].name = "xn", "yn"
        clouds.publish(rays)
        test_node.wait_until(lambda: len(masks) == 4, "a mask for rays")


@launch_testing.post_shutdown_test()
class TestExit(unittest.TestCase):
    def test_pose_node_exits_cleanly(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
