"""Starts a local Ray that contacts nothing, or joins a cluster.

It changes the environment and the signal handlers, so call it in a process of its own.
"""

import contextlib
import ipaddress
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_like.core.errors import TrainingError

_CONNECT_SECONDS = 10.0
_LONGEST_FOLDER = 20  # Ray has sockets below it, and the path of one has 107 bytes at most.
_OBJECT_STORE_BYTES = 2**30


@contextlib.contextmanager
def started(address: str | None, num_cpus: int) -> Iterator[Any]:
    """Gives the module `ray`. `num_cpus` is for a local instance."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise Ray finds the machine's address by way of a public one, and listens there.
    if address is None or _is_on_loopback(address):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with contextlib.ExitStack() as cleanup:
        options: dict[str, Any] = {"address": address}
        if address is None:
            parent = None if len(tempfile.gettempdir()) <= _LONGEST_FOLDER else "/tmp"
            folder = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)
            )
            options = _local_options(folder, num_cpus)
        import ray

        cleanup.callback(ray.shutdown)
        try:
            ray.init(**options, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, OSError) as error:
            place = "start on this machine" if address is None else f"be joined at {address}"
            raise TrainingError(f"Ray cannot {place}: {error}") from None
        yield ray


def _local_options(folder: str, num_cpus: int) -> dict[str, Any]:
    # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=folder, ALF_LIKE_HOME=str(Path.home()))
    return {
        "address": "local",  # Not a cluster that the environment points to.
        "_node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "resources": {"TPU": 0},  # Counting them would ask a metadata address too.
        "num_cpus": num_cpus,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": folder,
    }


def return_home() -> None:
    """In a worker of a local instance: find the user's caches and data again."""
    if home := os.environ.pop("ALF_LIKE_HOME", None):
        os.environ["HOME"] = home


def _is_on_loopback(address: str) -> bool:
    """Also refuses an address at which nothing answers, which Ray would try for minutes."""
    host, colon, port = address.removeprefix("ray://").rpartition(":")
    if not colon or not port.isdecimal():
        return False
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as link:
            return ipaddress.ip_address(link.getpeername()[0]).is_loopback
    except (OSError, OverflowError) as error:
        raise TrainingError(
            f"no Ray cluster answers at {address} ({error}). Give the address that `ray start "
            "--head` has printed, or none for a local instance."
        ) from None
