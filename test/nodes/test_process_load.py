"""The odometry node under overload and under a flood of CameraInfo messages."""

from rclpy.qos import DurabilityPolicy
from rclpy.serialization import serialize_message
from ros_load import LoadGenerator
from ros_test_node import build_message, get_stamp_ns, start_process
from sensor_msgs.msg import CameraInfo
from sensor_simulator import make_camera_info, to_stamp_ns

# From 1 s to 3 s of the sequence, each frame takes ten frame periods.
SLOW_NODE = f"""
import time
from cunls_ros.nodes import odometry_node
from cunls_ros.odometry import Odometry
process = Odometry.process
def process_slowly(self, matches):
    time.sleep(10 / 60 * ({to_stamp_ns(1)} < matches.stamp_ns < {to_stamp_ns(3)}))
    return process(self, matches)
Odometry.process = process_slowly
raise SystemExit(odometry_node.main())
"""


def test_odometry_node_drops_only_old_frames_under_overload_and_none_under_flood():
    generator = LoadGenerator("slow", frame_hz=60, seconds=6)
    with start_process("-c", SLOW_NODE, "--ros-args", "-r", "__ns:=/slow", "-p", "max_wait_ms:=5000"):
        generator.connect()
        generator.send(0, 4.5)
        generator.wait_until(
            lambda: (
                get_stamp_ns(generator.last_odometry)
                == max([get_stamp_ns(generator.last_odometry), *generator.send_times_s])
            ),
            "the last pose",
        )
        counts = generator.get_counts("odometry_node")
        assert 60 < counts["dropped frames"] == generator.frame_count - generator.pose_count
        assert (counts["IMU samples"], counts.get("dropped IMU samples", 0)) == (generator.sample_count, 0)
        assert generator.get_error_m() < 0.05

        info_publisher = generator.create_publisher(
            CameraInfo, "left/camera_info", durability=DurabilityPolicy.TRANSIENT_LOCAL
        )
        info, generator.send_times_s = serialize_message(build_message(CameraInfo, make_camera_info())), {}

        def publish_flood():
            for _ in range(300):
                info_publisher.publish(info)
            generator.wait_until(lambda: len(generator.send_times_s) < 10, "a pose during the flood")

        generator.send(4.5, 5.5, publish_flood)
        generator.wait_until(lambda: not generator.send_times_s, "a pose for every frame")
        assert generator.get_error_m() < 0.05
    generator.close()
