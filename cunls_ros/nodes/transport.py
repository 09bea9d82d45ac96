"""Configures Fast DDS so that it loses neither large images nor IMU samples. config/fastdds*.xml give the reasons."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from cunls_ros.io.socket_buffer import get_socket_buffer_error

# The profile's variable and the heartbeat period's tag. Each version rejects the other's tag.
_FAST_DDS_2_NAMES = "FASTRTPS_DEFAULT_PROFILES_FILE", "heartbeatPeriod"
_FAST_DDS_3_NAMES = "FASTDDS_DEFAULT_PROFILES_FILE", "heartbeat_period"
_USER_VARIABLES = _FAST_DDS_2_NAMES[0], _FAST_DDS_3_NAMES[0], "FASTDDS_BUILTIN_TRANSPORTS"
_DEFAULT_PROFILE_FILES = "DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml"
_WRITER_PROFILE = """<data_writer profile_name="short_heartbeat" is_default_profile="true">
<times><{tag}><sec>0</sec><nanosec>20000000</nanosec></{tag}></times>
</data_writer>
"""
RECEIVER_PROFILE, PUBLISHER_PROFILE = "fastdds_nodes.xml", "fastdds.xml"


def get_large_input_profile() -> str | None:
    """A small socket buffer loses even more images than shared memory does."""
    return None if get_socket_buffer_error() else RECEIVER_PROFILE


def _write_heartbeat_profile(path: Path, tag: str) -> Path:
    """A temporary copy with a 20 ms heartbeat. Lost messages are requested again only at a heartbeat (3 s)."""
    directory = tempfile.mkdtemp(prefix="cunls_ros-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    copy_path = Path(directory, path.name)
    copy_path.write_text(path.read_text().replace("</profiles>", _WRITER_PROFILE.format(tag=tag) + "</profiles>"))
    return copy_path


def load_profile(path: Path) -> None:
    """Call it before the first node is created. A configuration by the user takes precedence."""
    if any(map(os.environ.get, _USER_VARIABLES)) or any(Path(name).exists() for name in _DEFAULT_PROFILE_FILES):
        return
    variable, tag = _FAST_DDS_2_NAMES if os.environ.get("ROS_DISTRO", "jazzy") == "jazzy" else _FAST_DDS_3_NAMES
    os.environ[variable] = str(_write_heartbeat_profile(path, tag) if path.name == PUBLISHER_PROFILE else path)
