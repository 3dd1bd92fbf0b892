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
    for folder, limit_file, usage_file in _control_groups(_PROC_CGROUP, _CGROUP_ROOT):
        # An unlimited group says "max". Its file cache counts as used, but is given up on demand.
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            counts = dict(
                line.split() for line in (folder / "memory.stat").read_text().splitlines()
            )
            cache = (counts.get(f"total_{n}", counts.get(n, 0)) for n in _CACHE_COUNTS)
            yield limit - used + sum(map(int, cache))


@functools.cache
def _control_groups(membership: Path, root: Path) -> list[tuple[Path, str, str]]:
    """This process's memory cgroup and those above it, with the names of their two files."""
    groups = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            top, names = root, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            top, names = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        groups += [(top / part, *names) for part in (own, *own.parents)]
    return [group for group in groups if (group[0] / group[1]).exists()]


def describe_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
