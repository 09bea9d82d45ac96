"""Image and CompressedImage messages to arrays."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cunls_ros.io.images import convert_to_gray, convert_to_meters, decode_image
from cunls_ros.io.messages.rvl import decode_rvl

# ROS names a Bayer pattern by its first row, OpenCV by its second.
_BAYER_CODES = {
    "rggb": cv2.COLOR_BayerBG2GRAY,
    "bggr": cv2.COLOR_BayerRG2GRAY,
    "gbrg": cv2.COLOR_BayerGR2GRAY,
    "grbg": cv2.COLOR_BayerGB2GRAY,
}
_COLOR_CODES = {"rgb": cv2.COLOR_RGB2GRAY, "rgba": cv2.COLOR_RGBA2GRAY, "bgr": None, "bgra": None}
# For each encoding: the NumPy type code, the channel count, and OpenCV's conversion code if one is needed.
_ENCODINGS: dict[str, tuple[str, int, int | None]] = {
    **{f"mono{bits}": (f"u{bits // 8}", 1, None) for bits in (8, 16)},
    **{f"{bits}uc{count}": (f"u{bits // 8}", count, None) for bits in (8, 16) for count in (1, 3, 4)},
    **{f"{name}{bits}": (f"u{bits // 8}", len(name), code) for bits in (8, 16) for name, code in _COLOR_CODES.items()},
    **{f"bayer_{name}{bits}": (f"u{bits // 8}", 1, code) for bits in (8, 16) for name, code in _BAYER_CODES.items()},
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, cv2.COLOR_YUV2GRAY_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, cv2.COLOR_YUV2GRAY_YUY2)),
    "32fc1": ("f4", 1, None),
}
# Planar and semi-planar YUV begin with the luma plane. The value is the size of all planes, in half luma planes.
_PLANAR_YUV = {
    **dict.fromkeys(("nv12", "nv21", "i420", "yv12", "yuv420", "yuv420p"), 3),
    **dict.fromkeys(("nv16", "nv61", "yuv422p"), 4),
    **dict.fromkeys(("nv24", "nv42", "yuv444p"), 6),
}
_DEPTH_HEADER_BYTES = 12  # compressed_depth_image_transport: a format code and two float32 of quantization parameters
_MIN_SIDE_PX = 2


def _extract_luma(message: Any, half_plane_count: int) -> NDArray[np.uint8]:
    data = np.frombuffer(message.data, np.uint8)
    height, width, step = int(message.height), int(message.width), int(message.step)
    # Publishers that keep len(data) == height * step count the chroma planes in either the step or the height.
    if len(data) == height * step and 2 * step == width * half_plane_count:
        step = width
    elif len(data) == height * step and 2 * height % half_plane_count == 0:
        height = 2 * height // half_plane_count
    if min(height, width) < _MIN_SIDE_PX or step < width or 2 * len(data) < height * step * half_plane_count:
        raise _make_size_error(message)
    return data[: height * step].reshape(height, step)[:, :width]


def _make_size_error(message: Any) -> ValueError:
    description = f"{message.width}x{message.height} {message.encoding}"
    return ValueError(f"{len(message.data)} bytes with a step of {message.step} are not a {description} image")


def _unpack_image(message: Any) -> NDArray[Any]:
    if half_plane_count := _PLANAR_YUV.get(message.encoding.lower()):
        return _extract_luma(message, half_plane_count)
    if (encoding := _ENCODINGS.get(message.encoding.lower())) is None:
        raise ValueError(f"image encoding {message.encoding!r} is not supported; publish mono8, bgr8, 16UC1 or 32FC1")
    type_code, channel_count, conversion = encoding
    dtype, data = np.dtype((">" if message.is_bigendian else "<") + type_code), np.frombuffer(message.data, np.uint8)
    height, width, step = int(message.height), int(message.width), int(message.step)
    row_bytes = width * channel_count * dtype.itemsize
    if min(height, width) < _MIN_SIDE_PX or step < row_bytes or len(data) < height * step:
        raise _make_size_error(message)
    rows = np.ascontiguousarray(data[: height * step].reshape(height, step)[:, :row_bytes])
    image = rows.view(dtype).astype(type_code, copy=False)
    image = image.reshape((height, width, channel_count) if channel_count > 1 else (height, width))
    return image if conversion is None else cv2.cvtColor(image, conversion)


def convert_image_to_gray(message: Any) -> NDArray[np.uint8]:
    """Takes an Image or a CompressedImage."""
    return convert_to_gray(
        _unpack_image(message) if hasattr(message, "encoding") else decode_image(np.frombuffer(message.data, np.uint8))
    )


def convert_image_to_meters(message: Any) -> NDArray[np.float32]:
    """Takes a depth Image or CompressedImage. The result has NaN where there is no depth."""
    if hasattr(message, "encoding"):
        return convert_to_meters(_unpack_image(message))
    data = np.frombuffer(message.data, np.uint8)
    if "compressedDepth" not in message.format:
        return convert_to_meters(decode_image(data))
    image = (decode_rvl if "rvl" in message.format else decode_image)(data[_DEPTH_HEADER_BYTES:])
    if message.format.startswith("32FC1"):
        scale, offset = np.frombuffer(data[4:_DEPTH_HEADER_BYTES].tobytes(), "<f4")
        image = np.divide(scale, image - offset, out=np.zeros(image.shape, np.float32), where=image > max(offset, 0))
    return convert_to_meters(image)
