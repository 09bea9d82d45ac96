"""Optimize a 2-D or 3-D pose graph, and reject its false loop closures."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="IN.g2o", help="the graph, in g2o's or TORO's format; its vertices are optional"
    )
    parser.add_argument(
        "out", type=Path, metavar="OUT.g2o", help="the output: the optimized poses and the inlier edges"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="SIGMAS",
        help="the largest error of a true loop, in the file's standard deviations; inf keeps all "
        "(default: estimated from the residuals)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the graph before and after (.png, .svg, .pdf)")
    parser.add_argument(
        "--rotation-error",
        choices=("angle", "quaternion"),
        default="angle",
        help="the error of 3-D information matrices: the angle as in GTSAM (default), or the quaternion as in g2o",
    )


def _check_paths(source: Path, out: Path, plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{plot}: --plot must end in .png, .svg or .pdf")
    paths = [path.resolve() for path in (source, out, plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("IN.g2o, OUT.g2o and the plot must be different files, since OUT.g2o omits rejected loops")


def main(arguments: Namespace) -> None:
    from cunls_ros.io.atomic_io import create_file_atomically
    from cunls_ros.io.g2o import read_g2o, write_g2o
    from cunls_ros.solver.interface import Termination
    from cunls_ros.solver.pose_graph import optimize_pose_graph

    _check_paths(arguments.source, arguments.out, arguments.plot)
    graph = read_g2o(arguments.source, arguments.rotation_error)
    result = optimize_pose_graph(graph, arguments.threshold)
    if result.termination is Termination.NO_CONSENSUS:
        raise ValueError("the odometry has a break, and no two of the loops across it agree on the relative pose")
    if not result.success:
        raise ValueError(
            "the inlier edges do not determine every pose: a part of the graph is connected only by rejected loops, "
            "or by singular information matrices"
        )
    with ExitStack() as exit_stack:
        if arguments.plot:
            from cunls_ros.evaluation.graph_plot import plot_pose_graph

            plot_pose_graph(exit_stack.enter_context(create_file_atomically(arguments.plot)), graph, result)
        write_g2o(arguments.out, graph.only(result.inliers, result.poses), arguments.rotation_error)
    lines = [f"rejected {graph.format_edge(edge)}: {result.errors[edge]:.3g} sigma" for edge in result.rejected]
    loop_count = len(graph.edges) - graph.trusted.sum()
    pose_count, isolated_count = (~graph.is_isolated).sum(), graph.is_isolated.sum()
    lines += [
        f"{pose_count} poses, {graph.trusted.sum()} odometry edges, {loop_count} loops ({len(lines)} rejected)",
        f"threshold {result.threshold:.3g} sigma; cost {result.initial_cost:.6g} -> {result.final_cost:.6g}",
    ]
    if isolated_count:
        lines.append(f"vertices without edges, written unchanged: {isolated_count}")
    if result.termination is not Termination.CONVERGED:
        lines.append("the optimization reached its iteration limit before converging")
    print(*lines, f"graph in {arguments.out}", sep="\n")
