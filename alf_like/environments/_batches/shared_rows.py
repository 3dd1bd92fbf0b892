"""What the trainer and its workers exchange without a message."""

import mmap
import os

import numpy as np

from alf_like.core._table import Table, row_bytes
from alf_like.environments._spaces import Interface


class SharedRows:
    """The time steps and the actions of a whole batch, in a file that every process maps."""

    def __init__(
        self, file: int, interface: Interface, batch_size: int, is_new: bool = False
    ) -> None:
        action = interface.action_spec
        start = batch_size * row_bytes(interface.time_step_spec)
        # Eight bytes hold any action that a caller gives without rounding it.
        dtype = np.dtype(np.int64 if action.is_discrete else np.float64)
        size = start + batch_size * action.numel * dtype.itemsize
        if is_new:
            os.ftruncate(file, size)
        memory = mmap.mmap(file, size)
        self.time_steps = Table(interface.time_step_spec, (batch_size,), memory)
        self.actions = np.ndarray((batch_size, *action.shape), dtype, memory, start)
