"""The kernels behind the speed table: compiles them in parallel, and reports their fraction of float64."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_solver import make_homography_problem, make_user_problem
from timing import ResultTable

import cunls_ros as cr
from cunls_ros import backend
from cunls_ros.frontend import layout
from cunls_ros.odometry import smoother_kernel
from cunls_ros.simulation import scenes
from cunls_ros.solver.global_gnc import get_gnc_minimizer
from cunls_ros.solver.layout import Layout
from cunls_ros.solver.program import plan_program
from cunls_ros.solver.program_codegen import generate_kernel_source

_ARITHMETIC = re.compile(rb"\b(?:add|sub|mul|fma|div|rcp|sqrt|rsqrt|min|max)[\w.]*\.f(32|64)\s")


def _generate_solver_sources() -> dict[str, str]:
    rng = np.random.default_rng(0)
    scene, cloud = scenes.draw_pnp_scene(rng), cr.Problem()
    cloud.add(cr.factors.PointToPoint(*np.zeros((2, 9, 3))), cr.States(cr.SE3, np.eye(4)), role=cr.Sampled(1))
    ransac, closed_form = cr.RansacGaussNewtonMinimizer(), cr.RansacGaussNewtonMinimizer(start="closed_form")

    def make_pnp_problem(**term_options: Any) -> cr.Problem:
        return scenes.make_pnp_problem(scene, scene.truth, **term_options).problem

    cases = {
        "RANSAC PnP": (make_pnp_problem(), ransac),
        "RANSAC-LM": (make_pnp_problem(), cr.RansacLevenbergMarquardtMinimizer()),
        "a user's factor": (make_user_problem(scene, scene.truth).problem, ransac),
        "numeric Jacobians": (make_pnp_problem(jacobian="numeric"), ransac),
        "`estimate_pose`": (make_pnp_problem(), closed_form),
        "LM with a Cauchy loss": (make_pnp_problem(loss=cr.Cauchy(1)), cr.LevenbergMarquardtMinimizer()),
        "inertial RANSAC": (scenes.draw_inertial_problem(rng).problem, ransac),
        "rig of 10 poses": (scenes.draw_rig_problem(rng, 10).problem, ransac),
        "homography": (make_homography_problem(*np.zeros((2, 9, 2)))[0], closed_form),
        "`register_points`, ransac": (cloud, closed_form),
        "`register_points`, gnc-tls": (cloud, get_gnc_minimizer("gnc-tls", "auto")),
    }
    return {
        name: generate_kernel_source(plan_program(Layout(problem, minimizer._HAS_ROLES), minimizer._variant)[0])
        for name, (problem, minimizer) in cases.items()
    }


def _map_in_parallel(function: Any, items: Any) -> list[Any]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


def compile_solvers(devices: list[str]) -> None:
    """Compiles in parallel, since compiling each solver on first use takes minutes."""
    sources = _generate_solver_sources().values()

    def build_kernel(job: tuple[str, str]) -> None:
        target = backend.get_target(job[0])
        target.get_current_stream()
        target.load_kernel(job[1])

    _map_in_parallel(build_kernel, [(device, source) for device in devices for source in sources])


def count_float64_instructions(_: ResultTable, __: Path | None) -> None:
    """Needs NVRTC, but no GPU."""
    sources = _generate_solver_sources() | {
        "tracker": layout.generate_image_source("cuda"),
        "smoother": smoother_kernel.generate_source(),
    }
    ptx_paths = _map_in_parallel(lambda source: backend.build_cubin(source, "87", as_ptx=True), sources.values())
    print("\n| arithmetic instructions in the PTX for sm_87 (static count) | all | float64 |")
    print("|---|--:|--:|")
    for name, path in zip(sources, ptx_paths, strict=True):
        widths = _ARITHMETIC.findall(path.read_bytes())
        print(f"| {name} | {len(widths):,} | {widths.count(b'64') / len(widths):.0%} |", flush=True)
