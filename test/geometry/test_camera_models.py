import cv2
import numpy as np
import pytest

from cunls_ros.config import Config
from cunls_ros.geometry import Camera
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import ImuNoise, Rig

LENSES = [
    ("pinhole", ()),
    ("radtan", (-0.28, 0.074, 2e-4, -3e-4)),
    ("radtan", (0.1, -0.2, 1e-3, 2e-3, 0.08)),
    ("radtan", (0.5, -2.6, 7e-4, -2e-4, 1.5, 0.4, -2.4, 1.4)),
    ("equidistant", (0.003, 0.0007, -0.002, 0.0002)),
]


@pytest.mark.parametrize(("model", "distortion"), LENSES)
def test_camera_matches_opencv(model, distortion):
    camera = Camera(300, 310, 320, 240, 640, 480, model, distortion)
    K = np.array([[300, 0, 320], [0, 310, 240], [0, 0, 1.0]])
    max_input = 5 if model == "equidistant" else 0.6
    normalized = np.random.default_rng(0).uniform(-max_input, max_input, (300, 2))
    points = np.c_[normalized, np.ones(300)] * 3
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    pixels = project(points[:, None], np.zeros(3), np.zeros(3), K, np.array(distortion or (0.0,) * 4))[0][:, 0]
    np.testing.assert_allclose(camera.project(points), pixels, atol=1e-8)
    result, jacobians = camera.unproject(pixels)
    np.testing.assert_allclose(result, normalized, atol=1e-7)
    shifted_pixels = camera.project(points + np.array([3e-7, 0, 0]))
    np.testing.assert_allclose(jacobians[:, :, 0], (shifted_pixels - pixels) / 1e-7, atol=1e-2)


def test_camera_returns_nan_outside_model_domain():
    barrel = Camera(300, 300, 320, 240, 640, 480, "radtan", (-0.4, 0, 0, 0))  # folds back 183 px from the center
    assert np.isnan(barrel.normalize([[620, 240], [np.nan, 0], [np.inf, 0]])).all()
    assert np.isnan(barrel.project([[0, 0, -1]])).all()


PINHOLE = Camera(300, 300, 320, 240, 640, 480)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Camera(0, 0, 0, 0, 640, 480), "focal"),
        (lambda: Camera(1, 1, 0, 0, 640, 480, "cylindrical"), "unknown camera model"),
        (lambda: Camera(1, 1, 0, 0, 640, 480, "radtan", (0, 0)), "4 or 5 or 8"),
        (lambda: Rig(PINHOLE, 2 * np.eye(4)), "not a rigid"),
        (lambda: Rig(PINHOLE, np.eye(4), PINHOLE, np.eye(4)), "baseline"),
        (lambda: ImuNoise(gyro_noise_density=0), "gyro_noise_density"),
        (lambda: Config.from_mapping({"pixel_sigmas": 1}), "did you mean pixel_sigma"),
        (lambda: Config(keyframes=50), "keyframes must be between"),
        (lambda: Config(gravity=np.nan), "gravity must be between"),
        (lambda: Config(use_imu="no"), "use_imu must be of type bool"),
        (lambda: Matches(1, [1, 2], np.zeros((3, 2))), "2 ids"),
        (lambda: Matches(1, np.arange(20_001), np.zeros((20_001, 2))), "limit"),
    ],
)
def test_invalid_input_raises_descriptive_error(make, message):
    with pytest.raises(ValueError, match=message):
        make()
