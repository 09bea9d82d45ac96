"""The names and units that table headers give to known columns."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# Each unit's scale to nanoseconds or to SI units. The keys have no punctuation.
_TIME_UNITS = {
    **dict.fromkeys(("ns", "nsec", "nanosec", "nanoseconds"), 1.0),
    **dict.fromkeys(("us", "μs", "usec", "microseconds"), 1e3),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e6),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1e9),
}
_RATE_UNITS = {
    **dict.fromkeys(("rads", "rads1", "radsec", "radps", "rad"), 1.0),
    **dict.fromkeys(("degs", "degs1", "degsec", "degps", "dps", "deg"), math.pi / 180),
}
_ACCELERATION_UNITS = {**dict.fromkeys(("ms2", "mss", "mps2", "msec2"), 1.0), "g": 9.80665, "mg": 9.80665e-3}
_LENGTH_UNITS = {**dict.fromkeys(("m", "metres", "meters"), 1.0), "cm": 1e-2, "mm": 1e-3}

_PREFIX = "(?:field|imu|pose|transform)*"  # as in `field.pose.position.x`, which `rostopic echo -p` writes
_STAMP = "t|ts|time|timestamp|(?:header)?stamp"
_GYRO = "w|g|wm|wrss|omega|gyr|gyro|gyroscope|angular(?:velocity|rate)|angvel"
_ACCEL = "a|am|arss|acc|accel|accelerometer|(?:linear)?acceleration|linacc"
_POSITION = "|p|t|prsr|pos|position|translation"
_QUATERNION = "q|qrs|quat|quaternion|orientation|rotation|rot|ori"
# Columns that no reader uses. They contradict a positional reading.
_UNUSED_COLUMN = re.compile(
    _PREFIX + "(?:(?:mag|magnetometer|m|v|vel|velocity|euler|r|q|quat|orientation)[wxyz]|q4|roll|pitch|yaw|temp.*"
    "|(?:header)?seq|index|frame(?:id)?|n?secs?|nanosec)"
)
_BRACKETS = re.compile(r"\[(.*)\]|\((.*)\)")


@dataclass(frozen=True)
class _ColumnType:
    pattern: str
    units: Mapping[str, float] = field(default_factory=dict)
    default_scale: float = 1.0  # if the header gives no unit


def _make_axis_types(name_format: str, axes: str, quantity: str, units: Mapping[str, float]) -> dict[str, _ColumnType]:
    return {name_format.format(axis): _ColumnType(f"(?:{quantity}){axis}|{axis}(?:{quantity})", units) for axis in axes}


_COLUMN_TYPES = {
    **dict.fromkeys(("timestamp", "timestamp_ns"), _ColumnType(_STAMP, _TIME_UNITS)),
    "time_s": _ColumnType(_STAMP, _TIME_UNITS, _TIME_UNITS["s"]),
    **_make_axis_types("w_RS_S_{}", "xyz", _GYRO, _RATE_UNITS),
    **_make_axis_types("a_RS_S_{}", "xyz", _ACCEL, _ACCELERATION_UNITS),
    **_make_axis_types("p_RS_R_{}", "xyz", _POSITION, _LENGTH_UNITS),
    **_make_axis_types("t{}", "xyz", _POSITION, _LENGTH_UNITS),
    **_make_axis_types("q_RS_{}", "wxyz", _QUATERNION, {}),
    **_make_axis_types("q{}", "wxyz", _QUATERNION, {}),
    **_make_axis_types("{}", "uv", "l|left", {}),
    **_make_axis_types("{}_right", "uv", "r|right", {}),
    "filename": _ColumnType("file|image|imagename|name"),
    "id": _ColumnType("(?:track|feature|landmark)id"),
    "depth": _ColumnType("depth", _LENGTH_UNITS),
    "level": _ColumnType("octave|pyramidlevel"),
}


@dataclass(frozen=True)
class Column:
    """A column's index, and the factor from its unit to nanoseconds or SI units."""

    index: int
    scale: float = 1.0


def _strip_punctuation(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold().replace("°", "deg").replace("²", "2").replace("¹", "1"))


def _split_unit(cell: str) -> tuple[str, str]:
    """The cell's name and the unit in its brackets, both without case or punctuation."""
    brackets = _BRACKETS.search(cell)
    return _strip_punctuation(_BRACKETS.sub("", cell)), _strip_punctuation(brackets[0] if brackets else "")


def _get_units(name: str) -> Mapping[str, float]:
    return _COLUMN_TYPES[name].units if name in _COLUMN_TYPES else {}


def _match_name(name: str, cell: str) -> tuple[int, str] | None:
    """If the cell denotes the column, the rank of the match (0 is best) and the cell's unit."""
    text, unit = _split_unit(cell)
    if text == _strip_punctuation(name):
        return 0, unit
    if name not in _COLUMN_TYPES:
        return None
    pattern = f"{_PREFIX}(?:{_COLUMN_TYPES[name].pattern})({'|'.join(_get_units(name))}|)"
    match = re.fullmatch(pattern, text)
    # A message's header stamp is the time of measurement; the `%time` column is the time of recording.
    return (1 if "stamp" in text else 2, unit or match[1]) if match else None


def _get_scale(name: str, cell: str, unit: str) -> float:
    if not unit or not (units := _get_units(name)):
        return _COLUMN_TYPES[name].default_scale if name in _COLUMN_TYPES else 1.0
    if unit not in units:
        raise ValueError(f"the unit of header cell {cell!r} is not valid for {name}; use one of {', '.join(units)}")
    return units[unit]


def match_header(cells: list[str], names: tuple[str, ...], optional_names: tuple[str, ...]) -> dict[str, Column] | None:
    """The columns, if the cells name all of `names`."""
    matches = {
        name: sorted(
            (match[0], index, match[1]) for index, cell in enumerate(cells) if (match := _match_name(name, cell))
        )
        for name in (*names, *optional_names)
    }
    if not all(matches[name] for name in names):
        return None
    columns = {}
    for name, candidates in matches.items():
        if not candidates:
            continue
        (rank, index, unit), *other_candidates = candidates
        if other_candidates and other_candidates[0][0] == rank:
            other_cell = cells[other_candidates[0][1]]
            raise ValueError(f"header cells {cells[index]!r} and {other_cell!r} both denote {name}; rename one")
        columns[name] = Column(index, _get_scale(name, cells[index], unit))
    return columns


def apply_unit_row(cells: list[str], columns: dict[str, Column]) -> dict[str, Column]:
    """Applies the units in a line below the header. A cell that is not a unit of its column is ignored."""
    units = dict(enumerate(map(_strip_punctuation, cells)))
    return {
        name: Column(column.index, _get_units(name).get(units.get(column.index, ""), column.scale))
        for name, column in columns.items()
    }


def assign_by_position(cells: list[str], names: tuple[str, ...]) -> dict[str, Column]:
    """The columns in the order of `names`. Raises ValueError if a header cell contradicts that order."""
    columns = {name: Column(index, _get_scale(name, "", "")) for index, name in enumerate(names)}
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        text, unit = _split_unit(cell)
        if match := _match_name(name, cell):
            unit = match[1]
        elif name in _COLUMN_TYPES and (
            _UNUSED_COLUMN.fullmatch(text) or any(_match_name(each, cell) for each in names)
        ):
            raise ValueError(
                f"the header {','.join(cells)!r} has {cell!r} in column {index + 1}, where {name} is expected; "
                f"name the columns {','.join(names)}, in any order"
            )
        columns[name] = Column(index, _get_scale(name, cell, unit))
    return columns
