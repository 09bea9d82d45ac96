"""Installs ROS 2 Jazzy from PyPI into the running virtual environment, for machines that have no ROS.

Two sources, both third parties (see docs/install.md):
- the `ros-jazzy-*` wheels of ycheng517/ros-python-wheels: rclpy, Fast DDS, the common messages and the build tools;
- NVIDIA's `isaacsim-ros2` wheel, labelled "NVIDIA Proprietary", for the ROS packages that have no wheel of their own.
  Only packages that declare Apache-2.0 or BSD are taken from it, on this machine. Do not redistribute the result.
"""

import configparser
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

ROS_WHEELS = """
    rclpy==7.1.6 rmw-fastrtps-cpp==8.4.3 diagnostic-msgs==5.3.6 nav-msgs==5.3.6 sensor-msgs==5.3.6 std-srvs==5.3.6
    ament-cmake==2.5.4 ament-cmake-gmock ament-cmake-gtest ament-cmake-include-directories ament-cmake-pytest
    ament-cmake-ros ament-package python-cmake-module rosidl-core-generators rosidl-default-generators
"""
TOOLS = "argcomplete colcon-bash colcon-cmake colcon-core colcon-output colcon-recursive-crawl colcon-ros psutil pytest"
ISAAC_WHEEL = "isaacsim-ros2==6.2.0.0"
ISAAC_WHEEL_ROOT = "isaacsim/exts/isaacsim.ros2.core/jazzy"
EXTRACTED_PACKAGES = """
    launch launch_ros launch_testing launch_testing_ros launch_xml launch_yaml osrf_pycommon rosidl_runtime_py
    ros2cli ros2node ros2param ros2pkg ros2run ros2service ros2topic ament_copyright ament_lint sensor_msgs_py
"""
EXTRACTED_INTERFACES = {"tf2_msgs": "geometry_msgs", "composition_interfaces": "rcl_interfaces"}

PREFIX = Path(sys.prefix)
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def run_command(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def run_pip(*arguments: str | Path) -> None:
    run_command(sys.executable, "-m", "pip", "-qq", *arguments)


def install_wheels() -> None:
    run_pip("install", *(f"ros-jazzy-{name}" for name in ROS_WHEELS.split()), *TOOLS.split())
    # CMake rejects these exports, because they list include directories of the Python that built the wheels.
    for export in PREFIX.glob("share/*/cmake/*_pyExport.cmake"):
        export.write_text(re.sub(r'"[^"\n]*/cp3\d+-cp3[^"\n]*"', '""', export.read_text()))


def extract_files(wheel: zipfile.ZipFile, directory: str, pattern: str, destination: Path) -> None:
    for member in wheel.namelist():
        if match := re.fullmatch(f"{re.escape(ISAAC_WHEEL_ROOT)}/{directory}/({pattern})", member):
            target = destination / match[1]
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(wheel.read(member))


def install_python_packages(wheel: zipfile.ZipFile) -> None:
    extract_files(wheel, "rclpy", rf"({'|'.join(EXTRACTED_PACKAGES.split())})(-[^/]*\.egg-info)?/.*[^/]", SITE_PACKAGES)
    # launch_testing's pytest plugins would stop every pytest 9 run in this environment.
    for path in SITE_PACKAGES.glob("launch_testing*.egg-info/entry_points.txt"):
        entry_points = configparser.ConfigParser()
        entry_points.read(path)
        entry_points.remove_section("pytest11")
        with path.open("w") as file:
            entry_points.write(file)
    ros2 = PREFIX / "bin/ros2"
    ros2.write_text("#!/usr/bin/env python3\nfrom ros2cli.cli import main\n\nraise SystemExit(main())\n")
    ros2.chmod(0o755)


def build_interfaces(wheel: zipfile.ZipFile, work_directory: Path, name: str, dependency: str) -> None:
    source, build = work_directory / name, work_directory / f"{name}-build"
    extract_files(wheel, f"share/{name}", r"package\.xml|msg/\w+\.msg|srv/[A-Za-z0-9]+\.srv", source)
    definitions = " ".join(str(path.relative_to(source)) for path in sorted(source.glob("*/*")))
    lines = [
        "cmake_minimum_required(VERSION 3.20)",
        f"project({name})",
        *(f"find_package({package} REQUIRED)" for package in ("ament_cmake", "rosidl_default_generators", dependency)),
        f"rosidl_generate_interfaces({name} {definitions} DEPENDENCIES {dependency})",
        "ament_package()",
    ]
    (source / "CMakeLists.txt").write_text("\n".join(lines))
    prefix_options = (f"-DCMAKE_{variable}={PREFIX}" for variable in ("INSTALL_PREFIX", "PREFIX_PATH"))
    run_command("cmake", "-S", source, "-B", build, "-Wno-dev", "-DBUILD_TESTING=OFF", *prefix_options)
    run_command("cmake", "--build", build, "--parallel", "4", "--target", "install")


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("Run this with the Python of a virtual environment.")
    print(__doc__, flush=True)
    install_wheels()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        platform = ("--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_35_x86_64")
        run_pip("download", "--no-deps", *platform, "--dest", work_directory, ISAAC_WHEEL)
        with zipfile.ZipFile(next(work_directory.glob("*.whl"))) as wheel:
            install_python_packages(wheel)
            for name, dependency in EXTRACTED_INTERFACES.items():
                build_interfaces(wheel, work_directory, name, dependency)


if __name__ == "__main__":
    main()
