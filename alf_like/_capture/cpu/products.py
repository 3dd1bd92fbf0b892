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
from alf_like._capture.cpu.statements import Routine, Statement, Unsupported
from alf_like._capture.trace import View

# Multiplications from which torch's own kernels are the better ones.
_LARGE_PRODUCT = 2**28
_PRODUCT_FOR_THREADS = 2**22


@functools.cache
def matmul() -> Any:
    return load(bundled("matmul.cpp"), fuses_multiply_add=True).matmul


def runtime() -> Any:
    """What every kernel is given as its `Runtime`, which `runtime.h` declares."""
    return ctypes.cast(matmul(), ctypes.c_void_p)


def product(out: View, left: View, right: View, start: View | None = None) -> Iterator[Statement]:
    """`out = start + left @ right`, with or without a batch axis."""
    has_better_blas = torch.get_num_threads() > 1 or platform.machine() != "x86_64"
    limit = _PRODUCT_FOR_THREADS if has_better_blas else _LARGE_PRODUCT
    if out.dtype != torch.float32 or math.prod(out.shape[-2:]) * left.shape[-1] >= limit:
        raise Unsupported
    if left.shape[-1] == 1:  # An outer product, which can be fused with what follows it.
        template = "{left} * {right}" + (" + {start}" if start else "")
        yield elementwise(out, template, left=left, right=right, start=start)
        return
    batch = out.shape[:-2] or (1,)
    operands = (left, right, (start or out).expand(out.shape), out)
    views = [view.expand(batch + view.shape[-2:]) for view in operands]
    strides = ", ".join(str(stride) for view in views for stride in view.strides[1:])
    pointers = [f"p{n} + i * {view.strides[0]}" for n, view in enumerate(views)]
    pointers[2] = pointers[2] if start else "0"
    (rows, columns), depth = out.shape[-2:], left.shape[-1]
    body = (
        f"static const long strides[] = {{{strides}}};\nfor (long i = 0; i < {batch[0]}; i++) "
        f"runtime({rows}, {columns}, {depth}, {', '.join(pointers)}, strides);"
    )
    yield Routine(body, views, views[: 3 if start else 2], views[3:])
