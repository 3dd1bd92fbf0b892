"""Preallocated rows of nested data, packed so that copying a row is one memory copy."""

import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.core.specs import TensorSpec

Rows = np.ndarray  # Some of a table's `bytes`. Of steps, they are `[T, B, size]`.

# The rounding of a matrix product can depend on the address of its input, so every table starts
# on the same boundary as torch's own tensors.
_ALIGNMENT = 64


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _layout(spec: Nest) -> tuple[list[int], int]:
    """The offset of each leaf in a row, and where the last one ends."""
    offsets, end = [], 0
    for leaf in flatten(spec):
        item_size = np.dtype(leaf.dtype).itemsize
        offsets.append(_round_up(end, item_size))
        end = offsets[-1] + item_size * leaf.numel
    return offsets, end


def row_bytes(spec: Nest) -> int:
    return _round_up(_layout(spec)[1], 8)


class Table:
    """Zeroed rows of `spec`, seen as `bytes`, as NumPy `arrays` and as torch `tensors`.

    Leaves are laid out in order, so two tables whose specs begin alike agree on those first
    bytes of a row. Memory is taken from the system as rows are first written.

    Args:
        memory: Holds the rows in place of new memory, and is left as it is. It starts on a page.
    """

    def __init__(self, spec: Nest, shape: Sequence[int], memory: mmap.mmap | None = None) -> None:
        self.spec = spec
        self.shape = tuple(shape)
        offsets, self.used_bytes = _layout(spec)
        size = int(np.prod(self.shape)) * row_bytes(spec)
        if memory is None:
            self._memory = np.zeros(size + _ALIGNMENT, np.uint8)
        else:
            self._memory = np.frombuffer(memory, np.uint8)
        self._start = -self._memory.ctypes.data % _ALIGNMENT
        self.bytes = self._memory[self._start :][:size].reshape(*self.shape, row_bytes(spec))
        leaves, structure = optree.tree_flatten(spec)
        self.arrays: Nest = structure.unflatten(map(self._view, leaves, offsets))

    def _view(self, leaf: TensorSpec, offset: int) -> np.ndarray:
        strides = self.bytes.strides[:-1] + np.empty(leaf.shape, leaf.dtype).strides
        shape = self.shape + leaf.shape
        return np.ndarray(shape, leaf.dtype, self._memory, self._start + offset, strides)

    @functools.cached_property
    def tensors(self) -> Nest:
        return as_tensors(self.arrays)


def as_tensors(arrays: Nest) -> Nest:
    """Tensors that share their memory with a nest of arrays."""
    import torch

    return map_structure(torch.from_numpy, arrays)


def copy_into(arrays: Nest, values: Nest) -> None:
    if type(arrays) is np.ndarray:
        arrays[...] = values
    else:
        map_structure(copy_into, arrays, values)


def is_tensor(value: Any) -> bool:
    """It does not load torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> np.ndarray:
    """Also of a tensor that has a gradient, is on a GPU, or has a type that NumPy lacks."""
    if is_tensor(value):
        is_narrow = value.is_floating_point() and value.itemsize < 4
        return (value.float() if is_narrow else value).numpy(force=True)
    return np.asarray(value)
