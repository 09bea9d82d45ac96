"""Delimited tables of numbers, as programs and spreadsheets write them."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cunls_ros.io.columns import Column, apply_unit_row, assign_by_position, match_header
from cunls_ros.io.errors import add_error_context
from cunls_ros.sensors.sequence import Floats, Stamps

_BLOCK_ROW_COUNT, _MAX_PREAMBLE_LINES = 4000, 100
_PRECISION_ROW_COUNT, _DECIMAL_COUNT_TOLERANCE = 20, 4  # shortest round-trip formatting varies by a few digits
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # excludes a spreadsheet's error values, such as #DIV/0!
_NUMBER = re.compile(r"[-+]?(\d[\d.,\s]*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
_SNIFFER = csv.Sniffer()
_SNIFFER.preferred = [";", "\t", ",", " "]  # the comma comes late, since it may be the decimal mark


@dataclass(frozen=True)
class _Schema:
    """What the lines up to the first data row say about a table."""

    columns: dict[str, Column]
    delimiter: str
    cell_count: int
    preamble_line_count: int
    unused_header_cells: tuple[str, ...] = ()


class Block:
    """Consecutive rows, stored by column. A parse error names the line and the cell."""

    def __init__(self, path: Path, schema: _Schema, numbered_rows: list[tuple[int, list[str]]]) -> None:
        self.path, self.unused_header_cells, self._schema = path, schema.unused_header_cells, schema
        self.line_numbers, rows = zip(*numbered_rows, strict=True)
        count = schema.cell_count
        for index, row in enumerate(rows):
            if len(row) > count and (any(row[count:]) or len(row) > count + 1):
                raise self.make_error(index, f"more than {count} cells; is the comma also the decimal mark?")
        cells = list(zip(*(row if len(row) == count else (row + [""] * count)[:count] for row in rows), strict=True))
        self.columns: dict[str, tuple[str, ...]] = {name: cells[each.index] for name, each in schema.columns.items()}

    def make_error(self, row_index: int, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.line_numbers[row_index]}: {message}")

    def parse_floats(self, *names: str) -> Floats:
        """One column for each name, in SI units, with NaN for an empty cell."""

        def parse_cell(cell: str) -> float:
            return float(self._replace_decimal_comma(cell).strip() or "nan")

        columns = self._schema.columns
        values = [self._parse(name, parse_cell, float, "a number") * columns[name].scale for name in names]
        return np.column_stack(values) if names else np.empty((len(self.line_numbers), 0))

    def parse_integers(self, name: str, empty_value: int | None = None) -> Stamps:
        """Parses without rounding to float64, so that stamps in nanoseconds keep all their digits."""
        scale = int(self._schema.columns[name].scale)

        def parse_cell(cell: str) -> int:
            if empty_value is not None and not cell.strip():
                return empty_value
            value = Decimal(self._replace_decimal_comma(cell))
            if scale > 1 and int(value.as_tuple().exponent) <= 0:
                value = (value * scale).to_integral_value()
            elif scale > 1:
                raise ValueError(cell)
            # A spreadsheet saves a stamp as 1.40364E+18, which loses its last digits.
            if abs(value) >= 2**63 or value != int(value) or int(value.as_tuple().exponent) > 4:
                raise ValueError(cell)
            return int(value)

        expected = "a decimal number with all its digits" if scale > 1 else "an integer with all its digits"
        if name.startswith("timestamp"):
            expected += ", in nanoseconds unless the header gives a unit such as [s]"
        return self._parse(name, parse_cell, int, expected)

    def _replace_decimal_comma(self, cell: str) -> str:
        return cell.replace(",", ".") if self._schema.delimiter == ";" else cell

    def _parse[T: (int, float)](
        self, name: str, parse_cell: Callable[[str], T], value_type: type[T], expected: str
    ) -> np.ndarray:
        """`value_type` itself is the fast path; `parse_cell` handles every other valid cell."""
        cells, parse_fast = self.columns[name], value_type if self._schema.columns[name].scale == 1 else parse_cell
        try:
            return np.array([parse_fast(cell) if cell else parse_cell(cell) for cell in cells], value_type)
        except (ValueError, ArithmeticError):
            values = np.empty(len(cells), value_type)
        for index, cell in enumerate(cells):
            try:
                values[index] = parse_cell(cell)
            except (ValueError, ArithmeticError):
                raise self.make_error(index, f"{name} must be {expected}, but is {cell[:40]!r}") from None
        return values


def _detect_delimiter(line: str) -> str:
    try:
        return _SNIFFER.sniff(line[:1000], "".join(_SNIFFER.preferred)).delimiter
    except csv.Error:  # the line has one cell
        return " "


def _split_cells(line: str) -> list[str]:
    return next(csv.reader([line.strip(" \n")], delimiter=_detect_delimiter(line), skipinitialspace=True), [])


def _split_header(line: str) -> list[str]:
    """If the delimiter is the space, a unit in brackets stays with the preceding name."""
    line = line.lstrip("#% ")
    if _detect_delimiter(line) == " ":
        line = re.sub(r"\s*(\[.*?\]|\(.*?\))", lambda unit: unit[1].replace(" ", ""), line)
    return _split_cells(line)


def _is_data_row(line: str, is_below_header: bool) -> bool:
    """Below the header one number suffices, so that a corrupt first row is not skipped as a title."""
    if _COMMENT.match(line) or not (cells := [cell.strip() for cell in _split_cells(line) if cell.strip()]):
        return False
    is_numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    return any(map(_NUMBER.match, cells)) if is_below_header else 2 * sum(is_numeric) + is_numeric[0] > len(cells)


def _make_positional_schema(preamble: list[str], first_row: str, names: tuple[str, ...]) -> _Schema:
    """A last preamble line with a cell for each name is a header: it must not contradict the order of `names`."""
    delimiter = _detect_delimiter(first_row)
    last_line = next((line for line in reversed(preamble) if any(_split_cells(line))), "")
    header = _split_header(last_line)
    is_header = _detect_delimiter(last_line.lstrip("#% ")) == delimiter and len(header) >= len(names)
    cell_count = len(header) if is_header and delimiter == "," else max(len(_split_cells(first_row)), len(names))
    return _Schema(assign_by_position(header if is_header else [], names), delimiter, cell_count, len(preamble))


def _read_schema(
    path: Path, lines: Iterator[str], names: tuple[str, ...], optional_names: tuple[str, ...], needs_header: bool
) -> tuple[_Schema, str]:
    """Consumes the preamble and the first data row, which is returned with the schema."""
    preamble: list[str] = []
    header: list[str] = []
    columns: dict[str, Column] | None = None
    for line in islice(lines, _MAX_PREAMBLE_LINES):
        if _is_data_row(line, is_below_header=bool(columns)):
            break
        preamble.append(line)
        if columns:
            columns = apply_unit_row(_split_header(line), columns)
        else:
            with add_error_context(f"{path}, line {len(preamble)}"):
                columns = match_header(header := _split_header(line), names, optional_names)
    else:
        raise ValueError(f"{path} has no rows of numbers; it must be a table saved as UTF-8 text")
    if columns:
        used_indices = {column.index for column in columns.values()}
        unused_cells = tuple(cell for index, cell in enumerate(header) if index not in used_indices)
        return _Schema(columns, _detect_delimiter(line), len(header), len(preamble), unused_cells), line
    if needs_header:
        raise ValueError(f"{path} needs a header line with the columns {','.join(names)}")
    with add_error_context(path):
        return _make_positional_schema(preamble, line, names), line


def _count_decimals(cell: str) -> int:
    match = re.fullmatch(r"\s*[-+]?\d+[.,](\d*)(e[-+]?\d+)?\s*", cell, re.IGNORECASE)
    return len(match[1]) if match else 0


def _get_truncation_error(rows: list[list[str]], is_terminated: bool, columns: dict[str, Column]) -> str | None:
    """Compares the last row with the preceding ones. A terminated row with only a stamp is an empty frame."""
    *previous_rows, last_row = rows
    names = {column.index: name for name, column in columns.items()}
    cell_count = min((len(row) for row in previous_rows if len(row) > 1), default=max(names) + 1)
    if (count := len(last_row)) < cell_count and not (is_terminated and count == 1):
        return f"{names.get(count, f'cell {count + 1}')} is missing ({count} of {cell_count} cells)"
    if is_terminated or len(previous_rows) < _PRECISION_ROW_COUNT or (index := count - 1) not in names:
        return None
    decimal_counts = {_count_decimals(row[index]) if index < len(row) else 0 for row in previous_rows}
    if _count_decimals(last_row[index]) < min(decimal_counts) - _DECIMAL_COUNT_TOLERANCE * (len(decimal_counts) > 1):
        return f"{names[index]} is {last_row[index]!r}, with fewer decimals than in the rows above and no line ending"
    return None


def _read_rows(path: Path, lines: Iterable[str], schema: _Schema) -> Iterator[tuple[int, list[str]]]:
    """Yields (line number, cells) for each data row. Raises ValueError at the end if the last row is truncated."""
    last_line, line_number, is_terminated = "", 0, True
    stripped_lines = ((last_line := line).strip(" \n") for line in lines)
    reader = csv.reader(stripped_lines, delimiter=schema.delimiter, skipinitialspace=True)
    recent_rows: deque[list[str]] = deque(maxlen=_PRECISION_ROW_COUNT + 1)
    for row in reader:
        if any(row) and not _COMMENT.match(row[0]):
            recent_rows.append(row)
            line_number, is_terminated = schema.preamble_line_count + reader.line_num, last_line.endswith("\n")
            yield line_number, row
    if recent_rows and (error := _get_truncation_error(list(recent_rows), is_terminated, schema.columns)):
        raise ValueError(f"{path}, line {line_number}: {error}; the last row is truncated, so complete or remove it")


def read_blocks(
    path: Path, names: tuple[str, ...], optional_names: tuple[str, ...] = (), *, needs_header: bool = False
) -> Iterator[Block]:
    """Streams the named columns: by the header if it has all of `names`, and otherwise in the order of `names`.

    Title lines above the first data row are skipped, as are blank rows and `#` comments anywhere.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            schema, first_row = _read_schema(path, file, names, optional_names, needs_header)
            rows = _read_rows(path, chain([first_row], file), schema)
            while numbered_rows := list(islice(rows, _BLOCK_ROW_COUNT)):
                yield Block(path, schema, numbered_rows)
        except csv.Error as error:
            raise ValueError(f"{path} is not a table: {error}") from None


def read_time_series(path: Path, names: tuple[str, ...], stamp_name: str = "timestamp") -> tuple[Stamps, Floats]:
    """Reads a stamp column and the named columns. An empty cell is an error, but `nan` is a valid value.

    `stamp_name` selects the unit of a stamp column without one: "timestamp" for nanoseconds, "time_s" for seconds.
    """
    stamps_ns, values = [], []
    for block in read_blocks(path, (stamp_name, *names)):
        stamps_ns.append(block.parse_integers(stamp_name))
        values.append(block.parse_floats(*names))
        for name in names:
            if "" in block.columns[name]:
                raise block.make_error(block.columns[name].index(""), f"{name} is missing")
    return np.concatenate(stamps_ns), np.concatenate(values)
