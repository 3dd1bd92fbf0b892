"""Other views of the same memory, and temporaries that are laid out like a view."""

from collections.abc import Sequence

import torch

from alf_like._capture.cpu.statements import Unsupported
from alf_like._capture.trace import View

Axes = list[tuple[int, int]]  # Sizes and strides.


def permuted(view: View, order: Sequence[int]) -> View:
    return view.with_axes([view.axes[axis] for axis in order])


def as_column(view: View) -> View:
    return view.with_axes([*view.axes, (1, 0)])


def split(view: View, axis: int, inner: int) -> View:
    """`axis` becomes two, of which the second has the size `inner`."""
    axes, (size, stride) = view.axes, view.axes[axis]
    axes[axis : axis + 1] = [(size // inner, inner * stride), (inner, stride)]
    return view.with_axes(axes)


def memory_order(view: View) -> list[int]:
    """Its axes, from the outermost on."""
    return sorted(range(view.ndim), key=lambda axis: -view.strides[axis])


def is_contiguous(view: View) -> bool:
    dense = View.temporary(view.shape, view.dtype)
    return all(size == 1 or stride == own for (size, stride), own in zip(dense.axes, view.strides))


def temporary_like(
    view: View, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> View:
    """Its axes lie in memory in the order of `view`'s."""
    order = memory_order(view)
    dense = View.temporary(tuple((shape or view.shape)[n] for n in order), dtype or view.dtype)
    return permuted(dense, [order.index(axis) for axis in range(view.ndim)])


def offsets(axes: Axes) -> View:
    """A constant with the offset of each position along `axes`, the last of which runs fastest."""
    table = torch.zeros((), dtype=torch.int64)
    for size, stride in axes:
        table = table[..., None] + torch.arange(size) * stride
    if table.max() >= 2**31:
        raise Unsupported
    return View.lasting(table.flatten().int())
