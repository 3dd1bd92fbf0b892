"""Matrix products, which `matmul.cpp` computes."""

import ctypes
import functools
import math
import platform
from collections.abc import Iterator
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import elementwise
from alf_like._capture.cpu.library import bundled, load
from alf_like._capture.cpu.statements import Map, Routine, Statement, Unsupported
from alf_like._capture.cpu.threads import in_parts, num_parts
from alf_like._capture.trace import View

# Multiplications from which torch's own kernels are the better ones.
_LARGE_PRODUCT = 2**28 if platform.machine() == "x86_64" else 2**22
_MOST_TERMS_IN_A_LOOP = 4
# Transposing such weights first costs about what it saves, and a loop does it only once.
_FEW_ROWS, _SMALL_FACTOR = range(4, 9), 2**13
_MULTIPLICATIONS_FOR_A_COPY = 4  # They take about as long.
# `matmul.cpp` sums in the same order for all sizes from this, so threads change no number.
_LEAST_SHARE = 32


def source() -> str:
    """Of the library that all graphs share."""
    return "\n".join(map(bundled, ("runtime.h", "matmul.cpp", "threads.cpp")))


@functools.cache
def _library() -> ctypes.CDLL:
    return load(source(), fuses_multiply_add=True)


def matmul() -> Any:
    return _library().matmul


def runtime() -> Any:
    """What every kernel is given as its `Runtime`, which `runtime.h` declares."""
    return ctypes.cast(_library().shared, ctypes.c_void_p)


def product(out: View, left: View, right: View, start: View | None = None) -> Iterator[Statement]:
    """`out = start + left @ right`, with or without a batch axis."""
    depth = left.shape[-1]
    if out.dtype != torch.float32 or math.prod(out.shape[-2:]) * depth >= _LARGE_PRODUCT:
        raise Unsupported
    is_loop = depth <= _MOST_TERMS_IN_A_LOOP
    is_few = (
        out.shape[-2] in _FEW_ROWS and right.numel <= _SMALL_FACTOR and right.shape[-1] % 16 == 0
    )
    if right.strides[-1] > 1 and right.shape[-1] > 1 and (is_loop or is_few):
        given, right = right, View.temporary(right.shape, right.dtype)
        yield elementwise(right, "{given}", given=given)
    if is_loop:
        yield _as_loop(out, left, right, start)
    else:
        yield _as_call(out, left, right, start)


def _as_loop(out: View, left: View, right: View, start: View | None) -> Map:
    """A sum of a few outer products, which can be fused with what follows it."""
    template, factors = "{start}" if start else "", dict[str, Any]()
    for term in range(left.shape[-1]):
        factors |= {f"a{term}": left.slice(-1, term, 1), f"b{term}": right.slice(-2, term, 1)}
        a, b = f"{{a{term}}}", f"{{b{term}}}"
        template = f"multiply_add({a}, {b}, {template})" if template else f"{a} * {b}"
    return elementwise(out, template, start=start, **factors)


def _as_call(out: View, left: View, right: View, start: View | None) -> Routine:
    batch, depth = out.shape[:-2] or (1,), left.shape[-1]
    operands = (left, right, (start or out).expand(out.shape), out)
    views = [view.expand(batch + view.shape[-2:]) for view in operands]
    _, rows, columns = shape = views[3].shape
    copies = rows * columns * depth // _MULTIPLICATIONS_FOR_A_COPY + rows * depth + columns * depth
    # Threads share the batch or the rows, as they do in the loops that come before and after.
    most = [batch[0], rows // _LEAST_SHARE, columns // _LEAST_SHARE]
    parts = [num_parts(batch[0] * copies, each) for each in most]
    axis = parts.index(max(parts))
    sizes = ["stop - first" if n == axis else size for n, size in enumerate(shape)]
    steps = [view.strides[axis] for view in views]
    if axis:  # The right factor has no rows of the result, and the left one no columns.
        steps[2 - axis] = 0
    pointers = [f"p{n} + i * {v.strides[0]} + first * {steps[n]}" for n, v in enumerate(views)]
    pointers[2] = pointers[2] if start else "0"
    strides = ", ".join(str(stride) for view in views for stride in view.strides[1:])
    body = (
        f"static const long strides[] = {{{strides}}};\nfor (long i = 0; i < {sizes[0]}; i++) "
        f"runtime->matmul({sizes[1]}, {sizes[2]}, {depth}, {', '.join(pointers)}, strides);"
    )
    body = in_parts(parts[axis], shape[axis], body)
    return Routine(body, views, views[: 3 if start else 2], views[3:])
