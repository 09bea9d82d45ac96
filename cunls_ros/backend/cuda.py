"""The CUDA target: builds a kernel with NVRTC and launches it through CuPy's driver bindings."""

import ctypes
import functools
import threading
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from cunls_ros.backend.cache import assemble_source, get_cached_file
from cunls_ros.backend.target import Buffer, Event, Kernel, Target, UnsupportedKernelError

_OPTIONS = ("--std=c++17", "--prec-div=false", "--prec-sqrt=false", "--ftz=true", "-default-device", "-w")
_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAX_STREAMS = 16
_MIN_ARCHITECTURE = 70  # for __grid_constant__
_INSTALL_ANY = "install the cuda13 or cuda12 extra to match the driver"
_INSTALL = f"{_INSTALL_ANY}: pip install '.[cuda13]'"


@functools.cache
def import_cupy() -> Any:
    """CuPy, imported on first use because it takes a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `get_cuda_error` reports what is missing
        import cupy as module

    return module


@functools.cache
def get_nvrtc_error() -> str | None:
    """Why CUDA kernels cannot be compiled, with the fix, or None if they can. This needs no GPU."""
    try:
        import_cupy().cuda.nvrtc.getVersion()
    except ImportError:
        return f"CuPy is not installed: {_INSTALL}"
    except (RuntimeError, OSError):
        return f"CuPy cannot load NVRTC: {_INSTALL}"
    return None


@functools.cache
def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def get_cuda_error() -> str | None:
    """Why the CUDA target cannot run, with the fix, or None if it can."""
    if not has_driver():
        return "no NVIDIA driver found: CUDA needs an NVIDIA GPU and its driver"
    if error_message := get_nvrtc_error():
        return error_message
    try:
        return _get_driver_error() or _get_gpu_error()
    except RuntimeError as error:
        return f"no usable NVIDIA GPU ({error}): check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _get_driver_error() -> str | None:
    """A driver loads the binaries of any NVRTC of its own major version or an earlier one."""
    version, nvrtc_major = import_cupy().cuda.runtime.driverGetVersion(), import_cupy().cuda.nvrtc.getVersion()[0]
    if not 0 < version < 1000 * nvrtc_major:
        return None
    return (
        f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}, but NVRTC is for CUDA {nvrtc_major}: "
        f"update the driver, or {_INSTALL_ANY}"
    )


def _get_gpu_error() -> str | None:
    """Why no kernel can run on CuPy's current GPU, or None."""
    cuda = import_cupy().cuda
    cuda.runtime.getDeviceCount()
    device = cuda.Device(cuda.runtime.getDevice())
    architecture, supported = int(device.compute_capability), cuda.nvrtc.getSupportedArchs()
    subject = f"the GPU has compute capability {architecture / 10}"
    if architecture < _MIN_ARCHITECTURE:
        return f"{subject}, and the kernels need {_MIN_ARCHITECTURE / 10}"
    if architecture not in supported:
        remedy = "the cuda12 extra" if architecture < min(supported) else "a newer NVRTC"
        return (
            f"{subject}, which NVRTC {'.'.join(map(str, cuda.nvrtc.getVersion()))} cannot compile for: install {remedy}"
        )
    if not device.attributes["CooperativeLaunch"]:
        return "the GPU or its driver does not support cooperative launches"
    return None


def build_cubin(source: str, architecture: str, threads: int = 256, as_ptx: bool = False) -> Path:
    """Compiles a kernel for an architecture such as "90". With `as_ptx`, the result is PTX."""
    nvrtc = import_cupy().cuda.nvrtc
    text = assemble_source(f'#define THREADS {threads}\n#include "cuda/team.h"\n{source}\n#include "cuda/launch.h"\n')
    options = [*_OPTIONS, f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{architecture}"]

    def build() -> bytes:
        program = nvrtc.createProgram(text, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            return bytes((nvrtc.getPTX if as_ptx else nvrtc.getCUBIN)(program))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)[:4000]
            raise UnsupportedKernelError(f"NVRTC could not build a kernel for sm_{architecture}:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)

    return get_cached_file(text, f"{options} {nvrtc.getVersion()}", ".ptx" if as_ptx else ".cubin", build)


class CudaKernel(Kernel):
    def __init__(self, source: str, threads: int, device: Any) -> None:
        self._threads, self.resident_blocks = threads, int(device.attributes["MultiProcessorCount"])
        self._max_shared_bytes = int(device.attributes["MaxSharedMemoryPerBlockOptin"])
        super().__init__(functools.partial(build_cubin, source, device.compute_capability, threads))

    def _open(self, path: Path) -> None:
        driver = import_cupy().cuda.driver
        try:
            self._load_module(path)
            if self._scratch_bytes > self._max_shared_bytes:
                raise UnsupportedKernelError(
                    f"a kernel needs {self._scratch_bytes} bytes of shared memory per block, "
                    f"and the GPU has {self._max_shared_bytes}"
                )
            driver.funcSetAttribute(self._function, _MAX_DYNAMIC_SHARED_BYTES, self._scratch_bytes)
        except driver.CUDADriverError as error:
            raise UnsupportedKernelError(f"the driver cannot load a kernel ({error})") from error

    def _load_module(self, path: Path) -> None:
        cuda = import_cupy().cuda
        self._module = cuda.Module()
        self._module.load(path.read_bytes())
        self._function, self._driver = self._module.get_function("launch").ptr, cuda.driver
        size = ctypes.c_int()
        cuda.runtime.memcpy(
            ctypes.addressof(size), self._module.get_global_var("scratch_bytes"), 4, cuda.runtime.memcpyDeviceToHost
        )
        self._scratch_bytes = size.value

    def launch(self, arguments: int, blocks: int = 1, cooperative: bool = False, stream: int = 0) -> None:
        if self._build:
            self.finish()
        parameter = ctypes.c_void_p(arguments)
        shape = (self._function, blocks, 1, 1, self._threads, 1, 1, self._scratch_bytes, stream)
        if cooperative:
            self._driver.launchCooperativeKernel(*shape, ctypes.addressof(parameter))
        else:
            self._driver.launchKernel(*shape, ctypes.addressof(parameter), 0)


class CudaEvent(Event):
    def __init__(self) -> None:
        self._event, self._runtime = import_cupy().cuda.Event(disable_timing=True), import_cupy().cuda.runtime

    def record(self, stream: int) -> None:
        self._runtime.eventRecord(self._event.ptr, stream)

    def wait(self) -> None:
        self._runtime.eventSynchronize(self._event.ptr)


class Cuda(Target):
    name = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__()
        self._cuda = import_cupy().cuda
        self._device = self._cuda.Device(index)
        self._thread = threading.local()
        self._streams: deque[Any] = deque()

    def create_event(self) -> Event:
        return CudaEvent()

    def _load(self, source: str, threads: int) -> CudaKernel:
        return CudaKernel(source, threads, self._device)

    def allocate(self, size: int) -> Buffer:
        array = import_cupy().zeros(size, np.uint8)
        self.wait(self.get_current_stream())  # the kernel that uses it may run on another stream
        return Buffer(array, array.data.ptr)

    def allocate_mapped(self, size: int) -> Buffer:
        array = np.frombuffer(self._cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)
        array[:] = 0
        return Buffer(array, array.ctypes.data)

    def create_stream(self) -> int:
        is_full = len(self._streams) == _MAX_STREAMS
        self._streams.append(self._streams.popleft() if is_full else self._cuda.Stream(non_blocking=True))
        return int(self._streams[-1].ptr)

    def get_current_stream(self) -> int:
        """CuPy's current stream. The first call in a thread binds the GPU's context, which a launch needs."""
        if not hasattr(self._thread, "is_ready"):
            try:
                self._cuda.runtime.setDevice(self._device.id)
            except RuntimeError as error:
                raise UnsupportedKernelError(f"cannot create a context on GPU {self._device.id} ({error})") from error
            self._thread.is_ready = True
        return int(self._cuda.get_current_stream().ptr)

    def wait(self, stream: int = 0) -> None:
        self._cuda.runtime.streamSynchronize(stream)
