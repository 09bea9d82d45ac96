"""The tracker against OpenCV's: time from host images to host tracks, and errors against the true poses."""

import argparse
import tempfile
import time
from itertools import compress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from timing import describe_hardware
from tracker_peer import OpenCvTracker

from cunls_ros.backend import get_cuda_error
from cunls_ros.datasets import Sequence, open_sequence
from cunls_ros.evaluation.metrics import compute_ate, interpolate_trajectory
from cunls_ros.frontend.tracker import Tracker
from cunls_ros.odometry import Odometry
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig
from cunls_ros.simulation.simulator import simulate_sequence

AGES, OUTLIER_THRESHOLD_PX, FRAME_GAP = (1, 5, 15), 3, 5


def track_sequence(tracker: Any, sequence: Sequence, frames: list[Any]) -> tuple[list[Matches], np.ndarray]:
    """Each frame's matches and microseconds. Images are copied first, to model freshly written buffers."""
    tracker.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    tracked_frames, durations = [], []
    for frame in frames:
        images = [None if image is None else image.copy() for image in (frame.left, frame.right, frame.depth)]
        start_time = time.perf_counter()
        tracked_frames.append(tracker.track(frame.stamp_ns, *images))
        durations.append(time.perf_counter() - start_time)
    return tracked_frames, 1e6 * np.array(durations)


def triangulate_points(rig: Rig, matches: Matches) -> np.ndarray:
    """In the left camera's frame, from the right pixels or the depths; NaN without either."""
    rays, depths = np.insert(rig.left.normalize(matches.pixels), 2, 1, axis=1), matches.depths
    if rig.right and matches.right_pixels is not None:
        right, right_T_left = np.insert(rig.right.normalize(matches.right_pixels), 2, 1, axis=1), rig.right_T_left
        ray_normals, baseline_normals = (
            np.cross(rays @ right_T_left[:3, :3].T, right),
            np.cross(right, right_T_left[:3, 3]),
        )
        depths = 1 / np.maximum((ray_normals * baseline_normals).sum(axis=1) / (baseline_normals**2).sum(axis=1), 1e-4)
    return rays * (np.nan if depths is None else depths[:, None])


def compute_errors_by_age(
    rig: Rig, tracked_frames: list[Matches], world_T_body: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's reprojection error of its track's first point under the true poses, and the track's age."""
    count = 1 + max(matches.ids.max(initial=0) for matches in tracked_frames)
    points, first_frames, errors, ages = np.full((count, 3), np.nan), np.zeros(count, int), [], []
    for index, (matches, pose) in enumerate(zip(tracked_frames, world_T_body @ rig.body_T_left, strict=True)):
        expected = rig.left.project((points[matches.ids] - pose[:3, 3]) @ pose[:3, :3])
        is_known = np.isfinite(points[matches.ids, 0])
        errors.append(np.nan_to_num(np.hypot(*(expected - matches.pixels).T), nan=np.inf)[is_known])
        ages.append(index - first_frames[matches.ids[is_known]])
        points[matches.ids[~is_known]] = triangulate_points(rig, matches)[~is_known] @ pose[:3, :3].T + pose[:3, 3]
        first_frames[matches.ids[~is_known]] = index
    return np.concatenate(errors), np.concatenate(ages)


def compute_epipolar_error_px(rig: Rig, tracked_frames: list[Matches]) -> float:
    """The median Sampson distance between frames FRAME_GAP apart, under the fitted essential matrix."""
    distances = []
    for previous, current in zip(tracked_frames[::FRAME_GAP], tracked_frames[FRAME_GAP::FRAME_GAP], strict=False):
        _, previous_rows, current_rows = np.intersect1d(previous.ids, current.ids, return_indices=True)
        if len(previous_rows) < 15:
            continue
        points = rig.left.normalize(previous.pixels[previous_rows]), rig.left.normalize(current.pixels[current_rows])
        E = cv2.findEssentialMat(*points, np.eye(3), cv2.USAC_ACCURATE, threshold=0.5 / rig.left.fx)[0]
        if E is not None:
            rays = np.insert(points, 2, 1, axis=2)
            distances += [cv2.sampsonDistance(*pair, E) for pair in zip(*rays, strict=True)]
    return rig.left.fx * np.sqrt(np.median(distances))


def compute_ate_mm(sequence: Sequence, tracked_frames: list[Matches], true_poses: np.ndarray) -> float:
    odometry = Odometry(sequence.rig, device="cpu")
    odometry.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    poses = np.array([odometry.process(matches).world_T_body for matches in tracked_frames])
    return 1e3 * compute_ate(poses, true_poses)


def print_table(name: str, sequence: Sequence, include_ate: bool) -> None:
    rig, frames = sequence.rig, list(sequence.frames())
    if sequence.ground_truth is None:
        raise ValueError(f"{name} has no true poses")
    is_covered, true_poses = interpolate_trajectory(
        sequence.ground_truth, np.array([frame.stamp_ns for frame in frames])
    )
    frames = list(compress(frames, is_covered))
    titles = ["us, median", "us, 99%", "tracks", "with range", "frames per track"]
    titles += [f"px at age {age}" for age in AGES] + [f"over {OUTLIER_THRESHOLD_PX} px at age 1"]
    titles += ["epipolar px"] + ["ATE, mm"] * include_ate
    print(f"\n| {name} | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    trackers = {device: Tracker(rig, device=device) for device in ["cpu"] + ["cuda"] * (not get_cuda_error())}
    for label, tracker in {**trackers, "OpenCV": OpenCvTracker(rig)}.items():
        tracked_frames, durations = track_sequence(tracker, sequence, frames)
        errors, ages = compute_errors_by_age(rig, tracked_frames, true_poses)
        ids = np.concatenate([matches.ids for matches in tracked_frames])
        has_range = np.concatenate([np.isfinite(triangulate_points(rig, matches)[:, 0]) for matches in tracked_frames])
        cells = [f"{each:,.0f}" for each in (*np.percentile(durations[1:], (50, 99)), len(ids) / len(tracked_frames))]
        cells += [f"{has_range.mean():.0%}", f"{len(ids) / len(np.unique(ids)):.1f}"]
        cells += [f"{np.median(errors[ages == age]):.2f}" if age in ages else "" for age in AGES]
        cells += [
            f"{np.mean(errors[ages == 1] > OUTLIER_THRESHOLD_PX):.1%}",
            f"{compute_epipolar_error_px(rig, tracked_frames):.3f}",
        ]
        cells += [f"{compute_ate_mm(sequence, tracked_frames, true_poses):.1f}"] if include_ate else []
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="sequences with true poses (default: a simulated one)")
    parser.add_argument("--ate", action="store_true", help="also run the odometry on each tracker's matches")
    parser.add_argument("--make-imu", action="store_true", help="TartanAir: make the IMU from the poses")
    parser.add_argument("--seed", type=int, default=0, help="of the simulated sequence")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    print(describe_hardware())
    for source in arguments.sources:
        print_table(source.name, open_sequence(source, make_imu=arguments.make_imu), arguments.ate)
    if not arguments.sources:
        with tempfile.TemporaryDirectory() as directory:
            source = simulate_sequence(
                Path(directory, "room"), 5, arguments.seed, width=752, height=480, frame_rate_hz=20
            )
            print_table("simulated stereo, 752 x 480", open_sequence(source), arguments.ate)


if __name__ == "__main__":
    main()
