"""Writes the simulated sequence as a bag, after a test has modified its messages."""

import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
from rosbags import rosbag2
from scipy.spatial.transform import Rotation

from cunls_ros.datasets import open_sequence
from cunls_ros.io.messages import generate_messages, get_typestore, serialize_message
from cunls_ros.io.messages.stream import make_header, make_message


def make_pose(position=(0, 0, 0), rotation_vector=(0, 0, 0)):
    return np.block([[Rotation.from_rotvec(rotation_vector).as_matrix(), np.c_[list(position)]], [0, 0, 0, 1]])


def make_transform(stamp_ns, parent, child, parent_T_child):
    translation = make_message("geometry_msgs/Vector3", *parent_T_child[:3, 3])
    rotation = make_message("geometry_msgs/Quaternion", *Rotation.from_matrix(parent_T_child[:3, :3]).as_quat())
    transform = make_message("geometry_msgs/Transform", translation, rotation)
    return make_message("geometry_msgs/TransformStamped", make_header(stamp_ns, parent), child, transform)


def make_tf_message(stamp_ns, *links):
    return make_message("tf2_msgs/TFMessage", [make_transform(stamp_ns, *link) for link in links])


def replace_pixels(image, pixels, **changes):
    pixels = np.ascontiguousarray(pixels)
    height, width = pixels.shape
    return replace(image, height=height, width=width, step=pixels.strides[0], data=pixels.ravel().view("u1"), **changes)


class BagBuilder:
    def __init__(self, source, path, mode="stereo"):
        self.path, self.sequence = path, open_sequence(source, mode=mode)
        self.items = [(topic, stamp_ns, deepcopy(each)) for topic, stamp_ns, each in generate_messages(self.sequence)]

    def get_messages(self, topic):
        return [message for name, _, message in self.items if name == topic]

    def pop_topic(self, topic):
        """Removes the topic, and returns its (stamp, message) pairs."""
        removed = [(stamp_ns, message) for name, stamp_ns, message in self.items if name == topic]
        self.items = [item for item in self.items if item[0] != topic]
        return removed

    def add_topic(self, topic, stamped_messages):
        self.items += [(topic, *item) for item in stamped_messages]

    def map_topic(self, topic, convert):
        self.add_topic(topic, [(stamp_ns, convert(message)) for stamp_ns, message in self.pop_topic(topic)])

    def write(self):
        with rosbag2.Writer(self.path, version=9) as writer:
            writer.set_custom_data("cunls_ros_imu_noise", json.dumps(vars(self.sequence.rig.imu_noise)))
            types = {topic: message.__msgtype__ for topic, _, message in self.items}
            connections = {
                topic: writer.add_connection(topic, types[topic], typestore=get_typestore()) for topic in types
            }
            for topic, stamp_ns, message in sorted(self.items, key=lambda item: item[1]):
                writer.write(connections[topic], stamp_ns, serialize_message(message))
        return self.path
