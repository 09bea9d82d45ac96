"""Readers of recordings, one format per file."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cunls_ros.datasets.registry import open_sequence as open_sequence
    from cunls_ros.datasets.source_options import SourceOptions as SourceOptions
    from cunls_ros.io.calibration import load_calibration as load_calibration
    from cunls_ros.io.g2o import read_g2o as read_g2o
    from cunls_ros.io.g2o import write_g2o as write_g2o
    from cunls_ros.sensors.sequence import Frame as Frame
    from cunls_ros.sensors.sequence import Imu as Imu
    from cunls_ros.sensors.sequence import Sequence as Sequence
    from cunls_ros.sensors.sequence import Trajectory as Trajectory

# Imported on first use, so that a command that needs no images does not import OpenCV.
_MODULES = {
    **dict.fromkeys(("Frame", "Imu", "Sequence", "Trajectory"), "sensors.sequence"),
    "open_sequence": "datasets.registry",
    "SourceOptions": "datasets.source_options",
    "load_calibration": "io.calibration",
    **dict.fromkeys(("read_g2o", "write_g2o"), "io.g2o"),
}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"cunls_ros.{_MODULES[name]}"), name)
