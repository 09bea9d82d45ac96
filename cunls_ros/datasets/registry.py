"""Selects the reader for a path. To add a format, write a module that satisfies `Reader` and list it in `READERS`."""

from pathlib import Path
from typing import Any, Protocol

from cunls_ros.datasets import bag, euroc, kitti_odometry, kitti_raw, tartanair, tum_rgbd, tum_vi
from cunls_ros.datasets.source_options import SourceOptions
from cunls_ros.sensors.sequence import Sequence


class Reader(Protocol):
    DESCRIPTION: str  # the format and the files that identify it

    def can_open(self, path: Path) -> bool:
        """Decides from file names alone, so that `open` can report what is missing or invalid."""

    def open(self, path: Path, options: SourceOptions) -> Sequence: ...


# The first reader that can open a path is used.
READERS: tuple[Reader, ...] = (tartanair, tum_vi, euroc, kitti_odometry, kitti_raw, tum_rgbd, bag)


def open_sequence(path: str | Path, **options: Any) -> Sequence:
    """Opens a recording in any supported format. The keywords are the fields of `SourceOptions`."""
    path, source_options = Path(path), SourceOptions(**options)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if (reader := next((reader for reader in READERS if reader.can_open(path)), None)) is None:
        *descriptions, last_description = (reader.DESCRIPTION for reader in READERS)
        raise ValueError(f"{path} is not {', '.join(descriptions)} or {last_description}")
    if source_options.make_imu and reader is not tartanair:
        raise ValueError(f"--make-imu is for TartanAir directories, and {path} is not one")
    return reader.open(path, source_options)
