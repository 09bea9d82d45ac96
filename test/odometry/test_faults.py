"""Sensor faults and invalid input."""

import dataclasses
import itertools

import numpy as np
import pytest
from simulated_sequence import (
    START_NS,
    STEREO,
    FaultInterval,
    SimulatedSequence,
    get_fault_names,
    get_poses,
    get_statuses,
    make_pose,
    static_path,
)

import cunls_ros as cr
from cunls_ros.sensors.imu_buffer import MAX_SAMPLES, ImuBuffer

SECOND_NS = 10**9


@pytest.fixture(scope="module")
def baseline():
    """A sequence without faults, its frames, and their estimates."""
    sequence = SimulatedSequence(3, track_count=60)
    frames = list(sequence.generate_frames())
    return sequence, frames, list(map(sequence.create_odometry().process, frames))


def replace_stamp(matches, stamp_ns):
    return dataclasses.replace(matches, stamp_ns=stamp_ns)


def test_process_is_unaffected_by_later_imu_samples_and_predictions():
    sequence = SimulatedSequence(4, faults=(FaultInterval(2, 2.6, is_blackout=True),))
    sequence.imu_stamps_ns += 7_000_000
    odometry, sample_count, estimates = cr.Odometry(STEREO, device="cpu"), 0, []
    for matches in sequence.generate_frames():
        while sample_count == 0 or sequence.imu_stamps_ns[sample_count - 1] < matches.stamp_ns:
            odometry.add_imu(
                sequence.imu_stamps_ns[sample_count], sequence.gyro[sample_count], sequence.accel[sample_count]
            )
            odometry.predict(sequence.imu_stamps_ns[sample_count])
            sample_count += 1
        estimates.append(odometry.process(matches))
    np.testing.assert_array_equal(get_poses(estimates), get_poses(sequence.run_odometry()))


def test_predict_propagates_imu_between_frames(baseline):
    sequence, frames, estimates = baseline
    odometry = sequence.create_odometry()
    assert odometry.predict(START_NS) is None
    for matches in frames[:40]:
        odometry.process(matches)
    assert odometry.predict(frames[39].stamp_ns) is None
    soon, later, lost = (odometry.predict(frames[39].stamp_ns + round(s * SECOND_NS)) for s in (0.05, 1, 2.5))
    np.testing.assert_allclose(soon.world_T_body, estimates[40].world_T_body, atol=4e-3)
    assert [estimate.status for estimate in (soon, later, lost)] == [
        cr.Status.TRACKING,
        cr.Status.COASTING,
        cr.Status.LOST,
    ]
    assert soon.covariance.trace() < later.covariance.trace() < lost.covariance.trace()


@pytest.mark.parametrize("shift_s", [0, -0.05, -START_NS / SECOND_NS, -100, 100, 1e6], ids=str)
def test_process_drops_and_counts_invalid_stamp(baseline, shift_s):
    sequence, frames, estimates = baseline
    odometry = sequence.create_odometry()
    for matches in frames[:30]:
        odometry.process(matches)
    with pytest.raises(ValueError, match="dropped a frame"):
        odometry.process(
            replace_stamp(frames[29], 0 if shift_s < -1e6 else frames[29].stamp_ns + round(shift_s * SECOND_NS))
        )
    np.testing.assert_array_equal(get_poses(map(odometry.process, frames[30:])), get_poses(estimates[30:]))
    assert odometry.dropped == {"frame_stamp": 1}


def test_add_imu_drops_and_counts_invalid_samples(baseline):
    sequence, frames, estimates = baseline
    indices = [100, 150, 200, 250, 300, 350]
    stamps = np.insert(
        sequence.imu_stamps_ns,
        indices,
        [
            sequence.imu_stamps_ns[99],
            sequence.imu_stamps_ns[140],
            0,
            START_NS + 99 * SECOND_NS,
            SECOND_NS,
            sequence.imu_stamps_ns[349] + 1,
        ],
    )
    odometry = cr.Odometry(STEREO, device="cpu")
    odometry.add_imu(
        stamps,
        np.insert(sequence.gyro, indices, 9, axis=0),
        np.insert(sequence.accel, indices, [[9]] * 5 + [[np.nan]], axis=0),
    )
    np.testing.assert_array_equal(get_poses(map(odometry.process, frames)), get_poses(estimates))
    assert odometry.dropped == {"imu_stamp": 5, "imu_not_finite": 1}


def test_odometry_restarts_when_recording_loops(baseline):
    sequence, frames, _ = baseline
    odometry = sequence.create_odometry()
    list(map(odometry.process, frames))
    odometry.add_imu(sequence.imu_stamps_ns, sequence.gyro, sequence.accel)
    with pytest.raises(ValueError, match="jumps"):
        odometry.process(frames[0])
    np.testing.assert_array_equal(
        get_poses(map(odometry.process, frames[1:])), get_poses(map(sequence.create_odometry().process, frames[1:]))
    )


def test_reset_starts_at_distant_pose(baseline):
    sequence, frames, _ = baseline
    odometry, origin = sequence.create_odometry(), make_pose((0, 0, 2), (4e6, 5e5, 30))
    list(map(odometry.process, frames[:20]))
    odometry.reset(origin @ sequence.true_poses[20])
    assert odometry.predict(frames[20].stamp_ns) is None
    after = list(map(odometry.process, frames[20:]))
    assert after[0].status == cr.Status.INITIALIZING
    assert not after[0].inliers.any()
    np.testing.assert_allclose(after[-1].world_T_body, origin @ sequence.true_poses[-1], atol=0.03)


@pytest.mark.parametrize(("pause_s", "min_nees"), [(3, 1.5), (60, 0.4)])
def test_odometry_recovers_continuously_after_frame_pause(pause_s, min_nees):
    sequence = SimulatedSequence(
        pause_s + 5, track_count=60, imu_hz=100, faults=(FaultInterval(3, 3 + pause_s, is_blackout=True),)
    )
    odometry, frames = sequence.create_odometry(), list(sequence.generate_frames())
    before = list(map(odometry.process, frames[:60]))
    coasted = odometry.predict(frames[-41].stamp_ns)
    after = list(map(odometry.process, frames[-40:]))
    assert (coasted.status, after[0].status, after[-1].status) == (cr.Status.LOST, cr.Status.LOST, cr.Status.TRACKING)
    assert np.linalg.norm(np.diff(get_poses([coasted, *after])[:, :3, 3], axis=0), axis=1).max() < 0.15
    assert after[-1].covariance.trace() > 2 * before[-1].covariance.trace()
    nees = sequence.compute_nees(before + after)[len(before) :]
    assert np.median(nees) > min_nees
    assert nees.max() < 40
    assert sequence.get_max_error_m(after[20:]) < 0.03


def remove_imu_samples(sequence, begin_s, end_s):
    is_kept = (sequence.imu_times_s < begin_s) | (sequence.imu_times_s > end_s)
    sequence.imu_stamps_ns = sequence.imu_stamps_ns[is_kept]
    sequence.gyro = sequence.gyro[is_kept]
    sequence.accel = sequence.accel[is_kept]


def saturate_imu(sequence):
    is_saturated = (sequence.imu_times_s > 2) & (sequence.imu_times_s < 2.1)
    sequence.accel[is_saturated], sequence.gyro[is_saturated] = (39, -39, 39), (4.4, 4.4, -4.4)


@pytest.mark.parametrize(
    ("inject_fault", "fault", "is_permanent"),
    [
        (lambda sequence: remove_imu_samples(sequence, 2, 2.2), "imu_gap", False),
        (lambda sequence: remove_imu_samples(sequence, 2, 4), "imu_gap", False),
        (lambda sequence: remove_imu_samples(sequence, 2, 99), "imu_gap", True),
        (lambda sequence: remove_imu_samples(sequence, -1, 0.3), "imu_gap", False),
        (lambda sequence: remove_imu_samples(sequence, -1, 99), "imu_gap", True),
        (lambda sequence: sequence.imu_stamps_ns.__iadd__(1000 * SECOND_NS), "imu_gap", True),
        (saturate_imu, "imu_overruled", False),
        (lambda sequence: sequence.accel.__itruediv__(9.81), "imu_overruled", True),
        (lambda sequence: sequence.gyro.__imul__(180 / np.pi), "imu_overruled", True),
    ],
    ids=["short gap", "long gap", "stops", "late", "never", "other clock", "saturated", "in g", "in degrees"],
)
def test_odometry_tracks_by_vision_during_imu_fault(inject_fault, fault, is_permanent):
    sequence = SimulatedSequence(5, track_count=80)
    inject_fault(sequence)
    estimates = sequence.run_odometry()
    assert get_statuses(estimates[25:]) == {cr.Status.TRACKING}
    # After a permanent fault, the world frame may be tilted.
    assert sequence.get_max_error_m(estimates[25:], align_tilt=is_permanent) < 0.025
    assert get_fault_names(estimates) == {fault}
    assert bool(estimates[-1].faults) == is_permanent


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("gyro", "accel"), [(0, 0.3), (0.03, 0), (0.03, 1)])
def test_odometry_does_not_label_background_dynamic_after_bias_jump(gyro, accel, axis):
    sequence = SimulatedSequence(7, seed=axis)
    sequence.gyro[sequence.imu_times_s > 3, axis - 2] += gyro
    sequence.accel[sequence.imu_times_s > 3, axis] += accel
    estimates = sequence.run_odometry()
    assert sequence.get_max_error_m(estimates) < 0.06
    assert not estimates[-1].faults


@pytest.mark.parametrize(("gyro", "accel"), [(0.15, 0), (0, 1.5)])
def test_covariance_is_consistent_after_imu_fault_in_blackout(gyro, accel):
    sequence = SimulatedSequence(8, faults=(FaultInterval(3, 4.5, is_blackout=True),))
    sequence.gyro[sequence.imu_times_s > 3, 2] += gyro
    sequence.accel[sequence.imu_times_s > 3, 1] += accel
    estimates = sequence.run_odometry()
    assert "imu_overruled" in get_fault_names(estimates)
    assert estimates[-1].status == cr.Status.TRACKING
    nees = sequence.compute_nees(estimates)[-20:]
    assert np.median(nees) > 1
    assert nees.max() < 40


def test_odometry_tracks_with_underestimated_imu_noise():
    sequence = SimulatedSequence(
        5,
        imu_noise=cr.ImuNoise(2e-3, 2e-2, 2e-4, 3e-2),
        rig=dataclasses.replace(STEREO, imu_noise=cr.ImuNoise(2e-4, 2e-3, 2e-5, 3e-3)),
    )
    estimates = sequence.run_odometry()
    assert sequence.get_max_error_m(estimates) < 0.03
    assert get_statuses(estimates[20:]) == {cr.Status.TRACKING}


def test_odometry_coasts_on_frozen_image():
    sequence = SimulatedSequence(5, track_count=80)
    frames = list(sequence.generate_frames())
    frames[50:70] = [replace_stamp(frames[49], matches.stamp_ns) for matches in frames[50:70]]
    estimates = list(map(sequence.create_odometry().process, frames))
    assert get_statuses(estimates[50:70]) == {cr.Status.COASTING}
    assert "frozen_image" in get_fault_names(estimates[69:70])
    assert estimates[-1].status == cr.Status.TRACKING
    assert sequence.get_max_error_m(estimates) < 0.06


def test_odometry_reports_no_fault_at_noiseless_standstill():
    assert not get_fault_names(SimulatedSequence(3, path=static_path, noise_px=0, drift_px=0).run_odometry())


def test_status_is_never_tracking_without_depth(baseline):
    sequence, frames, _ = baseline
    estimates = [
        *map(
            sequence.create_odometry().process, (dataclasses.replace(matches, right_pixels=None) for matches in frames)
        )
    ]
    assert cr.Status.TRACKING not in get_statuses(estimates)
    assert "no_depth" in get_fault_names(estimates)


def test_odometry_tracks_while_right_image_is_missing(baseline):
    sequence, frames, _ = baseline
    frames = [
        dataclasses.replace(matches, right_pixels=None) if 30 <= k < 45 else matches for k, matches in enumerate(frames)
    ]
    estimates = list(map(sequence.create_odometry().process, frames))
    assert get_statuses(estimates[20:]) == {cr.Status.TRACKING}
    assert sequence.get_max_error_m(estimates) < 0.03


def test_odometry_reports_no_fault_with_depth_at_half_rate(baseline):
    sequence, frames, _ = baseline
    frames = [dataclasses.replace(matches, right_pixels=None) if k % 2 else matches for k, matches in enumerate(frames)]
    estimates = list(map(sequence.create_odometry().process, frames))
    assert not get_fault_names(estimates)
    assert sequence.get_max_error_m(estimates) < 0.03


def test_inlier_mask_follows_match_order_with_invalid_rows(baseline):
    sequence, frames, estimates = baseline
    odometry, inlier_rows = sequence.create_odometry(), np.flatnonzero(estimates[30].inliers)
    list(map(odometry.process, frames[:30]))
    ids, pixels, right = (array.copy() for array in (frames[30].ids, frames[30].pixels, frames[30].right_pixels))
    ids[inlier_rows[0]] = ids[inlier_rows[1]]
    pixels[inlier_rows[2]] = np.nan
    pixels[inlier_rows[3], 1] = np.inf
    right[inlier_rows[4]] = np.inf
    expected, order = estimates[30].inliers.copy(), np.random.default_rng(0).permutation(len(ids))
    expected[inlier_rows[:4]] = False
    estimate = odometry.process(cr.Matches(frames[30].stamp_ns, ids[order], pixels[order], right[order]))
    np.testing.assert_array_equal(estimate.inliers, expected[order])
    assert odometry.dropped == {"match": 4}
    sparse = odometry.process(cr.Matches(frames[31].stamp_ns, frames[31].ids[:2], frames[31].pixels[:2]))
    assert sparse.status == cr.Status.COASTING
    assert sparse.inliers.tolist() == [False, False]


def test_tracks_keep_landmarks_across_skipped_frames_for_any_ids():
    sequence, rng = SimulatedSequence(3), np.random.default_rng(0)
    odometry = sequence.create_odometry()
    random_ids = rng.integers(-(2**63), 2**63, 2000)
    was_seen = np.zeros(2000, bool)
    for index, matches in enumerate(sequence.generate_frames()):
        kept = rng.permutation(len(matches.ids))[: len(matches.ids) // 2]
        ids = matches.ids[kept]
        estimate = odometry.process(
            cr.Matches(matches.stamp_ns, random_ids[ids], matches.pixels[kept], matches.right_pixels[kept])
        )
        assert not estimate.inliers[~was_seen[ids]].any()
        assert index < 20 or estimate.inliers[was_seen[ids]].mean() > 0.9
        was_seen[ids] = True


def test_odometry_tracks_with_more_matches_than_smoother_capacity():
    sequence = SimulatedSequence(2, track_count=3000)
    estimates = sequence.run_odometry()
    assert sequence.get_max_error_m(estimates) < 0.02
    assert estimates[-1].inliers.mean() > 0.9


def test_imu_buffer_is_bounded():
    buffer = ImuBuffer()
    for chunk in np.split(np.arange(1, 3 * MAX_SAMPLES + 1) * 10**6, 30):
        buffer.add(chunk, *np.zeros((2, len(chunk), 3)))
    assert len(buffer) == MAX_SAMPLES


FAULT_TYPES = [
    *("dropped", "repeated", "out of order", "future stamp", "empty", "four matches", "random pixels", "overflow"),
    *("equal pixels", "shuffled ids", "imu gap", "imu nan", "imu overflow"),
]


def corrupt_frame(rng, frames, index):
    """For each type of camera fault, the frames that replace `frames[index]`."""
    frame = frames[index]
    stamp_ns, ids, pixels, right = frame.stamp_ns, frame.ids, frame.pixels, frame.right_pixels
    return {
        "dropped": [],
        "repeated": [frame, frame],
        "out of order": [frame, frames[max(index - 2, 0)]],
        "future stamp": [frame, replace_stamp(frame, stamp_ns + 50 * SECOND_NS)],
        "empty": [cr.Matches(stamp_ns, [], [])],
        "four matches": [cr.Matches(stamp_ns, ids[:4], pixels[:4], right[:4])],
        "random pixels": [cr.Matches(stamp_ns, ids, *rng.uniform(0, 480, (2, len(ids), 2)))],
        "overflow": [cr.Matches(stamp_ns, ids, pixels * 1e30, right, -pixels[:, 0], ids * 99)],
        "equal pixels": [cr.Matches(stamp_ns, ids, 0 * pixels + 200, 0 * pixels + 190)],
        "shuffled ids": [dataclasses.replace(frame, ids=rng.permutation(ids))],
    }


@pytest.mark.parametrize("seed", range(16))
def test_estimate_is_valid_and_consistent_under_random_faults(seed):
    """Four faults occur in the first 4 s. The last 2 s are clean, so tracking must start or resume."""
    sequence, rng = SimulatedSequence(6, track_count=60), np.random.default_rng(seed)
    frames, is_kept = list(sequence.generate_frames()), np.ones(len(sequence.gyro), bool)
    frame_groups = [[matches] for matches in frames]
    faults = zip(rng.choice(FAULT_TYPES, 4), rng.integers(0, 60, 4), rng.integers(1, 20, 4), strict=True)
    for fault_type, first, count in faults:
        samples = slice(10 + 10 * first, 10 + 10 * (first + count))
        is_kept[samples] &= fault_type != "imu gap"
        sequence.gyro[samples] += {"imu nan": np.nan, "imu overflow": 500}.get(fault_type, 0)
        for index in range(first, min(first + count, 60)):
            frame_groups[index] = corrupt_frame(rng, frames, index).get(fault_type, frame_groups[index])
    odometry, tracked = cr.Odometry(STEREO, device="cpu"), []
    odometry.add_imu(sequence.imu_stamps_ns[is_kept], sequence.gyro[is_kept], sequence.accel[is_kept])
    for matches in itertools.chain.from_iterable(frame_groups):
        try:
            estimate = odometry.process(matches)
        except ValueError as error:
            assert "dropped a frame" in str(error)
            continue
        assert np.isfinite(estimate.world_T_body).all()
        assert np.isfinite(estimate.velocity + estimate.angular_velocity).all()
        assert np.linalg.eigvalsh(estimate.covariance)[0] > 0
        assert np.linalg.eigvalsh(estimate.velocity_covariance)[0] > 0
        assert len(estimate.inliers) == len(matches.ids)
        if estimate.status == cr.Status.TRACKING:
            tracked.append(estimate)
    assert [estimate.stamp_ns for estimate in tracked[-20:]] == [matches.stamp_ns for matches in frames[-20:]]
    sigmas = np.sqrt([estimate.covariance[3:, 3:].trace() for estimate in tracked])
    assert (np.linalg.norm(sequence.compute_errors(tracked, align_tilt=True)[:, 3:], axis=1) < 0.05 + 5 * sigmas).all()


@pytest.mark.parametrize(
    ("velocity", "covariance", "message"),
    [
        ((1, 2), np.eye(3), r"velocity must .* shape \(3,\), got \[1.0, 2.0\]"),
        ((1, 2, np.nan), np.eye(3), "velocity must be finite .* nan"),
        ((1, 2, 3), np.ones(3), r"covariance must .* shape \(3, 3\)"),
        ((1, 2, 3), np.zeros((3, 3)), "covariance must be positive definite"),
    ],
)
def test_add_velocity_reports_invalid_argument(velocity, covariance, message):
    with pytest.raises(ValueError, match=message):
        cr.Odometry(STEREO, device="cpu").add_velocity(START_NS, velocity, covariance)
