"""Installs the library with pip. The nodes and messages are built by colcon, from CMakeLists.txt."""

from setuptools import find_namespace_packages, find_packages, setup

kernels = ["cunls_ros.kernels", *(f"cunls_ros.kernels.{name}" for name in find_namespace_packages("kernels"))]
configs = [f"cunls_ros.{name}" for name in find_namespace_packages(include=["config"])]

setup(
    packages=find_packages(include=["cunls_ros*"]) + kernels + configs,
    package_dir={"cunls_ros.kernels": "kernels", **dict.fromkeys(configs, "config")},
    package_data={name: ["*"] for name in kernels} | {name: ["*.yaml"] for name in configs},
)
