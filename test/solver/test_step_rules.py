"""The rules that the kernels and the sparse solver share."""

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.solver.gnc import GNC_LOSSES, GncProgress, advance_schedule
from cunls_ros.solver.step_control import compute_gain_ratio, compute_next_damping


@pytest.mark.parametrize(
    ("decrease", "predicted", "lost_row_count", "expected"),
    [(1.0, 4.0, 0, 0.25), (-1.0, 4.0, 0, -0.25), (4.0, 4.0, 1, -1), (-1e-13, 1e-13, 0, 1), (0.0, 0.0, 0, 1)],
)
def test_gain_ratio_handles_rounding_noise_and_lost_rows(decrease, predicted, lost_row_count, expected):
    assert compute_gain_ratio(decrease, predicted, 1.0, lost_row_count) == expected


@pytest.mark.parametrize(
    ("damping", "gain_ratio", "expected"),
    [(1, 0.9, 1 / 8), (1, 0.2, 1), (1, -1, 8), (1, np.nan, 8), (5e7, -1, 1e8), (2e-12, 1, 1e-12)],
)
def test_damping_follows_gain_ratio_within_bounds(damping, gain_ratio, expected):
    assert compute_next_damping(cr.LevenbergMarquardtMinimizer(), damping, gain_ratio) == expected


@pytest.mark.parametrize(
    ("loss", "step", "mu", "expected"),
    [
        ("tls", 0, 0.0, (1 / 5, False, False)),
        ("tls", 1, 0.25, (0.5, False, False)),
        ("tls", 1, 1.0, (2, True, True)),
        ("tls", 9, 0.25, (0.5, False, True)),
        ("gm", 0, 0.0, (6, False, False)),
        ("gm", 1, 1.5, (1, False, False)),
        ("gm", 2, 1.0, (1, True, True)),
    ],
)
def test_gnc_schedule_stops_at_convergence_or_max_steps(loss, step, mu, expected):
    progress = GncProgress(step, mu, cost=7.0, previous_cost=7.0, max_error=3.0, mu_step=2.0, max_steps=9)
    assert advance_schedule(GNC_LOSSES[loss], progress) == expected
