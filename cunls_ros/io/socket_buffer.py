"""Checks the kernel's limit on a socket's receive buffer."""

import socket

_MIN_BUFFER_BYTES = 4 << 20  # a stereo pair of large images


def get_socket_buffer_error() -> str | None:
    """Why a UDP socket cannot buffer a pair of images, with the fix, or None if it can."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _MIN_BUFFER_BYTES)
        if udp_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >= _MIN_BUFFER_BYTES:
            return None
    return "socket buffers are too small for best-effort images; run `sudo sysctl -w net.core.rmem_max=16777216`"
