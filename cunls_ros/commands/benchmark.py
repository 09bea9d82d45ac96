"""Run the odometry on several recordings, and tabulate its accuracy, masks and speed."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from cunls_ros.commands.options import SOURCE_HELP, add_source_options, open_source
from cunls_ros.commands.terminal import Progress, print_message

_ABLATIONS: dict[str, dict[str, Any]] = {
    "no-imu": {"use_imu": False},
    "no-ransac": {"use_ransac": False},
    "huber-only": {"use_ransac": False, "reject_outliers": False},
}
_COLUMNS = {  # each metric's heading and format
    "sequence": ("sequence", ""),
    "variant": ("variant", ""),
    "tracking": ("tracking", ".1%"),
    "ate_m": ("ATE m", ".3g"),
    "relative_error_m": ("m in 1 s", ".3g"),
    "relative_error_deg": ("deg in 1 s", ".3g"),
    "final_error_m": ("final m", ".3g"),
    "nees": ("NEES", ".3g"),
    "precision": ("precision", ".2%"),
    "recall": ("recall", ".2%"),
    "track_ms": ("track ms", ".2f"),
    "solve_ms": ("solve ms", ".2f"),
}


def add_arguments(parser: ArgumentParser) -> None:
    source_help = f"{SOURCE_HELP}; a directory's tracks.csv is used, and its labels.npy scores the masks"
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE", help=source_help)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--ablation", action="store_true", help=f"also run the variants {', '.join(_ABLATIONS)}")
    add_source_options(parser)


def _get_unique_names(sources: list[Path]) -> list[str]:
    """If names repeat, as P000 does in TartanAir, all get an index as a prefix."""
    names = [source.resolve().name for source in sources]
    return [f"{index}-{name}" if len(set(names)) < len(names) else name for index, name in enumerate(names, 1)]


def _collect_metrics(report: dict[str, Any]) -> dict[str, Any]:
    times = {name: report[name]["median"] for name in ("track_ms", "solve_ms") if report[name]}
    tracking = report["status"]["TRACKING"] / max(report["frames"] + report["dropped_frames"], 1)
    return {"device": report["device"], "tracking": tracking, **(report["accuracy"] or {}), **times}


def _format_table(rows: list[dict[str, Any]]) -> str:
    cells = [[heading for heading, _ in _COLUMNS.values()]]
    cells += [[format(row[key], spec) if key in row else "-" for key, (_, spec) in _COLUMNS.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def main(arguments: Namespace) -> None:
    from cunls_ros.commands.recording import run_odometry
    from cunls_ros.evaluation.masks import score_masks
    from cunls_ros.evaluation.plots import draw_benchmark
    from cunls_ros.io.atomic_io import create_file_atomically

    # Every source is opened first, so that an invalid one fails before the long runs.
    runs = []
    for name, source in zip(_get_unique_names(arguments.sources), arguments.sources, strict=True):
        tracks_path = source / "tracks.csv" if (source / "tracks.csv").exists() else None
        sequence, settings = open_source(arguments, source, read_images=not tracks_path)
        variants: dict[str, Any] = {"default": {}} | (_ABLATIONS if arguments.ablation else {})
        for variant, overrides in variants.items():
            runs.append((name, variant, sequence, replace(settings, **overrides), tracks_path))
    rows: list[dict[str, Any]] = []
    comparisons: dict[str, dict[str, Any]] = {}
    with Progress() as progress:
        try:
            for name, variant, sequence, settings, tracks_path in runs:
                print_message("running", f"{name}, {variant}")
                try:
                    results = run_odometry(sequence, settings, tracks_path, arguments.out / name / variant, progress)
                except ValueError as error:  # a damaged recording must not stop the other runs
                    print_message("error", str(error))
                    rows.append({"sequence": name, "variant": variant, "error": str(error)})
                    continue
                if progress.is_interrupted:
                    break
                rows.append({"sequence": name, "variant": variant, **_collect_metrics(results.report)})
                if dropped_count := results.report["dropped_frames"]:
                    print_message("note", f"{dropped_count} dropped frames count as not tracking; masks are not scored")
                elif tracks_path and (labels_path := tracks_path.with_name("labels.npy")).exists():
                    rows[-1] |= score_masks(results.directory / "inliers.csv", labels_path)
                if results.comparison:
                    comparisons.setdefault(name, {})[variant] = results.comparison
        finally:
            if rows:
                print(_format_table(rows))
                with create_file_atomically(arguments.out / "benchmark.json") as path:
                    path.write_text(json.dumps({"format": 1, "runs": rows}, indent=2) + "\n", "ascii")
                with create_file_atomically(arguments.out / "benchmark.png") as path:
                    draw_benchmark(path, comparisons)
    if failed_runs := [f"{row['sequence']} ({row['variant']})" for row in rows if "error" in row]:
        raise ValueError(f"these runs failed: {', '.join(failed_runs)}")
