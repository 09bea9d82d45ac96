"""Configuration files: ROS parameter files, or flat YAML."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from cunls_ros.config import Config
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.yaml_files import Section, read_yaml

_QOS_KEY, _PARAMETERS_KEY = "qos_overrides", "ros__parameters"
ROS_RESERVED_PARAMETERS = ("use_sim_time", "start_type_description_service", _QOS_KEY)
_MAX_SECTION_COUNT, _MAX_DEPTH = 2000, 50
_ANY_NODE = PurePosixPath("/**")
_COUPLED_NODES = {"odometry_node", "tracker_node"}  # they share most parameters, so each also reads the other's

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# config/ is inside an installed package, and next to the package in a checkout.
_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "config").is_dir() else _PACKAGE_DIRECTORY.parent
) / "config"


class _Entry(NamedTuple):
    node: PurePosixPath
    name: Any
    value: Any


def find_config(name: str | Path) -> Path:
    """`name` as a path if that file exists, or else the packaged configuration `name`, with or without `.yaml`."""
    if (path := Path(name).expanduser()).exists() and not path.is_dir():
        return path
    packaged_paths = {each.stem: each for each in sorted(_CONFIG_DIRECTORY.glob("*.yaml"))}
    if (stem := str(name).removesuffix(".yaml")) not in packaged_paths:
        raise FileNotFoundError(f"config {name}: No such file, and not one of: {', '.join(packaged_paths)}")
    return packaged_paths[stem]


def _flatten_section(
    section: Section, section_counter: Iterator[int], keys: tuple[str, ...] = (), prefix: str = ""
) -> Iterator[_Entry]:
    """Nested keys are namespaces and nodes, except under `qos_overrides`, where they form a dotted name."""
    if next(section_counter) > _MAX_SECTION_COUNT or len(keys) > _MAX_DEPTH:  # YAML anchors can be recursive
        raise ValueError(f"the file has over {_MAX_SECTION_COUNT} sections, or nests them over {_MAX_DEPTH} deep")
    node = _ANY_NODE
    if _PARAMETERS_KEY in keys:
        node = PurePosixPath("/", "/".join(keys[: keys.index(_PARAMETERS_KEY)]).strip("/"))
    for key, value in section.items():
        name = f"{prefix}{key}" if prefix else key
        if isinstance(value, dict):
            child_prefix = f"{name}." if str(name).startswith(_QOS_KEY) else ""
            yield from _flatten_section(value, section_counter, (*keys, str(key)), child_prefix)
        elif not (name == _PARAMETERS_KEY and value is None):
            yield _Entry(node, name, value)


def _get_namespace(node: PurePosixPath) -> str:
    """Empty for a wildcard."""
    return "" if node == _ANY_NODE or "*" in str(node.parent) else str(node.parent)


def _read_node_entries(path: Path, node_name: str) -> Section:
    """The entries for a fully qualified node name, or for a command if it is empty. Later entries take precedence."""
    content, node = read_yaml(find_config(path)), PurePosixPath("/", node_name)
    with add_error_context(path):
        entries = list(_flatten_section(content, count()))
    accepted_names = {node.name} if node.name == "pose_node" else {node.name, *_COUPLED_NODES}
    if any(entry.node.name in accepted_names for entry in entries):
        entries = [entry for entry in entries if entry.node.name in accepted_names or "*" in entry.node.name]
    if len(namespaces := {_get_namespace(entry.node) for entry in entries} - {""}) > 1:
        if str(node.parent) not in namespaces:
            raise ValueError(
                f"{path} is for several namespaces, and not for {node.parent}: {', '.join(sorted(namespaces))}"
            )
        entries = [entry for entry in entries if _get_namespace(entry.node) in ("", str(node.parent))]
    if node.name in _COUPLED_NODES:
        entries.sort(key=lambda entry: entry.node.name not in _COUPLED_NODES - {node.name})
    return {entry.name: entry.value for entry in entries}


def read_parameters(path: str | Path, node: str = "") -> Section:
    """The node's parameters, excluding those that ROS itself reads."""
    entries = _read_node_entries(Path(path), node).items()
    return {name: value for name, value in entries if str(name).partition(".")[0] not in ROS_RESERVED_PARAMETERS}


def read_qos_overrides(path: str | Path, node: str) -> dict[str, Any]:
    """The keys are full names, such as `qos_overrides./imu.subscription.depth`."""
    entries = _read_node_entries(Path(path), node).items()
    return {name: value for name, value in entries if str(name).startswith(f"{_QOS_KEY}.")}


def load_config[T: Config](path: str | Path, config_type: type[T] = Config) -> T:  # type: ignore[assignment]
    """Raises ValueError for an unknown or invalid parameter. `config_type` may be a subclass of Config."""
    parameters = read_parameters(path)
    with add_error_context(path):
        return config_type.from_mapping(parameters)
