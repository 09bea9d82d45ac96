"""Collects the tests that need ROS: test_launch_*.py for launch_testing, and test_process_*.py as plain tests."""

import importlib
import os

import pytest

# The tests' traffic stays on this machine, separate from other runs. These domains' ports are not ephemeral.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_DOMAIN_ID"] = str(1 + os.getpid() % 100)
os.environ.pop("ROS_STATIC_PEERS", None)


def get_ros_error():
    try:
        for name in "rclpy", "launch_testing_ros", "cunls_ros.msg":
            importlib.import_module(name)
    except ImportError as error:
        return f"needs ROS 2 and a built workspace, as scripts/test provides ({error})"
    return None


class SkippedRosModule(pytest.Module):
    def collect(self):
        if os.environ.get("CUNLS_ROS_REQUIRE_ROS"):
            raise self.CollectError(get_ros_error())
        pytest.skip(get_ros_error(), allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--launch-args", action="append", nargs="*", default=[], help="read by launch_testing")


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name.startswith(("test_launch_", "test_process_")) and get_ros_error():
        return SkippedRosModule.from_parent(parent, path=module_path)
    if module_path.name.startswith("test_launch_"):
        from launch_testing_ros.pytest.hooks import LaunchROSTestModule

        return LaunchROSTestModule.from_parent(parent, path=module_path)
    return None
