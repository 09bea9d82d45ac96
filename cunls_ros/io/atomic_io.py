"""Atomic output: a file or directory is either complete or absent."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STAGING_PREFIX = ".unfinished-"


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Sets the filename of an OSError to `path` if it has none, as after a failed write, or has a staged one."""
    try:
        yield
    except OSError as error:
        if error.filename and _STAGING_PREFIX not in str(error.filename):
            raise
        if error.errno is None and type(error) is not OSError:  # raised by a reader, whose message names its input
            raise
        raise OSError(error.errno, error.strerror or f"write failed: {error}", str(path)) from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Raises OSError if another process holds the lock. The kernel releases it when its process ends."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_stale_staging_directories(directory: Path) -> None:
    """Removes the staging directories of killed processes. Those of running processes are locked."""
    for staging_directory in directory.glob(_STAGING_PREFIX + "?" * 8):
        with suppress(OSError), _lock_directory(staging_directory):
            shutil.rmtree(staging_directory)


@contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields a temporary directory inside `directory`, so that a rename can publish its files."""
    directory.mkdir(parents=True, exist_ok=True)
    _remove_stale_staging_directories(directory)
    with ExitStack() as stack:
        # The suffix is removed only after locking, so that no other process removes the directory as stale.
        with annotate_write_errors(directory):
            unlocked_directory = Path(tempfile.mkdtemp(suffix=".new", prefix=_STAGING_PREFIX, dir=directory))
        with suppress(OSError):  # on a file system without locks, no other process can remove it either
            stack.enter_context(_lock_directory(unlocked_directory))
        staging_directory = unlocked_directory.rename(unlocked_directory.with_suffix(""))
        stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        yield staging_directory


@contextmanager
def create_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary file path, which is renamed to `path` unless an exception is raised."""
    if (path := path.resolve()).exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file")
    with annotate_write_errors(path), create_staging_directory(path.parent) as staging_directory:
        yield (staged_path := staging_directory / path.name)
        staged_path.replace(path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yields a path for a new directory, whose content moves to `path` unless an exception is raised."""
    _remove_stale_staging_directories(path := path.resolve())
    if (is_existing := path.exists()) and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not empty; remove it or choose another name")
    with (
        annotate_write_errors(path),
        create_staging_directory(path if is_existing else path.parent) as staging_directory,
    ):
        yield (staged_path := staging_directory / path.name)
        if is_existing:  # not replaced, since it may be a mount point or the shell's working directory
            for entry in list(staged_path.iterdir()):
                entry.replace(path / entry.name)
        else:
            staged_path.replace(path)
