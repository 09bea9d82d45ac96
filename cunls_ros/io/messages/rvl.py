"""The RVL format of compressed_depth_image_transport (Wilson, "Fast Lossless Depth Image Compression", 2017)."""

import numpy as np
from numpy.typing import NDArray

from cunls_ros.io.images import check_pixel_count

_SIZE_BYTES, _MAX_DIGITS = 8, 10


def _decode_varints(data: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Nibbles fill little-endian words from the top. Each has three bits, lowest first, and a continuation flag."""
    octets = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1].ravel()
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    end_indices = np.flatnonzero(nibbles < 8)
    digit_counts, values = np.diff(end_indices, prepend=-1), nibbles[end_indices].astype(np.uint32)
    pending = np.flatnonzero(digit_counts > 1)
    for offset in range(1, _MAX_DIGITS):
        values[pending] = values[pending] << 3 | nibbles[end_indices[pending] - offset] & 7
        pending = pending[digit_counts[pending] > offset + 1]
    return values


def decode_rvl(data: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """The size is followed by runs: a zero count, a nonzero count, and the zigzag-coded delta of each nonzero pixel."""
    width, height = (int.from_bytes(data[offset : offset + 4].tobytes(), "little") for offset in (0, 4))
    check_pixel_count(width, height)
    values, run_lengths = _decode_varints(data[_SIZE_BYTES:]), list[int]()
    is_delta, index, remaining_count = np.ones(len(values), bool), 0, width * height
    while remaining_count > 0 and index + 2 <= len(values):
        zero_count, nonzero_count = values[index : index + 2].tolist()
        is_delta[index : index + 2] = False
        run_lengths += zero_count, nonzero_count
        index, remaining_count = index + 2 + nonzero_count, remaining_count - zero_count - nonzero_count
    if remaining_count or not run_lengths or index > len(values):
        raise ValueError(f"the RVL image is damaged: its runs do not cover {width}x{height} pixels")
    zigzag = values[:index][is_delta[:index]].astype(np.int64)
    image = np.zeros(width * height, np.uint16)
    image[np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)] = np.cumsum(zigzag >> 1 ^ -(zigzag & 1))
    return image.reshape(height, width)
