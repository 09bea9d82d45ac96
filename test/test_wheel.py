import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def test_command_runs_from_built_wheel_outside_checkout(simulated, tmp_path):
    for name in "cunls_ros", "config", "kernels", "scripts":
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path / "source")
    install = "pip", "-qq", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", "./source"
    subprocess.run([sys.executable, "-m", *install], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "source")
    command = ["site/bin/cunls-ros", "run", simulated, "--out", "out", "--config", "tartanair"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert np.loadtxt(tmp_path / "out/trajectory.tum").shape == (30, 8)


def test_command_exits_silently_on_sigint_during_imports(tmp_path):
    (tmp_path / "numpy.py").write_text(f"import signal; signal.raise_signal({signal.SIGINT})")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    process = subprocess.run([sys.executable, ROOT / "scripts/cunls-ros"], env=environment, capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")
