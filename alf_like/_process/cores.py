"""How many cores this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

from alf_like._process.memory import control_groups


def usable_cores() -> int:
    """The machine's, or fewer under `taskset`, a job's scheduler or a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    for folder, is_unified in control_groups("cpu"):
        names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # An unlimited group says "max" or -1.
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield math.ceil(quota / period)
