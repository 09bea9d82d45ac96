"""Write errors name their file, and a killed run's staging directory is removed."""

import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cunls_ros.io.atomic_io import create_staging_directory

KILLED_WRITER = """
import pathlib, signal, sys
from cunls_ros.io.atomic_io import create_staging_directory
with create_staging_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "records").write_text("partial")
    signal.raise_signal(signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("arguments", "expected_path"),
    [
        ("run {source} --out {output}", "(states|inliers).csv"),
        ("track {source} --out {output}/tracks.csv", "tracks.csv"),
        ("to-bag {source} {output}/bag", "bag"),
        ("simulate {output}/room --seconds 0.2", "room"),
    ],
)
def test_write_error_names_output_and_leaves_nothing(cli, simulated, tmp_path, arguments, expected_path):
    assert cli("run", simulated, "--out", tmp_path / "warm_cache")[0] == 0
    output, limits = tmp_path / "output", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        status, _, errors = cli(*(word.format(source=simulated, output=output) for word in arguments.split()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, list(output.iterdir())) == (1, [])
    assert re.search(f"error: {re.escape(str(output))}/{expected_path}: ", errors)


@pytest.mark.parametrize("arguments", ["run {source} --out {output}", "to-bag {source} {output}"])
def test_staging_directory_of_killed_process_is_removed(cli, simulated, tmp_path, arguments):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], cwd=Path(__file__).parents[2])
    assert (process.returncode, len(list(tmp_path.glob(".*/records")))) == (-signal.SIGKILL, 1)
    assert cli(*(word.format(source=simulated, output=tmp_path) for word in arguments.split()))[0] == 0
    assert list(tmp_path.glob(".*")) == []


def test_staging_directory_in_use_is_kept(tmp_path):
    with create_staging_directory(tmp_path) as first, create_staging_directory(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert list(tmp_path.iterdir()) == []
