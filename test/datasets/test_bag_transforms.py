"""Extrinsics from /tf, and the frame of the ground truth."""

import numpy as np
import pytest
from bag_builder import make_pose, make_tf_message, make_transform
from numpy.testing import assert_allclose

from cunls_ros.datasets import open_sequence
from cunls_ros.io.messages.stream import make_message

BASE_T_IMU = make_pose((0.35, 0.05, 0.4), (0.2, -0.5, 1.0))


def publish_links_on_tf(bag, get_links, repeat_count=1):
    """Replaces /tf_static by `get_links(seconds, world_T_imu)` at each frame, one link to a message."""
    bag.pop_topic("/tf_static")
    truth = bag.sequence.ground_truth
    for stamp_ns, world_T_imu in zip(truth.stamps_ns.tolist(), truth.world_T_body, strict=True):
        messages = [make_tf_message(stamp_ns, link) for link in get_links(stamp_ns * 1e-9, world_T_imu)]
        bag.add_topic("/tf", enumerate(messages * repeat_count, stamp_ns))
    return bag.write()


@pytest.mark.parametrize("layout", ["nested", "moving parent"])
def test_constant_extrinsic_is_read_from_dynamic_tf(stereo_bag, layout):
    imu_T_left = stereo_bag.sequence.rig.body_T_left

    def get_links(_, world_T_imu):
        if layout == "moving parent":
            return ("world", "imu", world_T_imu), ("world", "left_optical", world_T_imu @ imu_T_left)
        sensor_links = ("base", "imu", BASE_T_IMU), ("base", "mount", BASE_T_IMU), ("mount", "left_optical", imu_T_left)
        return ("odom", "base", world_T_imu), *sensor_links

    assert_allclose(open_sequence(publish_links_on_tf(stereo_bag, get_links)).rig.body_T_left, imu_T_left, atol=1e-9)


@pytest.mark.parametrize("layout", ["joint", "joint under moving parent"])
def test_link_that_moves_late_and_returns_is_rejected(stereo_bag, layout):
    def get_links(seconds, world_T_imu):
        joint = make_pose(rotation_vector=(0, 0, 0.1 * (2.5 < seconds < 2.75))) @ stereo_bag.sequence.rig.body_T_left
        if layout == "joint":
            return ("imu", "pan", np.eye(4)), ("pan", "left_optical", joint)
        return ("world", "imu", world_T_imu), ("world", "left_optical", world_T_imu @ joint)

    path = publish_links_on_tf(stereo_bag, get_links, repeat_count=25)
    with pytest.raises(ValueError, match=r"moving links between them: .*(pan|world) -> left_optical"):
        open_sequence(path)
    assert_allclose(open_sequence(path, use_imu=False).rig.body_T_left, np.eye(4))


def make_odometry(transform):
    translation = transform.transform.translation
    position = make_message("geometry_msgs/Point", translation.x, translation.y, translation.z)
    pose = make_message("geometry_msgs/Pose", position, transform.transform.rotation)
    twist = make_message("geometry_msgs/Twist", translation, translation)
    return make_message(
        "nav_msgs/Odometry",
        transform.header,
        transform.child_frame_id,
        make_message("geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
        make_message("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
    )


def publish_base_ground_truth(bag, convert):
    truth = bag.sequence.ground_truth
    bag.pop_topic("/ground_truth")
    for stamp_ns, pose in zip(truth.stamps_ns.tolist(), truth.world_T_body @ np.linalg.inv(BASE_T_IMU), strict=True):
        bag.add_topic("/ground_truth", [(stamp_ns, convert(make_transform(stamp_ns, "world", "base", pose)))])


@pytest.mark.parametrize("tf_topic", ["/tf_static", "/tf"])
@pytest.mark.parametrize("convert", [make_odometry, lambda transform: transform], ids=["Odometry", "TransformStamped"])
def test_ground_truth_is_moved_from_child_frame_to_body(stereo_bag, euroc, convert, tf_topic):
    publish_base_ground_truth(stereo_bag, convert)
    stereo_bag.add_topic(tf_topic, [(2, make_tf_message(2, ("base", "imu", BASE_T_IMU)))])
    path, expected = stereo_bag.write(), stereo_bag.sequence.ground_truth.world_T_body
    for calibration in None, euroc:
        assert_allclose(open_sequence(path, calibration=calibration).ground_truth.world_T_body, expected, atol=1e-9)


def test_ground_truth_is_moved_to_camera_in_bag_without_imu(stereo_bag, euroc):
    publish_base_ground_truth(stereo_bag, make_odometry)
    stereo_bag.add_topic("/tf_static", [(2, make_tf_message(2, ("base", "imu", BASE_T_IMU)))])
    stereo_bag.pop_topic("/imu")
    path, original = stereo_bag.write(), stereo_bag.sequence
    for calibration in None, euroc:
        sequence = open_sequence(path, calibration=calibration)
        expected = original.ground_truth.world_T_body @ original.rig.body_T_left
        assert_allclose(sequence.ground_truth.world_T_body @ sequence.rig.body_T_left, expected, atol=1e-9)


def test_ground_truth_of_unlinked_frame_is_not_scored(stereo_bag):
    publish_base_ground_truth(stereo_bag, make_odometry)
    sequence = open_sequence(stereo_bag.write())
    assert sequence.ground_truth is None
    assert "child_frame_id is 'base', and TF has no transform between 'base' and 'imu'" in sequence.notes[-1]
