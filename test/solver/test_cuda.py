"""GPU-only behavior. Compilation for CUDA is tested even without a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros import backend
from cunls_ros.simulation.scenes import (
    THRESHOLD,
    compute_pose_error,
    draw_inertial_problem,
    draw_pnp_scene,
    draw_rig_problem,
    is_pose_correct,
    make_pnp_problem,
    perturb_pose,
)
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.program import plan_program
from cunls_ros.solver.program_codegen import generate_kernel_source

needs_gpu = pytest.mark.skipif(backend.get_cuda_error() is not None, reason="no GPU")


def make_noisy_pnp(rng, count=3000):
    scene = draw_pnp_scene(rng, count, 0.4, noise=1.5e-3)
    return make_pnp_problem(scene, perturb_pose(scene.truth, rng))


def make_two_view_problem():
    problem, pose = cr.Problem(), cr.States(cr.UnitSE3, np.eye(4) + np.eye(4, k=3))
    problem.add(cr.factors.Epipolar(*np.zeros((2, 5, 2))), pose, role=cr.Sampled(THRESHOLD))
    return problem


PROBLEMS = {"pnp": make_noisy_pnp, "inertial": draw_inertial_problem, "rig": lambda rng: draw_rig_problem(rng, 5)}


@pytest.mark.skipif(backend.get_nvrtc_error() is not None, reason="no NVRTC")
@pytest.mark.parametrize(
    ("name", "minimizer", "architecture"),
    [
        ("pnp", cr.RansacGaussNewtonMinimizer(start="closed_form"), "90"),
        ("pnp", cr.RansacLevenbergMarquardtMinimizer(jacobian="numeric"), "75"),
        ("pnp", cr.LevenbergMarquardtMinimizer(), "87"),
        ("pnp", cr.GncMinimizer(), "87"),
        ("two_views", cr.RansacGaussNewtonMinimizer(), "87"),
        ("inertial", cr.RansacGaussNewtonMinimizer(), "87"),
        ("rig", cr.RansacGaussNewtonMinimizer(), "87"),
    ],
)
def test_skeleton_compiles_for_cuda(name, minimizer, architecture):
    problem = make_two_view_problem() if name == "two_views" else PROBLEMS[name](np.random.default_rng(0)).problem
    layout = Layout(problem, minimizer._HAS_ROLES)
    program = plan_program(layout, minimizer._variant)[0]
    assert backend.build_cubin(generate_kernel_source(program), architecture).read_bytes().startswith(b"\x7fELF")


@needs_gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_cuda_result_matches_cpu(name):
    for seed in range(10):
        results = []
        for device in ("cuda", "cpu"):
            fixture = PROBLEMS[name](np.random.default_rng(seed))
            summary = cr.RansacGaussNewtonMinimizer(device=device).minimize(fixture.problem)
            assert summary.success
            results.append((fixture.poses.values.reshape(-1, 4, 4), summary.inlier_mask(fixture.matches)))
        (gpu_poses, gpu_mask), (cpu_poses, cpu_mask) = results
        assert max(compute_pose_error(a, b)[1] for a, b in zip(gpu_poses, cpu_poses, strict=True)) < 1e-3
        assert (gpu_mask == cpu_mask).mean() >= 0.999


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_solver_reads_device_arrays_in_place_on_given_stream(library):
    module, cupy = pytest.importorskip(library), pytest.importorskip("cupy")
    scene = draw_pnp_scene(np.random.default_rng(1), 200_000)
    stream = module.cuda.Stream()
    with stream if library == "cupy" else module.cuda.stream(stream):
        points, observations = (module.from_dlpack(cupy.asarray(a, "f4")) * 1 for a in scene[:2])
        problem, pose, matches, *_ = make_pnp_problem(
            scene._replace(points=points, observations=observations), scene.truth
        )
        summary = cr.RansacGaussNewtonMinimizer(stream=stream).minimize(problem)
    assert matches.batch.arrays[0].data.ptr == cupy.from_dlpack(points).data.ptr
    assert is_pose_correct(pose.values, scene.truth)
    assert (summary.inlier_mask(matches).get() == scene.inliers).mean() > 0.9999
    assert is_pose_correct(cr.estimate_pose(points[::2], observations[::2], THRESHOLD).pose, scene.truth)
    with pytest.raises(ValueError, match="on the GPU"):
        cr.estimate_pose(points, observations, THRESHOLD, device="cpu")


def test_estimate_pose_is_thread_safe(device):
    scenes = [draw_pnp_scene(np.random.default_rng(seed), 2000) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scene: cr.estimate_pose(*scene[:2], THRESHOLD, device=device), scenes))
    assert all(is_pose_correct(each.pose, scene.truth) for each, scene in zip(results, scenes, strict=True))
