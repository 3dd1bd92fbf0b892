"""Cheap signs that none of many objects has been touched, from single words of their memory.

One call of NumPy reads them all. That takes a microsecond or two for a thousand, and asking each
object in turn takes twenty or more.
"""

import ctypes
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_like._capture.cpu.library import load
from alf_like.ops import _torch_private

_WORD = 8
_HEAD = object.__basicsize__
# Up to Python 3.12, a dictionary's second word is a number that changes whenever it does.
_HAS_VERSIONS = sys.version_info < (3, 13) and _HEAD == 2 * _WORD
# Later ones call a watcher instead. Dictionaries that share a counter only seem to be touched more.
_NUM_COUNTERS = 65521
_WATCHER = f"""extern "C" {{
long counters[{_NUM_COUNTERS}];
int count(int, unsigned long table, void *, void *) {{
  counters[table % {_NUM_COUNTERS}]++;
  return 0;
}}
}}"""
_COMPARER = """extern "C" int are_same(long *table) {
  for (long n = 0; n < table[0]; n++)
    if (*(long *)table[1 + 2 * n] != table[2 + 2 * n]) return 0;
  return 1;
}"""


@functools.cache
def _comparer() -> Any:
    try:
        return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("are_same", load(_COMPARER)))
    except (OSError, RuntimeError):  # A GPU needs no C++ compiler.
        return None


def _reader(addresses: Iterable[int]) -> Callable[[], Any]:
    places = np.fromiter(addresses, np.intp) // _WORD - 1
    memory: Any = (ctypes.c_int64 * (int(places.max(initial=0)) + 1)).from_address(_WORD)
    return functools.partial(np.frombuffer(memory, np.int64).take, places)


@functools.cache
def _version_finder() -> Callable[[dict[Any, Any]], int] | None:
    """It gives the address of a word that changes whenever a dictionary does."""
    if _HAS_VERSIONS:
        return lambda table: id(table) + _HEAD + _WORD
    try:
        library = load(_WATCHER)
        watcher = ctypes.pythonapi.PyDict_AddWatcher(library.count)
    except (OSError, RuntimeError):  # A GPU needs no C++ compiler.
        return None
    counters = ctypes.addressof(ctypes.c_int64.in_dll(library, "counters"))

    def watch(table: dict[Any, Any]) -> int:
        ctypes.pythonapi.PyDict_Watch(watcher, ctypes.py_object(table))
        return counters + id(table) % _NUM_COUNTERS * _WORD

    return watch


class Stamps:
    """`read()` gives the same for as long as no dictionary, cell or object's class is touched."""

    def __init__(
        self,
        tables: Sequence[dict[Any, Any]],
        cells: Sequence[types.CellType],
        objects: Sequence[Any],
    ) -> None:
        self._targets = tables, cells, objects
        self.read: Callable[[], np.ndarray] = self._ask_each
        self.addresses: list[int] | None = None
        if version_of := _version_finder():
            contents = (id(cell) + _HEAD for cell in cells)
            classes = (id(each) + _HEAD - _WORD for each in objects)
            self.addresses = [*map(version_of, tables), *contents, *classes]
            self.read = _reader(self.addresses)

    def _ask_each(self) -> np.ndarray:
        tables, cells, objects = self._targets
        version = _torch_private.dict_version  # It misses `update` of an empty one.
        versions = (dict.__len__(table) and version(table) for table in tables)
        contents = (id(cell.cell_contents) if gc.get_referents(cell) else 0 for cell in cells)
        return np.array([*versions, *contents, *map(id, map(type, objects))], np.int64)


def touched(old: bytes, new: bytes) -> list[int]:
    """The numbers of the targets whose stamps differ."""
    return (np.frombuffer(old, np.int64) != np.frombuffer(new, np.int64)).nonzero()[0].tolist()


def _fields(tensor: Tensor) -> list[tuple[int, int]]:
    """Each as the address of the object that has it, and its value. The first two are Python's."""
    storage = tensor.untyped_storage()
    return [
        (id(tensor), tensor._cdata),
        (id(tensor), id(tensor._backward_hooks)),
        (tensor._cdata, storage._cdata),
        (tensor._cdata, int(tensor.storage_offset())),
        (storage._cdata, storage.data_ptr()),
    ]


@functools.cache
def _offsets() -> list[int]:
    """Where this build of torch keeps the fields. If one is not found, steps run eagerly."""
    tensor = torch.zeros(1000)[777:].requires_grad_()
    tensor.register_hook(print)
    return [
        next(n for n in range(0, 256, _WORD) if ctypes.c_int64.from_address(at + n).value == value)
        for at, value in _fields(tensor)
    ]


class TensorStamps:
    """Whether tensors still have the memory and the table of hooks that they have now."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kept = tensors, [tensor.untyped_storage() for tensor in tensors]
        rows = [[at + n for (at, _), n in zip(_fields(t), _offsets())] for t in tensors]
        outer = sorted({address for row in rows for address in row[:2]})
        inner = sorted({address for row in rows for address in row[2:]})
        self._outer, self._inner, self.addresses = _reader(outer), _reader(inner), outer + inner
        self._old = self._outer().tobytes(), self._inner().tobytes()

    def hold(self) -> bool:
        # The inner words may have been freed, unless the outer ones are as they were.
        return self._outer().tobytes() == self._old[0] and self._inner().tobytes() == self._old[1]


class AllStamps:
    """`hold()` is a quicker sign that both kinds are as they were. Without C++, it is false."""

    def __init__(self, tensors: TensorStamps, stamps: Stamps) -> None:
        # It stops at the first word that differs, so it reads no inner one that has been freed.
        addresses = [*tensors.addresses, *(stamps.addresses or ())]
        pairs = np.stack([np.array(addresses, np.int64), _reader(addresses)()], 1)
        table = np.append(len(pairs), pairs)
        self._expected = table[2 + 2 * len(tensors.addresses) :: 2]
        self.hold: Callable[[], Any] = bool
        if stamps.addresses is not None and (compare := _comparer()):
            self.hold = functools.partial(compare, table.ctypes.data_as(ctypes.c_void_p))

    def expect(self, stamps: np.ndarray) -> None:
        """What `Stamps.read` gives now."""
        self._expected[:] = stamps[: len(self._expected)]
