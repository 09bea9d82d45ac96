"""package.xml declares what the nodes and the launch files use, under their rosdep keys."""

import re
from pathlib import Path
from xml.etree import ElementTree


def test_manifest_declares_compiler_bag_reader_and_viewer():
    manifest = ElementTree.parse(Path(__file__).resolve().parents[2] / "package.xml").getroot()
    keys = {element.text for element in manifest if element.tag.endswith("depend")}
    assert {"g++-static", "python3-rosbags-pip", "rviz2"} <= keys
    assert {key for key in keys if not re.fullmatch(r"[a-z0-9_]+|python3-[a-z-]+", key)} == {"g++-static"}
