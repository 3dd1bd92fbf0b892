"""Messages between a process and its child, and memory that they share."""

import contextlib
import os
import pickle
import select
import socket
import struct
import sys
import tempfile
from typing import IO, Any

_HEADER = struct.Struct("qq")  # A code, and the size of the pickle that follows.


class HungUp(Exception):
    """The other process has closed its end, or has died."""


class Channel:
    """One end of a pair of sockets. A message is a number, and a pickle if it has content."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # An environment's module may have set a default timeout.
        self._socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, code: int, content: Any = None) -> None:
        data = b"" if content is None else pickle.dumps(content)
        try:
            self._socket.sendall(_HEADER.pack(code, len(data)) + data)
        except OSError:
            raise HungUp from None

    def wait(self, seconds: float) -> bool:
        """Whether there is something to receive within that time."""
        return bool(self._poll.poll(1000 * seconds))

    def receive(self) -> tuple[int, Any]:
        code, size = _HEADER.unpack(self._read(_HEADER.size))
        return code, pickle.loads(self._read(size)) if size else None

    def send_socket(self, end: socket.socket) -> None:
        try:
            socket.send_fds(self._socket, [b"\0"], [end.fileno()])
        except OSError:
            raise HungUp from None

    def receive_socket(self) -> int:
        """Its descriptor in this process."""
        with contextlib.suppress(OSError, IndexError):
            return socket.recv_fds(self._socket, 1, 1)[1][0]
        raise HungUp

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:  # A signal ends the wait early.
            try:
                pieces.append(piece := self._socket.recv(size, socket.MSG_WAITALL))
            except OSError:
                raise HungUp from None
            if not piece:
                raise HungUp
            size -= len(piece)
        return b"".join(pieces)

    def let_go(self) -> None:
        """In a fork: close its copy, and leave the connection to the original."""
        self._socket.close()

    def hang_up(self) -> None:
        """Shutting down reaches the copies in forks too, and wakes a thread that sends."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def anonymous_file() -> IO[bytes]:
    """A file that the system frees with the last process that holds it, however that ends."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("alf_like"), "r+b")
    return tempfile.TemporaryFile()
