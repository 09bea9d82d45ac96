"""Initializes a pose graph by dead reckoning. Separate odometry segments are connected where most loops agree."""

import heapq
from typing import Any

import numpy as np

from cunls_ros.solver.pose_graph.graph import PoseGraph

_MAX_COMPARED_LINKS = 100
_LEVER_ARM_M = 5.0  # weights a rotation against a translation


def _build_adjacency(pairs: Any, mask: Any, size: int) -> list[list[tuple[int, int]]]:
    """For each node, its (neighbor, edge) pairs. ~edge denotes an edge in reverse."""
    result: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for edge, (first, second) in zip(np.flatnonzero(mask).tolist(), pairs[mask].tolist(), strict=True):
        result[first].append((second, edge))
        result[second].append((first, ~edge))
    return result


def _get_bidirectional_steps(graph: PoseGraph) -> Any:
    """The steps, with the inverse of each at index ~edge."""
    return np.concatenate([graph.steps, np.linalg.inv(graph.steps)[::-1]])


def _find_segments(graph: PoseGraph, steps: Any) -> tuple[Any, Any]:
    """Each pose's segment of trusted edges, and the pose in that segment's frame. Segment 0 is in the world frame."""
    size, identity = len(graph.ids), graph.group.identity()
    poses = np.tile(identity, (size, 1, 1))
    neighbors, segments = _build_adjacency(graph.edges, graph.trusted, size), [-1] * size

    def propagate_poses(reached: list[int], segment: int) -> None:
        for pose in reached:
            segments[pose] = segment
        for pose in reached:
            for other, edge in neighbors[pose]:
                if segments[other] < 0:
                    segments[other], poses[other] = segment, poses[pose] @ steps[edge]
                    reached.append(other)

    constant = graph.constant_poses
    if graph.poses is not None:
        poses[constant] = graph.poses[constant]
    elif len(set(graph.anchors.tolist())) > 1:
        raise ValueError("several poses are fixed, but the graph has no values for them")
    propagate_poses(constant.tolist(), 0)
    for pose in range(size):
        if segments[pose] < 0:
            propagate_poses([pose], pose + 1)
    return np.array(segments), poses


def _select_consensus_frame(frames: Any, ends: Any) -> Any:
    """Of the frames that links propose for a segment, the one that agrees best with the others at the links' ends."""
    stride = -(-len(frames) // _MAX_COMPARED_LINKS)
    frames, ends = frames[::stride], ends[::stride]
    scales = np.append(np.full(frames.shape[1] - 1, _LEVER_ARM_M), 1)
    distances = np.linalg.norm((frames[:, None] @ ends - frames @ ends) * scales, axis=(2, 3))
    return frames[np.sort(distances, axis=1)[:, : len(frames) // 8 + 3].sum(axis=1).argmin()]


def compute_dead_reckoning(graph: PoseGraph) -> Any:
    """Returns every world_T_pose, starting from the fixed poses. Raises a ValueError if the graph is disconnected."""
    steps = _get_bidirectional_steps(graph)
    segments, poses = _find_segments(graph, steps)
    if not segments.any():
        return poses
    ends, joined = np.concatenate([graph.edges, graph.edges[::-1, ::-1]]), segments[graph.edges]
    neighbors = _build_adjacency(joined, joined[:, 0] != joined[:, 1], len(segments) + 1)
    frames, links = np.tile(graph.group.identity(), (len(neighbors), 1, 1)), [list[int]() for _ in neighbors]
    is_connected, queue = np.zeros(len(neighbors), bool), [(0, 0)]
    while queue:  # the segment with the most links to connected segments is next
        _, segment = heapq.heappop(queue)
        if is_connected[segment]:
            continue
        if segment:
            known, new = ends[links[segment]].T
            proposed = frames[segments[known]] @ poses[known] @ steps[links[segment]] @ np.linalg.inv(poses[new])
            frames[segment] = _select_consensus_frame(proposed, poses[new])
        is_connected[segment] = True
        for other, edge in neighbors[segment]:
            links[other].append(edge)
            heapq.heappush(queue, (-len(links[other]), other))
    if len(unreachable := graph.ids[~is_connected[segments]]):
        listed = ", ".join(map(str, unreachable[:5])) + ", ..." * (len(unreachable) > 5)
        raise ValueError(
            f"the graph is disconnected: no edges lead from the fixed pose {graph.ids[graph.anchors[0]]} to "
            f"{len(unreachable)} of its {len(segments)} poses ({listed})"
        )
    return frames[segments] @ poses


def is_ambiguous(graph: PoseGraph, inliers: Any) -> bool:
    """Whether some odometry segment is connected by a single accepted loop that a rejected loop contradicts."""
    if inliers.all():
        return False
    segments = _find_segments(graph, _get_bidirectional_steps(graph))[0]
    joined = segments[graph.edges]
    crosses = joined[:, 0] != joined[:, 1]
    inlier_counts, outlier_counts = (
        np.bincount(joined[crosses & side].ravel(), minlength=len(segments) + 1) for side in (inliers, ~inliers)
    )
    return bool(((inlier_counts == 1) & (outlier_counts > 0))[len(graph.anchors) > 1 :].any())
