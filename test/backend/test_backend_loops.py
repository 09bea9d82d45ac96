import numpy as np
from scipy.spatial.transform import Rotation

from cunls_ros import backend, math
from cunls_ros.backend.record_kernels import KernelGroup
from cunls_ros.backend.records import Record, Table, field, flag, pose_field
from cunls_ros.geometry import SO3, transform


def test_rowwise_matches_scipy():
    rotation_vectors, point = np.random.default_rng(0).normal(size=(11, 3)), np.array([1.0, 2.0, 3.0])
    rotate = backend.rowwise(lambda point, w: (SO3.exp(w), (SO3.exp(w) @ point)[0]), shared=1)
    matrices, xs = rotate(point, rotation_vectors)
    np.testing.assert_allclose(matrices, Rotation.from_rotvec(rotation_vectors).as_matrix(), atol=1e-14)
    np.testing.assert_allclose(xs, Rotation.from_rotvec(rotation_vectors).apply(point)[:, 0], atol=1e-14)
    assert rotate(point, rotation_vectors[:0])[0].shape == (0, 3, 3)


class Points(Table):
    position = field(3, default=np.nan)
    is_high = flag()


class Frame(Record):
    pose = pose_field()
    count = field()
    total = field(3)


def test_for_each_row_updates_rows_and_sums_into_record():
    @KernelGroup().for_each_row
    def transform_point(point: Points, frame: Frame):
        point.position = transform(frame.pose, point.position)
        point.is_high |= point.position[2] > 0
        frame.count, frame.total = point.is_high, math.where(point.is_high, point.position, 0.0)

    inputs, points, frame = np.random.default_rng(0).normal(size=(3, 21)), Points(5), Frame(count=99)
    points.position[:, :5] = inputs[:, :5]
    points.resize(21)
    points.position[:, 5:21], frame.pose[:3, :3] = inputs[:, 5:], Rotation.from_rotvec((1, 2, 3)).as_matrix()
    transform_point(points, frame)
    expected = frame.pose[:3, :3] @ inputs
    np.testing.assert_allclose(points.position[:, :21], expected, atol=1e-14)
    np.testing.assert_allclose(frame.total, expected @ (expected[2] > 0), atol=1e-13)
    assert frame.count == points.is_high.sum() == np.count_nonzero(expected[2] > 0)


def test_sequential_kernel_accumulates_record_independently_of_other_groups():
    @KernelGroup().sequential
    def rotate(point: Points, frame: Frame):
        frame.pose[:3, :3] = frame.pose[:3, :3] @ SO3.exp(point.position)

    @KernelGroup().once
    def increment_count(frame: Frame):
        frame.count += 2

    rotation_vectors, points, frame = np.random.default_rng(1).normal(size=(7, 3)), Points(7), Frame()
    points.position[:, :7] = rotation_vectors.T
    rotate(points, frame)
    increment_count(frame)
    np.testing.assert_allclose(
        frame.pose[:3, :3], np.linalg.multi_dot(Rotation.from_rotvec(rotation_vectors).as_matrix()), atol=1e-14
    )
    assert frame.count == 2
