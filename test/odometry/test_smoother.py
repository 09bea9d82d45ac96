"""The fixed-lag smoother, without RANSAC and track selection."""

import numpy as np
import pytest
from simulated_sequence import (
    BODY_T_LEFT,
    STEREO,
    SimulatedSequence,
)

import cunls_ros as cr
from cunls_ros.backend import build_cubin, get_nvrtc_error, get_target
from cunls_ros.factors.imu import preintegrate
from cunls_ros.odometry import smoother_kernel
from cunls_ros.odometry.motion import MotionSegment
from cunls_ros.odometry.observations import ObservationBuilder
from cunls_ros.odometry.smoother import FixedLagSmoother
from cunls_ros.odometry.state import NavState, Prediction
from cunls_ros.odometry.track_manager import TrackManager
from cunls_ros.odometry.track_state import TrackState
from cunls_ros.odometry.track_updates import ObjectPresence

CAMERA = cr.Camera(400, 400, 0, 0, 640, 480)
RIG = cr.Rig(CAMERA, BODY_T_LEFT, CAMERA, STEREO.body_T_right)
FIXED_CALIBRATION = {"extrinsic_sigma_rad": 0, "extrinsic_sigma_m": 0, "time_offset_sigma_s": 0}
PRIOR_SIGMAS, BIAS_WALK_SIGMAS = np.repeat([1e-3, 0.1, 0.05, 0.01, 0.05], 3), np.repeat([1e-4, 2e-3], 3)
SAMPLE_COUNT, TRACK_LENGTH = 800, 3  # IMU samples per keyframe, and keyframes per track


class Scene:
    """Ten keyframes at 5 Hz. Each starts 20 tracks."""

    def __init__(self):
        self.sequence = SimulatedSequence(2, frame_hz=5, imu_hz=5 * SAMPLE_COUNT, bias=(0.002,) * 6)
        rng = np.random.default_rng(0)
        local = np.concatenate([rng.uniform((-1, -1, 2), (1, 1, 5), (10, 20, 3)), np.ones((10, 20, 1))], axis=2)
        self.points = np.einsum("kij,knj->kni", self.sequence.true_poses @ BODY_T_LEFT, local).reshape(-1, 4)
        self.velocity = (self.sequence.path(np.array([1e-4])) - self.sequence.path(np.zeros(1)))[0, 3:] / 1e-4
        self.frames = []
        for k, pose in enumerate(self.sequence.true_poses):
            ids = np.arange(20 * max(k - TRACK_LENGTH + 1, 0), 20 * k + 20)
            views = (
                self.points[ids] @ np.linalg.inv(pose @ extrinsic).T for extrinsic in (BODY_T_LEFT, RIG.body_T_right)
            )
            self.frames.append(cr.Matches(k, ids, *(rng.normal(CAMERA.project(view[:, :3]), 0.3) for view in views)))

    def get_readings(self, k):
        """The gyro and accelerometer samples between keyframes k - 1 and k."""
        return (
            samples[10 + SAMPLE_COUNT * (k - 1) :][:SAMPLE_COUNT]
            for samples in (self.sequence.gyro, self.sequence.accel)
        )

    def create_segment(self, k, bias):
        noise = {"gyro_noise_density": 1e-3, "accel_noise_density": 1e-2}
        start_rate, end_rate = self.sequence.gyro[10 + SAMPLE_COUNT * np.array([k - 1, k])]
        return MotionSegment(
            motion=preintegrate(0.2 / SAMPLE_COUNT, *self.get_readings(k), bias=bias, **noise),
            bias_sigmas=BIAS_WALK_SIGMAS,
            is_inertial=True,
            angular_velocity=end_rate,
            start_gyro_integral=(1, *start_rate),
        )

    def run_smoother(self, device, sigmas=PRIOR_SIGMAS, **options):
        """Yields the newest state after each keyframe."""
        config = cr.Config(keyframes=4, huber_sigmas=1e6, reject_outliers=False, pixel_sigma=0.3, **options)
        smoother = FixedLagSmoother(RIG, config, get_target(device), np.ones(7))
        observations = ObservationBuilder(RIG, config)
        table = observations.table
        tracks = TrackManager(table, smoother.calibration, ObjectPresence(), config)
        state = NavState(pose=self.sequence.true_poses[0], velocity=self.velocity, covariance=np.diag(sigmas**2))
        smoother.start_window(state)
        for k, matches in enumerate(self.frames):
            observations.add_frame(matches, k)
            tracks.update_membership(observations.release_time_s)
            if k:
                segment = self.create_segment(k, state.bias)
                state = Prediction(state, segment).end
                smoother.add_keyframe(state, segment, MotionSegment())
            table.is_inlier = table.in_window * (table.dimension > 0)
            table.state = np.where(table.is_inlier, TrackState.CONFIRMED, TrackState.TENTATIVE)
            tracks.initialize_landmarks(state)
            table.is_selected = table.is_static = True
            smoother.launch_update(table)
            result = smoother.collect_result(state)
            tracks.apply_smoother_result(result)
            state = result.state
            yield state


@pytest.fixture(scope="module")
def scene():
    return Scene()


def test_smoother_matches_gtsam_batch_solution(scene, device):
    gtsam = pytest.importorskip("gtsam")
    X, V, B, L = (getattr(gtsam.symbol_shorthand, name) for name in "XVBL")
    noise, zero = gtsam.noiseModel.Diagonal.Sigmas, gtsam.imuBias.ConstantBias()
    parameters = gtsam.PreintegrationParams.MakeSharedU(9.81)
    parameters.setGyroscopeCovariance(np.eye(3) * 1e-3**2)
    parameters.setAccelerometerCovariance(np.eye(3) * 1e-2**2)
    parameters.setIntegrationCovariance(np.zeros((3, 3)))
    graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    graph.addPriorPose3(X(0), gtsam.Pose3(scene.sequence.true_poses[0]), noise(PRIOR_SIGMAS[:6]))
    graph.addPriorVector(V(0), scene.velocity, noise(PRIOR_SIGMAS[6:9]))
    graph.addPriorConstantBias(B(0), zero, noise(np.roll(PRIOR_SIGMAS[9:], 3)))
    for index, point in enumerate(scene.points):
        values.insert(L(index), point[:3])
    for k, matches in enumerate(scene.frames):
        for key, value in (X(k), gtsam.Pose3(scene.sequence.true_poses[k])), (V(k), scene.velocity), (B(k), zero):
            values.insert(key, value)
        if k:
            motion = gtsam.PreintegratedImuMeasurements(parameters, zero)
            for gyro, accel in zip(*scene.get_readings(k), strict=True):
                motion.integrateMeasurement(accel, gyro, 0.2 / SAMPLE_COUNT)
            graph.add(gtsam.ImuFactor(X(k - 1), V(k - 1), X(k), V(k), B(k - 1), motion))
            graph.add(gtsam.BetweenFactorConstantBias(B(k - 1), B(k), zero, noise(np.roll(BIAS_WALK_SIGMAS, 3))))
        for pixels, body_T_camera in (matches.pixels, BODY_T_LEFT), (matches.right_pixels, RIG.body_T_right):
            camera = gtsam.Cal3_S2(400, 400, 0, 0, 0), gtsam.Pose3(body_T_camera)
            for index, pixel in zip(matches.ids, pixels, strict=True):
                graph.add(gtsam.GenericProjectionFactorCal3_S2(pixel, noise([0.3, 0.3]), X(k), L(index), *camera))
    values = gtsam.GaussNewtonOptimizer(graph, values).optimize()
    marginals = gtsam.Marginals(graph, values)

    *_, state = scene.run_smoother(device, **FIXED_CALIBRATION)
    np.testing.assert_allclose(state.pose, values.atPose3(X(9)).matrix(), atol=5e-4)
    difference = state.velocity - values.atVector(V(9))  # caused by the fixed linearization points
    assert difference @ np.linalg.solve(state.compute_velocity_covariance(), difference) < 0.3**2
    blocks = {X(9): np.arange(6), V(9): np.arange(6, 9), B(9): np.roll(np.arange(9, 15), 3)}
    for key, rows in blocks.items():
        ratios = np.linalg.eigvals(
            np.linalg.solve(marginals.marginalCovariance(key), state.covariance[np.ix_(rows, rows)])
        )
        np.testing.assert_allclose(ratios.real, 1, atol=0.03)


def test_smoother_gains_no_information_on_yaw_and_position(scene, device):
    sigmas = np.repeat([0.3, 10.0, 100.0, 0.01, 0.05], 3)  # a tight velocity prior would constrain yaw
    for state in scene.run_smoother(device, sigmas):
        up = state.pose[2, :3]
        assert up @ state.covariance[:3, :3] @ up > 0.3**2 * 0.99
        assert np.linalg.eigvalsh(state.covariance[3:6, 3:6]).min() > 10.0**2 * 0.99


def test_smoother_repeats_exactly(scene, device):
    first, second = ([state.pose for state in scene.run_smoother(device)] for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_smoother_on_cuda_agrees_with_cpu(scene, device):
    cuda, cpu = ([state.pose for state in scene.run_smoother(name)] for name in (device, "cpu"))
    np.testing.assert_allclose(cuda, cpu, atol=1e-7)


def test_smoother_kernel_compiles_for_cuda():
    if error := get_nvrtc_error():
        pytest.skip(error)
    assert build_cubin(smoother_kernel.generate_source(), "87").stat().st_size
