"""Assembles kernel sources and caches their builds on disk, keyed by a hash of source, flags and target."""

import atexit
import functools
import hashlib
import inspect
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGE = Path(__file__).resolve().parents[1]
_KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger("cunls_ros")


def get_cache_directory() -> Path:
    if configured := os.environ.get("CUNLS_ROS_CACHE"):
        return Path(configured)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cunls_ros"


def assemble_source(source: str) -> str:
    """Expands each `#include "..."` from kernels/ once, so that the source's hash covers the headers."""
    included: set[str] = set()

    def expand_include(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return _INCLUDE.sub(expand_include, (_KERNELS / match[1]).read_text())

    return _INCLUDE.sub(expand_include, source)


def _has_valid_checksum(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _write_entry(path: Path, binary: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        # Loaders ignore bytes after an ELF image, so one atomic rename can write both the binary and its checksum.
        temporary_path = Path(directory, path.name)
        temporary_path.write_bytes(binary + hashlib.sha256(binary).digest())
        return temporary_path.replace(path)


@functools.cache
def _get_temporary_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="cunls_ros-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def get_cached_file(source: str, target: str, suffix: str, build: Callable[[], bytes]) -> Path:
    """The path of the cached result of `build()`. A missing or corrupt entry is rebuilt."""
    path = get_cache_directory() / (hashlib.sha256(f"{target}\n{source}".encode()).hexdigest()[:32] + suffix)
    if _has_valid_checksum(path):
        return path
    start_time = time.perf_counter()
    binary = build()
    _log.info("built %s in %.1f s", path.name, time.perf_counter() - start_time)
    try:
        return _write_entry(path, binary)
    except OSError as error:
        _log.warning("cannot write the kernel cache (%s): set CUNLS_ROS_CACHE to keep builds", error)
        return _write_entry(_get_temporary_directory() / path.name, binary)


# Computed on import: later, the files on disk may be newer than the loaded code.
_PYTHON_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py"))))).hexdigest()


def _get_qualified_name(function: Any) -> str:
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '<')}"
    if not name.startswith("cunls_ros.") or "<" in name or not inspect.isfunction(function):
        raise TypeError(f"{name} is not a top-level function of cunls_ros")
    return name


def disk_cached[**P](generate: Callable[P, Any]) -> Callable[P, Any]:
    """Caches a result on disk, as JSON, until any of the package's files changes, so that later starts skip tracing.

    Only calls on plain values and on the package's top-level functions are cached.
    """

    @functools.wraps(generate)
    def get_cached_result(*arguments: P.args, **keywords: P.kwargs) -> Any:
        def build() -> bytes:
            return json.dumps(generate(*arguments, **keywords)).encode()

        try:
            call = json.dumps([generate, arguments, keywords], default=_get_qualified_name)
        except TypeError:
            return json.loads(build())
        versions = f"{_PYTHON_DIGEST} {sys.version} {np.__version__}"
        return json.loads(get_cached_file(call, versions, ".json", build).read_bytes()[:-_CHECKSUM_BYTES])

    return get_cached_result
