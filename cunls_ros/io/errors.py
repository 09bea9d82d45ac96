"""Errors that name their source."""

from collections.abc import Iterator
from contextlib import contextmanager


class CalibrationConflictError(ValueError):
    """Calibration values are well-formed, but contradict each other or the recording."""


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Prefixes the message of a ValueError with `source`, such as a path or a topic."""
    try:
        yield
    except ValueError as error:
        error_type = CalibrationConflictError if isinstance(error, CalibrationConflictError) else ValueError
        raise error_type(f"{source}: {error}") from None
