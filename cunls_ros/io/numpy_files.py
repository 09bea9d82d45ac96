"""NumPy's .npy files."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read_array(path: Path) -> NDArray[Any]:
    try:
        # Memory mapping validates the header's shape against the file size before anything is allocated.
        return np.array(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError):
        raise ValueError("the file is damaged, or is not a NumPy array") from None
