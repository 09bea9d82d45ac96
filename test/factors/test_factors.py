"""The axioms of every manifold and the Jacobian of every factor. A new one needs only an entry in CASES."""

import numpy as np
import pytest
from scipy.linalg import expm

import cunls_ros as cr
from cunls_ros import factors
from cunls_ros.geometry import skew


class Sphere(cr.Manifold):
    """A user-defined manifold."""

    shape, dimension = (3,), 2

    def _get_axes(self, point):
        first = cr.math.cross(point, [0.6, 0.0, 0.8])
        return np.array([first, cr.math.cross(point, first)]) / cr.math.norm(first)

    def retract(self, value, step):
        retracted = value + step @ self._get_axes(value)
        return retracted / cr.math.norm(retracted)

    def local(self, origin, value):
        return self._get_axes(origin) @ value / (origin @ value)


SPHERE, V1, V3, V6 = Sphere(), cr.Vector(1), cr.Vector(3), cr.Vector(6)
GROUPS = [cr.SO2, cr.SO3, cr.SE2, cr.SE3, cr.Sim2, cr.Sim3, cr.SL3, cr.SL4]
(VIEW,), ROWS = factors.WeakPerspective.manifolds, 5


def get_origin(manifold):
    if manifold is VIEW:
        return np.eye(2, 4)
    if manifold is cr.UnitSE3:
        return cr.SE3.exp([0, 0, 0, 0.6, 0, -0.8])
    return np.array([0.0, 1.0, 0.0]) if manifold is SPHERE else manifold.identity()


def draw_values(manifold, rng, size=0.3):
    """The first is exactly the identity, where closed forms divide by zero."""
    steps = rng.normal(0, size, (ROWS, manifold.dimension)) * np.array([0, 1e-7, 0.05, 1, 1])[:, None]
    return np.array([manifold.retract(get_origin(manifold), step) for step in steps])


def get_generator(group, tangent):
    """The matrix whose exponential is exp(tangent), written out independently."""
    size = group.shape[0]
    if repr(group).startswith("SL"):
        matrix = np.append(tangent, 0).reshape(size, size)
        matrix[-1, -1] = -np.trace(matrix)
        return matrix
    space, matrix = int(repr(group)[-1]), np.zeros((size, size))
    rotation_size = 1 if space == 2 else 3
    matrix[:space, :space] = skew([0, 0, tangent[0]])[:2, :2] if space == 2 else skew(tangent[:3])
    if size > space:
        matrix[:space, -1] = tangent[rotation_size : rotation_size + space]
        matrix[:space, :space] += np.eye(space) * tangent[rotation_size + space :].sum()
    return matrix


def sample_normal(*shape):
    return lambda rng: rng.normal(0, 0.5, (ROWS, *shape))


def draw_points(rng):
    return rng.normal((0, 0, 5), 0.5, (ROWS, 3))


def sample_on(manifold):
    return lambda rng: draw_values(manifold, rng)


def draw_motions(rng):
    noise = {"gyro_noise_density": 1e-2, "accel_noise_density": 1e-1}
    return [factors.preintegrate(0.01, *rng.normal(0, k / 4, (2, 10, 3)), **noise) for k in range(ROWS)]


CASES = [
    *((factors.Prior, [m], [sample_on(m)]) for m in (*GROUPS, V3, SPHERE)),
    *(
        (factors.Between, [m, m], [sample_on(m)])
        for m in (cr.SO2, cr.SO3, cr.SE2, cr.SE3, cr.Sim2, cr.Sim3, cr.SL4, V3)
    ),
    (factors.ConstantVelocity, [cr.SE3, cr.SE3, V6, V6], [sample_normal()]),
    (factors.PnP, [cr.SE3], [draw_points, sample_normal(2)]),
    (factors.PnP, [cr.SE3], [draw_points, sample_normal(2), lambda _: [400, 410, 300, 200]]),
    (factors.FocalPnP, [cr.SE3, V1], [draw_points, sample_normal(2)]),
    (factors.RigPnP, [cr.SE3], [draw_points, sample_normal(2), sample_on(cr.SE3)]),
    (factors.Reprojection, [cr.SE3, V3], [sample_normal(2)]),
    (factors.PointToPoint, [cr.Sim3], [sample_normal(3)] * 2),
    (factors.PointToPoint, [cr.SO3], [sample_normal(3)] * 2),
    (factors.PointToLine, [cr.SE3], [sample_normal(3)] * 3),
    (factors.PointToLine, [cr.SE2], [sample_normal(2)] * 3),
    (factors.PointToPlane, [cr.SE3], [sample_normal(3)] * 3),
    (factors.Homography, [cr.SL3], [sample_normal(2)] * 2),
    (factors.Epipolar, [cr.UnitSE3], [sample_normal(2)] * 2),
    (factors.WeakPerspective, [VIEW], [sample_normal(3), sample_normal(2)]),
    (factors.MonoProjection, [cr.SE3], [draw_points, sample_normal(2), sample_on(cr.SE3)]),
    (factors.DepthProjection, [cr.SE3], [draw_points, sample_normal(3), sample_on(cr.SE3)]),
    (factors.StereoProjection, [cr.SE3], [draw_points, sample_normal(4), sample_on(cr.SE3), sample_on(cr.SE3)]),
    (factors.Imu, [cr.SE3, V3, cr.SE3, V3, V6], [draw_motions]),
    (factors.BiasWalk, [V6, V6], [lambda _: np.full(6, 0.1)]),
]


def get_factor_name(factor):
    return getattr(factor, "__name__", None) or factor.name


def test_cases_cover_every_factor():
    non_factors = {"Ambiguity", "Batch", "ClosedForm", "Factor", "Shared", "factor", "preintegrate"}
    assert {get_factor_name(case[0]) for case in CASES} == set(factors.__all__) - non_factors


def check_axioms(manifold, rng):
    for x, y in zip(draw_values(manifold, rng), draw_values(manifold, rng, 0.2)[::-1], strict=True):
        step = manifold.local(get_origin(manifold), y)
        np.testing.assert_allclose(manifold.retract(x, 0 * step), x, atol=1e-13)
        np.testing.assert_allclose(manifold.local(x, manifold.retract(x, step)), step, atol=1e-9)
        np.testing.assert_allclose(manifold.advance(x, step * 1e-5), manifold.retract(x, step * 1e-5), atol=1e-9)
        np.testing.assert_allclose(manifold.normalize(x), x, atol=1e-12)
        if manifold in GROUPS:
            np.testing.assert_allclose(manifold.exp(step), expm(get_generator(manifold, step)), atol=1e-12)
            np.testing.assert_allclose(expm(get_generator(manifold, manifold.log(y))), y, atol=1e-9)
            np.testing.assert_allclose(manifold.inverse(x) @ x, manifold.identity(), atol=1e-12)
            np.testing.assert_allclose(x @ manifold.between(x, y), y, atol=1e-12)
            assert manifold.get_error(manifold.advance(x, step)[None]) is None


@pytest.mark.parametrize(
    ("factor", "manifolds", "data"), CASES, ids=[f"{get_factor_name(f)}-{m[0]}" for f, m, _ in CASES]
)
def test_factor_jacobian_matches_differences_and_manifold_satisfies_axioms(factor, manifolds, data):
    rng = np.random.default_rng(0)
    check_axioms(manifolds[0], rng)
    states = [cr.States(m, draw_values(m, rng) + 2 * isinstance(m, cr.Vector)) for m in manifolds]
    batch = factor(*(draw(rng) for draw in data))
    checked = cr.check_jacobians(batch, *states)
    assert checked.ok and np.isfinite(checked.analytic).all()

    # The same function on NumPy values, through the exact retraction, shares no code with the tracer.
    batch = cr.Problem().add(batch, *states).batch
    splits = np.cumsum([m.dimension for m in manifolds])
    for row in range(ROWS):
        row_data = [array if shared else array[row] for array, shared in zip(batch.arrays, batch.shared, strict=True)]

        def residual(step, row=row, row_data=row_data):
            retracted = [
                s.manifold.retract(s.values[row], part)
                for s, part in zip(states, np.split(step, splits[:-1]), strict=True)
            ]
            return np.ravel(batch.factor.residual(*retracted, *row_data))

        step = rng.normal(0, 1e-6, splits[-1])
        np.testing.assert_allclose(checked.residuals[row], residual(0 * step), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(
            checked.analytic[row] @ step, (residual(step) - residual(-step)) / 2, rtol=1e-4, atol=1e-11
        )


@pytest.mark.parametrize("angle", [0.4999, 0.5001, 2.0, np.pi - 1e-9])
@pytest.mark.parametrize("group", [cr.SO3, cr.SE3, cr.Sim3], ids=repr)
def test_log_inverts_exp_up_to_pi(group, angle):
    for axis in (*np.eye(3), -np.ones(3) / np.sqrt(3)):
        tangent = np.concatenate([angle * axis, [1, -2, 3, 1.5]])[: group.dimension]
        np.testing.assert_allclose(group.exp(tangent), expm(get_generator(group, tangent)), atol=1e-9)
        np.testing.assert_allclose(group.log(group.exp(tangent)), tangent, atol=1e-9)


def test_sl4_log_is_accurate_at_documented_limits():
    rotation, stretch = np.zeros((2, 4, 4))
    rotation[0, 1], rotation[1, 0], stretch[0, 0], stretch[1, 1] = 2.3, -2.3, np.log(15), -np.log(15)
    for matrix in rotation, stretch:
        np.testing.assert_allclose(cr.SL4.log(expm(matrix)), matrix.ravel()[:-1], atol=1e-9)


def test_line_and_plane_residuals_equal_euclidean_distances():
    source, target, axes = np.random.default_rng(1).normal(size=(3, 20, 3))
    axes[:2] = (0, 0, -2), (1, 0, 0)
    unit, pose = axes / np.linalg.norm(axes, axis=1, keepdims=True), cr.States(cr.SE3, np.eye(4))
    to_line = cr.check_jacobians(factors.PointToLine(source, target, axes), pose).residuals
    np.testing.assert_allclose(np.linalg.norm(to_line, axis=1), np.linalg.norm(np.cross(source - target, unit), axis=1))
    to_plane = cr.check_jacobians(factors.PointToPlane(source, target, axes), pose).residuals
    np.testing.assert_allclose(to_plane[:, 0], ((source - target) * unit).sum(1))


def test_check_jacobians_fails_at_nondifferentiable_point():
    @cr.factor(V1)
    def kink(x, offset):
        return [abs(x[0] - offset)]

    assert cr.check_jacobians(kink([1.0, 2.0]), cr.States(V1, [0.0]))
    assert not cr.check_jacobians(kink([1.0, 0.0]), cr.States(V1, [0.0]))


def test_ransac_solves_on_user_manifold(device):
    @cr.factor(SPHERE)
    def plane_distance(normal, point):
        return [normal @ point]

    rng, truth = np.random.default_rng(2), np.array([0.36, 0.8, -0.48])
    points = rng.normal(size=(300, 3))
    points[:150] -= np.outer(points[:150] @ truth + rng.normal(0, 1e-3, 150), truth)
    normal, problem = cr.States(SPHERE, [0, 1, 0]), cr.Problem()
    rows = problem.add(plane_distance(points), normal, role=cr.Sampled(5e-3), jacobian="numeric")
    summary = cr.RansacGaussNewtonMinimizer(device=device, numeric_method="forward").minimize(problem)
    assert summary.inlier_mask(rows)[:150].all() and np.linalg.norm(normal.values - truth) < 1e-3
