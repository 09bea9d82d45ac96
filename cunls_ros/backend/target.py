"""The interface of the CPU and CUDA targets."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple


class UnsupportedKernelError(RuntimeError):
    """The GPU, its driver or NVRTC cannot run a kernel. `device="auto"` then uses the CPU."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f'device="cuda" cannot be used: {self.reason}'


class Buffer(NamedTuple):
    array: Any  # zeroed uint8: NumPy, or CuPy for memory that only the GPU sees
    address: int


class Event:
    """A position in a stream that the host can wait for while later launches run. On the CPU it is always complete."""

    def record(self, stream: int) -> None:
        """Sets the position to the end of the stream."""

    def wait(self) -> None:
        """Blocks until the launches before the position have finished."""


class Kernel(ABC):
    """A kernel whose compilation may still be in progress."""

    resident_blocks: int  # the number of blocks that run concurrently

    def __init__(self, build: Callable[[], Path]) -> None:
        self._build: Callable[[], Path] | None = build
        if (pending_kernels := _pending_kernels.get()) is None:
            self.finish()
        else:
            builder = ThreadPoolExecutor(1)
            self._build = builder.submit(build).result
            builder.shutdown(wait=False)
            pending_kernels.append(self)

    def finish(self) -> None:
        if self._build:
            self._open(self._build())
            self._build = None

    @abstractmethod
    def _open(self, path: Path) -> None: ...

    @abstractmethod
    def launch(self, arguments: int, blocks: int = 1, cooperative: bool = False, stream: int = 0) -> None:
        """Starts `run` on `blocks` teams. `arguments` is the address of its ctypes `Arguments`, which are copied."""


_pending_kernels: ContextVar[list[Kernel] | None] = ContextVar("kernels being built", default=None)


@contextlib.contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Kernels loaded in this context compile concurrently. Each is awaited at its first launch, or on exit."""
    pending_kernels: list[Kernel] = []
    token = _pending_kernels.set(pending_kernels)
    try:
        yield
    finally:
        _pending_kernels.reset(token)
    for kernel in pending_kernels:
        kernel.finish()


class Target(ABC):
    name: str

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, int], Kernel] = {}

    def create_event(self) -> Event:
        return Event()

    def load_kernel(self, source: str, threads: int = 256) -> Kernel:
        """The kernel for a source that defines `Arguments`, `Scratch` and `run(arguments, scratch, block, blocks)`.

        A team is a block of `threads` threads on CUDA, and one thread with SIMD lanes on the CPU.
        """
        if (source, threads) not in self._kernels:
            self._kernels[source, threads] = self._load(source, threads)
        elif (pending_kernels := _pending_kernels.get()) is None:
            self._kernels[source, threads].finish()  # a build that failed earlier raises again, before any launch
        else:
            pending_kernels.append(self._kernels[source, threads])
        return self._kernels[source, threads]

    @abstractmethod
    def _load(self, source: str, threads: int) -> Kernel: ...

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Allocates memory that only kernels access."""

    @abstractmethod
    def allocate_mapped(self, size: int) -> Buffer:
        """Allocates host memory that kernels access in place."""

    def create_stream(self) -> int:
        """A non-blocking stream that lives as long as the target. Streams are reused round-robin from a small pool."""
        return 0

    def get_current_stream(self) -> int:
        return 0

    def wait(self, stream: int = 0) -> None:  # noqa: B027 (a CPU launch has ended when it returns)
        """Blocks until the stream's launches have finished."""
