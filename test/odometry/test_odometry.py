"""Accuracy and consistency on simulated tracks, through the public API."""

import dataclasses
import os
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from simulated_sequence import (
    BODY_T_LEFT,
    CORRECT,
    DYNAMIC,
    FIRST_OBSERVATION,
    RGBD,
    SHIFTED,
    STEREO,
    SWAPPED,
    FaultInterval,
    SimulatedSequence,
    get_statuses,
    make_pose,
    sinusoidal_path,
    static_path,
)

import cunls_ros as cr

FISHEYE_CAMERA = cr.Camera(190, 190, 256, 256, 512, 512, "equidistant", (0.003, 0.0007, -0.002, 0.0002))
FISHEYE = cr.Rig(FISHEYE_CAMERA, BODY_T_LEFT, FISHEYE_CAMERA, STEREO.body_T_right)
UPSIDE_DOWN = make_pose((np.pi, 0, 0))
INITIALIZED = slice(20, None)


def get_max_jump_m(sequence, estimates):
    """The largest change of the position error between consecutive frames."""
    truth = sequence.true_poses[: len(estimates), :3, :3]
    return np.linalg.norm(
        np.diff(np.einsum("nij,nj->ni", truth, sequence.compute_errors(estimates)[:, 3:]), axis=0), axis=1
    ).max()


@pytest.mark.parametrize("rig", [STEREO, RGBD, FISHEYE], ids=["stereo", "depth", "fisheye"])
def test_odometry_tracks_path_from_moving_start(rig, device):
    sequence = SimulatedSequence(6, rig=rig)
    estimates = sequence.run_odometry(device=device)
    assert estimates[0].status == cr.Status.INITIALIZING
    assert get_statuses(estimates[INITIALIZED]) == {cr.Status.TRACKING}
    assert not any(estimate.faults for estimate in estimates)
    assert sequence.get_max_error_m(estimates) < 0.03
    assert get_max_jump_m(sequence, estimates) < 0.015
    assert sequence.get_inlier_fraction(estimates, CORRECT) > 0.98
    assert sequence.get_inlier_fraction(estimates, FIRST_OBSERVATION) == 0

    last, R = estimates[-1], sequence.true_poses[-1, :3, :3]
    velocity = sequence.compute_velocity(sequence.times_s[-1])
    np.testing.assert_allclose(last.velocity @ last.world_T_body[:3, :3], velocity @ R, atol=0.02)
    np.testing.assert_allclose(last.gyro_bias, sequence.bias[:3], atol=1e-3)
    np.testing.assert_allclose(last.accel_bias, sequence.bias[3:], atol=0.05)


def test_landmarks_reproject_onto_their_matches():
    sequence = SimulatedSequence(2)
    *_, matches = sequence.generate_frames()
    last = sequence.run_odometry(cr.Config(extrinsic_sigma_rad=0, extrinsic_sigma_m=0, time_offset_sigma_s=0))[-1]
    has_landmark = last.inliers & np.isfinite(last.landmarks[:, 0])
    camera = last.world_T_body @ BODY_T_LEFT
    pixels = STEREO.left.project((last.landmarks[has_landmark] - camera[:3, 3]) @ camera[:3, :3])
    assert has_landmark.sum() > 120
    assert np.abs(pixels - matches.pixels[has_landmark]).max() < 2


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_odometry_on_cuda_agrees_with_cpu(device):
    sequence = SimulatedSequence(
        5,
        faults=(
            FaultInterval(1, 2, swapped_fraction=0.3),
            FaultInterval(2, 2.5, is_blackout=True),
            FaultInterval(3, 5, object_fraction=0.5, velocity=(0, 0.4, 0)),
        ),
    )
    cuda, cpu = sequence.run_odometry(device=device), sequence.run_odometry(device="cpu")
    assert max(np.abs(a.world_T_body - b.world_T_body).max() for a, b in zip(cuda, cpu, strict=True)) < 1e-3
    assert np.concatenate([a.inliers == b.inliers for a, b in zip(cuda, cpu, strict=True)]).mean() > 0.999


def test_covariance_is_consistent_on_clean_tracks():
    sequences = [SimulatedSequence(12, seed=seed) for seed in range(100, 105)]
    assert 3 < np.mean([sequence.compute_nees(sequence.run_odometry()) for sequence in sequences]) < 9


def test_odometry_builds_no_kernel_after_construction():
    """Runs in a new process, because this one may already have loaded every kernel."""
    script = """
import cunls_ros as cr
from cunls_ros.backend import Target
from simulated_sequence import FaultInterval, SimulatedSequence

faults = FaultInterval(1, 1.5, is_blackout=True), FaultInterval(1.5, 3, object_fraction=0.65, velocity=(0, 0.5, 0))
sequence = SimulatedSequence(4, faults=faults)
frames, odometry = list(sequence.generate_frames()), cr.Odometry(sequence.rig, device="cpu")
del Target.load_kernel
odometry.add_imu(sequence.imu_stamps_ns[:700], sequence.gyro[:700], sequence.accel[:700])
assert [odometry.process(matches) for matches in frames][-1].status == cr.Status.TRACKING
assert odometry.predict(frames[-1].stamp_ns + 10**9)
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )


def test_odometry_memory_does_not_grow():
    sequence, byte_counts = SimulatedSequence(14, track_count=40), []
    odometry = sequence.create_odometry()
    for index, matches in enumerate(sequence.generate_frames()):
        if index == 40:
            tracemalloc.start()
        odometry.process(matches)
        sequence.labels.clear()
        if index in (120, 279):
            byte_counts.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert byte_counts[1] - byte_counts[0] < 30_000


@pytest.mark.parametrize(
    ("fault", "label", "max_inlier_fraction"),
    [
        (FaultInterval(1.5, 5, swapped_fraction=0.9), SWAPPED, 0.005),
        (FaultInterval(1.5, 5, swapped_fraction=0.15, shifted_fraction=0.6), SHIFTED, 0.05),
        (FaultInterval(1.5, 6, object_fraction=0.8, velocity=(0.2, 1, 0)), DYNAMIC, 0.05),
        (FaultInterval(1.5, 6, object_fraction=0.75, velocity=(0, 0.07, 0)), DYNAMIC, 0.35),
        (FaultInterval(0, 6, object_fraction=0.8, motion_delay_s=2, acceleration=(0, 0.6, 0)), DYNAMIC, 0.5),
    ],
    ids=["swapped", "shifted", "fast object", "slow object", "static object accelerates"],
)
def test_odometry_rejects_outliers_and_dynamic_objects(fault, label, max_inlier_fraction, device):
    sequence = SimulatedSequence(6, faults=(fault,), seed=1)
    estimates = sequence.run_odometry(device=device)
    assert sequence.get_max_error_m(estimates) < 0.035
    assert sequence.get_inlier_fraction(estimates, label) < max_inlier_fraction
    assert estimates[-1].status == cr.Status.TRACKING


@pytest.mark.parametrize("velocity", [(0, 1, 0), (0.1, 0.2, 0)], ids=["fast", "slow"])
def test_odometry_coasts_while_dynamic_object_occludes_background(velocity):
    intervals = (1.5, 3, 0.7), (3, 4.5, 1), (4.5, 6, 0.7)
    sequence = SimulatedSequence(
        6,
        loss_probability=0.15,
        faults=tuple(FaultInterval(a, b, object_fraction=fraction, velocity=velocity) for a, b, fraction in intervals),
    )
    estimates = sequence.run_odometry()
    assert CORRECT not in sequence.labels[88]
    assert (estimates[88].status, estimates[-1].status) == (cr.Status.COASTING, cr.Status.TRACKING)
    assert sequence.get_max_error_m(estimates) < 0.05
    assert sequence.get_inlier_fraction(estimates, DYNAMIC) < 0.15


@pytest.mark.parametrize("seed", range(3))
def test_odometry_rejects_second_dynamic_object(seed):
    sequence = SimulatedSequence(7, seed=seed, faults=(FaultInterval(1.5, 7, object_fraction=0.5, velocity=(0, 1, 0)),))
    slow_sequence = SimulatedSequence(
        7,
        seed=seed + 9,
        track_count=300,
        faults=(FaultInterval(3, 7, object_fraction=1, velocity=(0, -0.15, 0.1)),),
        loss_probability=0.1,
    )
    odometry, estimates = sequence.create_odometry(), []
    for first, second in zip(sequence.generate_frames(), slow_sequence.generate_frames(), strict=True):
        is_dynamic = slow_sequence.labels[-1] == DYNAMIC
        columns = [
            (first.ids, -1 - second.ids),
            (first.pixels, second.pixels),
            (first.right_pixels, second.right_pixels),
        ]
        estimates.append(odometry.process(cr.Matches(first.stamp_ns, *(np.r_[a, b[is_dynamic]] for a, b in columns))))
    assert sequence.get_max_error_m(estimates) < 0.04


@pytest.mark.parametrize("velocity", [(0, 0.2, 0), (0.3, 0.2, 0), (0, -0.8, 0)], ids=str)
def test_odometry_selects_background_by_imu_after_blackout(velocity):
    sequence = SimulatedSequence(
        7, faults=(FaultInterval(3, 4, is_blackout=True), FaultInterval(4, 7, object_fraction=0.65, velocity=velocity))
    )
    estimates = sequence.run_odometry()
    assert sequence.get_max_error_m(estimates) < 0.08
    assert np.linalg.norm(sequence.compute_errors(estimates)[-1, 3:]) < 0.04
    assert get_max_jump_m(sequence, estimates) < 0.03
    assert sequence.get_inlier_fraction(estimates, DYNAMIC) < 0.15
    assert get_statuses(estimates[100:]) == {cr.Status.TRACKING}


@pytest.mark.parametrize("object_fraction", [0.6, 0.75])
def test_covariance_is_consistent_when_starting_on_dynamic_object(object_fraction):
    sequence = SimulatedSequence(
        7, faults=(FaultInterval(0, 3, object_fraction=object_fraction, velocity=(0, 0.5, 0)),)
    )
    estimates = sequence.run_odometry()
    # While the object is visible it is indistinguishable from the background, so only the covariance is checked.
    nees = sequence.compute_nees(estimates)[INITIALIZED]
    assert np.median(nees) > 3
    assert nees.max() < 40
    assert get_statuses(estimates[90:]) == {cr.Status.TRACKING}
    assert sequence.get_max_error_m(estimates[90:]) < 0.02


def test_covariance_stays_small_with_small_object_at_start():
    sequence = SimulatedSequence(4, faults=(FaultInterval(0, 2, object_fraction=0.07, velocity=(0, 1, 0)),))
    estimates = sequence.run_odometry()
    assert sequence.get_max_error_m(estimates) < 0.03
    assert estimates[-1].covariance[3:, 3:].trace() < 0.2**2


@pytest.mark.parametrize("begin_s", [0, 1.11, 2.22])
def test_odometry_recovers_tilt_after_start_above_one_g(begin_s):
    sequence = SimulatedSequence(3, path=lambda t: sinusoidal_path(t + begin_s, speed=6))
    estimates = sequence.run_odometry()
    accel = sequence.accel[sequence.imu_times_s <= 0].mean(axis=0)
    assert accel @ sequence.true_poses[0, 2, :3] < 0.2 * np.linalg.norm(accel)  # the input is far from vertical
    assert estimates[-1].world_T_body[2, :3] @ sequence.true_poses[-1, 2, :3] > 0.999
    assert sequence.get_max_error_m(estimates[INITIALIZED]) < 0.05


def test_track_is_rejected_then_reinitialized_after_slipping():
    sequence, masks = SimulatedSequence(5, path=static_path, loss_probability=0), []
    odometry = sequence.create_odometry()
    for index, matches in enumerate(sequence.generate_frames()):
        for pixels in matches.pixels, matches.right_pixels:
            pixels[matches.ids == 7, 0] += 10 * (index >= 40)
        masks.append(odometry.process(matches).inliers[matches.ids == 7].item())
    assert all(masks[30:40])
    assert not any(masks[40:44])
    assert all(masks[70:])


def test_odometry_recovers_continuously_after_blackout():
    sequence = SimulatedSequence(9, faults=(FaultInterval(3, 6, is_blackout=True),))
    estimates = sequence.run_odometry()
    assert [estimates[k].status for k in (59, 70, 110, 125)] == [
        cr.Status.TRACKING,
        cr.Status.COASTING,
        cr.Status.LOST,
        cr.Status.TRACKING,
    ]
    variances = [estimate.covariance.trace() for estimate in estimates[60:120]]
    assert variances[-1] > 5 * variances[0]
    assert sequence.get_max_error_m(estimates) < 0.15
    assert get_max_jump_m(sequence, estimates) < 0.015
    nees = sequence.compute_nees(estimates)
    assert np.median(nees) > 1.5
    assert nees.max() < 40


def test_odometry_does_not_drift_while_stationary():
    sequence = SimulatedSequence(600, path=static_path, track_count=100, frame_hz=5, imu_hz=100)
    errors = sequence.compute_errors(sequence.run_odometry())[20:]
    assert np.linalg.norm(errors[:, 3:] - errors[0, 3:], axis=1).max() < 0.01
    assert np.abs(errors[:, 2] - errors[0, 2]).max() < np.radians(0.1)


def test_odometry_tracks_very_slow_motion():
    sequence = SimulatedSequence(10, path=lambda t: static_path(t) + np.outer(t, [0, 0, 0, 0, 0.005, 0]))
    assert sequence.get_max_error_m(sequence.run_odometry()) < 0.008


@pytest.mark.parametrize(
    ("options", "max_error_m", "min_nees"),
    [
        ({"path": partial(sinusoidal_path, translation_scale=0, speed=2)}, 0.015, 1.5),
        ({"path": partial(sinusoidal_path, speed=3)}, 0.05, 1),
        # Without near landmarks, the covariance includes an unknown speed and is conservative.
        ({"ranges": (50, 200)}, 1, 0.01),
        ({"ranges": (300, 2000)}, 20, 0.03),
        ({"noise_px": 1.2}, 0.1, 3),
        ({"path": lambda t: sinusoidal_path(t) / 2, "plane_x_m": 3}, 0.015, 1.5),
    ],
    ids=["pure rotation", "fast start", "far landmarks", "at infinity", "noisy pixels", "one plane"],
)
def test_covariance_is_consistent_in_difficult_scenes(options, max_error_m, min_nees):
    sequence = SimulatedSequence(6, **options)
    estimates = sequence.run_odometry()
    assert get_statuses(estimates[INITIALIZED]) == {cr.Status.TRACKING}
    assert sequence.get_max_error_m(estimates[INITIALIZED]) < max_error_m
    assert min_nees < np.median(sequence.compute_nees(estimates)) < 30


@pytest.mark.parametrize("offset_s", [-0.02, 0.02])
def test_time_offset_converges_with_kalibr_sign(offset_s):
    sequence = SimulatedSequence(6, path=partial(sinusoidal_path, speed=2))
    sequence.imu_stamps_ns += round(offset_s * 1e9)
    assert sequence.run_odometry()[-1].time_offset_s == pytest.approx(offset_s, abs=1.5e-3)


def test_odometry_accepts_large_calibrated_time_offset():
    sequence = SimulatedSequence(3)
    sequence.imu_stamps_ns += 150_000_000
    estimates = sequence.run_odometry(rig=dataclasses.replace(STEREO, time_offset_s=0.15))
    assert not any(estimate.faults for estimate in estimates)
    assert sequence.get_max_error_m(estimates) < 0.02


def test_extrinsic_refinement_reduces_error():
    sequence, error = SimulatedSequence(8, path=partial(sinusoidal_path, speed=2)), make_pose((0.012, -0.01, 0.008))
    rig = dataclasses.replace(STEREO, body_T_left=error @ BODY_T_LEFT, body_T_right=error @ STEREO.body_T_right)
    refined, fixed = (
        sequence.run_odometry(cr.Config(extrinsic_sigma_rad=sigma), rig=rig)[-60:]
        for sigma in (cr.Config().extrinsic_sigma_rad, 0)
    )
    assert sequence.get_max_error_m(refined) < sequence.get_max_error_m(fixed) / 2


def test_odometry_is_invariant_to_inverted_imu_mounting():
    sequence = SimulatedSequence(4)
    upright = sequence.run_odometry()
    sequence.gyro, sequence.accel = sequence.gyro @ UPSIDE_DOWN[:3, :3], sequence.accel @ UPSIDE_DOWN[:3, :3]
    rig = dataclasses.replace(
        STEREO, body_T_left=UPSIDE_DOWN @ BODY_T_LEFT, body_T_right=UPSIDE_DOWN @ STEREO.body_T_right
    )
    inverted = [
        dataclasses.replace(estimate, world_T_body=estimate.world_T_body @ UPSIDE_DOWN)
        for estimate in sequence.run_odometry(rig=rig)
    ]
    np.testing.assert_allclose(sequence.compute_errors(inverted), sequence.compute_errors(upright), atol=1e-3)


def test_odometry_tracks_without_imu():
    sequence = SimulatedSequence(5, faults=(FaultInterval(swapped_fraction=0.3),))
    estimates = list(map(cr.Odometry(STEREO, cr.Config(use_imu=False), "cpu").process, sequence.generate_frames()))
    assert sequence.get_max_error_m(estimates, align_tilt=True) < 0.02
    assert not any(estimate.faults for estimate in estimates)


def test_body_velocity_reduces_error_during_blackout():
    sequence = SimulatedSequence(6, faults=(FaultInterval(2, 6, is_blackout=True),))
    sequence.accel[sequence.imu_times_s > 2] += (0.03, 0.03, 0)
    odometry, estimates = sequence.create_odometry(), []
    for time_s, pose, matches in zip(sequence.times_s, sequence.true_poses, sequence.generate_frames(), strict=True):
        velocity = sequence.compute_velocity(time_s) @ pose[:3, :3]
        slip = 5 if time_s == 3 else 0
        odometry.add_velocity(matches.stamp_ns, velocity + slip, np.eye(3) * 0.01**2)
        estimates.append(odometry.process(matches))
    assert sequence.get_max_error_m(estimates) < sequence.get_max_error_m(sequence.run_odometry()) / 4


def test_ablation_options_control_outlier_rejection():
    sequence = SimulatedSequence(4, faults=(FaultInterval(1, 4, swapped_fraction=0.6),))
    default, gated, huber = (
        sequence.run_odometry(cr.Config(**options))
        for options in ({}, {"use_ransac": False}, {"reject_outliers": False})
    )
    assert sequence.get_inlier_fraction(gated, SWAPPED) < 0.01
    assert sequence.get_inlier_fraction(huber, SWAPPED) > 0.25
    assert sequence.get_max_error_m(default) < 0.015
    assert sequence.get_max_error_m(gated) < 0.015
