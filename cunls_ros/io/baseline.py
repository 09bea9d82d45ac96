"""Checks of a stereo baseline, against its plausible range and against a second source."""

import numpy as np

from cunls_ros.io.errors import CalibrationConflictError
from cunls_ros.sensors.sequence import Floats

MIN_BASELINE_M, _MAX_BASELINE_M = 1e-3, 10.0
# A URDF's nominal geometry differs this much from a calibration of the same pair.
_LENGTH_TOLERANCE, _DIRECTION_TOLERANCE_RAD = 0.03, np.radians(10)


def _format_position(position: Floats) -> str:
    coordinates = ", ".join(f"{value:.4g}" for value in position.round(6) + 0.0)
    return f"{np.linalg.norm(position):.4g} m (right camera at {coordinates})"


def check_baseline_range(left_T_right: Floats, source: str) -> None:
    if (length_m := np.linalg.norm(left_T_right[:3, 3])) > _MAX_BASELINE_M:
        raise CalibrationConflictError(
            f"{source} gives a stereo baseline of {length_m:.4g} m, and the limit is {_MAX_BASELINE_M:g} m; "
            f"if that is in millimeters, it must be {length_m / 1000:.4g}"
        )


def check_baselines_agree(first: Floats, first_source: str, second: Floats, second_source: str) -> None:
    """`first` and `second` are left_T_right from two sources."""
    positions = first[:3, 3], second[:3, 3]
    shorter_m, longer_m = sorted(float(np.linalg.norm(position)) for position in positions)
    if longer_m > 500 * shorter_m:
        hint = "both must be in meters, not millimeters"
    elif longer_m > (1 + _LENGTH_TOLERANCE) * shorter_m:
        hint = "correct one of them"
    elif positions[0] @ positions[1] < np.cos(_DIRECTION_TOLERANCE_RAD) * shorter_m * longer_m:
        hint = "check the sign, that left and right are not swapped, and that the cameras' frames are optical frames"
    else:
        return
    raise CalibrationConflictError(
        f"the stereo baseline is contradictory: {first_source} gives {_format_position(positions[0])}, "
        f"but {second_source} gives {_format_position(positions[1])}; {hint}"
    )
