"""The process's memory: how it is allocated, and how much of it is left."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors, instead of handing it back to the system.

    An update frees and allocates the same few megabytes each time. By default each round faults
    them in again, which costs a fifth of the time of a SAC update with 256 x 256 networks.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
