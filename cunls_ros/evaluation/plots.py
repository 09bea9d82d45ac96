"""report.png and benchmark.png."""

import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cunls_ros.evaluation.metrics import Comparison
from cunls_ros.odometry import Status
from cunls_ros.sensors.sequence import Floats, Stamps

_BLUE, _ORANGE, _GRAY = "#0072b2", "#e69f00", "#555555"
_STATUS_COLORS = {Status.INITIALIZING: "#bbbbbb", Status.COASTING: "#f0e442", Status.LOST: "#d55e00"}
_GAP_PERIODS = 10


def _label_axes(axes: Axes, title: str, x_label: str = "", y_label: str = "") -> None:
    axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderpad=0, fontsize=9)


def _save_figure(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a directory's name may be in any script
        figure.savefig(path, dpi=100, pil_kwargs={"compress_level": 3})


def _break_at_gaps(stamps_ns: Stamps, values: Floats) -> Floats:
    """Inserts NaN, which interrupts a line, where frames have no ground truth."""
    periods_ns = np.diff(stamps_ns)
    return np.insert(values, np.flatnonzero(periods_ns > _GAP_PERIODS * np.median(periods_ns)) + 1, np.nan, axis=0)


def _draw_path(axes: Axes, positions: Floats, comparison: Comparison | None, is_z_up: bool) -> None:
    """Seen from above if `is_z_up`, and otherwise along the axis of least variance."""
    if comparison:
        positions = positions @ comparison.truth_T_estimate[:3, :3].T + comparison.truth_T_estimate[:3, 3]
    columns = [0, 1] if is_z_up or not len(positions) else sorted(positions.std(axis=0).argsort()[-2:])
    if comparison:
        true_positions = _break_at_gaps(comparison.stamps_ns, comparison.true_positions)
        axes.plot(*true_positions.T[columns], color=_GRAY, linestyle="--", linewidth=1, label="truth", zorder=3)
    axes.plot(*positions.T[columns], color=_BLUE, linewidth=1.6, label="estimate")
    axes.plot(*positions[:1].T[columns], "o", color=_BLUE, label="start")
    axes.set_aspect("equal", "datalim")
    _label_axes(axes, "Path from above" if is_z_up else "Path", *(f"{'xyz'[column]} (m)" for column in columns))


def _format_title(report: Mapping[str, Any]) -> str:
    parts = [Path(report["source"]).name, f"{report['frames']} frames", report.get("device")]
    if dropped_count := report.get("dropped_frames"):
        parts.insert(2, f"{dropped_count} more dropped")
    if accuracy := report["accuracy"]:
        parts.append(f"ATE {accuracy['ate_m']:.4f} m over {accuracy['path_m']:.1f} m")
        if "drift_percent" in accuracy:
            parts.append(f"drift {accuracy['drift_percent']:.2f}%")
    return "  ·  ".join(filter(None, [*parts, "interrupted" if report["interrupted"] else None]))


def draw_report(path: Path, records: NDArray[Any], comparison: Comparison | None, report: Mapping[str, Any]) -> None:
    """The path, the error, the inlier ratio and the time per frame, with the report's notes and faults below."""
    footnotes = [*report["notes"], *(f"Fault: {message}" for message in report["faults"].values())][:6]
    # Fixed margins, since a layout engine would double the time to draw.
    figure = Figure((13, 7))
    figure.subplots_adjust(0.06, 0.085 + 0.023 * len(footnotes), 0.985, 0.9, wspace=0.16, hspace=0.42)
    panels = figure.subplot_mosaic([["path", "error"], ["path", "inliers"], ["path", "time"]], width_ratios=(1, 1.2))
    first_ns = records["stamp_ns"][0] if len(records) else 0
    seconds = np.cumsum(np.diff(records["stamp_ns"], prepend=first_ns).clip(0)) * 1e-9  # monotonic across time jumps
    _draw_path(panels["path"], records["world_T_body"][:, :3, 3], comparison, report["inertial"])

    if comparison:
        points = np.c_[(comparison.stamps_ns - first_ns) * 1e-9, comparison.errors_m]
        panels["error"].plot(*_break_at_gaps(comparison.stamps_ns, points).T, color=_BLUE, linewidth=1)
    else:
        sigmas = np.sqrt(np.abs(np.trace(records["covariance"][:, 3:, 3:], axis1=1, axis2=2)))
        panels["error"].plot(seconds, sigmas, color=_BLUE, linewidth=1)
    title = "Position error after rigid alignment" if comparison else "Position uncertainty, 1 sigma (no ground truth)"
    _label_axes(panels["error"], title, y_label="m")

    ratios = 100 * records["inliers"] / np.maximum(records["matches"], 1)
    panels["inliers"].plot(seconds, ratios, color=_BLUE, linewidth=0.8)
    for status, color in _STATUS_COLORS.items():
        if (has_status := records["status"] == status).any():
            has_status[1:] |= has_status[:-1]  # extend to the next frame, so that a single frame is visible
            panels["inliers"].fill_between(
                seconds, 0, 100, where=has_status, color=color, alpha=0.45, linewidth=0, label=status.name.lower()
            )
    panels["inliers"].set_ylim(0, 100)
    _label_axes(panels["inliers"], "Inlier ratio", y_label="%")

    for name, color in (("track", _ORANGE), ("solve", _BLUE)):
        if statistics := report[f"{name}_ms"]:
            label = f"{name}, median {statistics['median']:.2f} ms"
            panels["time"].plot(seconds, records[f"{name}_ms"], color=color, linewidth=0.8, label=label)
    _label_axes(panels["time"], "Time per frame", "time (s)", "ms")
    for name in ("error", "time"):
        panels[name].set_ylim(bottom=0)
        panels[name].sharex(panels["inliers"])
    panels["inliers"].set_xlim(0, seconds.max(initial=0.1))

    figure.suptitle(_format_title(report), x=0.01, ha="left", fontsize=13, weight="bold", parse_math=False)
    text = "\n".join(textwrap.shorten(footnote, 200) for footnote in footnotes)
    figure.supxlabel(text, x=0.01, ha="left", fontsize=9, color=_GRAY, parse_math=False)
    _save_figure(figure, path)


def draw_benchmark(path: Path, comparisons: Mapping[str, Mapping[str, Comparison]]) -> None:
    """For each sequence, each variant's error, aligned at the first pose so that the time of a failure is visible."""
    figure = Figure((11, 0.5 + 2.6 * max(len(comparisons), 1)), layout="constrained")
    for row, (name, variants) in enumerate(comparisons.items()):
        axes = figure.add_subplot(len(comparisons), 1, row + 1)
        for variant, comparison in variants.items():
            label = f"{variant}, ATE {comparison.metrics['ate_m']:.3g} m"
            seconds = (comparison.stamps_ns - comparison.stamps_ns[0]) * 1e-9
            axes.semilogy(seconds[1:], comparison.drifts_m[1:], linewidth=1, label=label)
        _label_axes(axes, name, "time (s)", "error from the start (m)")
    _save_figure(figure, path)
