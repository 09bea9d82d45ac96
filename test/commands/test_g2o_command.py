import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import cunls_ros as cr
from cunls_ros.cli import main
from cunls_ros.datasets import read_g2o, write_g2o
from cunls_ros.evaluation.metrics import compute_ate
from cunls_ros.io import g2o
from cunls_ros.simulation.graph_scenes import corrupt_loops, simulate_graph

TRIANGLE = """VERTEX_SE2 10 1.5 2 0
VERTEX_SE2 20 2.5 2 0
VERTEX_SE2 30 2.5 3 1.5
EDGE_SE2 10 20 1 0 0 11 1 2 22 3 33.5
EDGE_SE2 20 30 0 1 1.5 11 1 2 22 3 33.5
EDGE_SE2 10 30 1 1 1.5 11 1 2 22 3 33.5
FIX 20
"""
IDENTITY = "1 0 0 0 0 0 1 0 0 0 0 1 0 0 0 1 0 0 1 0 1"


@pytest.mark.parametrize(
    "text",
    [
        TRIANGLE,
        "\ufeff" + TRIANGLE.replace("\n", "\r\n"),
        TRIANGLE.replace("\n", "\r"),
        "My map, second floor\n\n" + TRIANGLE.lower().replace("\n", "  # checked\n\n"),
        TRIANGLE.replace(" ", "\t"),
        TRIANGLE.replace(" ", ", ").replace("\n", ",,\n"),
        TRIANGLE.replace(" ", ";").replace(".", ","),
        TRIANGLE.replace(".", ","),
        TRIANGLE.replace(" 10 ", " 10.0 "),
        "\n".join(TRIANGLE.splitlines()[i] for i in (3, 6, 2, 4, 0, 5, 1)),
    ],
)
def test_read_g2o_accepts_text_variants(text, tmp_path):
    (tmp_path / "in.g2o").write_bytes(text.encode())
    graph = read_g2o(tmp_path / "in.g2o")
    assert (graph.ids.tolist(), graph.edges.tolist()) == ([10, 20, 30], [[0, 1], [1, 2], [0, 2]])
    assert (graph.fixed.tolist(), graph.trusted.tolist()) == ([1], [True, True, False])
    np.testing.assert_array_equal(graph.information[2], [[33.5, 2, 3], [2, 11, 1], [3, 1, 22]])
    np.testing.assert_allclose(graph.poses[2, :2], [[np.cos(1.5), -np.sin(1.5), 2.5], [np.sin(1.5), np.cos(1.5), 3]])
    write_g2o(tmp_path / "out.g2o", graph)
    assert sorted((tmp_path / "out.g2o").read_text().splitlines()) == sorted(TRIANGLE.splitlines())


def test_read_g2o_quaternion_information_gives_g2o_cost(tmp_path):
    quaternion = Rotation.from_rotvec([0.02, -0.01, 0.03]).as_quat()
    rotations = "0 0 0 1", " ".join(map(str, quaternion))
    edges = "".join(f"EDGE_SE3:QUAT 0 1 0 0 0 {rotation} {IDENTITY}\n" for rotation in rotations)
    (tmp_path / "in.g2o").write_text(edges)
    graph = read_g2o(tmp_path / "in.g2o", "quaternion")
    assert 2 * cr.optimize_pose_graph(graph).initial_cost == pytest.approx(quaternion[:3] @ quaternion[:3], rel=1e-3)
    write_g2o(tmp_path / "out.g2o", graph, "quaternion")
    assert (tmp_path / "out.g2o").read_text().endswith(f" {IDENTITY}\n")


@pytest.mark.parametrize("dimensions", [2, 3])
def test_pose_graph_command_lists_and_omits_false_loops(dimensions, tmp_path, capsys):
    graph, truth = simulate_graph(300, dimensions)
    graph, is_true = corrupt_loops(graph, 0.2, 0, "pair")
    ids = 7 * 10**18 + 3 * np.arange(300)  # GTSAM's keys have more digits than a float
    write_g2o(tmp_path / "in.g2o", replace(graph, ids=ids))
    assert main(["pose-graph", f"{tmp_path}/in.g2o", f"{tmp_path}/out.g2o", "--plot", f"{tmp_path}/plot.png"]) == 0
    rejected_lines = [
        line.partition(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("rejected")
    ]
    edge_ids = ids[graph.edges]
    assert rejected_lines == [
        f"rejected {edge_ids[k, 0]} -> {edge_ids[k, 1]} (line {k + 1})" for k in np.flatnonzero(~is_true)
    ]
    written = read_g2o(tmp_path / "out.g2o")
    np.testing.assert_array_equal(written.ids[written.edges], edge_ids[is_true])
    np.testing.assert_allclose(written.steps, graph.steps[is_true], atol=1e-12)
    assert compute_ate(written.poses, truth) < 0.1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_read_g2o_accepts_only_fixed_vertex_pose(tmp_path):
    (tmp_path / "in.g2o").write_text("\n".join(TRIANGLE.splitlines()[i] for i in (1, 3, 4, 5, 6)))
    result = cr.optimize_pose_graph(read_g2o(tmp_path / "in.g2o"))
    np.testing.assert_allclose(result.poses[:, :2, 2], [[1.5, 2], [2.5, 2], [2.5, 3]], atol=1e-9)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (TRIANGLE + "EDGE_SE2_XY 10 40 1 1 1 0 1", [], "line 8: unknown tag 'EDGE_SE2_XY'"),
        ("VERTEX_XY 0 0 0\n" + TRIANGLE, [], "line 1: unknown tag 'VERTEX_XY'"),
        (TRIANGLE + "VERTEX2 0 0 0 0", [], "line 8: the file mixes g2o and TORO tags"),
        ("EDGE2 0 1 1 0 0 1 0 1 1 0 0\nEDGE2 1 2 1 0 0", [], "line 2: EDGE2 needs 11 numbers, but has 5"),
        (TRIANGLE + "EDGE_SE2 10 20 1 0", [], "line 8: EDGE_SE2 needs 11 numbers, but has 4"),
        (TRIANGLE.replace("0 1 1.5", "0 l 1.5"), [], "line 5: 'l' is not a finite number"),
        (TRIANGLE.replace("2.5 3", "nan 3"), [], "line 3: 'nan' is not a finite number"),
        (TRIANGLE.replace("10 30", "10 30.5"), [], "line 6: '30.5' is not a vertex id"),
        (TRIANGLE.replace("10 30", "10 31"), [], "line 6: vertex 31 has no VERTEX_SE2 line"),
        (TRIANGLE.replace("1 1 1.5 11", "1 1 1.5 -11"), [], "10 -> 30 (line 6) has an information matrix with a neg"),
        (TRIANGLE + "VERTEX_SE2 20 0 0 0", [], "line 8: vertex 20 is given twice"),
        (TRIANGLE + "FIX 10 11", [], "line 8: vertex 11 is not in the graph"),
        (
            TRIANGLE + "VERTEX_SE2 5 0 0 0\nVERTEX_SE2 6 0 0 0\nEDGE_SE2 5 6 1 0 0 1 0 0 1 0 1",
            [],
            "2 of its 5 poses (5, 6)",
        ),
        (TRIANGLE + "VERTEX_SE3:QUAT 5 0 0 0 0 0 0 1", [], "line 8: the file mixes 2-D and 3-D"),
        (f"EDGE_SE3:QUAT 0 1 0 0 0 0 0 0 0 {IDENTITY}", [], "line 1: the quaternion's length"),
        ("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 0", [], "do not determine every pose"),
        ("", [], "no EDGE_SE2 or EDGE_SE3:QUAT lines"),
        (TRIANGLE * 50, [], "at most"),
        (TRIANGLE, ["--threshold", "nan"], "must be positive"),
        (TRIANGLE, ["--plot", "plot.doc"], "must end in .png"),
        (TRIANGLE, ["--plot", "in.g2o/plot.png"], "in.g2o"),
    ],
)
def test_pose_graph_command_prints_one_line_and_keeps_output_on_error(
    text, options, cause, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(g2o, "MAX_CHARACTERS", 5000)
    Path("in.g2o").write_text(text)
    Path("out.g2o").write_text("earlier")
    assert main(["pose-graph", "in.g2o", "out.g2o", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert Path("out.g2o").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.g2o", "out.g2o"]


def test_pose_graph_command_does_not_overwrite_input(tmp_path):
    (tmp_path / "in.g2o").write_text(TRIANGLE)
    (tmp_path / "link.g2o").symlink_to("in.g2o")
    assert main(["pose-graph", f"{tmp_path}/in.g2o", f"{tmp_path}/link.g2o"]) == 1
    assert (tmp_path / "in.g2o").read_text() == TRIANGLE


def test_pose_graph_command_avoids_slow_imports_for_planar_graph(tmp_path):
    (tmp_path / "in.g2o").write_text(TRIANGLE)
    script = "import sys; from cunls_ros.cli import main; assert main() == 0; print(*sys.modules)"
    command = [sys.executable, "-c", script, "pose-graph", tmp_path / "in.g2o", tmp_path / "out.g2o"]
    process = subprocess.run(command, cwd=Path(cr.__file__).parents[1], capture_output=True, text=True, check=True)
    modules = set(process.stdout.split())  # qdldl.Solver takes scipy.sparse matrices
    assert not {"scipy.spatial", "scipy.special", "scipy.optimize", "cv2", "matplotlib", "cupy"} & modules
