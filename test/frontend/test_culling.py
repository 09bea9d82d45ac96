"""The feedback from inlier masks to the tracker, on a static image."""

import cv2
import numpy as np
import pytest

from cunls_ros import Camera, Config, CullingTracker, Rig

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 255, (30, 40), np.uint8), (320, 240))
RIG = Rig(Camera(160, 160, 160, 120, 320, 240), np.eye(4))


def measure_lifetime(is_rejected=lambda index: True, delay_frames=0, has_consensus=lambda index: True, id_offset=0):
    """In how many of 25 frames the first track appears, if the frames selected by `is_rejected` reject it."""
    tracker, frames = CullingTracker(RIG, Config(max_features=40, use_imu=False), "cpu"), []
    for index in range(25):
        frames.append(tracker.track((index + 1) * 10**8, IMAGE))
        if (mask_index := index - delay_frames) >= 0:
            ids = frames[mask_index].ids
            inliers = (ids != frames[0].ids[0]) | (not is_rejected(mask_index))
            tracker.feed_back(frames[mask_index].stamp_ns, ids + id_offset, inliers & has_consensus(mask_index))
    assert np.isin(frames[0].ids[1:], frames[-1].ids).all()
    return sum(frames[0].ids[0] in matches.ids for matches in frames)


@pytest.mark.parametrize(("delay_frames", "expected_lifetime"), [(0, 11), (3, 11), (6, 14)])
def test_culling_drops_track_after_eight_rejections_and_fixed_lag(delay_frames, expected_lifetime):
    assert measure_lifetime(delay_frames=delay_frames) == expected_lifetime


def test_culling_resets_rejection_count_on_inlier():
    assert measure_lifetime(is_rejected=lambda index: index % 8 != 7) == 25


def test_culling_skips_frames_without_consensus():
    assert measure_lifetime(has_consensus=lambda index: not 2 <= index < 7) == 16


def test_culling_ignores_mask_with_other_ids():
    assert measure_lifetime(id_offset=1) == 25
