"""Reads the messages of ROS 2 bags (MCAP and sqlite3) and ROS 1 bags, without ROS."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cunls_ros.io.errors import add_error_context
from cunls_ros.io.messages import get_typestore

if TYPE_CHECKING:
    from rosbags.highlevel import AnyReader


@contextmanager
def _convert_storage_errors() -> Iterator[None]:
    """Each storage and compression library raises its own exception types for corrupt data."""
    try:
        yield
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise ValueError(f"cannot read the bag, which may be damaged or truncated: {cause}") from None


class _BagPath(Path):
    """AnyReader treats every path with the suffix .bag as ROS 1, but a ROS 2 directory may have that suffix too."""

    @property
    def suffix(self) -> str:
        return "" if self.is_dir() else super().suffix


class BagReader:
    """An open bag. Its methods accept None for a topic that does not exist."""

    def __init__(self, reader: "AnyReader") -> None:
        self._reader = reader
        self.topic_types = {each.topic: each.msgtype for each in reader.connections if each.msgcount}

    def count_messages(self, topic: str | None) -> int:
        return sum(connection.msgcount for connection in self._reader.connections if connection.topic == topic)

    def read_messages(self, *topics: str | None) -> Iterator[tuple[str, int, Any]]:
        """Yields (topic, recording time in nanoseconds, message)."""
        if connections := [connection for connection in self._reader.connections if connection.topic in topics]:
            with _convert_storage_errors():
                for connection, time_ns, data in self._reader.messages(connections):
                    yield connection.topic, time_ns, self._reader.deserialize(data, connection.msgtype)

    def read_first_message(self, topic: str | None) -> Any:
        return next((message for *_, message in self.read_messages(topic)), None)


@contextmanager
def open_bag_reader(path: Path) -> Iterator[BagReader]:
    """Each ValueError raised inside the context is prefixed with `path`."""
    from rosbags.highlevel import AnyReader  # optional for users of the other formats

    with add_error_context(path), ExitStack() as stack:
        with _convert_storage_errors():
            reader = stack.enter_context(AnyReader([_BagPath(path)], default_typestore=get_typestore()))
        yield BagReader(reader)
