"""Inertial RANSAC: tracks a stereo camera with an IMU through frames in which 80% of the matches are outliers.

The problem has the pose, velocity and IMU biases of the previous and the current frame: 30 unknowns. The IMU factor,
the bias random walk and the priors on the previous frame are always on. Only the stereo matches are sampled.
"""

import numpy as np

import cunls_ros as cr

IMU_PERIOD_S, IMU_SAMPLES_PER_FRAME = 0.005, 20
FRAME_PERIOD_S = IMU_PERIOD_S * IMU_SAMPLES_PER_FRAME
IMU_NOISE = {"gyro_noise_density": 2e-4, "accel_noise_density": 2e-3}
BIAS_RANDOM_WALK = np.repeat([2e-5, 3e-3], 3)  # gyro, then accelerometer
MATCH_SIGMA = 1e-3  # in normalized image coordinates
BODY_T_LEFT, RIGHT_T_LEFT = np.eye(4), cr.SE3.exp([0, 0, 0, -0.11, 0, 0])

# The simulation: a constant angular velocity in the body frame, and a constant acceleration in the world frame.
ANGULAR_VELOCITY, INITIAL_VELOCITY, ACCELERATION = np.array([[0.2, -0.3, 0.1], [1.0, 0.2, 0.0], [0.3, -0.5, 0.2]])
TRUE_BIAS = np.array([2e-3, -1e-3, 1e-3, 0.01, -0.01, 0.005])
rng = np.random.default_rng(0)


def get_true_pose(time_s):
    world_T_body = np.eye(4)
    world_T_body[:3, :3] = cr.SO3.exp(ANGULAR_VELOCITY * time_s)
    world_T_body[:3, 3] = INITIAL_VELOCITY * time_s + ACCELERATION * time_s**2 / 2
    return world_T_body


def simulate_imu(start_s):
    """Gyro and accelerometer measurements at the midpoints of one frame's IMU periods."""
    times_s = start_s + (np.arange(IMU_SAMPLES_PER_FRAME) + 0.5) * IMU_PERIOD_S
    specific_forces = [(ACCELERATION - (0, 0, -9.81)) @ get_true_pose(time_s)[:3, :3] for time_s in times_s]
    gyro_noise, accel_noise = (
        rng.normal(0, each / IMU_PERIOD_S**0.5, (len(times_s), 3)) for each in IMU_NOISE.values()
    )
    return ANGULAR_VELOCITY + TRUE_BIAS[:3] + gyro_noise, specific_forces + TRUE_BIAS[3:] + accel_noise


def simulate_matches(world_T_body, count):
    """World points, their observations (left x, left y, right x, right y), and the mask of the true matches."""
    left = np.column_stack([rng.uniform(-0.6, 0.6, (count, 2)), np.ones(count)]) * rng.uniform(2, 10, (count, 1))
    right, world_T_left = left @ RIGHT_T_LEFT[:3, :3].T + RIGHT_T_LEFT[:3, 3], world_T_body @ BODY_T_LEFT
    observations = rng.normal(np.hstack([left[:, :2] / left[:, 2:], right[:, :2] / right[:, 2:]]), MATCH_SIGMA)
    is_true = rng.random(count) < 0.2
    observations[~is_true] += np.tile(rng.uniform(-0.3, 0.3, (count, 2)), 2)[~is_true]
    return left @ world_T_left[:3, :3].T + world_T_left[:3, 3], observations, is_true


def create_states():
    """A frame's world_T_body, velocity in the world frame, and biases."""
    pose, velocity = cr.States(cr.SE3, get_true_pose(0.0)), cr.States(cr.Vector(3), INITIAL_VELOCITY)
    return pose, velocity, cr.States(cr.Vector(6), np.zeros(6))


# Build the problem once. Each frame replaces its data.
previous, current = create_states(), create_states()
(previous_pose, previous_velocity, previous_bias), (pose, velocity, bias) = previous, current
problem = cr.Problem()
stereo = cr.factors.StereoProjection(np.zeros((0, 3)), np.zeros((0, 4)), BODY_T_LEFT, RIGHT_T_LEFT)
matches = problem.add(stereo, pose, sigma=MATCH_SIGMA, role=cr.Sampled(quantile=0.999))
motion = cr.factors.preintegrate(IMU_PERIOD_S, *simulate_imu(0.0), **IMU_NOISE)
imu = problem.add(
    cr.factors.Imu(motion), previous_pose, previous_velocity, pose, velocity, previous_bias, role=cr.AlwaysOn()
)
problem.add(cr.factors.BiasWalk(BIAS_RANDOM_WALK * FRAME_PERIOD_S**0.5), previous_bias, bias, role=cr.AlwaysOn())
# These priors have fixed sigmas. A filter would derive `sqrt_information` from summary.covariance_of(state).
priors = [
    problem.add(cr.factors.Prior(state.values), state, sigma=sigma, role=cr.AlwaysOn())
    for state, sigma in zip(previous, (1e-3, 2e-2, 1e-2), strict=True)
]
minimizer = cr.RansacGaussNewtonMinimizer(seed=0)

for frame in range(1, 11):
    # The last estimate is the previous frame's value and prior mean, and the current frame's initial value.
    for previous_state, state, prior in zip(previous, current, priors, strict=True):
        previous_state.values = state.values
        prior.update(state.values)
    gyro, accel = simulate_imu((frame - 1) * FRAME_PERIOD_S)
    imu.update(cr.factors.preintegrate(IMU_PERIOD_S, gyro, accel, bias=bias.values, **IMU_NOISE))
    world_T_body = get_true_pose(frame * FRAME_PERIOD_S)
    points, observations, is_true = simulate_matches(world_T_body, count=rng.integers(250, 350))
    matches.update(points, observations)

    summary = minimizer.minimize(problem)

    error_m = np.linalg.norm(pose.values[:3, 3] - world_T_body[:3, 3])
    sigma_m = np.sqrt(np.trace(summary.covariance_of(pose)[3:, 3:]))
    print(
        f"frame {frame}: {summary.num_inliers} inliers of {len(points)}, {summary.num_hypotheses} hypotheses, "
        f"error {error_m * 1e3:.1f} mm, sigma {sigma_m * 1e3:.1f} mm"
    )
    assert summary.success and error_m < 0.01 and (summary.inlier_mask(matches) == is_true).mean() > 0.98
