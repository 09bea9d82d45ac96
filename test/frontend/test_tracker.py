"""The tracker on scenes with exactly known geometry."""

from itertools import islice, pairwise

import cv2
import numpy as np
import pytest
from planar_scene import (
    BARREL,
    FISHEYE,
    FRAME_INTERVAL_NS,
    NOISE_TEXTURE,
    PINHOLE,
    compute_drift_px,
    intersect_plane,
    make_grid_texture,
    make_pose,
    make_rig,
    make_sinusoidal_path,
    project_points,
    render_plane,
    track_sequence,
)
from scipy.spatial.distance import cdist, pdist

from cunls_ros import backend
from cunls_ros.config import Config
from cunls_ros.datasets import open_sequence
from cunls_ros.frontend import layout
from cunls_ros.frontend.tracker import Tracker
from cunls_ros.geometry import Camera
from cunls_ros.sensors.rig import Rig

RGBD_RIG = Rig(PINHOLE, make_rig().body_T_left)


@pytest.mark.parametrize("camera", [PINHOLE, BARREL, FISHEYE], ids=lambda camera: camera.model)
def test_tracker_matches_true_pixels_without_drift(device, camera):
    rig, poses = make_rig(camera), make_sinusoidal_path(20)
    frames = track_sequence(Tracker(rig, Config(max_features=100), device), poses)
    errors = compute_drift_px(camera, poses, frames)
    assert len(errors) > 50 and np.median(errors) < 0.1 and errors.max() < 0.6
    for world_T_left, matches in zip(poses, frames, strict=True):
        assert len(set(matches.ids)) == 100 and matches.pixels.dtype == np.float32 and matches.depths is None
        points, _ = intersect_plane(camera, world_T_left, matches.pixels)
        expected = project_points(camera, world_T_left @ np.linalg.inv(rig.right_T_left), points)
        errors = np.linalg.norm(matches.right_pixels - expected, axis=1)
        assert np.isfinite(errors).mean() > 0.75 and np.nanmedian(errors) < 0.08 and np.nanmax(errors) < 0.6


def test_tracker_is_deterministic(device):
    first_run, second_run = (
        track_sequence(Tracker(make_rig(BARREL), device=device), make_sinusoidal_path(6)) for _ in range(2)
    )
    for matches, expected in zip(first_run, second_run, strict=True):
        for name in ("ids", "pixels", "right_pixels"):
            np.testing.assert_array_equal(getattr(matches, name), getattr(expected, name))


def test_tracker_agrees_between_cuda_and_cpu():
    if error := backend.get_cuda_error():
        pytest.skip(error)
    cuda_run, cpu_run = (
        track_sequence(Tracker(make_rig(BARREL), device=device), make_sinusoidal_path(6)) for device in ("cuda", "cpu")
    )
    for matches, reference in zip(cuda_run, cpu_run, strict=True):
        distances = np.linalg.norm(matches.pixels[:, None] - reference.pixels, axis=2)
        assert (distances.min(axis=1) < 0.02).mean() > 0.95
        expected = reference.right_pixels[distances.argmin(axis=1)]
        assert np.isclose(matches.right_pixels, expected, rtol=0, atol=0.02, equal_nan=True).mean() > 0.95


def test_tracker_loads_no_kernel_after_construction(device, monkeypatch):
    def fail_to_load(*_):
        pytest.fail("a kernel was loaded after the constructor returned")

    tracker = Tracker(make_rig(), device=device)
    monkeypatch.setattr(backend.Target, "load_kernel", fail_to_load)
    monkeypatch.setattr(backend.Kernel, "finish", fail_to_load)
    tracker.drop(track_sequence(tracker, make_sinusoidal_path(3))[-1].ids[:5])
    tracker.reset()
    image, depth = render_plane(PINHOLE, make_pose())
    assert np.isfinite(tracker.track(1, image, depth=depth).depths).sum() > 100


def compute_survival_rate(frames):
    return np.isin(frames[0].ids, frames[-1].ids).mean()


def test_tracker_keeps_tracks_across_exposure_steps(device):
    def apply_exposure(index, image):
        return (image * (1, 0.4, 1.1, 0.6)[index] + (0, 30, -20, 0)[index]).clip(0, 255).round().astype(np.uint8)

    poses = make_sinusoidal_path(4)
    baseline, exposed = (
        track_sequence(Tracker(make_rig(), device=device), poses, **options)
        for options in ({}, {"apply_exposure": apply_exposure})
    )
    assert compute_survival_rate(exposed) > 0.95 * compute_survival_rate(baseline) > 0.7
    assert np.median(compute_drift_px(PINHOLE, poses, exposed)) < 0.1
    assert np.isfinite(exposed[1].right_pixels).mean() > 0.75


def test_tracker_uses_gyro_in_sudden_rotation_on_repetitive_texture(device):
    poses = [make_pose(), make_pose(), make_pose((0.05, 0.13, 0.2))]  # two periods of the texture
    with_gyro, without_gyro = (
        compute_drift_px(
            PINHOLE,
            poses,
            track_sequence(Tracker(RGBD_RIG, Config(use_imu=use_imu), device), poses, make_grid_texture()),
        )
        for use_imu in (True, False)
    )
    assert len(with_gyro) > 80 and with_gyro.max() < 0.5
    assert (without_gyro < 0.5).sum() < 20


def test_tracker_predicts_constant_acceleration_on_repetitive_texture(device):
    poses = [make_pose(position=(0.008 * index**2, 0, 0)) for index in range(16)]  # up to 1.5 periods per frame
    frames = track_sequence(Tracker(RGBD_RIG, device=device), poses, make_grid_texture())
    errors = compute_drift_px(PINHOLE, poses[-3:], frames[-3:])
    assert len(errors) > 100 and errors.max() < 0.5


@pytest.mark.parametrize("gyro_scale", [0, -1, 57.3, np.nan])
def test_tracker_keeps_tracks_with_faulty_gyro(device, gyro_scale):
    poses = make_sinusoidal_path(10)
    frames = track_sequence(Tracker(make_rig(), device=device), poses, gyro_scale=gyro_scale)
    assert min(compute_survival_rate(frames[index : index + 2]) for index in range(9)) > 0.75
    assert np.median(compute_drift_px(PINHOLE, poses, frames)) < 0.1


def test_tracker_tracks_dynamic_object_and_background(device):
    background, foreground = (
        render_plane(PINHOLE, make_pose(), texture)[0] for texture in (NOISE_TEXTURE, NOISE_TEXTURE.T)
    )
    tracker, frames = Tracker(RGBD_RIG, device=device), []
    for index in range(5):
        image = np.vstack([background[:80], np.roll(foreground, 9 * index, axis=1)[80:]])
        frames.append(tracker.track(FRAME_INTERVAL_NS * (index + 1), image, depth=np.full(image.shape, 2.0)))
    _, first_rows, last_rows = np.intersect1d(frames[0].ids, frames[-1].ids, return_indices=True)
    flow, v = frames[-1].pixels[last_rows] - frames[0].pixels[first_rows], frames[0].pixels[first_rows, 1]
    for is_in_region, expected in ((v < 70, (0, 0)), (v > 90, (36, 0))):
        assert is_in_region.sum() > 0.15 * len(frames[0].ids) and np.abs(flow[is_in_region] - expected).max() < 0.3


def test_tracker_covers_low_contrast_regions(device):
    texture = np.where(np.arange(1024) < 512, NOISE_TEXTURE, 120 + (NOISE_TEXTURE - 120) / 5)
    (matches,) = track_sequence(
        Tracker(RGBD_RIG, Config(max_features=80, feature_spacing_px=17), device), [make_pose()], texture
    )
    assert len(matches.ids) == 80 and pdist(matches.pixels).min() >= 17
    assert np.histogram2d(*matches.pixels.T, (4, 3), ((0, 321), (0, 243)))[0].min() >= 2


def test_tracker_stops_selecting_sensor_noise_in_textureless_region(device):
    rng, tracker = np.random.default_rng(0), Tracker(RGBD_RIG, device=device)
    image = np.where(np.arange(321) < 100, render_plane(PINHOLE, make_pose())[0], 120)
    for index in range(12):
        matches = tracker.track(FRAME_INTERVAL_NS * (index + 1), rng.normal(image, 2).round().astype(np.uint8))
        noise_track_count = (matches.pixels[:, 0] > 110).sum()
        assert index > 0 or noise_track_count > 50
    assert noise_track_count < 20 and len(matches.ids) > 40


def render_stereo_pair(rig):
    return [render_plane(PINHOLE, pose)[0] for pose in (make_pose(), np.linalg.inv(rig.right_T_left))]


def test_tracker_rejects_stereo_matches_with_epipolar_error_or_ambiguity(device):
    rig = make_rig()
    left, right = render_stereo_pair(rig)
    stereo_fractions = [
        np.isfinite(Tracker(rig, device=device).track(1, left, np.roll(right, offset_px, axis=0)).right_pixels).mean()
        for offset_px in (0, 1, 2)
    ]
    assert min(stereo_fractions[:2]) > 0.75 and stereo_fractions[2] < 0.03
    (matches,) = track_sequence(Tracker(rig, device=device), [make_pose()], make_grid_texture())
    expected = project_points(
        PINHOLE, np.linalg.inv(rig.right_T_left), intersect_plane(PINHOLE, make_pose(), matches.pixels)[0]
    )
    assert len(expected) > 100 and (np.abs(matches.right_pixels - expected).max(axis=1) > 1).mean() < 0.1


def test_tracker_resumes_stereo_after_missing_right_image(device):
    rig = make_rig()
    left, right = render_stereo_pair(rig)
    tracker = Tracker(rig, device=device)
    frames = [tracker.track(FRAME_INTERVAL_NS * (index + 1), left, None if index == 3 else right) for index in range(5)]
    assert frames[3].right_pixels is None and np.isfinite(frames[4].right_pixels).mean() > 0.75


def test_depth_is_exact_on_slanted_plane_and_nan_at_discontinuities_and_holes(device):
    slanted_pose = make_pose((0.2, 0.5, 0))
    image, depth = render_plane(PINHOLE, slanted_pose)
    edge_columns = np.arange(40, 321, 40)
    depth *= np.where(np.arange(321) // 40 % 2, 1.25, 1).astype(np.float32)
    depth[:20], depth[20:40], depth[40:60], depth[60:80] = 0, np.nan, np.inf, -1
    matches = Tracker(RGBD_RIG, device=device).track(1, image, depth=depth)
    u, v = matches.pixels.T
    edge_distances = np.abs(u[:, None] - (edge_columns - 0.5)).min(axis=1)
    expected = intersect_plane(PINHOLE, slanted_pose, matches.pixels)[1] * np.where((u + 0.5) // 40 % 2, 1.25, 1)
    is_planar, is_near_edge_or_hole = (edge_distances > 3) & (v > 83), (edge_distances < 2) | (v < 80)
    assert is_planar.sum() > 50 and (is_near_edge_or_hole & (v > 83)).sum() > 5
    assert np.isnan(matches.depths[is_near_edge_or_hole]).all()
    np.testing.assert_allclose(matches.depths[is_planar], expected[is_planar], rtol=1e-5)


def test_tracker_does_not_reuse_ids_after_uniform_image_or_reset(device):
    tracker, image = Tracker(make_rig(), device=device), render_plane(PINHOLE, make_pose())[0]
    ids = [tracker.track(1, image).ids]
    for stamp_ns, gray_level in ((2, 0), (4, 255)):
        uniform_image = np.full_like(image, gray_level)
        assert len(tracker.track(stamp_ns, uniform_image, uniform_image).ids) == 0
        ids.append(tracker.track(stamp_ns + 1, image).ids)
    tracker.reset()
    ids.append(tracker.track(1, image).ids)
    assert min(map(len, ids)) > 100 and len(np.unique(np.concatenate(ids))) == sum(map(len, ids))


def test_drop_ends_tracks_and_masks_their_positions_temporarily(device):
    image, tracker = render_plane(PINHOLE, make_pose())[0], Tracker(RGBD_RIG, Config(max_features=60), device)
    first = tracker.track(FRAME_INTERVAL_NS, image)
    is_dropped = np.arange(60) % 3 == 0
    tracker.drop([])
    tracker.drop([*first.ids[is_dropped].tolist(), -1, 2**32 + int(first.ids[1])])
    reused_counts = []
    for index in range(1, 20):
        matches = tracker.track(FRAME_INTERVAL_NS * (index + 1), np.roll(image, index, axis=1))
        assert len(matches.ids) == 60 and not np.isin(first.ids[is_dropped], matches.ids).any()
        assert index > 1 or np.isin(first.ids[~is_dropped], matches.ids).mean() > 0.9
        reused_counts.append((cdist(first.pixels[is_dropped] + (index, 0), matches.pixels).min(axis=1) < 3).sum())
        tracker.drop(matches.ids[:0] if index != 17 else matches.ids[~np.isin(matches.ids, first.ids)])
    assert max(reused_counts[:15]) == 0 and reused_counts[-1] > 8
    with pytest.raises(ValueError, match="ids must be integers"):
        tracker.drop([0.5])


def test_reset_removes_masks_of_dropped_tracks(device):
    image, tracker = render_plane(PINHOLE, make_pose())[0], Tracker(RGBD_RIG, Config(max_features=60), device)
    expected = tracker.track(1, image)
    tracker.drop(expected.ids[::2])
    tracker.reset()
    np.testing.assert_array_equal(tracker.track(1, image).pixels, expected.pixels)


def test_tracker_selects_masked_corners_when_no_others_remain(device):
    image, tracker = render_plane(PINHOLE, make_pose())[0], Tracker(RGBD_RIG, Config(max_features=1000), device)
    first = tracker.track(FRAME_INTERVAL_NS, image)
    tracker.drop(first.ids)
    second = tracker.track(2 * FRAME_INTERVAL_NS, image)
    assert len(second.ids) > 0.9 * len(first.ids) and second.ids.min() > first.ids.max()


def test_tracker_accepts_strided_and_reused_image_buffer(device):
    images = [render_plane(PINHOLE, camera_pose)[0] for camera_pose in make_sinusoidal_path(3)]
    contiguous, strided = Tracker(RGBD_RIG, device=device), Tracker(RGBD_RIG, device=device)
    image_buffer = np.zeros((321, 243, 2), np.uint8)[..., 0].T
    for index, image in enumerate(images):
        image_buffer[:] = image
        np.testing.assert_array_equal(
            strided.track(index + 1, image_buffer).pixels, contiguous.track(index + 1, image).pixels
        )


@pytest.mark.parametrize("seed", range(12))
def test_tracker_returns_pixels_inside_images_for_random_rigs_and_stamps(device, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(32, 140, (2, 2)) if seed else np.full((2, 2), 32)
    # With this distortion, the camera model has no inverse in the image's corners.
    left, right = (Camera(60, 60, *size / 2, *size, "radtan", (-0.1 * (seed % 3), 0, 0, 0)) for size in sizes)
    rig = Rig(left, make_pose(), right, make_pose(rng.normal(size=3) * 0.02 * seed, rng.normal(size=3)))
    tracker = Tracker(rig, Config(max_features=int(rng.choice([10, 2000])), feature_spacing_px=3), device)
    for index, stamp_ns in enumerate([5, FRAME_INTERVAL_NS, FRAME_INTERVAL_NS, 2 * FRAME_INTERVAL_NS, 1, 2**62]):
        tracker.add_imu(stamp_ns, rng.normal(size=3) * 10, (0, 0, 9.81))
        images = [NOISE_TEXTURE[index::3, ::3][:height, :width].astype(np.uint8) for width, height in sizes]
        matches = tracker.track(stamp_ns, *images, rng.choice([1e-38, 1, 3e38], images[0].shape))
        assert len(matches.ids) > 0 and np.isfinite(left.normalize(matches.pixels)).all()
        assert ((matches.pixels > 0) & (matches.pixels < sizes[0])).all()
        assert not ((matches.right_pixels < 0) | (matches.right_pixels > sizes[1])).any()


def test_tracker_reports_invalid_input_and_leaves_state_unchanged():
    tracker, image = Tracker(make_rig(), device="cpu"), render_plane(PINHOLE, make_pose())[0]
    first = tracker.track(1, image)
    for images, message in (
        ((image[1:],), r"left image has shape \(242, 321\)"),
        ((image, np.dstack([image] * 3)), "right image has shape"),
        ((image / 255,), "left image must hold uint8"),
        ((image, None, image.astype(np.uint16)), "depth image must hold meters"),
    ):
        with pytest.raises(ValueError, match=message):
            tracker.track(2, *images)
    assert compute_survival_rate([first, tracker.track(2, image)]) == 1
    for size in ((31, 100), (16384, 16384)):
        with pytest.raises(ValueError, match=rf"rig.left must have sides of at least 32 .* got {size[0]} x {size[1]}"):
            Tracker(Rig(Camera(50, 50, 16, 16, *size), make_pose()), device="cpu")


def test_tracker_has_more_epipolar_inliers_than_opencv_on_real_images(device, shared_data):
    sequence = open_sequence(shared_data / "euroc_mh01_stereo_imu")
    camera, images = sequence.rig.left, list(islice(sequence.frames(), 11))
    tracker = Tracker(sequence.rig, device=device)
    tracker.add_imu(sequence.imu.stamps_ns, sequence.imu.gyro, sequence.imu.accel)
    frames = [tracker.track(frame.stamp_ns, frame.left, frame.right) for frame in images]
    assert compute_survival_rate(frames) > 0.5 and np.isfinite(frames[-1].right_pixels).mean() > 0.6

    _, first_rows, last_rows = np.intersect1d(frames[0].ids, frames[-1].ids, return_indices=True)
    opencv_pixels = initial_pixels = frames[0].pixels[first_rows]
    for previous, current in pairwise(images):
        opencv_pixels = cv2.calcOpticalFlowPyrLK(previous.left, current.left, opencv_pixels, None, winSize=(15, 15))[0]

    def compute_inlier_fraction(final_pixels):
        rays = camera.normalize(initial_pixels), camera.normalize(final_pixels)
        return cv2.findEssentialMat(*rays, np.eye(3), cv2.USAC_ACCURATE, threshold=0.5 / camera.fx)[1].mean()

    assert compute_inlier_fraction(frames[-1].pixels[last_rows]) > compute_inlier_fraction(opencv_pixels) > 0.5


def test_image_kernel_compiles_for_jetson():
    if error := backend.get_nvrtc_error():
        pytest.skip(error)
    assert backend.build_cubin(layout.generate_image_source("cuda"), "87").stat().st_size > 10_000
