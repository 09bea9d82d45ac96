"""Contradictory calibration is an error that names both values."""

import re
from dataclasses import replace

import numpy as np
import pytest
from bag_builder import make_pose, make_tf_message

from cunls_ros.datasets import open_sequence
from cunls_ros.io.camera_models import make_camera


def set_right_position(bag, x_m, y_m=0.0):
    for info in bag.get_messages("/right/camera_info"):
        info.p[[3, 7]] = -info.p[0] * x_m, -info.p[5] * y_m


def assert_commands_fail(cli, bag, pattern):
    path, output = bag.write(), bag.path.with_name("results")
    for arguments in ("run", path, "--out", output), ("doctor", path):
        status, _, errors = cli(*arguments)
        assert (status, output.exists()) == (1, False)
        assert re.search(pattern, errors), errors


@pytest.mark.parametrize(
    ("position_m", "pattern"),
    [
        ((0.07, 0), r"P gives 0.07 m .* TF gives 0.25 m"),
        ((0.265, 0), r"P gives 0.265 m .* TF gives 0.25 m"),
        ((250, 0), r"P gives 250 m .* TF gives 0.25 m.*millimeters"),
        ((-0.25, 0), r"at -0.25, 0, 0\), but TF .* at 0.25, 0, 0\)"),
        ((0, 0.25), r"at 0, 0.25, 0\), but TF .* at 0.25, 0, 0\)"),
    ],
)
def test_baseline_in_p_that_contradicts_tf_is_rejected(cli, stereo_bag, position_m, pattern):
    set_right_position(stereo_bag, *position_m)
    assert_commands_fail(cli, stereo_bag, pattern)


def test_baseline_is_checked_against_link_on_dynamic_tf(cli, stereo_bag):
    stereo_bag.get_messages("/tf_static")[0].transforms.pop()
    stereo_bag.add_topic("/tf", [(1, make_tf_message(1, ("left_optical", "right_optical", make_pose((0.12, 0, 0)))))])
    assert_commands_fail(cli, stereo_bag, "P gives 0.25 m .* TF gives 0.12 m")


def test_baseline_in_millimeters_is_rejected_without_tf(cli, stereo_bag):
    stereo_bag.get_messages("/tf_static")[0].transforms.pop()
    set_right_position(stereo_bag, 250)
    assert_commands_fail(cli, stereo_bag, "baseline of 250 m.*millimeters, it must be 0.25")


def test_calibrated_baseline_overrides_nominal_baseline_in_tf(stereo_bag):
    set_right_position(stereo_bag, 0.253)
    assert open_sequence(stereo_bag.write()).rig.right_T_left[0, 3] == pytest.approx(-0.253)


def test_truncated_rational_model_is_rejected(cli, rgbd_bag):
    rgbd_bag.map_topic("/left/camera_info", lambda info: replace(info, d=np.array([12.0, -30, 21, 11.9, -29.6])))
    assert_commands_fail(cli, rgbd_bag, r"k1 = 12, k2 = -30, p1 = 21.*not invertible")


@pytest.mark.parametrize(
    ("model", "distortion"),
    [
        ("plumb_bob", (-0.4, 0, 0, 0)),
        ("plumb_bob", (-1.2, 0.55, 0, 0)),  # folds, and then increases again
        ("rational_polynomial", (0, 0, 0, 0, 0, 2, 0, 0)),
        ("equidistant", (-0.5, 0, 0, 0)),
        ("omni_radtan", (0.5, -1.5, 0, 0, 0)),
    ],
)
def test_distortion_that_folds_inside_image_is_rejected(model, distortion):
    with pytest.raises(ValueError, match=r"not invertible over \d+% of the 640x480 image"):
        make_camera(np.array([300, 300, 320, 240]), 640, 480, model, np.array(distortion))


@pytest.mark.parametrize(
    ("focal_px", "model", "distortion"),
    [
        (400, "plumb_bob", (-0.16, 0, 0, 0)),  # folds in the corners only
        (517, "plumb_bob", (0.26, -0.95, -0.005, 0.003, 1.16)),
        (300, "rational_polynomial", (0.5, -2.6, 7e-4, -2e-4, 1.5, 0.4, -2.4, 1.4)),
        (140, "equidistant", (-0.007, 0.04, -0.04, 0.007)),  # the image circle is smaller than the image
        (120, "double_sphere", (-0.17, 0.59)),
    ],
)
def test_usable_lens_is_accepted(focal_px, model, distortion):
    camera = make_camera(np.array([focal_px, focal_px, 320, 240]), 640, 480, model, np.array(distortion))
    assert camera.distortion == distortion


def test_pinhole_model_name_needs_zero_coefficients(stereo_bag):
    for side in "left", "right":
        stereo_bag.map_topic(f"/{side}/camera_info", lambda info: replace(info, distortion_model="pinhole"))
    assert open_sequence(stereo_bag.write()).rig.right == stereo_bag.sequence.rig.right
    with pytest.raises(ValueError, match=r"'pinhole' has no coefficients, but they are \[-0.1, 0.0"):
        make_camera(np.array([300, 300, 320, 240]), 640, 480, "pinhole", np.array([-0.1, 0, 0, 0]))
