"""Image decoding, and conversion to the tracker's inputs: 8-bit gray images, and depth in meters."""

from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cunls_ros.geometry import Camera

_MAX_PIXELS = 80_000_000
# The width of a 16-bit image's intensity window, relative to the span from its 1st to its 99th percentile.
_MIN_WINDOW_RATIO, _MAX_WINDOW_RATIO = 1.5, 4.0


def check_pixel_count(width: int, height: int) -> None:
    """Guards against decompression bombs."""
    if width * height > _MAX_PIXELS:
        raise ValueError(f"the image is {width}x{height}; the limit for a compressed image is {_MAX_PIXELS:,} pixels")


def decode_image(data: NDArray[np.uint8]) -> NDArray[Any]:
    """Decodes a PNG or JPEG, and keeps its channels and bit depth."""
    try:
        check_pixel_count(*Image.open(BytesIO(data)).size)  # reads only the header, which OpenCV cannot
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except Image.DecompressionBombError:
        raise ValueError(f"the image exceeds the limit of {_MAX_PIXELS:,} pixels for a compressed image") from None
    except (cv2.error, OSError):
        image = None
    if image is None:
        raise ValueError("the image is damaged, or is neither PNG nor JPEG")
    return image


def _convert_to_8_bits(image: NDArray[Any]) -> NDArray[Any]:
    """Maps the sensor's range to 256 levels, or a narrower window if the intensities span under a quarter of it.

    The window varies continuously with the percentiles, so the gain has no step between similar frames.
    """
    # Cameras put 10, 12 or 14 bits at the low end, where the high byte alone would be almost black.
    bit_count = max(int(image.max()).bit_length(), 8)
    bit_count += bit_count % 2
    low, high = np.percentile(image[::4, ::4], (1, 99)).tolist()
    span, sensor_range = high - low, 1 << bit_count
    ratio = float(np.interp(span, (0, sensor_range / _MAX_WINDOW_RATIO), (_MIN_WINDOW_RATIO, _MAX_WINDOW_RATIO)))
    if (width := max(ratio * span, 256)) >= sensor_range:
        return np.asarray(image >> (bit_count - 8))
    offset = min(max(round((low + high - width) / 2), 0), sensor_range - width)
    return np.asarray(((image - np.float32(offset)) * np.float32(256 / width)).clip(0, 255))


def convert_to_gray(image: NDArray[Any]) -> NDArray[np.uint8]:
    """Takes one channel, BGR or BGRA, of 8 or 16 bits."""
    if image.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"an intensity image must have 8 or 16 bits per channel, got {image.dtype}")
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    if image.dtype == np.uint16:
        image = _convert_to_8_bits(image)
    return np.ascontiguousarray(image, np.uint8)


def convert_to_meters(depth: NDArray[Any], units_per_meter: int = 1000) -> NDArray[np.float32]:
    """`units_per_meter` scales integers; floats are meters (REP-118). Zero, infinity and saturation become NaN."""
    is_integer = depth.dtype == np.uint16
    if depth.ndim != 2 or not (is_integer or depth.dtype.kind == "f"):
        raise ValueError(
            "a depth image must have one channel, 16UC1 in millimeters or 32FC1 in meters; "
            f"got shape {depth.shape} and type {depth.dtype}"
        )
    depth_m = depth / np.float32(units_per_meter) if is_integer else depth.astype(np.float32)
    depth_m[~((depth > 0) & (depth < (65535 if is_integer else np.inf)))] = np.nan
    return np.asarray(depth_m, np.float32)


def check_image_size[T: NDArray[Any]](image: T, camera: Camera) -> T:
    """Returns `image`, or raises ValueError if its size differs from the camera's."""
    if image.shape[:2] != (camera.height, camera.width):
        raise ValueError(
            f"the image is {image.shape[1]}x{image.shape[0]}, but its calibration is for {camera.width}x{camera.height}"
        )
    return image


def read_image(path: Path) -> NDArray[Any]:
    return decode_image(np.fromfile(path, np.uint8))
