"""One frame's feature matches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_MATCHES = 20_000


@dataclass(frozen=True, eq=False)
class Matches:
    """One frame's tracked features, in raw pixels, with NaN where there is no measurement.

    An id identifies one track. `depths` are z-depths in meters, and `levels` pyramid levels.
    """

    stamp_ns: int
    ids: NDArray[np.integer[Any]]
    pixels: NDArray[np.floating[Any]]
    right_pixels: NDArray[np.floating[Any]] | None = None
    depths: NDArray[np.floating[Any]] | None = None
    levels: NDArray[np.integer[Any]] | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        values["stamp_ns"], values["ids"] = int(self.stamp_ns), np.asarray(self.ids, np.int64).ravel()
        if (count := len(self.ids)) > MAX_MATCHES:
            raise ValueError(f"ids has {count} matches; the limit for one frame is {MAX_MATCHES}")
        for name, shape in (
            ("pixels", (count, 2)),
            ("right_pixels", (count, 2)),
            ("depths", (count,)),
            ("levels", (count,)),
        ):
            if values[name] is not None:
                array = values[name] = np.asarray(values[name])
                if array.shape != shape:
                    if array.shape != (math.prod(shape),):
                        raise ValueError(f"{name} has shape {array.shape}, but there are {count} ids")
                    values[name] = array.reshape(shape)
