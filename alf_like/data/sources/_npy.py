"""Reads .npy files so that saving over one in mid-run does no harm.

A memory map would show the new values, and kill the process with SIGBUS beyond the new end.
"""

import os
import weakref
from typing import Any

import numpy as np

from alf_like.core.errors import ConfigError

_MAX_LOADED_BYTES = 2**27


def open_npy(path: str | os.PathLike[str]) -> Any:
    """The array or, for a large file, something that is indexed by rows like one."""
    file = _NpyFile(path)
    return file if file.nbytes > _MAX_LOADED_BYTES else np.load(path)


class _NpyFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._file = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._first_stamp = self._stamp()
        self._map = array = np.lib.format.open_memmap(path, "r")
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim
        self.size, self.nbytes = array.size, array.nbytes

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return len(self._map)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        try:
            if self._stamp() == self._first_stamp:
                batch = self._read(rows)
                if self._stamp() == self._first_stamp:
                    return batch
            cause = "it has changed since it was opened"
        except OSError as error:
            cause = f"it can no longer be read ({error.strerror})"
        raise ConfigError(
            f"{self._path}: {cause}. Put the array back, save other data under another name, and "
            "run the command again."
        )

    def _read(self, rows: slice | np.ndarray) -> np.ndarray:
        if not self._map.flags.c_contiguous:  # In Fortran's order a row is strewn over the file.
            return np.array(self._map[rows])
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        batch, size = np.empty((len(rows), *self.shape[1:]), self.dtype), self.nbytes // len(self)
        memory = batch.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # Of the runs of adjacent rows.
        offsets = (self._map.offset + rows[starts] * size).tolist()
        bounds = [*(starts * size).tolist(), len(memory)]
        for offset, start, end in zip(offsets, bounds, bounds[1:]):
            while start < end and (count := os.preadv(self._file, [memory[start:end]], offset)):
                start, offset = start + count, offset + count
        return batch
