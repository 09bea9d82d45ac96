import re
import struct
import zlib
from types import SimpleNamespace as Message

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from cunls_ros.io import messages

GRAY = np.add.outer(np.arange(12) * 9, np.arange(16) * 8).astype(np.uint8)
RGB = np.dstack([GRAY, GRAY // 2, 255 - GRAY])
LUMA = RGB @ (0.299, 0.587, 0.114)


def make_image(array, encoding, padding=0):
    rows = np.pad(array.reshape(len(array), -1).view(np.uint8), ((0, 0), (0, padding)), constant_values=77)
    shape = {"height": array.shape[0], "width": array.shape[1], "step": rows.shape[1]}
    return Message(encoding=encoding, is_bigendian=array.dtype.byteorder == ">", data=rows.tobytes(), **shape)


def make_png_image(array, image_format, header_bytes=b""):
    return Message(format=image_format, data=header_bytes + cv2.imencode(".png", array)[1].tobytes())


def make_rvl_image(array, image_format="16UC1", header_bytes=bytes(12)):
    numbers, digits = [], ""
    for zeros, values in re.findall("(0*)(1*)", "".join("01"[bool(each)] for each in array.flat))[:-1]:
        numbers += [len(zeros), len(values), *[None] * len(values)]
    steps = iter(np.diff(array[array > 0].astype(int), prepend=0).tolist())
    for number in (2 * abs(step := next(steps)) - (step < 0) if each is None else each for each in numbers):
        *low_digits, top_digit = map(int, f"{number:o}"[::-1])
        digits += "".join(f"{digit + 8:x}" for digit in low_digits) + str(top_digit)
    words = np.frombuffer(bytes.fromhex(digits + "0" * (-len(digits) % 8)), ">u4").astype("<u4")
    return Message(
        format=f"{image_format}; compressedDepth rvl",
        data=header_bytes + struct.pack("<II", *array.shape[::-1]) + bytes(words),
    )


def make_oversized_png(width, height):
    """A PNG with a false size in its header."""
    data = cv2.imencode(".png", GRAY)[1].tobytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return Message(format="png", data=data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "array", "expected"),
    [
        ("mono8", GRAY, GRAY),
        ("8UC1", GRAY, GRAY),
        ("mono16", GRAY * np.uint16(257), GRAY),
        ("mono16", (GRAY * np.uint16(256)).astype(">u2"), GRAY),
        ("mono16", GRAY.astype("u2") * 16, GRAY),  # a 12-bit sensor
        ("rgb8", RGB, LUMA),
        ("bgr8", RGB[..., ::-1].copy(), LUMA),
        ("rgba8", np.dstack([RGB, GRAY]), LUMA),
        ("bgra8", np.dstack([RGB[..., ::-1], GRAY]), LUMA),
        ("rgb16", RGB * np.uint16(257), LUMA),
        ("yuv422", np.dstack([255 - GRAY, GRAY]), GRAY),
        ("yuv422_yuy2", np.dstack([GRAY, 255 - GRAY]), GRAY),
    ],
)
def test_image_converts_to_gray_from_each_encoding(encoding, array, expected, padding):
    gray = messages.convert_image_to_gray(make_image(array, encoding, padding))
    assert gray.dtype == np.uint8
    assert_allclose(gray, expected, atol=1)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_image_converts_to_gray_from_each_bayer_pattern(pattern):
    mosaic = np.tile(np.uint8([{"r": 200, "g": 100, "b": 20}[color] for color in pattern]).reshape(2, 2), (4, 4))
    assert_allclose(messages.convert_image_to_gray(make_image(mosaic, f"bayer_{pattern}8")), 120.8, atol=1)


def test_compressed_color_image_converts_to_luma():
    assert_allclose(
        messages.convert_image_to_gray(make_png_image(RGB[..., ::-1], "rgb8; png compressed bgr8")), LUMA, atol=1
    )


def test_depth_converts_to_meters_from_each_encoding():
    millimeters, expected = np.uint16([[1250, 4000], [0, 65535]]), [[1.25, 4], [np.nan, np.nan]]
    inverse = np.uint16([[10100 / 1.25 - 1009, 10100 / 4 - 1009], [0, 0]])
    for message in (
        make_image(millimeters, "16UC1", 2),
        make_image(millimeters, "mono16"),
        make_image(np.float32([[1.25, 4], [0, np.inf]]), "32FC1"),
        make_image(np.array([[1.25, 4], [-np.inf, np.nan]], ">f4"), "32FC1"),
        make_png_image(millimeters, "16UC1; png compressed"),
        make_png_image(millimeters, "16UC1; compressedDepth png", bytes(12)),
        make_png_image(inverse, "32FC1; compressedDepth png", struct.pack("<iff", 0, 10100, -1009)),
        make_rvl_image(millimeters),
        make_rvl_image(inverse, "32FC1", struct.pack("<iff", 0, 10100, -1009)),
    ):
        assert_array_equal(messages.convert_image_to_meters(message), np.float32(expected), strict=True)


@pytest.mark.parametrize("hole_fraction", [0, 0.3, 0.99, 1])
def test_rvl_decodes_losslessly_and_rejects_truncated_image(hole_fraction):
    rng = np.random.default_rng(0)
    millimeters = (rng.integers(1, 65535, (37, 41)) * (rng.random((37, 41)) >= hole_fraction)).astype(np.uint16)
    message = make_rvl_image(millimeters)
    assert_array_equal(
        messages.convert_image_to_meters(message), messages.convert_image_to_meters(make_image(millimeters, "16UC1"))
    )
    with pytest.raises(ValueError, match="damaged"):
        messages.convert_image_to_meters(Message(format=message.format, data=message.data[:-4]))


@pytest.mark.parametrize(
    ("convert", "message", "pattern"),
    [
        (messages.convert_image_to_gray, make_image(GRAY, "nv99"), "'nv99' is not supported"),
        (messages.convert_image_to_gray, make_image(GRAY, "rgb8"), "are not a 16x12 rgb8 image"),
        (messages.convert_image_to_gray, make_image(GRAY.astype("f4"), "32FC1"), "8 or 16 bits"),
        (messages.convert_image_to_gray, Message(format="jpeg", data=b""), "damaged"),
        (messages.convert_image_to_meters, make_image(GRAY, "mono8"), "16UC1 in millimeters or 32FC1 in meters"),
        (messages.convert_image_to_meters, Message(format="16UC1; compressedDepth rvl", data=b""), "RVL"),
        (messages.convert_image_to_meters, Message(format="compressedDepth rvl", data=b"\xff" * 40), "the limit"),
        (messages.convert_image_to_gray, make_oversized_png(9000, 9000), "9000x9000; the limit"),
        (messages.convert_image_to_gray, make_oversized_png(30000, 30000), "exceeds the limit"),
    ],
)
def test_image_conversion_reports_invalid_message(convert, message, pattern):
    with pytest.raises(ValueError, match=pattern):
        convert(message)


K = np.array([[400.0, 0, 310], [0, 410, 250], [0, 0, 1]])
D = np.array([-0.2, 0.05, 0.001, -0.002, 0.01])


def make_camera_info(frame, k=K, d=D, r=None, p=None, **changes):
    fields = {"width": 640, "height": 480, "distortion_model": "plumb_bob", "binning_x": 0, "binning_y": 0}
    fields |= {"roi": Message(x_offset=0, y_offset=0, width=0, height=0), "header": Message(frame_id=frame)}
    r, p = np.eye(3) if r is None else r, np.c_[k, np.zeros(3)] if p is None else p
    return Message(k=k.ravel(), d=d, r=r.ravel(), p=p.ravel(), **fields | changes)


def make_tree(*links):
    def make_transform(parent, child, position, rotation_vector):
        rotation = Message(**dict(zip("xyzw", Rotation.from_rotvec(rotation_vector).as_quat(), strict=True)))
        motion = Message(translation=Message(**dict(zip("xyz", position, strict=True))), rotation=rotation)
        return Message(header=Message(frame_id=parent), child_frame_id=child, transform=motion)

    result = messages.TransformTree()
    result.add_static(Message(transforms=[make_transform(*link) for link in links]))
    return result


def test_raw_and_rectified_rigs_match_opencv_rectification():
    rotation_vector, translation = np.array([0.02, -0.03, 0.01]), np.array([-0.12, 0.004, 0.002])
    R1, R2, P1, P2, *_ = cv2.stereoRectify(
        K, D, K, D, (640, 480), cv2.Rodrigues(rotation_vector)[0], translation[:, None]
    )
    infos, point = (
        (make_camera_info("left", r=R1, p=P1), make_camera_info("left", r=R2, p=P2)),
        np.array([0.3, -0.2, 2.0]),
    )
    for rectified in (False, True):
        rig = messages.make_rig_from_messages(*infos, make_tree(), None, rectified=rectified)
        for camera, pose, motion, R, P in (
            (rig.left, rig.body_T_left, (0 * rotation_vector, 0 * translation), R1, P1),
            (rig.right, rig.body_T_right, (rotation_vector, translation), R2, P2),
        ):
            pixel = cv2.projectPoints(point[None], *motion, K, D)[0]
            expected = cv2.undistortPoints(pixel, K, D, R=R, P=P) if rectified else pixel
            assert_allclose(camera.project(np.linalg.solve(pose, [*point, 1])[:3]), expected[0], atol=1e-3)


def test_extrinsics_are_composed_through_common_tf_parent():
    links = ("base", "imu", (1, 0, 0), (0, 0, np.pi / 2)), ("/base", "left", (1, 2, 0), (0, 0, 0))
    with pytest.raises(messages.MissingTransformError, match="'left' and 'right'"):
        messages.make_rig_from_messages(make_camera_info("left"), make_camera_info("right"), make_tree(*links), "imu")
    complete_tree = make_tree(*links, ("left", "right", (0.1, 0, 0), (0, 0, 0)))
    rig = messages.make_rig_from_messages(make_camera_info("left"), make_camera_info("right"), complete_tree, "imu")
    assert_allclose([rig.body_T_left[:3, 3], rig.body_T_right[:3, 3]], [[2, 0, 0], [2, -0.1, 0]], atol=1e-12)


@pytest.mark.parametrize(
    ("right", "pattern"),
    [
        (make_camera_info("left"), "baseline is zero"),
        (make_camera_info("left", p=np.c_[K, [40, 0, 0]]), r"P\[3\] must be -fx \* baseline.*swapped"),
        (make_camera_info("left", k=0 * K), "right camera: CameraInfo's K is zero"),
        (make_camera_info("left", distortion_model="omni"), "'omni' is not supported"),
    ],
)
def test_rig_conversion_reports_invalid_camera_info(right, pattern):
    with pytest.raises(ValueError, match=pattern):
        messages.make_rig_from_messages(make_camera_info("left"), right, make_tree(), None)


def test_camera_info_applies_binning_and_roi_and_rejects_unregistered_depth():
    roi = Message(x_offset=100, y_offset=50, width=400, height=300)
    camera = messages.make_camera_from_info(make_camera_info("left", binning_x=2, binning_y=2, roi=roi))
    assert (camera.width, camera.height, camera.fx, camera.cx, camera.cy) == (200, 150, 200, 105, 100)
    with pytest.raises(ValueError, match="registered"):
        messages.check_depth_info(camera, make_camera_info("depth"))


@pytest.mark.parametrize("layout", ["standard", "padded", "chroma in step", "chroma in height"])
@pytest.mark.parametrize(("encoding", "size"), [("nv12", 1.5), ("NV21", 1.5), ("i420", 1.5), ("nv16", 2), ("nv24", 3)])
def test_planar_yuv_gives_luma_plane(encoding, size, layout):
    planes = np.r_[GRAY, np.full((round(12 * (size - 1)), 16), 128, np.uint8)]
    message = make_image(planes, encoding, padding=8 * (layout == "padded"))
    message.height = len(planes) if layout == "chroma in height" else 12
    message.step = round(16 * size) if layout == "chroma in step" else message.step
    assert_array_equal(messages.convert_image_to_gray(message), GRAY)
    message.data = message.data[:-5]
    with pytest.raises(ValueError, match=f"{encoding} image"):
        messages.convert_image_to_gray(message)


@pytest.mark.parametrize(("offset", "gain"), [(29000, 2), (7000, 1), (60000, 20), (3000, 4)])
def test_16_bit_image_with_offset_keeps_contrast_despite_defective_pixels(offset, gain):
    scene = np.random.default_rng(0).integers(0, 256, (120, 160))
    counts = (offset + gain * scene).astype(np.uint16)
    counts[0, :2] = 0, 65535
    gray = messages.convert_image_to_gray(make_image(counts, "mono16"))
    slope, intercept = np.polyfit(scene[1:].ravel(), gray[1:].ravel(), 1)
    assert slope > 0.4
    assert_allclose(gray[1:], slope * scene[1:] + intercept, atol=1)
