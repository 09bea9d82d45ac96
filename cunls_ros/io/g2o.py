"""Pose graphs in the text formats of g2o and TORO."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cunls_ros.geometry.conversions import convert_poses_to_rows, convert_rows_to_poses, is_valid_pose_row
from cunls_ros.io.atomic_io import create_file_atomically
from cunls_ros.io.errors import add_error_context
from cunls_ros.solver.pose_graph import PoseGraph

MAX_CHARACTERS = 1 << 28
ROTATION_ERRORS = ("angle", "quaternion")


class _Format(NamedTuple):
    vertex_tag: str
    edge_tag: str
    pose_size: int
    tangent_order: list[int]  # the file's index of each tangent entry; files put the translation first
    entry_order: tuple[int, ...] | None = None  # of the upper triangle's entries in a line, if not row-major
    is_toro: bool = False


_FORMATS = (
    _Format("VERTEX_SE2", "EDGE_SE2", 3, [2, 0, 1]),
    _Format("VERTEX_SE3:QUAT", "EDGE_SE3:QUAT", 7, [3, 4, 5, 0, 1, 2]),
    _Format("VERTEX2", "EDGE2", 3, [2, 0, 1], (0, 1, 4, 2, 5, 3), is_toro=True),  # xx xy yy tt xt yt
    _Format("VERTEX3", "EDGE3", 6, [3, 4, 5, 0, 1, 2], is_toro=True),
)
_TAG_ALIASES = {"VERTEX": "VERTEX2", "EDGE": "EDGE2"}
# No supported edge refers to g2o's sensor parameters, and TORO's EQUIV marks an existing edge for an optional merge.
_IGNORED_TAG = re.compile(r"PARAMS_\w+|EQUIV")
_TAGS = (*(tag for file_format in _FORMATS for tag in file_format[:2]), "FIX")
_VERTEX_ID = re.compile(r"[-+]?\d{1,19}(\.0*)?")
_MAX_MAGNITUDE = 1e100


class _Record(NamedTuple):
    line_number: int
    cells: list[str]  # after the tag


def _split_cells(line: str) -> list[str]:
    """A comma is the delimiter if one follows the tag, and otherwise the decimal mark."""
    line = line.partition("#")[0].replace('"', " ").replace(";", " ")
    return line.replace(",", " " if re.match(r"\s*[^\s,]*\s*,", line) else ".").split()


def _group_records_by_tag(text: str) -> dict[str, list[_Record]]:
    records: dict[str, list[_Record]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (cells := _split_cells(line)):
            continue
        tag, has_id = cells[0].upper(), len(cells) > 1 and _VERTEX_ID.fullmatch(cells[1])
        if (tag := _TAG_ALIASES.get(tag, tag) if has_id else tag) in _TAGS:
            records.setdefault(tag, []).append(_Record(number, cells[1:]))
        elif (records or has_id) and not _IGNORED_TAG.fullmatch(tag):  # otherwise the line is a title
            raise ValueError(f"line {number}: unknown tag {cells[0][:40]!r}; the known ones are {', '.join(_TAGS)}")
    return records


def _detect_format(records: dict[str, list[_Record]]) -> _Format:
    formats = [each for each in _FORMATS if each.vertex_tag in records or each.edge_tag in records]
    if len(formats) > 1:
        line_number = max(min(records[tag][0].line_number for tag in each[:2] if tag in records) for each in formats)
        has_one_dimension = len({len(each.tangent_order) for each in formats}) == 1
        conflict = "g2o and TORO tags" if has_one_dimension else "2-D and 3-D poses"
        raise ValueError(f"line {line_number}: the file mixes {conflict}")
    if not formats or formats[0].edge_tag not in records:
        raise ValueError(
            "there are no EDGE_SE2 or EDGE_SE3:QUAT lines, nor TORO's EDGE2 or EDGE3; the file must be UTF-8 text"
        )
    return formats[0]


def _parse_ids(records: list[_Record], count: int | None) -> Iterator[int]:
    for line_number, cells in records:
        for cell in cells[:count]:
            if not _VERTEX_ID.fullmatch(cell) or abs(value := int(cell.partition(".")[0])) >= 2**63:
                raise ValueError(f"line {line_number}: {cell[:40]!r} is not a vertex id")
            yield value


def _is_finite_number(cell: str) -> bool:
    try:
        return abs(float(cell)) < _MAX_MAGNITUDE
    except ValueError:
        return False


def _parse_table(records: list[_Record], tag: str, id_count: int, value_count: int) -> tuple[Any, Any]:
    """Each record's ids, and the values after them."""
    for line_number, cells in records:
        if len(cells) != id_count + value_count:
            raise ValueError(f"line {line_number}: {tag} needs {id_count + value_count} numbers, but has {len(cells)}")
    try:
        values = np.array([cells[id_count:] for _, cells in records], float).reshape(-1, value_count)
    except ValueError:
        values = np.full((1, 1), np.nan)
    if not (abs(values) < _MAX_MAGNITUDE).all():
        line_number, cell = next(
            (number, cell) for number, cells in records for cell in cells[id_count:] if not _is_finite_number(cell)
        )
        raise ValueError(f"line {line_number}: {cell[:40]!r} is not a finite number")
    return np.fromiter(_parse_ids(records, id_count), np.int64).reshape(-1, id_count), values


def _decode_poses(records: list[_Record], rows: Any) -> Any:
    if rows.shape[1] == 3:
        (x, y), cos, sin, zero = rows.T[:2], np.cos(rows[:, 2]), np.sin(rows[:, 2]), np.zeros(len(rows))
        return np.column_stack([cos, -sin, x, sin, cos, y, zero, zero, zero + 1]).reshape(-1, 3, 3)
    if rows.shape[1] == 6:
        from scipy.spatial.transform import Rotation

        # Roll, pitch and yaw about the fixed axes: R = Rz(yaw) Ry(pitch) Rx(roll).
        rows = np.column_stack([rows[:, :3], Rotation.from_euler("xyz", rows[:, 3:]).as_quat()])
    if not (is_valid := is_valid_pose_row(rows)).all():
        line_number, length = records[is_valid.argmin()].line_number, np.linalg.norm(rows[is_valid.argmin(), 3:])
        raise ValueError(f"line {line_number}: the quaternion's length must be 1, got {length:.4g}")
    return convert_rows_to_poses(rows)


def _encode_poses(poses: Any) -> Any:
    if poses.shape[1] == 3:
        return np.column_stack([poses[:, :2, 2], np.arctan2(poses[:, 1, 0], poses[:, 0, 0])])
    return convert_poses_to_rows(poses)


def _get_information_layout(file_format: _Format, rotation_error: str) -> tuple[Any, Any]:
    """For each entry of a `PoseGraph` information matrix: its index in the file's upper triangle, and its scale."""
    if rotation_error not in ROTATION_ERRORS:
        raise ValueError(f"rotation_error must be one of {ROTATION_ERRORS}, got {rotation_error!r}")
    order, size = file_format.tangent_order, len(file_format.tangent_order)
    indices, (rows, columns) = np.zeros((size, size), int), np.triu_indices(size)
    indices[rows, columns] = indices[columns, rows] = file_format.entry_order or np.arange(len(rows))
    # A quaternion's vector part is half the rotation vector.
    is_quaternion_error = rotation_error == "quaternion" and file_format.pose_size == 7
    scales = np.repeat([0.5, 1], 3) if is_quaternion_error else np.ones(size)
    return indices[np.ix_(order, order)], np.outer(scales, scales)


def _find_indices(sorted_ids: Any, ids: Any, line_numbers: Any, message: str) -> Any:
    """The index of each of `ids` in `sorted_ids`. `message` describes an id that is missing."""
    indices = np.searchsorted(sorted_ids, ids)
    if (is_missing := sorted_ids[np.minimum(indices, len(sorted_ids) - 1)] != ids).any():
        raise ValueError(f"line {line_numbers[is_missing.argmax()]}: vertex {ids[is_missing.argmax()]} {message}")
    return indices


def _parse_graph(records: dict[str, list[_Record]], rotation_error: str) -> PoseGraph:
    file_format = _detect_format(records)
    vertex_tag, edge_tag, pose_size = file_format[:3]
    edges, vertices, fix_records = (records.get(tag, []) for tag in (edge_tag, vertex_tag, "FIX"))
    entry_indices, scales = _get_information_layout(file_format, rotation_error)
    edge_lines, entry_count = np.array([record.line_number for record in edges]), entry_indices.max() + 1
    if file_format.is_toro and all(len(cells) == 2 + pose_size for _, cells in edges):  # no information is given
        identity = [str(int(index in entry_indices.diagonal())) for index in range(entry_count)]
        edges = [_Record(line_number, cells + identity) for line_number, cells in edges]
    edge_ids, edge_values = _parse_table(edges, edge_tag, 2, pose_size + entry_count)
    vertex_ids, vertex_values = _parse_table(vertices, vertex_tag, 1, pose_size)
    order = np.argsort(vertex_ids := vertex_ids[:, 0], kind="stable")
    sorted_vertex_ids = vertex_ids[order]
    if len(duplicates := order[1:][np.diff(sorted_vertex_ids) == 0]):
        index = duplicates[0]
        raise ValueError(f"line {vertices[index].line_number}: vertex {vertex_ids[index]} is given twice")
    connected_ids = set(edge_ids.ravel().tolist())
    ids = np.array(sorted({*connected_ids, *vertex_ids.tolist()}))
    fixed_ids = np.fromiter(_parse_ids(fix_records, None), np.int64)
    fix_lines = [line_number for line_number, cells in fix_records for _ in cells]
    fixed, poses = _find_indices(ids, fixed_ids, fix_lines, "is not in the graph"), None
    if vertices:
        _find_indices(sorted_vertex_ids, fixed_ids, fix_lines, f"has no {vertex_tag} line")
        anchor_ids = connected_ids.intersection(fixed_ids.tolist()) or {min(connected_ids)}
        # A file may give poses for only its fixed vertices.
        if connected_ids.intersection(vertex_ids.tolist()) not in (anchor_ids, set()):
            _find_indices(sorted_vertex_ids, edge_ids.ravel(), np.repeat(edge_lines, 2), f"has no {vertex_tag} line")
        vertex_poses = _decode_poses(vertices, vertex_values)
        poses = np.tile(np.eye(vertex_poses.shape[1]), (len(ids), 1, 1))
        poses[np.searchsorted(ids, vertex_ids)] = vertex_poses
    steps = _decode_poses(edges, edge_values[:, :pose_size])
    information = edge_values[:, pose_size + entry_indices] * scales
    return PoseGraph(np.searchsorted(ids, edge_ids), steps, information, poses, fixed=fixed, ids=ids, lines=edge_lines)


def read_g2o(path: str | Path, rotation_error: str = "angle") -> PoseGraph:
    """Reads a g2o or TORO file.

    `rotation_error` is the residual that EDGE_SE3:QUAT's information refers to: "angle" (GTSAM) or "quaternion" (g2o).
    """
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file, add_error_context(path):
        if len(text := file.read(MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
            raise ValueError(f"a g2o file may have at most {MAX_CHARACTERS >> 20} MiB")
        return _parse_graph(_group_records_by_tag(text), rotation_error)


def _format_lines(tag: str, ids: Any, values: Any) -> list[str]:
    line_format = f"{tag}{' %d' * ids.shape[1]}{' %.15g' * values.shape[1]}\n"
    return [line_format % (*row_ids, *row) for row_ids, row in zip(ids.tolist(), values.tolist(), strict=True)]


def write_g2o(path: str | Path, graph: PoseGraph, rotation_error: str = "angle") -> None:
    """Writes the file atomically."""
    file_format = _FORMATS[graph.group.dimension == 6]
    entry_indices, scales = _get_information_layout(file_format, rotation_error)
    triangles = np.empty((len(graph.edges), entry_indices.max() + 1))
    triangles[:, entry_indices] = graph.information / scales
    lines = []
    if graph.poses is not None:
        lines += _format_lines(file_format.vertex_tag, graph.ids[:, None], _encode_poses(graph.poses))
    lines += [f"FIX {vertex_id:d}\n" for vertex_id in graph.ids[graph.fixed]]
    edge_values = np.column_stack([_encode_poses(graph.steps), triangles])
    lines += _format_lines(file_format.edge_tag, graph.ids[graph.edges], edge_values)
    with create_file_atomically(Path(path)) as staged_path:
        staged_path.write_text("".join(lines), "utf-8")
