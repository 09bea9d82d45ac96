"""Traces Python math to C++, compiles and caches it, and runs it on CUDA or the CPU."""

from cunls_ros.backend.cache import disk_cached, get_cache_directory
from cunls_ros.backend.cpu import get_cpu_error
from cunls_ros.backend.cuda import build_cubin, get_cuda_error, get_nvrtc_error
from cunls_ros.backend.devices import CPU, build_on_device, build_or_fall_back, check_device, get_target
from cunls_ros.backend.row_loops import rowwise
from cunls_ros.backend.target import Buffer, Kernel, Target, UnsupportedKernelError, compile_in_parallel
from cunls_ros.backend.trace import TraceError

__all__ = [
    "CPU",
    "Buffer",
    "Kernel",
    "Target",
    "TraceError",
    "UnsupportedKernelError",
    "build_cubin",
    "build_on_device",
    "build_or_fall_back",
    "check_device",
    "compile_in_parallel",
    "disk_cached",
    "get_cache_directory",
    "get_cpu_error",
    "get_cuda_error",
    "get_nvrtc_error",
    "get_target",
    "rowwise",
]
