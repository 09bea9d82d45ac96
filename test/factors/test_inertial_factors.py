import numpy as np
import pytest
from simulated_sequence import BODY_T_LEFT, STEREO, make_pose

import cunls_ros as cr
from cunls_ros.factors.imu import BiasWalk, Imu, PreintegratedImu, preintegrate
from cunls_ros.factors.rig_projection import DepthProjection, MonoProjection, StereoProjection

NOISE = {"gyro_noise_density": 1e-3, "accel_noise_density": 2e-2}
BIAS = np.array([0.01, -0.02, 0.03, 0.1, -0.2, 0.05])
POSE, VELOCITY = make_pose((0.3, -0.5, 1.0), (1, 2, 3)), np.array([0.5, -1.0, 0.2])


def make_measurements(steps):
    """Half a second of gyro and accelerometer measurements."""
    t = (np.arange(steps)[:, None] + 0.5) / (2 * steps)
    return np.sin(t * (2, 3, 5) + (0, 1, 2)), np.cos(t * (4, 1, 3)) * 2 + (0, 0, 9.81)


def test_preintegration_matches_gtsam():
    gtsam = pytest.importorskip("gtsam")
    parameters = gtsam.PreintegrationParams.MakeSharedU(9.81)
    parameters.setGyroscopeCovariance(np.eye(3) * 1e-3**2)
    parameters.setAccelerometerCovariance(np.eye(3) * 2e-2**2)
    parameters.setIntegrationCovariance(np.zeros((3, 3)))
    reference = gtsam.PreintegratedImuMeasurements(parameters, gtsam.imuBias.ConstantBias(BIAS[3:], BIAS[:3]))
    # GTSAM's Euler steps must be much finer than midpoint steps.
    for gyro, accel in zip(*make_measurements(20_000), strict=True):
        reference.integrateMeasurement(accel, gyro, 0.5 / 20_000)
    row = preintegrate(0.005, *make_measurements(100), bias=BIAS, **NOISE)

    bias = BIAS + 0.003
    reference_bias = gtsam.imuBias.ConstantBias(bias[3:], bias[:3])
    end = reference.predict(gtsam.NavState(gtsam.Pose3(POSE), VELOCITY), reference_bias)
    pose, velocity = PreintegratedImu.from_row(row).predict(POSE, VELOCITY, bias)
    np.testing.assert_allclose(pose, end.pose().matrix(), atol=1e-4)
    np.testing.assert_allclose(velocity, end.velocity(), atol=2e-4)

    pose, velocity = pose @ make_pose((2e-3, -1e-3, 3e-3), (0.01, 0.02, -0.01)), velocity + np.array([0.03, 0.0, -0.05])
    values = gtsam.Values()
    for key, value in enumerate([gtsam.Pose3(POSE), VELOCITY, gtsam.Pose3(pose), velocity, reference_bias]):
        values.insert(key, value)
    residual = Imu.residual(POSE, VELOCITY, pose, velocity, bias, row)
    assert residual @ residual / 2 == pytest.approx(gtsam.ImuFactor(*range(5), reference).error(values), rel=0.03)


def test_preintegration_covariance_matches_monte_carlo():
    rng, (gyro, accel) = np.random.default_rng(0), make_measurements(50)
    end = PreintegratedImu.from_row(preintegrate(0.01, gyro, accel, **NOISE)).predict(POSE, VELOCITY, np.zeros(6))
    noisy = (preintegrate(0.01, rng.normal(gyro, 1e-2), rng.normal(accel, 0.2), **NOISE) for _ in range(600))
    residuals = np.array([Imu.residual(POSE, VELOCITY, *end, np.zeros(6), row) for row in noisy])
    np.testing.assert_allclose(np.cov(residuals.T), np.eye(9), atol=0.17)


def test_projections_match_gtsam():
    gtsam = pytest.importorskip("gtsam")
    point = (POSE @ BODY_T_LEFT @ (0.5, -0.3, 4, 1))[:3]
    left, right = (
        gtsam.PinholeCameraCal3_S2(gtsam.Pose3(POSE @ each), gtsam.Cal3_S2(1, 1, 0, 0, 0)).project(point)
        for each in (BODY_T_LEFT, STEREO.body_T_right)
    )
    assert MonoProjection.residual(POSE, point, 0, BODY_T_LEFT) == pytest.approx(left)
    assert DepthProjection.residual(POSE, point, 0, BODY_T_LEFT) == pytest.approx([*left, 0.25])
    assert StereoProjection.residual(POSE, point, 0, BODY_T_LEFT, STEREO.right_T_left) == pytest.approx([*left, *right])
    assert np.isnan(MonoProjection.residual(POSE, 2 * POSE[:3, 3] - point, 0, BODY_T_LEFT)).all()


def test_inertial_problem_covariance_matches_finite_differences(device):
    """Compares the solver's traced Jacobians of all inertial factors with finite differences of the functions."""
    row = preintegrate(0.005, *make_measurements(100), **NOISE)
    pose, velocity = PreintegratedImu.from_row(row).predict(POSE, VELOCITY, BIAS)
    points = (
        pose @ BODY_T_LEFT @ np.c_[np.random.default_rng(0).uniform((-1, -1, 2), (1, 1, 5), (4, 3)), np.ones(4)].T
    ).T[:, :3]
    manifolds, truth = [cr.SE3, cr.Vector(3), cr.Vector(6), cr.Vector(6)], [pose, velocity, BIAS, BIAS]
    views = {
        MonoProjection: [BODY_T_LEFT],
        DepthProjection: [BODY_T_LEFT],
        StereoProjection: [BODY_T_LEFT, STEREO.right_T_left],
    }
    observed = {each: np.array([each.residual(pose, point, 0, *views[each]) for point in points]) for each in views}

    def residuals(step):
        x = [
            m.retract(value, part) for m, value, part in zip(manifolds, truth, np.split(step, [6, 9, 15]), strict=True)
        ]
        inertial = Imu.residual(POSE, VELOCITY, *x[:3], row), BiasWalk.residual(*x[2:], 0.01)
        visual = [each.residual(x[0], point, 0, *views[each]) / 1e-3 for each in views for point in points]
        return np.concatenate([*inertial, *visual])

    J = np.column_stack([residuals(step) - residuals(-step) for step in np.eye(21) * 1e-6]) / 2e-6
    states = [
        cr.States(m, m.retract(value, np.full(m.dimension, 0.01))) for m, value in zip(manifolds, truth, strict=True)
    ]
    problem, start = cr.Problem(np.float64), (cr.States(cr.SE3, POSE, True), cr.States(cr.Vector(3), VELOCITY, True))
    problem.add(Imu(row), *start, *states[:3])
    problem.add(BiasWalk(np.full(6, 0.01)), *states[2:])
    for each in views:
        problem.add(each(points, observed[each], *views[each]), states[0], sigma=1e-3)
    summary = cr.GaussNewtonMinimizer(device=device, state_tolerance=1e-20).minimize(problem)
    for state, value in zip(states, truth, strict=True):
        np.testing.assert_allclose(state.values, value, atol=1e-7)
    np.testing.assert_allclose(summary.covariance @ J.T @ J, np.eye(21), atol=1e-3)


@pytest.mark.parametrize(
    ("seconds", "gyro"), [(0.0, np.zeros((2, 3))), (0.1, np.zeros((2, 2))), (0.1, np.full((2, 3), np.nan))]
)
def test_preintegrate_rejects_invalid_measurements(seconds, gyro):
    with pytest.raises(ValueError, match=r"positive|shape|finite"):
        preintegrate(seconds, gyro, np.zeros((2, 3)), **NOISE)
