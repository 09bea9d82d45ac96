"""TORO files, and the parts of a g2o file that the optimization does not use."""

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.cli import main
from cunls_ros.datasets import read_g2o

EDGES = """EDGE_SE2 10 20 1 0 0 9 0 0 9 0 9
EDGE_SE2 20 30 1 0 0 9 0 0 9 0 9
EDGE_SE2 10 30 2.03 0 0 9 0 0 9 0 9
"""
VERTICES = "VERTEX_SE2 10 1 2 0\nVERTEX_SE2 20 0 0 0\nVERTEX_SE2 30 0 0 0\n"


def read_text(tmp_path, text, *arguments):
    (tmp_path / "in.graph").write_text(text)
    return read_g2o(tmp_path / "in.graph", *arguments)


@pytest.mark.parametrize("line", ["PARAMS_SE3OFFSET 0 0 0 0 0 0 0 1\n", "PARAMS_SE2OFFSET 1 0 0 0\n", "EQUIV 10 30\n"])
def test_reader_skips_lines_that_no_edge_uses(line, tmp_path):
    graph = read_text(tmp_path, line + VERTICES + line + EDGES)
    assert (graph.ids.tolist(), graph.lines.tolist()) == ([10, 20, 30], [6, 7, 8])


@pytest.mark.parametrize("isolated_id", [5, 15, 99])
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("vertices", [VERTICES, "VERTEX_SE2 10 1 2 0\n"])
def test_command_leaves_isolated_vertex_unchanged(isolated_id, is_fixed, vertices, tmp_path, capsys):
    line = f"VERTEX_SE2 {isolated_id} 7 8 0.5\n"
    graph = read_text(tmp_path, vertices + line + f"FIX {isolated_id}\n" * is_fixed + EDGES)
    assert graph.trusted.tolist() == [True, True, False]
    assert main(["pose-graph", f"{tmp_path}/in.graph", f"{tmp_path}/out.g2o"]) == 0
    assert "3 poses, 2 odometry edges, 1 loops (0 rejected)" in capsys.readouterr().out
    assert line in (tmp_path / "out.g2o").read_text()
    written = read_g2o(tmp_path / "out.g2o")
    np.testing.assert_allclose(written.poses[~written.is_isolated, :2, 2], [[1, 2], [2.01, 2], [3.02, 2]], atol=1e-9)


@pytest.mark.parametrize("suffix", ["2", ""])
def test_reader_reorders_planar_toro_information(suffix, tmp_path):
    vertices = f"VERTEX{suffix} 0 0 0 0\nVERTEX{suffix} 1 1 2 0.5\n"
    graph = read_text(tmp_path, f"Edge list\n{vertices}EDGE{suffix} 0 1 1 2 0.5 11 1 22 33 2 3\n")
    expected = read_text(tmp_path, "EDGE_SE2 0 1 1 2 0.5 11 1 2 22 3 33\n")
    np.testing.assert_array_equal(graph.information, expected.information)
    np.testing.assert_array_equal([graph.steps[0], graph.poses[1]], [expected.steps[0]] * 2)


@pytest.mark.parametrize("rotation_error", ["angle", "quaternion"])
def test_reader_converts_toro_euler_angles(rotation_error, tmp_path):
    information = np.diag([10.0, 20, 30, 40, 50, 60]) + np.add.outer(np.arange(6), np.arange(6)) / 10
    entries, pose = " ".join(map(str, information[np.triu_indices(6)])), "1 2 3 0.3 -0.7 2.1"
    graph = read_text(
        tmp_path, f"VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 {pose}\nEDGE3 0 1 {pose} {entries}\n", rotation_error
    )
    roll, pitch, yaw = (cr.SO3.exp(vector) for vector in np.diag([0.3, -0.7, 2.1]))
    for actual in graph.steps[0], graph.poses[1]:
        np.testing.assert_allclose(actual[:3], np.column_stack([yaw @ pitch @ roll, [1, 2, 3]]), atol=1e-12)
    np.testing.assert_array_equal(graph.information[0], np.roll(information, 3, axis=(0, 1)))


@pytest.mark.parametrize(("line", "dimension"), [("EDGE2 0 1 1 0 0", 3), ("EDGE3 0 1 1 0 0 0 0 0", 6)])
def test_toro_edges_without_information_get_identity(line, dimension, tmp_path):
    np.testing.assert_array_equal(read_text(tmp_path, line).information, [np.eye(dimension)])
