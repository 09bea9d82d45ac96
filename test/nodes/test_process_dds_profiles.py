"""The Fast DDS profiles load on the installed version, and the nodes select that version's names."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cunls_ros.nodes import transport

CONFIG_DIRECTORY = Path(__file__).resolve().parents[2] / "config"
VARIABLES = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in VARIABLES})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [transport.PUBLISHER_PROFILE, transport.RECEIVER_PROFILE])
@pytest.mark.parametrize("is_set_by_user", [False, True])
def test_profile_loads_without_parser_errors(name, is_set_by_user):
    if is_set_by_user:
        os.environ.update(dict.fromkeys(VARIABLES, str(CONFIG_DIRECTORY / name)))
    transport.load_profile(CONFIG_DIRECTORY / name)
    command = [sys.executable, "-c", "import rclpy; rclpy.init(); rclpy.create_node('profile_test').destroy_node()"]
    result = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=60, check=True)
    assert "XMLPARSER" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("distribution", "variable", "tag"),
    [("jazzy", VARIABLES[0], "heartbeatPeriod"), ("kilted", VARIABLES[1], "heartbeat_period")],
)
def test_player_profile_uses_names_of_distribution(distribution, variable, tag):
    os.environ["ROS_DISTRO"] = distribution
    transport.load_profile(CONFIG_DIRECTORY / transport.PUBLISHER_PROFILE)
    assert os.environ.keys() & VARIABLES == {variable}
    assert ElementTree.parse(os.environ[variable]).findtext(f".//{{*}}{tag}/{{*}}nanosec") == "20000000"


@pytest.mark.parametrize("name", ["DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml"])
def test_default_profile_file_of_user_takes_precedence(name):
    Path(name).touch()
    transport.load_profile(CONFIG_DIRECTORY / transport.RECEIVER_PROFILE)
    assert not os.environ.keys() & VARIABLES
