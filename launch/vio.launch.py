"""Odometry from live sensors, or from `ros2 bag play`."""

from launch import LaunchContext, LaunchDescription
from launch.actions import OpaqueFunction
from launch_ros.actions import Node

from cunls_ros.nodes.launch_actions import (
    create_node_action,
    create_rviz_actions,
    declare_arguments,
    get_bool_argument,
    get_node_parameters,
)


def create_actions(context: LaunchContext) -> list[Node]:
    use_sim_time = get_bool_argument(context, "use_sim_time")
    parameters = get_node_parameters(context) | {"use_sim_time": use_sim_time}
    executables = ["odometry_node", "tracker_node"] if get_bool_argument(context, "tracker") else ["odometry_node"]
    actions = [
        create_node_action(context, name, parameters, get_bool_argument(context, "respawn")) for name in executables
    ]
    return actions + create_rviz_actions(context, use_sim_time)


def generate_launch_description() -> LaunchDescription:
    arguments = declare_arguments(
        tracker=("true", "Start the tracker; false when another node publishes the matches."),
        use_sim_time=("false", "Take the time from /clock."),
        respawn=("false", "Restart a node when it fails, instead of ending the launch."),
    )
    return LaunchDescription([*arguments, OpaqueFunction(function=create_actions)])
