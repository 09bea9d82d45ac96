"""`device="auto"`. Without a GPU, a second CPU target replaces it in the test of the launch order."""

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros import backend
from cunls_ros.backend.cpu import Cpu
from cunls_ros.simulation.scenes import THRESHOLD, draw_pnp_scene, is_pose_correct
from cunls_ros.solver import device_selection, minimizers
from cunls_ros.solver.plan import Plan


@pytest.fixture
def launches(monkeypatch):
    """The target of each launch."""
    targets, launch = [], Plan.launch
    monkeypatch.setattr(device_selection, "has_driver", lambda: True)
    monkeypatch.setattr(Plan, "launch", lambda plan, stream: (targets.append(plan.target), launch(plan, stream)))
    return targets


def solve(outliers, device="auto"):
    scene = draw_pnp_scene(np.random.default_rng(0), 500, outliers)
    result = cr.estimate_pose(*scene[:2], THRESHOLD, device=device)
    assert is_pose_correct(result.pose, scene.truth) and (result.inliers == scene.inliers).all()
    return result.pose.tobytes(), result.summary.num_hypotheses


def test_auto_launches_gpu_speculatively_after_long_search(launches, monkeypatch):
    if backend.get_cuda_error():
        stub_target = Cpu()
        monkeypatch.setattr(device_selection, "get_cuda_error", lambda: None)
        monkeypatch.setattr(minimizers, "get_target", lambda device: backend.CPU if device == "cpu" else stub_target)
    cpu, gpu, first_results = backend.CPU, minimizers.get_target("cuda"), {}
    solve(0.2)
    for outliers, order in (0.2, [cpu]), (0.8, [cpu, gpu]), (0.8, [gpu, cpu]), (0.2, [gpu, cpu]), (0.2, [cpu]):
        launches.clear()
        result = solve(outliers)
        assert launches == order
        assert result == first_results.setdefault(outliers, result)  # independent of the earlier calls


@pytest.mark.skipif(backend.get_cuda_error() is not None, reason="no GPU")
def test_auto_result_equals_that_of_selected_device():
    assert solve(0.2) == solve(0.2, "cpu")
    assert solve(0.8) == solve(0.8, "cuda")


def test_auto_uses_cpu_if_cupy_is_missing(launches, monkeypatch):
    monkeypatch.setattr(device_selection, "get_cuda_error", lambda: "CuPy is not installed")
    monkeypatch.setattr(minimizers, "get_target", lambda _: backend.CPU)
    assert solve(0.8) == solve(0.8) == solve(0.8, "cpu") and len(launches) <= 4
