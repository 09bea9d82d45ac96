"""Kalibr's camera chains and IMU files. EuRoC's sensor.yaml files have the same camera and noise keys."""

from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from cunls_ros.geometry import Camera
from cunls_ros.io.baseline import check_baselines_agree
from cunls_ros.io.camera_models import CAMERA_INFO_NAMES, make_camera
from cunls_ros.io.camera_selection import ImageTopics, select_cameras
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.yaml_files import Section, get_numbers, read_yaml
from cunls_ros.sensors.rig import ImuNoise, Rig, to_rigid_transform
from cunls_ros.sensors.sequence import Floats

# For each non-pinhole projection: the number of parameters before fx in `intrinsics`, and its distortion models.
_PROJECTIONS = {"omni": (1, ("none", "radtan")), "ds": (2, ("none",)), "eucm": (2, ("none",))}
_NOISE_KEYS = (
    "gyroscope_noise_density",
    "accelerometer_noise_density",
    "gyroscope_random_walk",
    "accelerometer_random_walk",
)


def parse_transform(section: Section, key: str) -> Floats:
    return to_rigid_transform(key, get_numbers(section, key, 16).reshape(4, 4))


def parse_camera(section: Section) -> Camera:
    if (projection := str(section.get("camera_model", "pinhole")).strip().lower()) not in ("pinhole", *_PROJECTIONS):
        raise ValueError(f"camera_model {projection!r} is not supported; use pinhole, {', '.join(_PROJECTIONS)}")
    if "distortion_model" not in section:
        raise ValueError("distortion_model is missing")
    model = str(section["distortion_model"]).strip().lower()
    key = "distortion_coeffs" if "distortion_coeffs" in section else "distortion_coefficients"
    has_coefficients = model not in ("none", "pinhole") or section.get(key)
    distortion = get_numbers(section, key, None) if has_coefficients else np.empty(0)
    width, height = map(int, get_numbers(section, "resolution", 2))
    if projection == "pinhole":
        return make_camera(get_numbers(section, "intrinsics", 4), width, height, model, distortion)
    parameter_count, models = _PROJECTIONS[projection]
    if model not in models or (model == "none" and distortion.any()):
        raise ValueError(
            f"camera_model {projection!r} takes distortion_model {' or '.join(models)}, "
            f"got {model!r} with coefficients {distortion.tolist()}"
        )
    parameters, intrinsics = np.split(get_numbers(section, "intrinsics", parameter_count + 4), [parameter_count])
    return make_camera(intrinsics, width, height, CAMERA_INFO_NAMES[projection], np.r_[parameters, distortion])


def parse_imu_noise(section: Section) -> ImuNoise:
    return ImuNoise(*(float(get_numbers(section, key, 1)[0]) for key in _NOISE_KEYS))


def has_imu_extrinsic(section: Section) -> bool:
    return "T_imu_cam" in section or "T_cam_imu" in section


def _parse_body_T_camera(section: Section, body_T_previous: Floats | None, has_imu: bool) -> Floats:
    """The body is the IMU if the chain has one, and otherwise cam0."""
    if not (has_imu and has_imu_extrinsic(section)):
        if body_T_previous is None:
            return np.eye(4)
        return np.asarray(body_T_previous @ np.linalg.inv(parse_transform(section, "T_cn_cnm1")))
    key = "T_imu_cam" if "T_imu_cam" in section else "T_cam_imu"
    imu_T_camera: Floats = parse_transform(section, key)
    if key == "T_cam_imu":
        imu_T_camera = np.asarray(np.linalg.inv(imu_T_camera), np.float64)
    if body_T_previous is not None and "T_cn_cnm1" in section:
        from_chain = np.asarray(np.linalg.inv(parse_transform(section, "T_cn_cnm1")), np.float64)
        from_imu = np.asarray(np.linalg.solve(body_T_previous, imu_T_camera), np.float64)
        check_baselines_agree(from_imu, key, from_chain, "T_cn_cnm1")
    return imu_T_camera


def _read_imu_noise(path: Path, chain: Section) -> ImuNoise:
    """From the chain's `imu0` section, or from the IMU file in the same directory."""
    for name in (path.name.replace("camchain-imucam", "imu"), path.name.replace("imucam", "imu")):
        if "imu0" not in chain and name != path.name and path.with_name(name).exists():
            chain = read_yaml(path := path.with_name(name))
            chain = chain if "imu0" in chain else {"imu0": chain}
    with add_error_context(path):
        return parse_imu_noise(chain["imu0"]) if isinstance(chain.get("imu0"), dict) else ImuNoise()


def parse_camera_chain(path: Path, chain: Section, topics: ImageTopics | None) -> Rig:
    """`chain` is the content of `path`. If it has no camera-IMU extrinsic, the body is the selected left camera."""
    names = list(takewhile(chain.__contains__, (f"cam{index}" for index in count())))
    for name in names:
        if not isinstance(chain[name], dict):
            raise ValueError(f"{path}, {name}: the section is empty")
    with add_error_context(path):
        selected_names = select_cameras({name: str(chain[name].get("rostopic") or "") for name in names}, topics)
    has_imu, body_T_camera = has_imu_extrinsic(chain["cam0"]), None
    cameras, extrinsics = {}, {}
    for name in names[: 1 + max(map(names.index, selected_names))]:
        with add_error_context(f"{path}, {name}"):
            extrinsics[name] = body_T_camera = _parse_body_T_camera(chain[name], body_T_camera, has_imu)
            if name in selected_names:
                cameras[name] = parse_camera(chain[name])
    body_T_origin = np.eye(4) if has_imu else extrinsics[selected_names[0]]
    rig_arguments: list[Any] = []
    for name in selected_names:
        rig_arguments += cameras[name], np.linalg.solve(body_T_origin, extrinsics[name])
    noise = _read_imu_noise(path, chain)
    with add_error_context(path):
        offset_s = float(get_numbers({"timeshift_cam_imu": 0, **chain[selected_names[0]]}, "timeshift_cam_imu", 1)[0])
        return Rig(*rig_arguments, imu_noise=noise, time_offset_s=offset_s)  # type: ignore[misc]
