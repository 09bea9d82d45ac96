"""Columns are read as their header says, and a truncated row is an error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cunls_ros.datasets import open_sequence
from cunls_ros.io.tracks import read_tracks

STAMP_NS = 1_700_000_000_123_456_000
GYRO, ACCEL = [0.01, 0.02, 0.03], [0.1, 0.2, 9.8]
IMU_FILE, TRUTH_FILE = "mav0/imu0/data.csv", "mav0/state_groundtruth_estimate0/data.csv"
ROSTOPIC_HEADER = "%time,field.header.seq,field.header.stamp," + ",".join(
    f"field.{name}.{axis}" for name in ("linear_acceleration", "angular_velocity") for axis in "xyz"
)


def open_with_table(directory, name, header, *rows):
    (directory / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return open_sequence(directory, images=False)


def read_tracks_text(directory, text):
    (directory / "tracks.csv").write_text(text)
    return list(read_tracks(directory / "tracks.csv"))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("timestamp,ax,ay,az,gx,gy,gz", [STAMP_NS, *ACCEL, *GYRO]),
        ("Gyro Z,Gyro Y,Gyro X,xacc,yacc,zacc,Time (s)", [*GYRO[::-1], *ACCEL, "1700000000.123456"]),
        ("time_us,acc_x_g,acc_y_g,acc_z_g,wx,wy,wz", [STAMP_NS // 1000, *np.divide(ACCEL, 9.80665), *GYRO]),
        ("t,gx [°/s],gy [deg/s],gz (dps),ax [m/s²],ay,az", [STAMP_NS, *np.degrees(GYRO), *ACCEL]),
        ("t,gx,gy,gz,ax,ay,az\nms,deg/s,deg/s,deg/s,m/s^2,,", ["1700000000123.456", *np.degrees(GYRO), *ACCEL]),
        (ROSTOPIC_HEADER, [STAMP_NS + 5000, 7, STAMP_NS, *ACCEL, *GYRO]),
        ("c0,c1,c2,c3,c4,c5,c6", [STAMP_NS, *GYRO, *ACCEL]),
    ],
)
def test_imu_columns_follow_header_order_and_units(euroc, header, row):
    imu = open_with_table(euroc, IMU_FILE, header, row).imu
    assert imu.stamps_ns.tolist() == [STAMP_NS]
    assert_allclose([imu.gyro[0], imu.accel[0]], [GYRO, ACCEL], rtol=1e-12)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("timestamp,ax,ay,az,r1,r2,r3", "'ax' in column 2, where w_RS_S_x is expected"),
        ("timestamp,roll,pitch,yaw,ax,ay,az", "'roll' in column 2"),
        ("c0,c1 [m/s^2],c2,c3,c4,c5,c6", r"unit of header cell 'c1 \[m/s\^2\]'"),
        ("timestamp,gx [rpm],gy,gz,ax,ay,az", r"unit of header cell 'gx \[rpm\]'"),
        ("timestamp,gx,gy,gz,ax,ay,az,wx", "'gx' and 'wx' both denote w_RS_S_x"),
    ],
)
def test_contradictory_imu_header_is_rejected(euroc, header, message):
    with pytest.raises(ValueError, match=f"imu0/data.csv.*{message}"):
        open_with_table(euroc, IMU_FILE, header, [STAMP_NS, *ACCEL, *GYRO])


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("timestamp,x,y,z,qx,qy,qz,qw", [1, 2, 3, 0, 0, 0.6, 0.8]),
        ("time,quat_w,quat_x,quat_y,quat_z,px [mm],py [mm],pz [cm]", [0.8, 0, 0, 0.6, 1000, 2000, 300]),
    ],
)
def test_ground_truth_columns_follow_header(euroc, header, values):
    truth = open_with_table(euroc, TRUTH_FILE, header, [STAMP_NS, *values], [STAMP_NS + 1, *values]).ground_truth
    assert_allclose(truth.world_T_body[0, :3], [[0.28, -0.96, 0, 1], [0.96, 0.28, 0, 2], [0, 0, 1, 3]], atol=1e-12)


@pytest.mark.parametrize("header", ["t,x,y,z,x,y,z,w", "t,x,y,z,q1,q2,q3,q4"])
def test_ambiguous_quaternion_header_is_rejected(euroc, header):
    with pytest.raises(ValueError, match=f"the header '{header}'"):
        open_with_table(euroc, TRUTH_FILE, header, [STAMP_NS, 1, 2, 3, 0, 0, 0, 1])


def test_tartanair_poses_follow_header(copy):
    path, expected = copy / "pose_lcam_front.txt", open_sequence(copy).ground_truth.world_T_body
    rows = np.loadtxt(path)[:, [6, 3, 4, 5, 0, 1, 2]] * [1, 1, 1, 1, 1000, 1, 1]
    np.savetxt(path, rows, header="qw qx qy qz x [mm] y [m] z [m]")
    assert_allclose(open_sequence(copy).ground_truth.world_T_body, expected, atol=1e-12)


def test_tracks_columns_follow_header(tmp_path):
    (matches,) = read_tracks_text(tmp_path, f"time,track_id,u_l,v_l,v_r,u_r,depth_mm\n{STAMP_NS},1,10,20,21,5,2500\n")
    assert (matches.pixels.tolist(), matches.right_pixels.tolist()) == ([[10, 20]], [[5, 21]])
    assert matches.depths.tolist() == [2.5]
    with pytest.raises(ValueError, match="the header has u2,v2, but right pixels must be named u_right"):
        read_tracks_text(tmp_path, f"timestamp_ns,id,u,v,u2,v2\n{STAMP_NS},1,10,20,5,20\n")


def test_truncation_anywhere_in_last_row_is_rejected(tmp_path):
    text = "timestamp_ns,id,u,v,u_right,v_right\n"
    text += "".join(f"{STAMP_NS},{track_id},300.50,220.25,290.50,220.75\n" for track_id in range(30))
    assert read_tracks_text(tmp_path, text[:-1])[0].right_pixels[-1].tolist() == [290.5, 220.75]
    for length in range(text.rindex(str(STAMP_NS)) + 1, len(text) - 1):
        with pytest.raises(ValueError, match=r"line 31: .*truncated"):
            read_tracks_text(tmp_path, text[:length])
    with pytest.raises(ValueError, match=r"u_right is missing \(4 of 6 cells\)"):
        read_tracks_text(tmp_path, text + f"{STAMP_NS},30,300.5,2\n")


def test_truncated_imu_value_is_rejected(euroc):
    text = (euroc / IMU_FILE).read_text()
    (euroc / IMU_FILE).write_text(text[: text.rindex(".")])
    with pytest.raises(ValueError, match=r"a_RS_S_z is '-?\d+'.*truncated"):
        open_sequence(euroc)
