import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import cunls_ros
from cunls_ros import backend
from cunls_ros.backend import UnsupportedKernelError, get_cuda_error
from cunls_ros.commands import terminal
from cunls_ros.datasets import open_sequence
from cunls_ros.io.bag_writer import write_bag
from cunls_ros.io.tracks import read_tracks


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_run_gives_same_accurate_trajectory_from_directory_tracks_and_bag(cli, simulated, tmp_path, device):
    def run(name, *arguments):
        status, _, errors = cli("run", *arguments, "--out", tmp_path / name, "--device", device)
        assert (status, errors) == (0, "note: The sequence is simulated.\n")
        return np.loadtxt(tmp_path / name / "trajectory.tum")

    poses, true_positions = run("directory", simulated), np.loadtxt(simulated / "pose_lcam_front.txt")[:, :3]
    ate = Rotation.align_vectors(
        true_positions - true_positions.mean(axis=0), poses[:, 1:4] - poses[:, 1:4].mean(axis=0)
    )[1] / np.sqrt(30)
    assert ate < 0.02
    assert read_report(tmp_path / "directory")["accuracy"]["ate_m"] == pytest.approx(ate, rel=1e-4)

    assert cli("track", simulated, "--out", tmp_path / "tracks.csv", "--device", device)[0] == 0
    run("tracks", simulated, "--tracks", tmp_path / "tracks.csv")
    for name in ("trajectory.tum", "states.csv", "inliers.csv"):
        assert (tmp_path / "tracks" / name).read_bytes() == (tmp_path / "directory" / name).read_bytes()

    assert cli("to-bag", simulated, tmp_path / "bag")[0] == 0
    assert_allclose(run("from bag", tmp_path / "bag"), poses, atol=1e-4)


def test_benchmark_runs_ablation_on_labeled_tracks_without_images(cli, euroc, tmp_path):
    cli("track", euroc, "--out", euroc / "tracks.csv")
    for name in ("cam0", "cam1"):
        shutil.rmtree(euroc / "mav0" / name / "data")
        (euroc / "mav0" / name / "data.csv").unlink()
    assert "needs --tracks" in cli("run", euroc, "--out", tmp_path / "out")[2]
    header, *rows = (line.split(",") for line in (euroc / "tracks.csv").read_text().splitlines())
    labels = np.random.default_rng(0).random(len(rows)) < 0.2
    outlier_rows = np.flatnonzero(labels)
    for index, pixels in zip(outlier_rows, [rows[other][2:] for other in np.roll(outlier_rows, 7)], strict=True):
        rows[index][2:] = pixels
    (euroc / "tracks.csv").write_text("\n".join(map(",".join, [header, *rows])))
    np.save(euroc / "labels.npy", labels.astype(np.uint8))

    status, table, _ = cli("benchmark", euroc, "--ablation", "--out", tmp_path / "out")
    runs = {run["variant"]: run for run in json.loads((tmp_path / "out/benchmark.json").read_text())["runs"]}
    assert (status, list(runs)) == (0, ["default", "no-imu", "no-ransac", "huber-only"])
    assert runs["default"]["precision"] > 0.99
    assert runs["default"]["recall"] > 0.5
    assert runs["default"]["ate_m"] < 0.03
    assert f"{runs['no-imu']['ate_m']:.3g}" in table.splitlines()[3]
    assert read_report(tmp_path / "out/euroc/no-imu")["config"]["use_imu"] is False
    assert cv2.imread(str(tmp_path / "out/benchmark.png")).std() > 10


def test_benchmark_continues_after_damaged_recording_and_fails(cli, simulated, copy, tmp_path):
    (copy / "image_lcam_front/000002_lcam_front.png").write_bytes(b"")
    status, _, errors = cli("benchmark", copy, simulated, "--out", tmp_path / "out")
    damaged, intact = json.loads((tmp_path / "out/benchmark.json").read_text())["runs"]
    assert (status, "failed: copy" in errors, "is damaged" in damaged["error"]) == (1, True, True)
    assert intact["ate_m"] < 0.02


def test_run_uses_vision_only_without_imu_and_ground_truth(cli, copy, tmp_path):
    shutil.rmtree(copy / "imu")
    (copy / "pose_lcam_front.txt").unlink()
    status, _, errors = cli("run", copy, "--out", tmp_path / "out", "--mode", "rgbd")
    assert (status, "There is no IMU" in errors, read_report(tmp_path / "out")["accuracy"]) == (0, True, None)
    assert read_report(tmp_path / "out")["status"]["TRACKING"] > 20


def test_doctor_passes_valid_recording_and_reports_same_fault_as_run(cli, euroc, tmp_path):
    status, output, _ = cli("doctor", euroc)
    assert (status, "gyro and camera agree" in output, "30 at 10.0 Hz" in output) == (0, True, True)
    imu = open_sequence(euroc).imu
    rows = zip(imu.stamps_ns.tolist(), *imu.gyro.T.tolist(), *(imu.accel.T / 9.81).tolist(), strict=True)
    (euroc / "mav0/imu0/data.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    status, output, _ = cli("doctor", euroc)
    assert (status, "it is in g" in output) == (1, True)
    assert "it is in g" in cli("run", euroc, "--out", tmp_path / "out")[2]
    assert "it is in g" in read_report(tmp_path / "out")["faults"]["accel_units"]


@pytest.mark.parametrize("shift_s", [0, 3600], ids=["backward", "forward"])
def test_run_restarts_after_time_jump(cli, simulated, tmp_path, shift_s):
    sequence = open_sequence(simulated)
    imu = sequence.imu.select_rows(np.tile(np.arange(len(sequence.imu)), 2))
    imu.stamps_ns[len(sequence.imu) :] += shift_s * 10**9
    frames = [
        replace(item, stamp_ns=item.stamp_ns + shift * 10**9) for shift in (0, shift_s) for item in sequence.frames()
    ]
    write_bag(
        tmp_path / "bag",
        replace(sequence, imu=imu, generate_decoders=lambda: (partial(replace, item) for item in frames)),
    )
    status, _, errors = cli("run", tmp_path / "bag", "--out", tmp_path / "out")
    assert (status, "the stamps jumped" in errors, list(read_report(tmp_path / "out")["faults"])) == (0, True, ["jump"])
    first, second = np.split(np.loadtxt(tmp_path / "out/trajectory.tum")[:, 1:4], [30])
    assert_allclose(second[0], first[-1] if shift_s else 0, atol=1e-6)
    assert_allclose(*(np.linalg.norm(item - item[0], axis=1) for item in (first, second)), atol=1e-3)
    assert read_report(tmp_path / "out")["accuracy"]["ate_m"] < 0.02


def test_doctor_reports_swapped_cameras(cli, copy):
    for old, new in (("lcam", "temporary"), ("rcam", "lcam"), ("temporary", "rcam")):
        (copy / f"image_{old}_front").rename(copy / f"image_{new}_front")
    status, output, _ = cli("doctor", copy)
    assert (status, "swap the left and right" in output) == (1, True)


def test_doctor_checks_machine(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUNLS_ROS_CACHE", str(tmp_path / "file/cache"))
    status, output, _ = cli("doctor")
    assert (status, "compiler ok" in output, "set CUNLS_ROS_CACHE" in output) == (0, True, True)
    assert (get_cuda_error() or "uses CUDA") in output


def test_doctor_reports_cpu_when_gpu_cannot_run_odometry(cli, monkeypatch):
    def raise_unsupported(*_, **__):
        raise UnsupportedKernelError("too little shared memory")

    monkeypatch.setattr(backend, "get_cuda_error", lambda: None)
    monkeypatch.setattr(cunls_ros.Odometry, "__init__", raise_unsupported)
    status, output, _ = cli("doctor")
    assert (status, "too little shared memory" in output, "uses the CPU" in output) == (0, True, True)


LEFT_IMAGE = "image_lcam_front/000020_lcam_front.png"


@pytest.mark.parametrize(
    ("corrupt", "options", "text_fragment"),
    [
        (shutil.rmtree, "", "copy does not exist"),
        (lambda copy: (copy / LEFT_IMAGE).write_bytes(b"text"), "", "000020_lcam_front.png: the image is damaged"),
        (
            lambda copy: cv2.imwrite(str(copy / LEFT_IMAGE), np.zeros((9, 8), np.uint8)),
            "",
            "8x9, but its calibration is for",
        ),
        (lambda copy: (copy / "imu/gyro.npy").unlink(), "", "gyro.npy is missing"),
        (lambda copy: (copy / "imu/acc.npy").write_bytes(b""), "", "acc.npy: the file is damaged"),
        (lambda copy: (copy / "pose_lcam_front.txt").write_text("1 2 3 4 5 6 7"), "", "line 1: expected tx ty tz"),
        (
            lambda copy: Path("c.yaml").write_text("max_feature: 9"),
            "--config c.yaml",
            "unknown parameter 'max_feature'",
        ),
        (str, "--config c.yaml", "c.yaml: No such file"),
        (str, "--tracks t.csv", "no tracks file t.csv"),
        (str, "--calibration copy", "has no mav0/cam0/sensor.yaml"),
    ],
    ids=range(10),
)
def test_run_prints_one_line_and_writes_no_files_on_invalid_input(
    cli, copy, tmp_path, monkeypatch, corrupt, options, text_fragment
):
    monkeypatch.chdir(tmp_path)
    corrupt(copy)
    status, _, errors = cli("run", "copy", "--out", "out", *options.split())
    (line,) = (line for line in errors.splitlines() if not line.startswith("note:"))
    assert (status, line.startswith("cunls-ros: error:"), list(tmp_path.glob("out/*"))) == (1, True, [])
    assert text_fragment in line


@pytest.mark.skipif(not get_cuda_error(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["run", "track"])
def test_command_fails_on_cuda_without_gpu(cli, simulated, tmp_path, command):
    status, _, errors = cli(command, simulated, "--out", tmp_path / "out", "--device", "cuda")
    assert (status, get_cuda_error() in errors) == (1, True)


def test_run_reports_device_and_reason(cli, simulated, tmp_path):
    assert (get_cuda_error() or "frames on cuda") in cli("run", simulated, "--out", tmp_path)[1]


def test_run_fails_if_it_never_tracks(cli, copy, tmp_path):
    for image in copy.glob("image_*/*.png"):
        cv2.imwrite(str(image), np.zeros((240, 320), np.uint8))
    status, _, errors = cli("run", copy, "--out", tmp_path / "out")
    assert (status, "never tracked" in errors, read_report(tmp_path / "out")["frames"]) == (1, True, 30)
    assert "almost no features" in cli("doctor", copy)[1]


def test_run_fails_if_most_frames_are_dropped(cli, simulated, tmp_path, monkeypatch):
    def reject_late_frames(self, matches):
        if matches.stamp_ns > 10**9:
            raise ValueError("rejected")
        return process(self, matches)

    process = cunls_ros.Odometry.process
    monkeypatch.setattr(cunls_ros.Odometry, "process", reject_late_frames)
    status, output, errors = cli("run", simulated, "--out", tmp_path)
    assert (status, "20 more dropped" in output, "fault: rejected" in errors) == (1, True, True)


def test_commands_do_not_overwrite_non_empty_directory(cli, simulated, tmp_path):
    (tmp_path / "existing.txt").write_text("existing")
    for command in (("simulate", tmp_path), ("to-bag", simulated, tmp_path)):
        assert "not empty" in cli(*command)[2]
    assert [path.name for path in tmp_path.iterdir()] == ["existing.txt"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_commands_save_processed_frames_on_signal(cli, simulated, tmp_path, monkeypatch, signal_number):
    def signal_at_item(items):
        for count, item in enumerate(items, 1):
            if count == signal_item_count:
                signal.raise_signal(signal_number)
            yield item

    iterate, signal_item_count = terminal.Progress.iterate, 7
    monkeypatch.setattr(
        terminal.Progress, "iterate", lambda self, items, *a, **k: iterate(self, signal_at_item(items), *a, **k)
    )
    assert cli("run", simulated, "--out", tmp_path)[0] == 130
    assert (len(np.loadtxt(tmp_path / "trajectory.tum")), read_report(tmp_path)["interrupted"]) == (7, True)
    assert cli("track", simulated, "--out", tmp_path / "tracks.csv")[0] == 130
    assert len(list(read_tracks(tmp_path / "tracks.csv"))) == 7
    signal_item_count = 100
    assert cli("to-bag", simulated, tmp_path / "bag")[0] == 130
    assert 3 < open_sequence(tmp_path / "bag").frame_count < 10


def test_python_m_runs_command(tmp_path):
    command = [sys.executable, "-m", "cunls_ros", "simulate", tmp_path, "--seconds", "0.2", "--width", "80"]
    subprocess.run(command, cwd=Path(cunls_ros.__file__).parents[1], check=True)
    assert [frame.left.shape for frame in open_sequence(tmp_path).frames()] == [(480, 80)] * 2


def test_run_imports_neither_scipy_spatial_nor_ros(simulated, tmp_path):
    program = (
        "import sys; from cunls_ros.cli import main; assert not main(sys.argv[1:]);"
        "assert not {'scipy.spatial', 'rclpy', 'cunls_ros.nodes'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "run", simulated, "--out", tmp_path, "--device", "cpu"]
    subprocess.run(command, cwd=Path(cunls_ros.__file__).parents[1], check=True)
    assert cv2.imread(str(tmp_path / "report.png")).std() > 10


@pytest.mark.parametrize(("level", "noise_sigma"), [(0, 0), (6, 3), (200, 2)])
def test_doctor_reports_interval_of_textureless_frames(cli, copy, level, noise_sigma):
    rng = np.random.default_rng(0)
    for path in copy.glob("image_*/00001[0-7]*.png"):
        cv2.imwrite(str(path), rng.normal(level, noise_sigma, (240, 320)).clip(0, 255).astype(np.uint8))
    status, output, _ = cli("doctor", copy)
    assert status == 1
    assert "8 of 30 frames are black or textureless (1.0 to 1.7 s)" in output


def test_config_option_takes_packaged_name_and_prefers_local_file(cli, simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("run", simulated, "--out", "out", "--config", "realsense_d455")[0] == 0
    assert read_report(tmp_path / "out")["config"]["gyro_noise_density"] == 0.000244
    Path("euroc.yaml").write_text("gyro_noise_density: 0.005")
    assert cli("run", simulated, "--out", "out", "--config", "euroc.yaml")[0] == 0
    assert read_report(tmp_path / "out")["config"]["gyro_noise_density"] == 0.005
    assert "not one of: euroc, realsense_d435i" in cli("doctor", simulated, "--config", "d455")[2]
