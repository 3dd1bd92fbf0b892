"""The process's memory: how it is allocated, and how much of it is left."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PROC_CGROUP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CACHE_COUNTS = ("active_file", "inactive_file")


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors, instead of handing it back to the system.

    An update frees and allocates the same few megabytes each time. By default each round faults
    them in again, which costs a fifth of the time of a SAC update with 256 x 256 networks.
    """
    _mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    _mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For code that leaves small objects between freed tensors, whose gaps glibc cannot reuse."""
    _mallopt(_M_MMAP_THRESHOLD, 2**17)
    try:
        yield
    finally:
        keep_freed_memory()


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)


def free_bytes() -> int:
    """The memory that is left: the machine's, or the container's or the job's if that is less."""
    return min([psutil.virtual_memory().available, *_free_under_limits()])


def _free_under_limits() -> Iterator[int]:
    for folder, is_unified in control_groups("memory"):
        names = ("max", "current") if is_unified else ("limit_in_bytes", "usage_in_bytes")
        # An unlimited group says "max". Its file cache counts as used, but is given up on demand.
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            counts = dict(
                line.split() for line in (folder / "memory.stat").read_text().splitlines()
            )
            cache = (counts.get(f"total_{n}", counts.get(n, 0)) for n in _CACHE_COUNTS)
            yield limit - used + sum(map(int, cache))


def control_groups(controller: str) -> list[tuple[Path, bool]]:
    """This process's cgroup and those above it, and for each whether it is of version 2."""
    return _control_groups(controller, _PROC_CGROUP, _CGROUP_ROOT)


@functools.cache
def _control_groups(controller: str, membership: Path, root: Path) -> list[tuple[Path, bool]]:
    groups = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = root / controller if controllers else root, Path(path.lstrip("/"))
            groups += [(top / part, not controllers) for part in (own, *own.parents)]
    return [group for group in groups if group[0].is_dir()]


def describe_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
