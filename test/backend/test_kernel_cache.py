import os
import subprocess
import sys

import numpy as np
import pytest

import cunls_ros as cr
from cunls_ros.backend import cache, codegen
from cunls_ros.backend.cache import get_cached_file


def test_cache_recompiles_factor_after_captured_constant_changes():
    target = [1.0]

    @cr.factor(cr.Vector(1))
    def offset(x):
        return [x[0] - target[0]]

    for target[0] in (1.0, 2.0):
        x, problem = cr.States(cr.Vector(1), [0]), cr.Problem()
        problem.add(offset(), x)
        cr.GaussNewtonMinimizer().minimize(problem)
        assert x.values == pytest.approx(target)


def test_cache_rebuilds_corrupt_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path))
    path = get_cached_file("source", "target", ".so", lambda: b"first")
    assert get_cached_file("source", "target", ".so", lambda: b"second").read_bytes().startswith(b"first")
    for corrupt_content in (b"", b"x" + path.read_bytes()[1:], path.read_bytes()[:-1]):
        path.write_bytes(corrupt_content)
        assert get_cached_file("source", "target", ".so", lambda: b"again").read_bytes().startswith(b"again")


def test_cache_returns_build_if_directory_is_unwritable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path / "file/cache"))
    assert get_cached_file("source", "target", ".so", lambda: b"built").read_bytes().startswith(b"built")


def test_cache_is_shared_between_processes_without_compiler(tmp_path):
    program = (
        "import cunls_ros as cr; x = cr.States(cr.SO2, cr.SO2.identity()); problem = cr.Problem();"
        "problem.add(cr.factors.Prior(cr.SO2.exp([0.5])), x); cr.GaussNewtonMinimizer().minimize(problem);"
        "print(cr.SO2.log(x.values)[0])"
    )
    environment = os.environ | {"CUNLS_ROS_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def start_process(**changes):
        return subprocess.Popen([sys.executable, "-c", program], env=environment | changes, stdout=subprocess.PIPE)

    printed = [process.communicate()[0] for process in [start_process(), start_process()]] + [
        start_process(PATH="").communicate()[0]
    ]
    np.testing.assert_allclose(list(map(float, printed)), 0.5)
    assert len(list(tmp_path.iterdir())) == 1


def test_disk_cached_stores_only_package_functions_until_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path))
    constants = cache.disk_cached(codegen.generate_constants)
    assert constants(A=1) == constants(A=1) == codegen.generate_constants(A=1) != constants(A=2)
    assert len(list(tmp_path.iterdir())) == 2
    monkeypatch.setattr(cache, "_PYTHON_DIGEST", "another release")
    assert constants(A=1) == codegen.generate_constants(A=1) and len(list(tmp_path.iterdir())) == 3
    values = [1]
    get_user_value = cache.disk_cached(lambda: values[0])
    assert [get_user_value() for values[0] in (1, 2)] == [1, 2] and len(list(tmp_path.iterdir())) == 3
