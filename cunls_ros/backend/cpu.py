"""The CPU target: builds a kernel with the host's C++ compiler and calls it."""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cunls_ros.backend.cache import assemble_source, get_cached_file
from cunls_ros.backend.target import Buffer, Kernel, Target

# Never -ffast-math: NaN marks a row that cannot be evaluated.
_MATH = ("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
# With default visibility, the loader would merge constants of the same name in different kernels.
_FLAGS = ("-std=c++17", "-O3", *_MATH, "-fPIC", "-shared", "-fvisibility=hidden", "-w")
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def _get_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def get_cpu_error() -> str | None:
    """Why the CPU target cannot build kernels, with the fix, or None if it can."""
    if shutil.which(_get_compiler()[0]):
        return None
    return f"no C++ compiler ({_get_compiler()[0]}): install g++ (`sudo apt install g++`), or name one in CXX"


@functools.cache
def _get_processor_id() -> str:
    """Part of the cache key: builds use the native instruction set, and machines may share a cache."""
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{platform.machine()} {features and features[0]} {platform.libc_ver()}"


def _compile(source: str) -> bytes:
    if error_message := get_cpu_error():
        raise RuntimeError(error_message)
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        command = [*_get_compiler(), *_FLAGS, _NATIVE, "-pthread", "-x", "c++", "-", "-o", str(library)]
        process = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if process.returncode:
            raise RuntimeError(f"{command[0]} could not build a kernel:\n{process.stderr[:4000]}")
        return library.read_bytes()


class CpuKernel(Kernel):
    def __init__(self, source: str) -> None:
        text = assemble_source(f'#include "cpu/team.h"\n{source}\n#include "cpu/launch.h"\n')
        self.resident_blocks = len(os.sched_getaffinity(0))
        self.run: Callable[..., Any] = self._finish_and_run  # takes the arguments, the blocks and the threads
        super().__init__(
            lambda: get_cached_file(
                text, f"{_get_compiler()} {_FLAGS} {_get_processor_id()}", ".so", lambda: _compile(text)
            )
        )

    def _open(self, path: Path) -> None:
        function = ctypes.CDLL(str(path)).launch
        function.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
        self.run = function

    def _finish_and_run(self, *arguments: Any) -> Any:
        self.finish()
        return self.run(*arguments)

    def launch(self, arguments: int, blocks: int = 1, cooperative: bool = False, stream: int = 0) -> None:
        """A cooperative launch uses one thread per block. Other launches use at most one thread per core."""
        threads = blocks if cooperative or blocks < 2 else min(blocks, len(os.sched_getaffinity(0)))
        if blocks and (error := self.run(arguments, blocks, threads)):
            raise OSError(error, f"cannot start {threads} threads: {os.strerror(error)}")


class Cpu(Target):
    name = "cpu"

    def _load(self, source: str, threads: int) -> CpuKernel:
        return CpuKernel(source)

    def allocate(self, size: int) -> Buffer:
        memory = np.zeros(size + 64, np.uint8)
        aligned = memory[-memory.ctypes.data % 64 :][:size]
        return Buffer(aligned, aligned.ctypes.data)

    allocate_mapped = allocate
