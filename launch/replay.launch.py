"""Plays a bag or a data set directory through the nodes, writes the results of `cunls-ros run`, and exits."""

from pathlib import Path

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
from cunls_ros.nodes.replay import PlayerSettings, get_replay_overrides
from cunls_ros.settings import read_settings


def create_actions(context: LaunchContext) -> list[Node]:
    arguments, parameters = context.launch_configurations, get_node_parameters(context)
    player_parameters = parameters | {
        name: str(Path(arguments[name]).expanduser()) for name in ("bag", "out") if arguments[name]
    }
    player_parameters |= {name: get_bool_argument(context, name) for name in ("lock_step", "make_imu")} | {
        "rate": float(arguments["rate"])
    }
    settings = read_settings(PlayerSettings, player_parameters, f"{arguments['namespace']}/bag_player")
    parameters |= get_replay_overrides(*settings.open_recording())
    return [
        create_node_action(context, "odometry_node", parameters),
        create_node_action(context, "tracker_node", parameters),
        create_node_action(context, "bag_player", player_parameters),
        *create_rviz_actions(context, use_sim_time=True),
    ]


def generate_launch_description() -> LaunchDescription:
    arguments = declare_arguments(
        bag=(None, "A bag, or a TartanAir or EuRoC directory."),
        out=("", "The output directory; empty writes no results."),
        rate=("0", "Seconds of the recording per second; 0 is as fast as the nodes run."),
        lock_step=("true", "Wait for the nodes, so that no frame is dropped. If false, set rate."),
        make_imu=("false", "TartanAir: synthesize the IMU from the poses, even if there is one."),
    )
    return LaunchDescription([*arguments, OpaqueFunction(function=create_actions)])
