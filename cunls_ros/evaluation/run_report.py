"""The parts of a run's report that `run` and the bag player share."""

from dataclasses import asdict, fields
from typing import Any

from cunls_ros.backend import get_cuda_error
from cunls_ros.config import Config
from cunls_ros.datasets import Sequence
from cunls_ros.settings import Settings

_NODE_DEVICE_REASON = "the odometry node cannot run its kernels on this GPU; its log has the cause"


def get_run_details(
    sequence: Sequence, settings: Settings, device: str, device_reason: str | None = None
) -> dict[str, Any]:
    """The entries of report.json that make a run repeatable. `device_reason` is None if another process solves."""
    is_fallback = settings.device == "auto" and device == "cpu"
    return {
        "source": str(sequence.path.resolve()),
        "device": device,
        "device_reason": (device_reason or get_cuda_error() or _NODE_DEVICE_REASON) if is_fallback else None,
        "inertial": settings.use_imu,
        "config": {field.name: getattr(settings, field.name) for field in fields(Config)},
        "imu_noise": asdict(sequence.rig.imu_noise),
    }


def format_summary(report: dict[str, Any]) -> str:
    counts = report["status"] | {"more dropped": report.get("dropped_frames")}
    statuses = ", ".join(f"{count} {name.lower()}" for name, count in counts.items() if count)
    lines = [f"{report['frames']} frames on {report['device']}: {statuses or 'none'}"]
    if reason := report.get("device_reason"):
        lines.append(f"the odometry did not use a GPU: {reason}")
    if times := [
        f"{name} {report[f'{name}_ms']['median']:.2f} ms" for name in ("track", "solve") if report[f"{name}_ms"]
    ]:
        lines.append(f"median time per frame: {', '.join(times)}")
    if accuracy := report["accuracy"]:
        lines.append(f"ATE {accuracy['ate_m']:.4f} m over {accuracy['path_m']:.1f} m")
    return "\n".join(lines)
