"""Each dialect of a text file gives the same values, or an error that names the cause."""

import numpy as np
import pytest
import yaml
from bag_builder import make_pose
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cunls_ros.config import Config
from cunls_ros.io.calibration import load_calibration
from cunls_ros.io.configuration import load_config, read_parameters
from cunls_ros.io.csv_reader import read_time_series
from cunls_ros.io.tracks import read_tracks, write_tracks
from cunls_ros.sensors.measurements import MAX_MATCHES, Matches
from cunls_ros.sensors.rig import ImuNoise

T0, T1, T2 = 1403636584763555584, 1403636584813555457, 1403636584863555459
TRACKS = f"""timestamp_ns,id,u,v,u_right,v_right
{T0},1,10.5,20.25,,
{T0},2,110.5,220,100.5,220.5
{T1},,,,,
{T2},2,111.5,221.25,101.5,221.5
"""


def map_lines(convert_line):
    return lambda text: "".join(convert_line(line) + "\n" for line in text.splitlines())


DIALECTS = {
    "clean": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "title": lambda text: "Flight 7 on 2024-05-01\nRows,4\n\n" + text,
    "blank rows": lambda text: text.replace("\n", "\n\n  \n,,,,,\n"),
    "comments": lambda text: text + "# the end, at last\n",
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", ", "),
    "capitals": str.upper,
    "quotes": map_lines(lambda line: '"' + line.replace(",", '","') + '"'),
    "reversed": map_lines(lambda line: ",".join(line.split(",")[::-1])),
    "trailing separator": map_lines(lambda line: line + ","),
    "integers with a decimal point": lambda text: text.replace(f"{T1},", f"{T1}.0,").replace(",2,", ",2.0,"),
    "stamp only": lambda text: text.replace(f"{T1},,,,,", str(T1)),
}


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="file.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_tracks_reader_accepts_each_dialect(write_file, dialect):
    first, empty, last = read_tracks(write_file(DIALECTS[dialect](TRACKS)))
    assert [(each.stamp_ns, each.ids.tolist()) for each in (first, empty, last)] == [(T0, [1, 2]), (T1, []), (T2, [2])]
    assert_array_equal(first.pixels, [[10.5, 20.25], [110.5, 220]])
    assert_array_equal(first.right_pixels, [[np.nan, np.nan], [100.5, 220.5]])
    assert first.depths is first.levels is None


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("10.5", "n/a", "line 2: u must be a number, but is 'n/a'"),
        (str(T2), "1.40364E+18", "line 5: timestamp_ns must be an integer with all its digits"),
        (str(T2), "1403636584.863", "line 5: timestamp_ns must be an integer"),
        (".", ",", "line 2: more than 6 cells"),
        (f"{T0},1,10.5,20.25", "#DIV/0!,1,a,b", "line 2: timestamp_ns must be"),
        (",1,", ",,", "line 2: a match needs an id"),
        (",1,", ",-1,", "line 2: id must be from 0"),
        ("id,u,", "id,x,", "needs a header line with the columns timestamp_ns,id,u,v"),
        ("v_right", "other", "both u_right and v_right"),
        (TRACKS, "", "has no rows of numbers"),
        (f"{T1},,,,,\n", f"{T1},1,1,1,,\n" * (MAX_MATCHES + 1), str(MAX_MATCHES)),
    ],
    ids=range(11),
)
def test_tracks_reader_reports_line_and_cause_of_invalid_file(write_file, old, new, pattern):
    with pytest.raises(ValueError, match=pattern):
        list(read_tracks(write_file(TRACKS.replace(old, new))))


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 1, 7, 12_000]), min_size=1, max_size=4), st.integers(0, 2**32))
def test_tracks_round_trip_bit_for_bit(tmp_path_factory, counts, seed):
    rng, frames, path = np.random.default_rng(seed), [], tmp_path_factory.mktemp("tracks") / "tracks.csv"
    for index, count in enumerate(counts):
        values = (rng.random((count, 5)) * 10.0 ** rng.integers(-3, 4, (count, 5))).astype(np.float32)
        values[1::3, 2:] = np.nan
        ids, levels = rng.integers(0, 2**32, count), rng.integers(0, 4, count)
        frames.append(Matches(T0 + index, ids, values[:, :2], values[:, 2:4], values[:, 4], levels))
    write_tracks(path, frames)
    for expected, actual in zip(frames, read_tracks(path), strict=True):
        for name in ("stamp_ns", "ids", *(("pixels", "right_pixels", "depths", "levels") if len(expected.ids) else ())):
            assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize(
    "text", [f"{T0} 1  2\n{T1} 3 4\n", f"#t,x,y\n{T0},1,2\n{T1},3,4", f"B;A;Timestamp [ns]\n2;1;{T0}\n4;3;{T1}"]
)
def test_csv_reader_assigns_columns_by_header_or_else_by_position(write_file, text):
    stamps_ns, values = read_time_series(write_file(text), ("a", "b"))
    assert (stamps_ns.tolist(), values.tolist()) == ([T0, T1], [[1, 2], [3, 4]])


def test_csv_reader_rejects_truncated_row(write_file):
    with pytest.raises(ValueError, match="line 2: b is missing"):
        read_time_series(write_file(f"{T0},1,2\n{T1},3"), ("a", "b"))


IMU_T_LEFT, RIGHT_T_LEFT = make_pose([0.02, 0.06, 0.01], [0.1, -0.4, 1.5]), make_pose([-0.11, 0, 0], [0.01, 0, 0.02])
LENS = {"intrinsics": [458, 457, 367, 248], "resolution": [752, 480], "distortion_coeffs": [-0.28, 0.07, 0, 1e-5]}
CHAIN = yaml.safe_dump(
    {
        "cam0": {**LENS, "distortion_model": "radtan", "T_cam_imu": np.linalg.inv(IMU_T_LEFT).tolist()},
        "cam1": {**LENS, "distortion_model": "equidistant", "T_cn_cnm1": RIGHT_T_LEFT.tolist()},
    },
    default_flow_style=None,
).replace("cam0:\n", "cam0:\n  timeshift_cam_imu: -2e-3\n")


@pytest.mark.parametrize("preamble", ["", "%YAML:1.0\n", "\ufeff%YAML:1.0 # OpenCV\r\n---\r\n"])
def test_kalibr_reader_takes_noise_from_imu_file_in_same_directory(write_file, preamble):
    write_file(
        "imu0: {gyroscope_noise_density: 1e-4, accelerometer_noise_density: 2e-3, "
        "gyroscope_random_walk: 3e-5, accelerometer_random_walk: 4e-3}",
        "run-imu.yaml",
    )
    rig = load_calibration(write_file(preamble + CHAIN, "run-camchain-imucam.yaml"))
    assert_allclose(rig.body_T_left, IMU_T_LEFT, atol=1e-12)
    assert_allclose(rig.right_T_left, RIGHT_T_LEFT, atol=1e-12)
    assert (rig.left.model, rig.right.model, rig.left.fx, rig.left.distortion[3]) == (
        "radtan",
        "equidistant",
        458,
        1e-5,
    )
    assert (rig.imu_noise, rig.time_offset_s) == (ImuNoise(1e-4, 2e-3, 3e-5, 4e-3), -0.002)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("T_cam_imu", "T", "cam0: T_cam_imu is missing; use the camchain-imucam"),
        ("radtan", "division", "cam0: distortion model 'division' is not supported"),
        ("cam1:\n", "cam1:\n  camera_model: cylindrical\n", "cam1: camera_model 'cylindrical'"),
        ("[458, ", "[", "intrinsics must contain 4"),
        ("[458, ", "[0, ", "focal lengths must be positive"),
        ("[0.0, 0.0, 0.0, 1.0]", "[0.0, 0.0, 1.0, 1.0]", "not a rigid transform"),
        ("cam0:\n ", "cam0:\n\t", "line 2: not valid YAML"),
    ],
)
def test_kalibr_reader_reports_invalid_chain(write_file, old, new, pattern):
    with pytest.raises(ValueError, match=pattern):
        load_calibration(write_file(CHAIN.replace(old, new)))


def test_euroc_and_kalibr_files_of_one_rig_agree(shared_data):
    euroc = load_calibration(shared_data / "euroc_native_mini")
    kalibr = load_calibration(shared_data / "euroc_imu_gt/calib/kalibr_imucam_chain.yaml")
    assert (euroc.left, euroc.right, euroc.imu_noise) == (kalibr.left, kalibr.right, kalibr.imu_noise)
    assert_allclose(euroc.body_T_right, kalibr.body_T_right, atol=1e-12)
    assert euroc.right_T_left[0, 3] == pytest.approx(-0.110, abs=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "gyro_noise_density: 1e-3\npixel_sigma: 1",
        "\ufeff/**:\r\n  ros__parameters:\r\n    gyro_noise_density: 0.001\r\n    pixel_sigma: 1.0\r\n",
        "robot:\n  tracker: {ros__parameters: {pixel_sigma: 1, use_sim_time: true}}\n"
        "  odometry: {ros__parameters: {gyro_noise_density: 1.0e-3, qos_overrides: {/imu: {depth: 5}}}}",
    ],
)
def test_load_config_reads_flat_and_ros_parameter_files(write_file, text):
    assert load_config(write_file(text)) == Config(gyro_noise_density=0.001, pixel_sigma=1.0)


def test_read_parameters_selects_entries_by_node_and_namespace(write_file):
    path = write_file(
        "/**: {ros__parameters: {device: cpu}}\n"
        "/front/odometry_node: {ros__parameters: {imu_topic: a, odom_frame: front}}\n"
        "front: {tracker_node: {ros__parameters: {device: cuda}}, pose_node: {ros__parameters: {output: object}}}\n"
        "/rear/*: {ros__parameters: {imu_topic: b}}\n"
        "ekf_filter_node: {ros__parameters: {frequency: 30.0, odom_frame: other}}\n"
    )
    front = {"imu_topic": "a", "odom_frame": "front"}
    assert read_parameters(path, "/front/odometry_node") == front | {"device": "cpu"}
    assert read_parameters(path, "/front/tracker_node") == front | {"device": "cuda"}
    assert read_parameters(path, "/front/pose_node") == {"device": "cpu", "output": "object"}
    assert read_parameters(path, "/rear/tracker_node") == {"device": "cpu", "imu_topic": "b"}
    with pytest.raises(ValueError, match=r"several namespaces.*/front, /rear"):
        load_config(path)


def test_load_config_rejects_recursive_yaml_anchor(write_file):
    with pytest.raises(ValueError, match="deep"):
        load_config(write_file("a: &a {b: *a, c: *a}"))


def test_load_config_skips_title_line(write_file):
    assert load_config(write_file("Settings of robot 7\n\npixel_sigma: 1")) == Config(pixel_sigma=1.0)


def test_load_config_reports_unknown_parameter_with_path(write_file):
    with pytest.raises(ValueError, match=r"file.txt: unknown parameter 'pixel_sigm'"):
        load_config(write_file("pixel_sigm: 1"))
