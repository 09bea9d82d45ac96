"""`device="auto"` on GPUs that cannot run a kernel. CuPy is a mock, and no kernel is launched on it."""

import ctypes
import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.backend import cuda, devices
from cunls_ros.cli import main
from cunls_ros.frontend import memory
from cunls_ros.simulation.scenes import THRESHOLD, draw_pnp_scene, is_pose_correct, make_pnp_problem, perturb_pose
from cunls_ros.solver import device_selection, problem_cache

RIG = cr.Rig(cr.Camera(100, 100, 64, 64, 128, 128), np.eye(4))
# Each changes one property of a GPU that can run every kernel.
LIMITATIONS = {
    "shared_memory": ({"shared_bytes": 65536}, "needs 95000 bytes of shared memory per block, and the GPU has 65536"),
    "pascal": ({"architecture": "61"}, "compute capability 6.1, and the kernels need 7.0"),
    "volta": ({"architecture": "70"}, "7.0, which NVRTC 13.0 cannot compile for: install the cuda12 extra"),
    "newer_gpu": ({"architecture": "130"}, "13.0, which NVRTC 13.0 cannot compile for: install a newer NVRTC"),
    "cooperative_launch": ({"has_cooperative_launch": 0}, "does not support cooperative launches"),
    "driver": ({"driver_version": 12040}, "the driver supports CUDA 12.4, but NVRTC is for CUDA 13"),
    "compile": ({"failing_call": "compile"}, "NVRTC could not build a kernel for sm_90"),
    "load": ({"failing_call": "load"}, "the driver cannot load a kernel (load failed)"),
    "context": ({"failing_call": "context"}, "cannot create a context on GPU 0 (context failed)"),
}


def make_cupy_mock(
    architecture="90", shared_bytes=101376, has_cooperative_launch=1, driver_version=13000, failing_call=None
):
    def make_call(name="", result=None):
        def call(*arguments, **keywords):
            if name == failing_call:
                raise RuntimeError(f"{name} failed")
            return result

        return call

    def allocate(size, dtype):
        array = np.zeros(size, dtype)
        return SimpleNamespace(array=array, set=ignore, data=SimpleNamespace(ptr=array.ctypes.data))

    def read_scratch_bytes(address, *arguments):
        ctypes.c_int.from_address(address).value = 95000

    ignore = make_call()
    handle = SimpleNamespace(ptr=0, synchronize=ignore)
    attributes = {"MultiProcessorCount": 8, "MaxSharedMemoryPerBlockOptin": shared_bytes}
    attributes["CooperativeLaunch"] = has_cooperative_launch
    nvrtc = SimpleNamespace(
        NVRTCError=RuntimeError,
        getVersion=lambda: (13, 0),
        getSupportedArchs=lambda: (75, 80, 90, 120),
        createProgram=ignore,
        compileProgram=make_call("compile"),
        getCUBIN=make_call(result=b""),
        getProgramLog=make_call(result=""),
        destroyProgram=ignore,
    )
    runtime = SimpleNamespace(
        driverGetVersion=lambda: driver_version,
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        setDevice=make_call("context"),
        streamSynchronize=ignore,
        memcpy=read_scratch_bytes,
        memcpyDeviceToHost=2,
    )
    module = SimpleNamespace(load=make_call("load"), get_function=make_call(result=handle), get_global_var=ignore)
    bindings = SimpleNamespace(
        nvrtc=nvrtc,
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {}), funcSetAttribute=ignore),
        Device=make_call(result=SimpleNamespace(id=0, compute_capability=architecture, attributes=attributes)),
        Module=make_call(result=module),
        Stream=make_call(result=handle),
        get_current_stream=make_call(result=handle),
        alloc_pinned_memory=bytearray,
    )
    if failing_call == "load":
        bindings.driver.CUDADriverError = RuntimeError
    return SimpleNamespace(cuda=bindings, zeros=allocate)


@pytest.fixture
def install_gpu(monkeypatch, tmp_path):
    def store_cubin(source, target, suffix, build):
        (tmp_path / "mock.cubin").write_bytes(build())
        return tmp_path / "mock.cubin"

    def clear_caches():
        for function in cuda.get_cuda_error, cuda.get_nvrtc_error, devices._log_fallback_once:
            function.cache_clear()
        problem_cache._cache.get_or_build.cache_clear()

    def install(**properties):
        mock = make_cupy_mock(**properties)
        for module in cuda, devices, memory:
            monkeypatch.setattr(module, "import_cupy", lambda: mock)
        for module in cuda, device_selection:
            monkeypatch.setattr(module, "has_driver", lambda: True)
        monkeypatch.setattr(cuda, "get_cached_file", store_cubin)
        monkeypatch.setattr(devices, "_cuda", functools.cache(cuda.Cuda))
        clear_caches()

    yield install
    clear_caches()


@pytest.fixture(params=LIMITATIONS)
def expected_reason(request, install_gpu):
    properties, reason = LIMITATIONS[request.param]
    install_gpu(**properties)
    return reason


def make_large_problem():
    rng = np.random.default_rng(0)
    scene = draw_pnp_scene(rng, 3000, 0.3)
    return make_pnp_problem(scene, perturb_pose(scene.truth, rng)).problem


def test_auto_selects_gpu_that_can_run_the_kernel(install_gpu):
    install_gpu()
    plan = cr.RansacGaussNewtonMinimizer().plan(make_large_problem())
    assert (plan.target.name, plan.device_reason) == ("cuda", None)


@pytest.mark.parametrize("component", [cr.Odometry, cr.Tracker])
def test_component_falls_back_to_cpu_with_reason(component, expected_reason):
    for _ in range(2):  # the second time, the kernel that failed is cached
        instance = component(RIG)
        assert instance.device == "cpu" and expected_reason in instance.device_reason
        with pytest.raises(RuntimeError, match=r'^device="cuda" cannot be used') as error:
            component(RIG, device="cuda")
        assert expected_reason in str(error.value)
    assert component(RIG, device="cpu").device_reason is None


def test_solver_falls_back_to_cpu(expected_reason):
    problem = make_large_problem()
    expected = cr.RansacGaussNewtonMinimizer(device="cpu").minimize(make_large_problem())
    summary = cr.RansacGaussNewtonMinimizer().minimize(problem)
    assert summary.success and summary.final_cost == expected.final_cost
    with pytest.raises(RuntimeError, match=r'^device="cuda" cannot be used') as error:
        cr.RansacGaussNewtonMinimizer(device="cuda").minimize(problem)
    assert expected_reason in str(error.value)


def test_long_search_stays_on_cpu_and_logs_reason_once(install_gpu, caplog):
    properties, reason = LIMITATIONS["shared_memory"]
    install_gpu(**properties)
    scene = draw_pnp_scene(np.random.default_rng(0), 500, 0.8)
    for _ in range(3):
        result = cr.estimate_pose(*scene[:2], THRESHOLD)
        assert is_pose_correct(result.pose, scene.truth) and (result.inliers == scene.inliers).all()
    assert caplog.text.count(reason) == 1


def test_report_has_device_reason(install_gpu, tmp_path, capsys):
    properties, reason = LIMITATIONS["shared_memory"]
    install_gpu(**properties)
    assert main(["simulate", f"{tmp_path}/flight", "--seconds", "0.5", "--width", "160", "--height", "128"]) == 0
    assert main(["run", f"{tmp_path}/flight", "--out", f"{tmp_path}/out"]) == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["device"] == "cpu" and reason in report["device_reason"] and reason in capsys.readouterr().out


def test_node_logs_fallback_reason(install_gpu):
    node_module = pytest.importorskip("cunls_ros.nodes.node")
    from cunls_ros.nodes.pose_estimator import PoseEstimator, PoseSettings

    properties, reason = LIMITATIONS["shared_memory"]
    install_gpu(**properties)
    warnings = []
    node = SimpleNamespace(logger=SimpleNamespace(info=lambda message: None, warning=warnings.append))
    estimator = node_module.Node.build_engine(node, lambda: PoseEstimator(PoseSettings()), "auto")
    assert estimator.device == "cpu" and len(warnings) == 1 and reason in warnings[0]
