"""Two odometry nodes in parallel, fed over DDS with matches of which 30% are wrong."""

import unittest
from dataclasses import fields

import launch_testing
import numpy as np
from cunls_ros.msg import FeatureMatches, InlierMask, OdometryStatus
from cunls_ros.srv import SetPose
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseStamped
from launch import LaunchDescription
from launch_testing.actions import ReadyToTest
from nav_msgs.msg import Odometry, Path
from rcl_interfaces.srv import DescribeParameters
from ros_test_node import (
    RosTestNode,
    build_message,
    compute_pose_errors,
    get_stamp_ns,
    get_xyz,
    include_launch_file,
    make_imu_message,
)
from sensor_msgs.msg import Imu, PointCloud2
from sensor_msgs_py.point_cloud2 import read_points
from sensor_simulator import SensorSimulator, compute_twist, get_odom_T_base, make_pose, to_stamp_ns
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from cunls_ros.settings import Settings

BASE_T_IMU = make_pose((-0.3, 0.1, 0.05), (90, 0, 30))


def generate_test_description():
    robots = [include_launch_file("vio.launch.py", tracker="false", namespace=name) for name in ("first", "second")]
    return LaunchDescription([*robots, ReadyToTest()])


class SimulatedRobot(RosTestNode):
    def __init__(self, namespace, reliable):
        super().__init__(namespace)
        self.simulator = SensorSimulator(BASE_T_IMU, outlier_fraction=0.3)
        self.matches, self.imu = (
            self.create_publisher(*item, reliable) for item in ((FeatureMatches, "matches"), (Imu, "imu"))
        )
        self.odometry, self.masks = self.record(Odometry, "odometry"), self.record(InlierMask, "inliers")
        self.status = self.record(OdometryStatus, "status")
        self.sent = {}

    def send_events(self, begin, end, wait_for_results=True, has_frames=True):
        for seconds, event_type, data in self.simulator.generate_events(begin, end):
            if event_type == "imu":
                self.imu.publish(make_imu_message(data, to_stamp_ns(seconds)))
            elif has_frames:
                self.sent[to_stamp_ns(seconds)] = message = build_message(FeatureMatches, data, to_stamp_ns(seconds))
                message.header.frame_id = "left"
                self.matches.publish(message)
                if wait_for_results:
                    self.wait_for_frame(to_stamp_ns(seconds))

    def wait_for_frame(self, stamp):
        streams = self.odometry, self.masks
        self.wait_until(lambda: all(item and get_stamp_ns(item[-1]) == stamp for item in streams), "a pose and a mask")

    def wait_for_diagnostic(self, text_fragment):
        return super().wait_for_diagnostic("odometry_node", text_fragment)


class TestOdometry(unittest.TestCase):
    def create_robot(self, namespace, reliable):
        robot = SimulatedRobot(namespace, reliable)
        self.addCleanup(robot.close)
        return robot

    def assert_on_path(self, odometry, seconds):
        assert get_stamp_ns(odometry) == to_stamp_ns(seconds)
        distance_m, angle_deg = compute_pose_errors(odometry.pose.pose, get_odom_T_base(seconds))
        assert distance_m < 0.05 and angle_deg < 1.5, (seconds, distance_m, angle_deg)

    def test_odometry_node_outputs_match_ground_truth_with_reliable_publishers(self):
        robot = self.create_robot("first", reliable=True)
        poses, clouds = robot.record(PoseStamped, "pose"), robot.record(PointCloud2, "landmarks")
        transforms, paths = robot.record(TFMessage, "/tf"), robot.record(Path, "path")
        robot.publish_calibration(robot.simulator)
        robot.send_events(0, 4)
        robot.wait_until(
            lambda: len(poses) == len(transforms) == 41 and get_stamp_ns(clouds[-1]) == to_stamp_ns(4),
            "the remaining outputs",
        )

        assert [get_stamp_ns(item) for item in robot.odometry] == list(robot.sent)
        for tenths, (odometry, stamped, tf) in enumerate(zip(robot.odometry, poses, transforms, strict=True)):
            self.assert_on_path(odometry, tenths / 10)
            (link,) = tf.transforms
            assert (link.header.frame_id, link.child_frame_id) == ("odom", "base_link")
            assert (link.header, link.child_frame_id) == (odometry.header, odometry.child_frame_id)
            assert get_xyz(link.transform.translation) == get_xyz(odometry.pose.pose.position)
            assert stamped.pose == odometry.pose.pose
            for covariance in odometry.pose.covariance, odometry.twist.covariance:
                assert np.linalg.eigvalsh(covariance.reshape(6, 6)).min() > 0
        twist = robot.odometry[-1].twist.twist
        assert np.allclose([*get_xyz(twist.linear), *get_xyz(twist.angular)], compute_twist(4), atol=0.05)

        for mask in robot.masks:
            assert (mask.header, mask.ids) == (
                robot.sent[get_stamp_ns(mask)].header,
                robot.sent[get_stamp_ns(mask)].ids,
            )
        is_inlier = np.concatenate([mask.inliers for mask in robot.masks[5:]])
        is_outlier = np.concatenate([robot.simulator.outlier_masks[get_stamp_ns(mask)] for mask in robot.masks[5:]])
        assert is_inlier[is_outlier].mean() < 0.01 and is_inlier[~is_outlier].mean() > 0.85, (
            is_inlier[is_outlier].mean(),
            is_inlier[~is_outlier].mean(),
        )

        cloud = read_points(clouds[-1])
        cloud = cloud[cloud["inlier"] == 1]
        errors = np.c_[cloud["x"], cloud["y"], cloud["z"]] - robot.simulator.landmarks[cloud["id"]]
        assert len(cloud) == sum(robot.masks[-1].inliers) and np.median(np.linalg.norm(errors, axis=1)) < 0.2
        assert paths[-1].poses == poses[: len(paths[-1].poses)]
        assert [item.state for item in robot.status if item.has_frame][-1] == OdometryStatus.TRACKING

        # The frames stop: the IMU propagates the pose for controllers, until the status is LOST.
        imu_rate_odometry = robot.record(Odometry, "odometry_imu_rate")
        robot.spin_for(0.2)
        robot.send_events(4.01, 4.2, has_frames=False)
        robot.wait_until(
            lambda: imu_rate_odometry and get_stamp_ns(imu_rate_odometry[-1]) == to_stamp_ns(4.2),
            "odometry at the IMU's rate",
        )
        self.assert_on_path(imu_rate_odometry[-1], 4.2)
        robot.send_events(4.21, 7, has_frames=False)
        assert robot.wait_for_diagnostic("lost").level == DiagnosticStatus.ERROR
        robot.wait_until(lambda: robot.status[-1].state == OdometryStatus.LOST, "the status LOST")
        assert not robot.status[-1].has_frame
        robot.wait_until(lambda: get_stamp_ns(imu_rate_odometry[-1]) == to_stamp_ns(7), "the last prediction")
        assert imu_rate_odometry[-1].pose.covariance[0] > 10 * robot.odometry[-1].pose.covariance[0]
        assert len(robot.odometry) == 41

    def test_odometry_node_reports_faults_and_serves_requests_with_best_effort_publishers(self):
        robot = self.create_robot("second", reliable=False)
        robot.wait_for_diagnostic("waiting for /second/matches")
        robot.wait_for_diagnostic("waiting for CameraInfo")
        robot.send_events(0, 0.5, wait_for_results=False)
        robot.publish_calibration(robot.simulator)
        robot.send_events(0.51, 1)
        assert len(robot.odometry) == 11  # the frames from before the calibration were queued

        robot.matches.publish(build_message(FeatureMatches, {"ids": [1, 2], "pixels": [1.0]}, to_stamp_ns(1.001)))
        robot.send_events(1.01, 1.5)
        self.assert_on_path(robot.odometry[-1], 1.5)
        values = {item.key: item.value for item in robot.wait_for_diagnostic("2 ids").values}
        assert values["dropped frames"] == "1"
        assert {"frames per second", "IMU samples per second", "worst latency (ms)"} < values.keys()

        assert robot.call(Trigger, "odometry_node/pause").success
        robot.send_events(1.51, 1.9, wait_for_results=False)
        robot.wait_for_diagnostic("paused")
        assert robot.call(Trigger, "odometry_node/resume").success
        robot.send_events(1.91, 2)
        assert get_stamp_ns(robot.odometry[-2]) == to_stamp_ns(1.5)
        assert np.allclose(*(get_xyz(item.pose.pose.position) for item in robot.odometry[-2:]))

        assert not robot.call(SetPose, "odometry_node/set_pose", pose={"orientation": {"w": 0.0}}).success
        assert robot.call(SetPose, "odometry_node/set_pose", pose={"position": {"x": 10.0, "y": -5.0}}).success
        robot.send_events(2.01, 2.1)
        assert np.allclose(get_xyz(robot.odometry[-1].pose.pose.position), (10, -5, 0))
        assert robot.call(Trigger, "odometry_node/reset").success
        robot.send_events(2.11, 2.2)
        assert np.allclose(get_xyz(robot.odometry[-1].pose.pose.position), 0)
        assert not any(robot.masks[-1].inliers)
        robot.wait_until(lambda: robot.status[-1].restarts == 3, "the count of restarts")

        names = [item.name for item in fields(Settings)]
        descriptors = robot.call(DescribeParameters, "odometry_node/describe_parameters", names=names).descriptors
        for field, descriptor in zip(fields(Settings), descriptors, strict=True):
            assert descriptor.description
            assert bool(descriptor.integer_range or descriptor.floating_point_range) == (
                type(field.default) in (int, float)
            )


@launch_testing.post_shutdown_test()
class TestExit(unittest.TestCase):
    def test_nodes_exit_cleanly(self, proc_info):
        launch_testing.asserts.assertExitCodes(proc_info)
