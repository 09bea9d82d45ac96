"""Loads the nodes with a long simulated sequence. As a program, it measures them:

python test/nodes/ros_load.py speed [DEVICE]
python test/nodes/ros_load.py soak|soak-images [DEVICE [MINUTES]]
"""

import struct
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import count

import numpy as np
import psutil
from ament_index_python import get_package_prefix
from cunls_ros.msg import FeatureMatches, OdometryStatus
from nav_msgs.msg import Odometry
from rclpy.experimental import EventsExecutor
from rclpy.serialization import serialize_message
from ros_test_node import (
    STARTUP_TIMEOUT_S,
    RosTestNode,
    build_message,
    compute_pose_errors,
    get_stamp_ns,
    make_imu_message,
    start_process,
)
from sensor_msgs.msg import Image, Imu
from sensor_simulator import (
    BASE_T_LEFT,
    BASELINE,
    FOCAL,
    HEIGHT,
    PERIOD_S,
    WIDTH,
    SensorSimulator,
    get_odom_T_base,
    make_pose,
    to_stamp_ns,
)

from cunls_ros import Camera
from cunls_ros.simulation.room import Room

BINNING = 2
RELAY = """
import rclpy
from cunls_ros.msg import FeatureMatches
from nav_msgs.msg import Odometry
rclpy.init()
node = rclpy.create_node("relay")
publisher = node.create_publisher(Odometry, "odometry", 10)
node.create_subscription(FeatureMatches, "matches", lambda m: publisher.publish(Odometry(header=m.header)), 10)
rclpy.spin(node)
"""


class LoadGenerator(RosTestNode):
    """Sends messages that were serialized in advance, so that it costs less than the node."""

    def __init__(self, namespace, frame_hz, imu_hz=400, seconds=PERIOD_S, has_images=False):
        super().__init__(namespace, EventsExecutor)
        self.simulator, self.has_images = SensorSimulator(outlier_fraction=0.1), has_images
        camera = Camera(*np.array([FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2, WIDTH, HEIGHT]) / BINNING)
        self.room = Room(camera, np.random.default_rng(0)) if has_images else None
        events = [
            (time_s, False, [make_imu_message(self.simulator.make_imu_sample(time_s), 1)])
            for time_s in np.arange(seconds * imu_hz) / imu_hz
        ]
        events += [
            (time_s, True, list(self.make_frame_messages(time_s)))
            for time_s in np.arange(seconds * frame_hz) / frame_hz
        ]
        self.events = [(*event, [bytearray(serialize_message(item)) for item in parts]) for *event, parts in events]
        self.events.sort(key=lambda event: event[:2])

    def make_frame_messages(self, seconds):
        if not self.has_images:
            yield build_message(FeatureMatches, self.simulator.make_matches(seconds))
            return
        for offset in 0, BASELINE:
            pixels, _ = self.room.render(get_odom_T_base(seconds) @ BASE_T_LEFT @ make_pose((offset, 0, 0)))
            image = Image(height=len(pixels), width=pixels.shape[1], step=pixels.shape[1], encoding="mono8")
            image.data.frombytes(pixels.tobytes())
            yield image

    def connect(self, is_relay=False):
        self.frame_count = self.sample_count = self.pose_count = 0
        self.send_times_s, self.latencies_s, self.last_odometry, self.imu = {}, [], None, None
        topics = [(Image, "left/image"), (Image, "right/image")] if self.has_images else [(FeatureMatches, "matches")]
        self.cameras = [self.create_publisher(*item) for item in topics]
        self.node.create_subscription(Odometry, "odometry", self.on_pose, 200)
        self.wait_until(lambda: self.node.count_subscribers("matches"), "the odometry node", STARTUP_TIMEOUT_S)
        if not is_relay:
            self.imu = self.create_publisher(Imu, "imu")
            self.publish_calibration(self.simulator, BINNING * self.has_images)
        self.spin_for(1)

    def on_pose(self, message):
        self.latencies_s.append(time.perf_counter() - self.send_times_s.pop(get_stamp_ns(message)))
        self.pose_count, self.last_odometry = self.pose_count + 1, message

    def send(self, begin, end, after_frame=None):
        """In real time, unless `after_frame` limits the rate."""
        origin_s = time.monotonic() - begin
        for period_index in count(int(begin // PERIOD_S)):
            for time_s, is_frame, parts in self.events:
                if (seconds := period_index * PERIOD_S + time_s) >= end:
                    return
                if seconds < begin:
                    continue
                while not after_frame and (remaining_s := origin_s + seconds - time.monotonic()) > 0:
                    self.executor.spin_once(remaining_s)
                for data in parts:
                    struct.pack_into("<iI", data, 4, *divmod(to_stamp_ns(seconds), 10**9))
                if is_frame:
                    self.frame_count += 1
                    self.send_times_s[to_stamp_ns(seconds)] = time.perf_counter()
                    for camera, data in zip(self.cameras, parts, strict=True):
                        camera.publish(bytes(data))
                    if after_frame:
                        after_frame()
                elif self.imu:
                    self.sample_count += 1
                    self.imu.publish(bytes(parts[0]))

    def get_error_m(self):
        time_s = (get_stamp_ns(self.last_odometry) - to_stamp_ns(0)) / 1e9
        return compute_pose_errors(self.last_odometry.pose.pose, get_odom_T_base(time_s))[0]


def get_node_command(device, node="odometry_node"):
    executable = f"{get_package_prefix('cunls_ros')}/lib/cunls_ros/{node}"
    return executable, "--ros-args", "-r", "__ns:=/load", "-p", f"device:={device}"


def run_soak_test(device="auto", minutes=20, has_images=False):
    generator = LoadGenerator("load", frame_hz=60, has_images=has_images)
    nodes = ["odometry_node"] + ["tracker_node"] * has_images
    with ExitStack() as stack:
        commands = [(*get_node_command(device, node), "-p", "max_wait_ms:=5000") for node in nodes]
        processes = [psutil.Process(stack.enter_context(start_process(*command)).pid) for command in commands]
        generator.connect()
        wait_for_backlog = partial(generator.wait_until, lambda: len(generator.send_times_s) < 20, "a pose")
        for minute in range(int(minutes)):
            generator.send(60 * minute, 60 * minute + 60, wait_for_backlog)
            memory = " + ".join(f"{item.memory_info().rss / 1e6:.1f}" for item in processes)
            print(f"minute {minute + 1}: {memory} MB, {generator.get_error_m():.3f} m error", flush=True)
        generator.wait_until(lambda: not generator.send_times_s, "the last poses")
        print(f"{generator.frame_count} frames, {generator.sample_count} samples, {generator.pose_count} poses")
        for node in nodes:
            print(node, {name: count for name, count in generator.get_counts(node).items() if count})
    generator.close()


def measure_speed(device="auto", seconds=15):
    generator = LoadGenerator("load", frame_hz=30, seconds=seconds + 1)
    with start_process(*get_node_command(device)) as process:
        generator.connect()
        statuses = generator.record(OdometryStatus, "status")
        before_s = sum(psutil.Process(process.pid).cpu_times()[:2])
        generator.send(0, seconds)
        load = (sum(psutil.Process(process.pid).cpu_times()[:2]) - before_s) / seconds
    # Every third frame has an IMU sample with the same stamp; the others wait for the next one to be sent.
    latency_ms = np.median(generator.latencies_s[::3]) * 1e3
    solves_s = [item.solve_seconds for item in statuses if item.has_frame]
    print(f"odometry node: {load:.1%} of a core, of which the solve {sum(solves_s) / seconds:.1%}")
    print(f"matches to pose: {latency_ms:.2f} ms, of which the solve {np.median(solves_s[::3]) * 1e3:.2f} ms")
    generator.close()
    generator = LoadGenerator("relay", frame_hz=30, seconds=seconds + 1)
    with start_process("-c", RELAY, "--ros-args", "-r", "__ns:=/relay"):
        generator.connect(is_relay=True)
        generator.send(0, seconds)
    print(f"bare rclpy relay: {np.median(generator.latencies_s) * 1e3:.2f} ms")
    generator.close()


if __name__ == "__main__":
    commands = {"soak": run_soak_test, "soak-images": partial(run_soak_test, has_images=True), "speed": measure_speed}
    commands[sys.argv[1]](*sys.argv[2:])
