"""The base class of the nodes: parameters, inputs, diagnostics, the main loop and a clean exit."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import rclpy
from ament_index_python import get_package_share_path
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.experimental import EventsExecutor
from rclpy.logging import get_logger
from rclpy.qos_overriding_options import QoSOverridingOptions
from rclpy.signals import SignalHandlerOptions

from cunls_ros.backend import get_cuda_error
from cunls_ros.config import Parameters
from cunls_ros.io.configuration import read_qos_overrides
from cunls_ros.nodes.subscription import Callback, Subscription, check_qos_override
from cunls_ros.nodes.transport import load_profile
from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.settings import read_settings

_IDLE_TIMEOUT_S, _DRAIN_TIMEOUT_S, _CHECK_PERIOD_S, _DIAGNOSTICS_PERIOD_S = 0.05, 0.02, 0.1, 1.0


def _create_descriptor(metadata: Any) -> Any:
    descriptor = ParameterDescriptor(description=metadata["description"], read_only=True)
    if "choices" in metadata:
        descriptor.additional_constraints = "one of " + ", ".join(metadata["choices"])
    match metadata.get("range"):
        case int(low), int(high):
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        case low, high:
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(low), to_value=float(high))]
    return descriptor


class Node[S: Parameters]:
    """Callbacks only queue their messages, and `process_next` runs after all have been received.

    An overloaded node thus sees its whole backlog, and chooses which messages to drop.
    """

    def __init__(self, name: str, settings_type: type[S]) -> None:
        self.handle = rclpy.create_node(name, automatically_declare_parameters_from_overrides=True)
        self.logger = self.handle.get_logger()
        self.settings = self._declare_parameters(settings_type)
        self.diagnostics = Diagnostics(self.logger.warning)
        self.is_running = True
        self.max_latency_s = 0.0
        self._subscriptions: list[Subscription] = []
        self._executor = EventsExecutor()
        self._executor.add_node(self.handle)
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._last_check_s = self._last_report_s = time.monotonic()
        self._last_report_counts: Counter[str] = Counter()

    def build_engine[T](self, create: Callable[[], T], device: str) -> T:
        """Calls `create`, which builds the kernels, and logs their device and the reason for it."""
        cuda_error = get_cuda_error() if device == "auto" else None
        description = f"cpu ({cuda_error})" if cuda_error else device.replace("auto", "cuda")
        self.logger.info(f"preparing the kernels for {description}; the first start compiles them")
        start_s, engine = time.monotonic(), create()
        if (reason := getattr(engine, "device_reason", None)) and not cuda_error:
            self.logger.warning(f"the kernels run on the cpu instead ({reason})")
        self.logger.info(f"ready after {time.monotonic() - start_s:.1f} s")
        return engine

    def subscribe(
        self, message_type: Any, topic: str, callback: Callback, qos: str, depth: int, is_raw: bool = False
    ) -> Subscription:
        self._subscriptions.append(
            Subscription(self.handle, self.diagnostics, message_type, topic, callback, qos, depth, is_raw)
        )
        return self._subscriptions[-1]

    def create_publisher(self, message_type: Any, topic: str, depth: int) -> Any:
        """Reliable, unless `qos_overrides` specify otherwise."""
        override_options = QoSOverridingOptions.with_default_policies()
        return self.handle.create_publisher(message_type, topic, depth, qos_overriding_options=override_options)

    def has_pending_work(self) -> bool:
        """False skips the polling for further messages, if `process_next` has nothing expensive to do."""
        return True

    def process_next(self) -> bool:
        """Processes one queued item, and returns whether there was one."""
        return False

    def check_faults(self) -> None:
        """Called every `_CHECK_PERIOD_S`."""

    def get_failure(self) -> str:
        """Why the output is unusable, or an empty string."""
        return ""

    def run(self) -> None:
        is_busy = False
        while self.is_running:
            self.spin_once(0.0 if is_busy else _IDLE_TIMEOUT_S)
            is_busy = self.process_next()

    def spin_once(self, timeout_s: float) -> None:
        """Waits for a message, and then receives all that have arrived, for at most `_DRAIN_TIMEOUT_S`."""
        self._executor.spin_once(timeout_s)
        if self.has_pending_work():
            received_count, idle_count, deadline_s = self._count_received(), 0, time.monotonic() + _DRAIN_TIMEOUT_S
            # One spin without an input may have served /clock or a service; two mean that the queue is empty.
            while idle_count < 2 and time.monotonic() < deadline_s:
                self._executor.spin_once(0.0)
                idle_count = idle_count + 1 if self._count_received() == received_count else 0
                received_count = self._count_received()
        if (now_s := time.monotonic()) - self._last_check_s >= _CHECK_PERIOD_S:
            self._last_check_s = now_s
            for subscription in self._subscriptions:
                subscription.update_qos()
            self.check_faults()
            if now_s - self._last_report_s >= _DIAGNOSTICS_PERIOD_S:
                self._publish_diagnostics(now_s)

    def close(self) -> None:
        self._executor.shutdown()
        self.handle.destroy_node()

    def _count_received(self) -> int:
        return sum(subscription.received_count for subscription in self._subscriptions)

    def _declare_parameters(self, settings_type: type[S]) -> S:
        """The parameters of the node override those of its `config` file."""
        parameters = {name: parameter.value for name, parameter in self.handle.get_parameters_by_prefix("").items()}
        node_name = self.handle.get_fully_qualified_name()
        settings, config = read_settings(settings_type, parameters, node_name), str(parameters.get("config", ""))
        declarations: list[tuple[str, Any, Any]] = [
            (field.name, getattr(settings, field.name), field.metadata) for field in fields(settings)
        ]
        declarations.append(("config", config, {"description": "A YAML file of these parameters."}))
        for name, value, metadata in declarations:
            if self.handle.has_parameter(name):
                self.handle.undeclare_parameter(name)
            self.handle.declare_parameter(name, value, _create_descriptor(metadata), ignore_override=True)
        for name, value in ((read_qos_overrides(config, node_name) if config else {}) | parameters).items():
            if name.startswith("qos_overrides."):
                check_qos_override(name, value)
                if name not in parameters:
                    self.handle.declare_parameter(name, value, ParameterDescriptor(read_only=True))
        return settings

    def _publish_diagnostics(self, now_s: float) -> None:
        counts, error, faults = self.diagnostics.counts, self.get_failure(), self.diagnostics.active_faults.values()
        values = {name: str(count) for name, count in sorted(counts.items())}
        elapsed_s = now_s - self._last_report_s
        for name, count in counts.items():
            values[f"{name} per second"] = f"{(count - self._last_report_counts[name]) / elapsed_s:.1f}"
        values["worst latency (ms)"] = f"{self.max_latency_s * 1e3:.2f}"
        self._last_report_s, self._last_report_counts, self.max_latency_s = now_s, counts.copy(), 0.0
        status = DiagnosticStatus(
            level=DiagnosticStatus.ERROR if error else DiagnosticStatus.WARN if faults else DiagnosticStatus.OK,
            name=self.handle.get_fully_qualified_name(),
            message=" | ".join([error, *faults] if error else faults) or "OK",
            hardware_id="cunls_ros",
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self.handle.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(message)


def run_node(create: Callable[[], Node[Any]], dds_profile: str | None) -> int:
    """The exit status: 0 after SIGINT or SIGTERM, 2 for an invalid configuration, 1 for any other failure."""
    if dds_profile:
        load_profile(get_package_share_path("cunls_ros") / "config" / dds_profile)
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node: Node[Any] | None = None

    def handle_signal(*_: object) -> None:
        # Ctrl-C reaches a node twice, from the terminal and from launch; the second must not abort the shutdown.
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, signal.SIG_IGN)
        if node is None:
            raise KeyboardInterrupt
        node.is_running = False

    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, handle_signal)
    try:
        node = create()
        node.run()
    except KeyboardInterrupt:
        pass
    except (ValueError, OSError) as error:
        get_logger("cunls_ros").fatal(str(error))
        return 2
    except Exception as error:
        get_logger("cunls_ros").fatal(f"{type(error).__name__}: {error}")
        return 1
    finally:
        if node:
            node.close()
        rclpy.try_shutdown()
    return 0
