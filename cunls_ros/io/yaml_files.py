"""YAML as ROS, Kalibr and OpenCV write it."""

import re
import reprlib
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

type Section = dict[Any, Any]

_MAX_YAML_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Also reads `1e-4` as a number, as ROS does, and OpenCV's matrices."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:opencv-matrix", _Loader.construct_yaml_map)  # type: ignore[type-var]


def read_yaml(path: Path) -> Section:
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise ValueError(f"{path} exceeds the limit of {_MAX_YAML_BYTES >> 20} MiB for a YAML file")
    # OpenCV's first line is not a valid YAML directive, and title lines are not YAML.
    text = re.sub(r"^%YAML[: ].*", "", path.read_text("utf-8-sig", "replace"), count=1, flags=re.MULTILINE)
    text = re.sub(r"\A(\w[^:\n]*\n|\n)+", lambda titles: "\n" * titles[0].count("\n"), text)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ValueError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{path} is not YAML text in UTF-8") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} has no `name: value` lines")
    return content


def get_numbers(section: Section, key: str, count: int | None) -> NDArray[np.float64]:
    """A scalar, a list, a list of rows or a matrix with a `data` entry, flattened."""
    if (value := section.get(key)) is None:
        raise ValueError(f"{key} is missing")
    value = value.get("data") if isinstance(value, dict) else value
    rows: list[list[Any]] = [
        row if isinstance(row, list) else [row] for row in (value if isinstance(value, list) else [value])[:17]
    ]
    try:
        numbers: NDArray[np.float64] = np.array([float(cell) for row in rows for cell in row])
    except (TypeError, ValueError):
        raise ValueError(f"{key} must contain only numbers, got {reprlib.repr(value)}") from None
    if not np.isfinite(numbers).all() or count not in (None, len(numbers)):
        raise ValueError(f"{key} must contain {count or 'only'} finite numbers, got {reprlib.repr(value)}")
    return numbers
