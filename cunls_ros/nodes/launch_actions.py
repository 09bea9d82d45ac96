"""The launch actions that the launch files share."""

from pathlib import Path
from typing import Any

from ament_index_python import get_package_share_path
from launch.actions import DeclareLaunchArgument, Shutdown
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

from cunls_ros.io.configuration import find_config

_ARGUMENTS = {
    "config": ("", "A parameter file, or the name of one in this package's config directory."),
    "device": ("", "auto, cuda or cpu; empty uses the value in config, which defaults to auto."),
    "calibration": ("", "A Kalibr or camera_info file, or an EuRoC directory, instead of CameraInfo."),
    "namespace": ("", "The namespace of the nodes and their topics."),
    "rviz": ("false", "Start RViz with this package's layout."),
}
# After SIGTERM, launch exits without stopping its processes. With this prefix, the kernel stops them.
_PREFIX = ["setpriv --pdeathsig TERM ", LaunchConfiguration("launch-prefix", default="")]


def declare_arguments(**extra_arguments: tuple[str | None, str]) -> list[Any]:
    """The common arguments and `extra_arguments`, each given as (default or None, description)."""
    return [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in (extra_arguments | _ARGUMENTS).items()
    ]


def get_bool_argument(context: Any, name: str) -> bool:
    value = context.launch_configurations[name]
    if value.lower() not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return value.lower() in ("true", "1")


def get_node_parameters(context: Any) -> dict[str, Any]:
    """The nodes' parameters that were given as launch arguments."""
    parameters = {name: context.launch_configurations[name] for name in ("config", "device", "calibration")}
    if parameters["config"]:
        parameters["config"] = find_config(parameters["config"])
    return {name: str(Path(value).expanduser()) for name, value in parameters.items() if value}


def create_node_action(context: Any, executable: str, parameters: dict[str, Any], respawn: bool = False) -> Any:
    """Unless `respawn` is true, the exit of the node ends the launch, and its failure fails the launch."""

    def on_exit(event: Any, context: Any) -> Any:
        if event.returncode and not context.is_shutdown:
            # An exception is the only way to give the launch a failing exit status.
            raise RuntimeError(f"{executable} failed with exit status {event.returncode}")
        return None if context.is_shutdown else Shutdown(reason=f"{executable} has finished")

    return Node(
        package="cunls_ros",
        executable=executable,
        exec_name=executable,
        namespace=context.launch_configurations["namespace"],
        parameters=[parameters],
        output="screen",
        prefix=_PREFIX,
        respawn=respawn,
        respawn_delay=1.0,
        on_exit=None if respawn else on_exit,
        # The arrays here are too small for BLAS threads, which would only spin on the robot's other cores.
        additional_env={"OPENBLAS_NUM_THREADS": "1"},
    )


def create_rviz_actions(context: Any, use_sim_time: bool) -> list[Any]:
    if not get_bool_argument(context, "rviz"):
        return []
    layout_path = get_package_share_path("cunls_ros") / "config/odometry.rviz"
    return [
        Node(
            package="rviz2",
            executable="rviz2",
            exec_name="rviz2",
            namespace=context.launch_configurations["namespace"],
            prefix=_PREFIX,
            arguments=["-d", str(layout_path)],
            parameters=[{"use_sim_time": use_sim_time}],
        )
    ]
