"""The tracks file: one row for each match, and a row with only a stamp for a frame without matches."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cunls_ros.io.atomic_io import create_file_atomically
from cunls_ros.io.csv_reader import Block, read_blocks
from cunls_ros.io.errors import add_error_context
from cunls_ros.sensors.measurements import MAX_MATCHES, Matches

_REQUIRED_COLUMNS, _OPTIONAL_COLUMNS = ("timestamp_ns", "id", "u", "v"), ("u_right", "v_right", "depth", "level")
_VALUE_COLUMNS = (*_REQUIRED_COLUMNS[2:], *_OPTIONAL_COLUMNS)
_ROW_DTYPE = np.dtype([("stamp_ns", np.int64), ("id", np.int64), ("values", np.float32, len(_VALUE_COLUMNS))])
_RANGE_HEADER = re.compile(r"right|disparity|depth|range|^[uvxy]_?(r|\d|cam\d)$|^[zd]$", re.IGNORECASE)
_NO_ID = np.iinfo(np.int64).min


def _format_frame(matches: Matches) -> str:
    if not (count := len(matches.ids)):
        return f"{matches.stamp_ns}{',' * (1 + len(_VALUE_COLUMNS))}\n"
    arrays = ((matches.pixels, 2), (matches.right_pixels, 2), (matches.depths, 1), (matches.levels, 1))
    values = np.column_stack([np.full((count, width), np.nan) if array is None else array for array, width in arrays])
    row_format = f"{matches.stamp_ns},%d{',%.9g' * len(_VALUE_COLUMNS)}\n"  # nine digits round-trip a float32
    rows = zip(matches.ids.tolist(), values.tolist(), strict=True)
    return "".join(row_format % (track_id, *cells) for track_id, cells in rows).replace("nan", "")


def write_tracks(path: str | Path, frames: Iterable[Matches]) -> None:
    with create_file_atomically(Path(path)) as staged_path, staged_path.open("w", encoding="ascii") as file:
        file.write(",".join((*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)) + "\n")
        file.writelines(map(_format_frame, frames))


def _check_columns(block: Block) -> None:
    if ("u_right" in block.columns) != ("v_right" in block.columns):
        raise ValueError(f"{block.path} needs both u_right and v_right, or neither")
    unused_cells = list(filter(_RANGE_HEADER.search, block.unused_header_cells))
    if unused_cells and not block.columns.keys() & {"u_right", "depth"}:
        raise ValueError(
            f"{block.path}: the header has {','.join(unused_cells)}, but right pixels must be named u_right and "
            "v_right, and z-depth must be named depth"
        )


def _parse_rows(block: Block) -> NDArray[np.void]:
    rows = np.empty(len(block.line_numbers), _ROW_DTYPE)
    rows["stamp_ns"], rows["id"] = block.parse_integers("timestamp_ns"), block.parse_integers("id", _NO_ID)
    values = np.full((len(rows), len(_VALUE_COLUMNS)), np.nan)
    for index, name in enumerate(_VALUE_COLUMNS):
        if name in block.columns:
            values[:, index] = block.parse_floats(name)[:, 0]
    has_id, levels = rows["id"] != _NO_ID, np.nan_to_num(values[:, 5])
    for is_invalid, name, message in (
        (~has_id & np.isfinite(values[:, :2]).any(axis=1), "id", "a match needs an id"),
        (has_id & ((rows["id"] < 0) | (rows["id"] >= 2**32)), "id", "id must be from 0 to 4294967295"),
        (levels != levels.clip(0, 255).round(), "level", "level must be an integer from 0 to 255"),
    ):
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise block.make_error(index, f"{message}, got {block.columns[name][index]!r}")
    rows["values"] = np.where(np.abs(values) < np.finfo(np.float32).max, values, np.nan)
    return rows


def _make_matches(rows: NDArray[np.void]) -> Matches:
    match_rows = rows[rows["id"] != _NO_ID]
    values = match_rows["values"]
    has_column = np.isfinite(values).any(axis=0)
    return Matches(
        int(rows["stamp_ns"][0]),
        match_rows["id"].copy(),
        values[:, :2].copy(),
        values[:, 2:4].copy() if has_column[2] else None,
        values[:, 4].copy() if has_column[4] else None,
        np.nan_to_num(values[:, 5]).astype(np.uint8) if has_column[5] else None,
    )


def read_tracks(path: str | Path) -> Iterator[Matches]:
    """Streams the frames. Consecutive rows with the same stamp form a frame."""
    pending_rows = np.empty(0, _ROW_DTYPE)
    for block in read_blocks(Path(path), _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, needs_header=True):
        _check_columns(block)
        rows = np.concatenate([pending_rows, _parse_rows(block)])
        *complete_frames, pending_rows = np.split(rows, np.flatnonzero(np.diff(rows["stamp_ns"])) + 1)
        with add_error_context(path):
            if len(pending_rows) > MAX_MATCHES:
                raise ValueError(f"the frame at {pending_rows['stamp_ns'][0]} has more than {MAX_MATCHES} matches")
            frames = [_make_matches(frame_rows) for frame_rows in complete_frames]
        yield from frames
    yield _make_matches(pending_rows)
