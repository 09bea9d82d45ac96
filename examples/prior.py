"""Tracks a pose with 95% outliers. With an always-on prior, two matches are enough for a hypothesis."""

import numpy as np

import cunls_ros as cr

MATCH_SIGMA, PRIOR_SIGMA = 1e-3, 2e-3
rng = np.random.default_rng(0)


def simulate_matches(camera_T_world, count):
    rays = np.column_stack([rng.uniform(-0.6, 0.6, (count, 2)), np.ones(count)])
    points = (rays * rng.uniform(2, 10, (count, 1)) - camera_T_world[:3, 3]) @ camera_T_world[:3, :3]
    observations = rng.uniform(-0.6, 0.6, (count, 2))
    observations[::20] = rng.normal(rays[::20, :2], MATCH_SIGMA)
    return points, observations


pose, problem = cr.States(cr.SE3, np.eye(4)), cr.Problem()
matches = problem.add(cr.factors.PnP(np.zeros((0, 3)), np.zeros((0, 2))), pose, sigma=MATCH_SIGMA, role=cr.Sampled(5))
prior = problem.add(cr.factors.Prior(np.eye(4), np.eye(6) / PRIOR_SIGMA), pose, role=cr.AlwaysOn())
minimizer = cr.RansacGaussNewtonMinimizer(seed=1)

for count in (400, 700, 500):  # the problem is built once, and a new row count needs no compilation
    camera_T_world = cr.SE3.exp(rng.normal(0, 0.5, 6))
    prediction = cr.SE3.retract(camera_T_world, rng.normal(0, PRIOR_SIGMA, 6))
    matches.update(*simulate_matches(camera_T_world, count))
    prior.update(prediction)
    pose.values = prediction
    summary = minimizer.minimize(problem)

    error_deg = np.degrees(np.linalg.norm(cr.SE3.local(pose.values, camera_T_world)[:3]))
    print(
        f"{summary.num_inliers} inliers of {count}, {summary.num_hypotheses} hypotheses, error {error_deg:.3f} degrees"
    )
    assert summary.success and error_deg < 0.1
