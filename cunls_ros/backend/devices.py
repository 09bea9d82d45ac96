"""Selects a target."""

import functools
import logging
from collections.abc import Callable

from cunls_ros.backend.cpu import Cpu
from cunls_ros.backend.cuda import Cuda, get_cuda_error, import_cupy
from cunls_ros.backend.target import Target, UnsupportedKernelError

CPU = Cpu()
_cuda = functools.cache(Cuda)


def check_device(device: str) -> None:
    if device not in ("auto", "cuda", "cpu"):
        raise ValueError(f'device must be "auto", "cuda" or "cpu", got {device!r}')
    if device == "cuda" and (error_message := get_cuda_error()):
        raise UnsupportedKernelError(error_message)


def get_target(device: str) -> Target:
    """The target for `device`. "auto" selects CuPy's current GPU if it is usable."""
    if device == "cpu":
        return CPU
    if device not in ("auto", "cuda") or get_cuda_error():
        check_device(device)
        return CPU
    return _cuda(import_cupy().cuda.runtime.getDevice())


@functools.cache
def _log_fallback_once(reason: str) -> None:
    logging.getLogger("cunls_ros").warning('device="auto" uses the CPU: %s', reason)


def build_or_fall_back[T](device: str, target: Target, build: Callable[[Target], T]) -> tuple[T, str | None]:
    """`build(target)` and None; or, under "auto", `build(CPU)` and the reason why `target` cannot run its kernels."""
    try:
        target.get_current_stream()
        return build(target), None
    except UnsupportedKernelError as error:
        if device != "auto":
            raise
        reason = error.reason
    _log_fallback_once(reason)
    return build(CPU), reason


def build_on_device(device: str, build: Callable[[Target], None]) -> str | None:
    """Calls `build` with the device's target, or with the CPU if that fails. Returns why "auto" uses the CPU."""
    reason = build_or_fall_back(device, get_target(device), build)[1]
    return reason or (get_cuda_error() if device == "auto" else None)
