"""A subscription whose QoS adapts to the publishers: it connects to any, and is reliable if they all are."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSPolicyKind, QoSProfile, ReliabilityPolicy
from rclpy.qos_overriding_options import QoSOverridingOptions

from cunls_ros.io.socket_buffer import get_socket_buffer_error
from cunls_ros.nodes.cdr import STAMP_BYTES
from cunls_ros.sensors.diagnostics import Diagnostics

type Callback = Callable[[Any], None]

_POLICIES = {"history": HistoryPolicy, "reliability": ReliabilityPolicy, "durability": DurabilityPolicy}
_OVERRIDE_OPTIONS = QoSOverridingOptions([QoSPolicyKind[name.upper()] for name in (*_POLICIES, "depth")])
_OVERLAP_S = 0.5


def check_qos_override(name: str, value: Any) -> None:
    """rclpy's own errors do not name the parameter."""
    policy = name.rpartition(".")[2]
    if policy == "depth" and not (type(value) is int and value > 0):
        raise ValueError(f"parameter {name} must be a positive integer, got {value!r}")
    if policy in _POLICIES and str(value).lower() not in (choices := _POLICIES[policy].short_keys()):
        raise ValueError(f"parameter {name} must be one of {', '.join(choices)}, got {value!r}")


class Subscription:
    """One topic of stamped messages, which stay serialized if `is_raw` is true.

    With the QoS "AUTO", it starts as best effort, and is reliable (or transient local) while every publisher is,
    unless `qos_overrides` set either policy.
    """

    def __init__(
        self,
        node: Node,
        diagnostics: Diagnostics,
        message_type: Any,
        topic: str,
        callback: Callback,
        qos: str,
        depth: int,
        is_raw: bool,
    ) -> None:
        self._node, self._diagnostics, self._callback, self._is_raw = node, diagnostics, callback, is_raw
        self._create_subscription = partial(node.create_subscription, message_type, topic, raw=is_raw)
        self._requested_topic, self.topic = topic, str(node.resolve_topic_name(topic))
        overrides = node.get_parameters_by_prefix(f"qos_overrides.{self.topic}.subscription")
        self._is_adaptive = qos == "AUTO" and not overrides.keys() & {"reliability", "durability"}
        self._subscriptions: list[Any] = []
        self._change_time_s, self._publisher_counts = -float("inf"), (0, 0)
        self._sources_by_stamp: dict[Any, Any] = {}
        self.received_count = 0
        reliability = ReliabilityPolicy.RELIABLE if qos == "DEFAULT" else ReliabilityPolicy.BEST_EFFORT
        self._subscribe(QoSProfile(depth=depth, reliability=reliability), qos_overriding_options=_OVERRIDE_OPTIONS)

    @property
    def has_publisher(self) -> bool:
        return bool(self._subscriptions[-1].get_publisher_count() or self._node.count_publishers(self.topic))

    @property
    def silence_message(self) -> str:
        """The fault message for a topic on which nothing arrives."""
        if self.has_publisher:
            return f"waiting for {self.topic}: it has a publisher, but nothing arrives"
        return f"waiting for {self.topic}: nothing publishes it; check the name"

    def update_qos(self) -> None:
        """Call it periodically. The old subscription remains for `_OVERLAP_S`, while the new one connects."""
        if not self._is_adaptive or time.monotonic() - self._change_time_s < _OVERLAP_S:
            return
        if len(self._subscriptions) > 1:
            self._node.destroy_subscription(self._subscriptions.pop(0))
            self._change_time_s = time.monotonic()
            return
        self._sources_by_stamp.clear()
        counts = self._node.count_publishers(self.topic), self._subscriptions[0].get_publisher_count()
        if counts == self._publisher_counts:
            return
        self._publisher_counts = counts
        profiles = [info.qos_profile for info in self._node.get_publishers_info_by_topic(self._requested_topic)]
        is_reliable = bool(profiles) and all(profile.reliability == ReliabilityPolicy.RELIABLE for profile in profiles)
        is_latched = is_reliable and all(profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for profile in profiles)
        required_qos = copy.copy(current_qos := self._subscriptions[0].qos_profile)
        required_qos.reliability = ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT
        required_qos.durability = DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE
        if required_qos != current_qos:
            self._change_time_s = time.monotonic()
            self._subscribe(required_qos)

    def _subscribe(self, qos: Any, **options: Any) -> None:
        events = SubscriptionEventCallbacks(message_lost=self._on_loss, use_default_callbacks=not self._is_adaptive)
        self._subscriptions.append(
            self._create_subscription(partial(self._on_message, qos), qos, event_callbacks=events, **options)
        )

    def _on_message(self, source: Any, message: Any) -> None:
        self.received_count += 1
        if len(self._subscriptions) > 1 or self._sources_by_stamp:
            stamp = message[STAMP_BYTES] if self._is_raw else (message.header.stamp.sec, message.header.stamp.nanosec)
            if self._sources_by_stamp.setdefault(stamp, source) is not source:
                return
        self._callback(message)

    def _on_loss(self, event: Any) -> None:
        if len(self._subscriptions) == 1:  # otherwise the other subscription may have received them
            fix = get_socket_buffer_error() or "the network or a machine is overloaded; make the publisher reliable"
            self._diagnostics.report_drop(
                "in transport", f"{self.topic} lost messages: {fix}", event.total_count_change
            )
