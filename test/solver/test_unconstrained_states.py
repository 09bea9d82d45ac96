"""`Summary.unconstrained_states` for problems that are solved in one kernel."""

import numpy as np

import cunls_ros as cr


@cr.factor(cr.Vector(2), shapes=((2,), ()))
def measure_component(point, direction, value):
    return [cr.math.dot(point, direction) - value]


def test_summary_reports_state_with_null_direction(device):
    points, problem = cr.States(cr.Vector(2), np.zeros((6, 2)), constant=[0]), cr.Problem()
    indices, directions = np.repeat([1, 2, 3, 4], 2), np.tile(np.eye(2), (4, 1))  # no factor refers to point 5
    term = problem.add(measure_component(directions, np.ones(8)), points[indices])
    summary = cr.GaussNewtonMinimizer(device=device).minimize(problem)
    assert summary.success and summary.unconstrained_states == [] and "unconstrained" not in repr(summary)
    directions[5] = directions[4]
    term.update(directions, np.ones(8))
    summary = cr.GaussNewtonMinimizer(device=device).minimize(problem)
    assert (summary.termination, summary.unconstrained_states) == ("degenerate", [(points, 3)])
    assert repr(summary).endswith(f"unconstrained: {points!r}[3])")


def test_summary_reports_state_of_each_degenerate_copy(device):
    points, problem = cr.States(cr.Vector(2), np.zeros((3, 2))), cr.Problem(copies=3)
    directions = np.tile(np.eye(2), (3, 1))
    directions[3] = directions[2]
    problem.add(measure_component(directions, np.ones(6)), points)
    assert cr.GaussNewtonMinimizer(device=device).minimize(problem).unconstrained_states == [[], [(points, 1)], []]
