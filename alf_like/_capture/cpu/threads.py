"""Shares a kernel among torch's number of threads, which `threads.cpp` runs."""

import torch

_WORK_FOR_A_THREAD = 2**15  # Less would not pay for moving the data between the cores' caches.


def num_parts(work: int, most: int) -> int:
    """`work` is the time that the kernel takes, counted in copies of one number."""
    return max(1, min(torch.get_num_threads(), work // _WORK_FOR_A_THREAD, most))


def in_parts(parts: int, length: int, body: str) -> str:
    """C++ that runs `body` for ranges from `first` to `stop`, which together cover `length`."""
    if parts == 1:
        return f"{{\nconst long first = 0, stop = {length};\n{body}\n}}"
    return f"in_parts<{parts}, {length}>(runtime, [=](long first, long stop) {{\n{body}\n}});"
