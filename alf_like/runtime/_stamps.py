"""Cheap signs that none of many dictionaries, cells or objects' classes has been touched."""

from __future__ import annotations

import ctypes
import gc
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_WORD = 8
_HEAD = object.__basicsize__
# Up to Python 3.12, a dictionary's second word is a number that changes whenever it does.
_HAS_VERSIONS = sys.version_info < (3, 13) and _HEAD == 2 * _WORD


class Stamps:
    """Calling it gives a value that is equal for as long as none of the targets has been touched.

    Where Python allows, it reads one word of each target's memory, all in a single call. That
    takes a microsecond or two for a thousand of them, and asking each in turn takes twenty.
    """

    def __init__(
        self,
        tables: Sequence[dict[Any, Any]],
        cells: Sequence[types.CellType],
        objects: Sequence[Any],
    ) -> None:
        self._tables, self._cells, self._objects = tables, cells, objects
        offsets = (_HEAD + _WORD, _HEAD, _HEAD - _WORD)
        addresses = [id(x) + n for some, n in zip((tables, cells, objects), offsets) for x in some]
        self._places = np.array(addresses, np.intp) // _WORD - 1
        size = int(self._places.max(initial=0)) + 1
        memory: Any = (ctypes.c_int64 * size).from_address(_WORD)
        self._memory = np.frombuffer(memory, np.int64)

    def __call__(self) -> bytes:
        if _HAS_VERSIONS:
            return self._memory.take(self._places).tobytes()
        versions = map(torch._C._dynamo.guards.dict_version, self._tables)
        contents = (id(cell.cell_contents) if gc.get_referents(cell) else 0 for cell in self._cells)
        return np.array([*versions, *contents, *map(id, map(type, self._objects))]).tobytes()


def touched(old: bytes, new: bytes) -> list[int]:
    """The numbers of the targets whose stamps differ."""
    return (np.frombuffer(old, np.int64) != np.frombuffer(new, np.int64)).nonzero()[0].tolist()
