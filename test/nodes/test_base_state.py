"""ROS's conventions for the twist and the covariances, against finite differences and sampling."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from sensor_simulator import compute_twist, get_odom_T_base, make_pose

from cunls_ros.geometry.conversions import compute_quaternion, compute_yaw_alignment, convert_rows_to_poses
from cunls_ros.nodes.base_state import (
    compute_base_state,
    compute_body_velocity,
    convert_to_ros_covariance,
    convert_to_tangent_covariance,
)

BASE_T_IMU = make_pose((0.3, -0.2, 0.5), (170, 20, 80))
COVARIANCE = np.cov(np.random.default_rng(0).normal(0, 1e-3, (6, 8)))


def make_estimate(world_T_body, velocity=(0, 0, 0), angular_velocity=(0, 0, 0)):
    return SimpleNamespace(
        world_T_body=world_T_body,
        velocity=np.array(velocity, float),
        angular_velocity=np.array(angular_velocity, float),
        covariance=COVARIANCE,
        velocity_covariance=np.diag([1.0, 4.0, 9.0]),
        angular_velocity_variance=1e-4,
    )


def test_base_state_has_forward_velocity_in_base_frame():
    state = compute_base_state(make_estimate(make_pose(degrees=(0, 0, 90)), velocity=(0, 2, 0)), np.eye(4), np.eye(4))
    assert state.twist == pytest.approx([2, 0, 0, 0, 0, 0])
    assert state.twist_covariance == pytest.approx(np.diag([4, 1, 9, 1e-4, 1e-4, 1e-4]))


def test_quaternion_matches_scipy_at_any_angle():
    half_rotations = Rotation.from_rotvec(np.pi * np.r_[np.eye(3), [[0.6, 0, -0.8]]])
    for rotation in *Rotation.random(200, 0), *half_rotations, Rotation.identity():
        assert abs(compute_quaternion(rotation.as_matrix()) @ rotation.as_quat()) == pytest.approx(1, abs=1e-12)
        converted = convert_rows_to_poses([0, 0, 0, *1.01 * rotation.as_quat()])
        np.testing.assert_allclose(converted[:3, :3], rotation.as_matrix(), atol=1e-14)


def test_base_state_twist_is_independent_of_imu_pose():
    world_T_imu, imu_twist = get_odom_T_base(1.3) @ BASE_T_IMU, compute_twist(1.3, BASE_T_IMU)
    moving_estimate = make_estimate(world_T_imu, world_T_imu[:3, :3] @ imu_twist[:3], imu_twist[3:])
    state = compute_base_state(moving_estimate, make_pose((5, 1, 0), (0, 0, 30)), np.linalg.inv(BASE_T_IMU))
    assert state.twist == pytest.approx(compute_twist(1.3), abs=1e-6)


def test_body_velocity_converts_twist_of_other_frame():
    velocity, covariance = compute_body_velocity(
        np.linalg.inv(BASE_T_IMU), compute_twist(1.3), np.diag([1.0, 1, 1, 0, 0, 0])
    )
    assert velocity == pytest.approx(compute_twist(1.3, BASE_T_IMU)[:3], abs=1e-6)
    assert covariance == pytest.approx(np.eye(3))


def test_base_state_pose_covariance_matches_sampling():
    world_T_imu = make_pose((1, 2, 3), (10, 50, 120))
    odom_T_world = make_pose(degrees=(0, 0, 70))
    imu_T_base = BASE_T_IMU
    state = compute_base_state(make_estimate(world_T_imu), odom_T_world, imu_T_base)
    tangents = np.random.default_rng(1).multivariate_normal(np.zeros(6), COVARIANCE, 40_000)
    steps = np.tile(np.eye(4), (len(tangents), 1, 1))
    steps[:, :3, :3], steps[:, :3, 3] = Rotation.from_rotvec(tangents[:, :3]).as_matrix(), tangents[:, 3:]
    samples, mean = odom_T_world @ world_T_imu @ steps @ imu_T_base, state.odom_T_base
    rotations = Rotation.from_matrix(samples[:, :3, :3] @ mean[:3, :3].T).as_rotvec()
    sampled = np.cov(np.c_[samples[:, :3, 3] - mean[:3, 3], rotations].T)
    assert state.pose_covariance == pytest.approx(sampled, abs=0.02 * sampled.max())
    for covariance in state.pose_covariance, state.twist_covariance:
        assert (covariance == covariance.T).all()
        assert np.linalg.eigvalsh(covariance).min() > 0


def test_covariance_conversions_are_inverse():
    assert convert_to_tangent_covariance(
        BASE_T_IMU, convert_to_ros_covariance(BASE_T_IMU, COVARIANCE, np.zeros(3))
    ) == pytest.approx(COVARIANCE)


def test_alignment_sets_position_and_yaw_and_keeps_tilt():
    world_T_base = make_pose((4, 5, 6), (3, 0, -100))
    aligned = compute_yaw_alignment(make_pose((1, 2, 3), (0, 0, 45)), world_T_base) @ world_T_base
    assert aligned == pytest.approx(make_pose((1, 2, 3), (3, 0, 45)))
