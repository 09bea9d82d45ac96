"""Frames of the formats that store one image per file."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cunls_ros.geometry import Camera
from cunls_ros.io.csv_reader import read_blocks
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.images import check_image_size, convert_to_gray, read_image
from cunls_ros.sensors.pairing import pair_images
from cunls_ros.sensors.rig import Rig
from cunls_ros.sensors.sequence import Frame, FrameDecoder

type DepthReader = Callable[[Path], NDArray[np.float32]]
type StampedPaths = list[tuple[int, Path]]


class FramePaths(NamedTuple):
    stamp_ns: int
    left: Path
    secondary: Path | None  # the right or the depth image


def read_image_list(list_path: Path, image_directory: Path, stamp_name: str = "timestamp") -> StampedPaths:
    """Reads a table of stamps and file names. The names are relative to `image_directory`."""
    images = []
    for block in read_blocks(list_path, (stamp_name, "filename")):
        for index, stamp_ns in enumerate(block.parse_integers(stamp_name).tolist()):
            if not (path := image_directory / block.columns["filename"][index].strip()).is_file():
                raise FileNotFoundError(f"{list_path}, line {block.line_numbers[index]}: there is no image {path}")
            images.append((stamp_ns, path))
    return images


def find_numbered_files(directory: Path) -> dict[int, Path]:
    """The images and arrays named like `000012.png` or `000012_left.png`, by frame number in increasing order."""
    paths = (path for path in directory.glob("[0-9]*") if path.suffix.lower() in (".png", ".jpg", ".npy"))
    return dict(sorted((int(number), path) for path in paths if (number := path.stem.partition("_")[0]).isdecimal()))


def read_image_size(path: Path) -> tuple[int, int]:
    """The width and the height."""
    with add_error_context(path):
        height, width = read_image(path).shape[:2]
    return width, height


def pair_by_stamp(left_images: StampedPaths, secondary_images: StampedPaths, tolerance_ns: int) -> list[FramePaths]:
    images = [(stamp_ns, True, path) for stamp_ns, path in left_images]
    images += [(stamp_ns, False, path) for stamp_ns, path in secondary_images]
    return [FramePaths(*frame) for frame in pair_images(sorted(images), tolerance_ns)]


def _read_gray_image(path: Path, camera: Camera) -> NDArray[np.uint8]:
    with add_error_context(path):
        return check_image_size(convert_to_gray(read_image(path)), camera)


def _decode_frame(rig: Rig, paths: FramePaths, read_depth: DepthReader | None) -> Frame:
    left = _read_gray_image(paths.left, rig.left)
    if paths.secondary and rig.right:
        return Frame(paths.stamp_ns, left, _read_gray_image(paths.secondary, rig.right))
    if paths.secondary and read_depth:
        with add_error_context(paths.secondary):
            return Frame(paths.stamp_ns, left, depth=check_image_size(read_depth(paths.secondary), rig.left))
    return Frame(paths.stamp_ns, left)


def make_decoder_factory(
    rig: Rig, frames: list[FramePaths], read_depth: DepthReader | None = None
) -> Callable[[], Iterator[FrameDecoder]]:
    """`read_depth` returns meters. It reads the secondary images if the rig has no right camera."""
    return lambda: (partial(_decode_frame, rig, paths, read_depth) for paths in frames)
