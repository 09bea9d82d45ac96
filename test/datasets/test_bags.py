import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cunls_ros.datasets import SourceOptions, open_sequence
from cunls_ros.datasets.bag_topics import find_camera_info_topic, find_topics
from cunls_ros.io.bag_reader import open_bag_reader
from cunls_ros.io.bag_writer import write_bag
from cunls_ros.io.messages import convert_image_to_gray, generate_messages, make_camera_from_info
from cunls_ros.settings import Settings, open_recording


def assert_sequences_equal(actual, original):
    assert (actual.rig.left, actual.rig.right, actual.frame_count) == (original.rig.left, original.rig.right, 30)
    assert_allclose(actual.rig.body_T_left, original.rig.body_T_left, atol=1e-14)
    assert_allclose(actual.rig.right_T_left, original.rig.right_T_left, atol=1e-14)
    assert_allclose(actual.ground_truth.world_T_body, original.ground_truth.world_T_body, atol=1e-14)
    for name in ("stamps_ns", "gyro", "accel"):
        assert_array_equal(getattr(actual.imu, name), getattr(original.imu, name))
    for actual_frame, expected_frame in zip(actual.frames(), original.frames(), strict=True):
        for name in ("stamp_ns", "left", "right", "depth"):
            assert_array_equal(getattr(actual_frame, name), getattr(expected_frame, name))


@pytest.fixture(scope="module")
def bag(simulated, tmp_path_factory):
    write_bag(path := tmp_path_factory.mktemp("bags") / "stereo", open_sequence(simulated))
    return path


@pytest.mark.parametrize("mode", ["stereo", "rgbd"])
def test_bag_round_trip_preserves_sequence(simulated, tmp_path, mode):
    original = open_sequence(simulated, mode=mode)
    write_bag(tmp_path / "ros2.bag", replace(original, rig=replace(original.rig, time_offset_s=-0.0123)))
    assert_sequences_equal(actual := open_sequence(tmp_path / "ros2.bag"), original)
    assert actual.rig.time_offset_s == -0.0123
    assert (actual.rig.imu_noise, actual.notes, actual.imu_lead_ns) == (original.rig.imu_noise, original.notes, 0)


def test_bag_round_trip_preserves_unrectified_distorted_rig(simulated, tmp_path):
    original = open_sequence(simulated)
    body_T_right = original.rig.body_T_right @ [[0.8, 0, 0.6, 0], [0, 1, 0, 0.01], [-0.6, 0, 0.8, 0], [0, 0, 0, 1]]
    left = replace(original.rig.left, model="radtan", distortion=(-0.2, 0.1, 0.01, 0.02))
    right = replace(left, model="equidistant")
    original = replace(original, rig=replace(original.rig, left=left, right=right, body_T_right=body_T_right))
    write_bag(tmp_path / "bag", original)
    assert_sequences_equal(open_sequence(tmp_path / "bag"), original)


@pytest.mark.parametrize("arguments", [("ros1.bag",), ("sqlite", "--dst-storage", "sqlite3")], ids=["ros1", "sqlite"])
def test_bag_reader_reads_other_formats_and_rejects_corrupt_data(simulated, bag, tmp_path, arguments):
    convert = [sys.executable, "-m", "rosbags.convert", "--src", bag, "--dst", *arguments]
    subprocess.run(convert, cwd=tmp_path, check=True)
    assert_sequences_equal(open_sequence(path := tmp_path / arguments[0]), open_sequence(simulated))
    storage_path = path if path.is_file() else next(path.glob("*.db3"))
    data = storage_path.read_bytes()
    storage_path.write_bytes(data[:1_000_000] + bytes(300_000) + data[1_300_000:])
    with pytest.raises(ValueError, match="may be damaged"):
        list(open_sequence(path).frames())


def test_bag_reader_opens_single_mcap_file_unless_truncated(bag, tmp_path):
    mcap_path = shutil.copy(bag / "stereo.mcap", tmp_path / "single.mcap")
    assert open_sequence(mcap_path).frame_count == 30
    with pytest.raises(ValueError, match=r"no metadata.yaml.*single.mcap"):
        open_sequence(tmp_path)
    mcap_path.write_bytes(mcap_path.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=r"single.mcap: cannot read the bag"):
        open_sequence(mcap_path)


@pytest.mark.parametrize(
    ("topic", "pattern"), [("/tf_static", "TF has no transform"), ("/left/camera_info", "no CameraInfo")]
)
def test_calibration_file_replaces_missing_topics(simulated, euroc, tmp_path, topic, pattern):
    original = open_sequence(simulated)
    write_bag(tmp_path / "bag", original, (item for item in generate_messages(original) if item[0] != topic))
    with pytest.raises(ValueError, match=f"{pattern}.*--calibration"):
        open_sequence(tmp_path / "bag")
    assert_sequences_equal(open_sequence(tmp_path / "bag", calibration=euroc), original)


def test_bag_reader_needs_no_imu_transform_when_imu_is_disabled(simulated, bag, tmp_path):
    original, settings = open_sequence(simulated), Settings(use_imu=False)
    write_bag(tmp_path / "bag", original, (item for item in generate_messages(original) if item[0] != "/tf_static"))
    actual = open_recording(tmp_path / "bag", settings)[0]
    assert (len(actual.imu), actual.rig.right_T_left[0, 3]) == (0, pytest.approx(-0.25))
    assert_sequences_equal(open_recording(bag, settings)[0], original)


def test_bag_reader_uses_configured_camera_info_topics_and_skips_empty_message(simulated, tmp_path, monkeypatch):
    original, remappings = open_sequence(simulated), {"/left/camera_info": "/a", "/right/camera_info": "/b"}
    items = [(remappings.get(topic, topic), *rest) for topic, *rest in generate_messages(original)]
    next(message for topic, _, message in items if topic == "/a").k[:] = 0
    topics = {topic: message.__msgtype__ for topic, _, message in items}
    monkeypatch.setattr("cunls_ros.io.messages.get_topic_types", lambda _: topics)
    write_bag(tmp_path / "bag", original, items)
    with pytest.raises(ValueError, match="set left_camera_info_topic"):
        open_sequence(tmp_path / "bag")
    settings = Settings(left_camera_info_topic="/a", right_camera_info_topic="b")
    assert_sequences_equal(open_recording(tmp_path / "bag", settings)[0], original)


@pytest.mark.parametrize("topic", ["/imu", "/left/image"])
def test_doctor_counts_one_invalid_stamp_when_first_stamp_is_outlier(simulated, tmp_path, cli, topic):
    original = open_sequence(simulated)
    items = deepcopy(list(generate_messages(original)))
    next(message for name, _, message in items if name == topic).header.stamp.sec += 1000
    write_bag(tmp_path / "bag", original, items)
    status, output, _ = cli("doctor", tmp_path / "bag")
    assert (status, " 1 invalid stamps" in output, "1 fault(s)" in output) == (1, True, True)


@pytest.mark.parametrize(
    ("stride", "pattern"), [(2, "No faults"), (3, "No faults"), (99, "sync_matching_threshold_ms")]
)
def test_doctor_accepts_low_depth_rate_but_reports_unpaired_depth(simulated, tmp_path, cli, stride, pattern):
    original = open_sequence(simulated, mode="rgbd")
    items = (item for item in generate_messages(original) if item[0] != "/depth/image" or not item[1] // 10**8 % stride)
    write_bag(tmp_path / "bag", original, items)
    assert pattern in cli("doctor", tmp_path / "bag")[1]


def test_doctor_reports_imu_clock_offset(simulated, tmp_path, cli):
    def shift_imu_stamps(items):
        for topic, stamp_ns, message in items:
            message.header.stamp.sec += 2 if topic == "/imu" else 0
            yield topic, stamp_ns, message

    original = open_sequence(simulated)
    static, *rest = generate_messages(original)
    write_bag(tmp_path / "bag", original, [static, *shift_imu_stamps(rest)])
    status, output, _ = cli("doctor", tmp_path / "bag")
    assert (status, "the IMU's clock is 2.000 s ahead of the camera's" in output) == (1, True)


def make_topic_types(*topics):
    type_names = {"imu": "Imu", "data": "Imu", "data_raw": "Imu", "camera_info": "CameraInfo", "odom": "Odometry"}
    return {topic: f"sensor_msgs/msg/{type_names.get(topic.rpartition('/')[2], 'Image')}" for topic in topics}


INFRA = "/camera/infra1/image_rect_raw", "/camera/infra2/image_rect_raw"
ALIGNED = "/camera/color/image_raw", "/camera/aligned_depth_to_color/image_raw"
REALSENSE = make_topic_types(*INFRA, *ALIGNED, "/camera/depth/image_rect_raw", "/camera/imu", "/odom")
ZED = make_topic_types(
    *(f"/zed/{side}/image_rect_{suffix}" for side in ("left", "right") for suffix in ("color", "gray"))
)


@pytest.mark.parametrize(
    ("topics", "options", "expected"),
    [
        (REALSENSE, {}, INFRA),
        (REALSENSE, {"mode": "rgbd"}, ALIGNED),
        (make_topic_types("/cam0/image", "/cam1/image", "/cam0/image/compressed"), {}, ("/cam0/image", "/cam1/image")),
        (make_topic_types("/a/compressed", "/b"), {"left_topic": "a", "right_topic": "b"}, ("/a/compressed", "/b")),
        (make_topic_types("/depthai/left/raw", "/depthai/right/raw"), {}, ("/depthai/left/raw", "/depthai/right/raw")),
        (make_topic_types("/right_arm/color", "/right_arm/depth"), {}, ("/right_arm/color", "/right_arm/depth")),
        (ZED, {"left_topic": "/zed/left/image_rect_gray"}, ("/zed/left/image_rect_gray", "/zed/right/image_rect_gray")),
    ],
)
def test_find_topics_selects_camera_pair(topics, options, expected):
    selected = find_topics(topics, SourceOptions(**options))
    assert (selected.left, selected.secondary, selected.truth) == (*expected, None)


@pytest.mark.parametrize(
    ("topics", "options", "pattern"),
    [
        (ZED, {}, "--left-topic: /zed/left/image_rect_color, /zed/left/image_rect_gray"),
        (make_topic_types(*INFRA, "/imu/data", "/imu/data_raw"), {}, "--imu-topic: /imu/data, /imu/data_raw"),
        (make_topic_types("/front", "/back"), {}, "the image topics are: /back, /front"),
        (REALSENSE, {"imu_topic": "/imu"}, "no IMU topic /imu; the choices are: /camera/imu"),
    ],
)
def test_find_topics_lists_candidates_when_ambiguous(topics, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        find_topics(topics, SourceOptions(**options))


def test_bag_reader_lists_image_topics_of_real_bags_without_camera_pair(shared_data):
    for path in (shared_data / "rosbags").iterdir():
        with pytest.raises(ValueError, match="the image topics are"):
            open_sequence(path)


def test_real_ros1_image_decodes_to_calibrated_size(shared_data):
    with open_bag_reader(shared_data / "rosbags/ros1_camera.bag") as reader:
        latest = {topic: message for topic, _, message in reader.read_messages(*reader.topic_types)}
    topic = next(topic for topic in latest if topic.endswith("compressed"))
    info = latest[find_camera_info_topic({name: each.__msgtype__ for name, each in latest.items()}, topic)]
    camera, gray = make_camera_from_info(info), convert_image_to_gray(latest[topic])
    assert (gray.shape, gray.dtype, camera.fx) == ((camera.height, camera.width), np.uint8, info.K[0])
