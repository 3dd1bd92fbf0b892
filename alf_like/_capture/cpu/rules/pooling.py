"""Pooling over two axes, as which torch also does that over one. Each tap of a window is a step."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.rules.layouts import memory_order, permuted, temporary_like
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Map, Scatter, Unsupported
from alf_like._capture.trace import View

_MOST_TAPS = 16


class _Windows:
    """`padded` stands for `image` with its border, and `inner` for the image in it."""

    def __init__(self, image: View, out: View, given: dict[str, Any]) -> None:
        kernel, stride = given["kernel_size"], given["stride"] or given["kernel_size"]
        self.kernel, self._stride, self.padding, self._dilation = (
            (each[0], each[-1])
            for each in (kernel, stride, given["padding"], given.get("dilation", [1]))
        )
        if given["ceil_mode"] or self.kernel[0] * self.kernel[1] > _MOST_TAPS:
            raise Unsupported
        self._sides, self.padded, self.inner = out.shape[-2:], image, image
        if any(self.padding):
            sides = (size + 2 * pad for size, pad in zip(image.shape[-2:], self.padding))
            self.padded = self.inner = temporary_like(image, (*image.shape[:-2], *sides))
            for axis in (-2, -1):
                self.inner = self.inner.slice(axis, self.padding[axis], image.shape[axis])

    def pad(self, image: View, value: str) -> Statements:
        if self.padded != image:
            yield elementwise(self.padded, value)
            yield copy(self.inner, image)

    def taps(self, padded: View) -> list[View]:
        """For each place in a window, what all the windows have there."""
        (height, width), (down, across) = self._sides, self._stride
        rows, columns = (range(0, n * step, step) for n, step in zip(self.kernel, self._dilation))
        return [
            padded.slice(-2, row, height, down).slice(-1, column, width, across)
            for row, column in itertools.product(rows, columns)
        ]


@rule("max_pool2d_with_indices")
def _max_pool(outs: Sequence[View], self: View, **given: Any) -> Statements:
    out, indices = outs
    if not out.dtype.is_floating_point:  # It starts from minus infinity.
        raise Unsupported
    windows, (height, width) = _Windows(self, out, given), self.shape[-2:]
    border = [pad for pad in reversed(windows.padding) for _ in range(2)]
    numbers = torch.arange(height * width, dtype=torch.int32).view(height, width)
    places = View.lasting(torch.nn.functional.pad(numbers, border, value=-1))
    best = temporary_like(out, dtype=torch.int32)
    yield from windows.pad(self, "-T(INF)")
    yield elementwise(out, "-T(INF)")
    yield elementwise(best, "-1")
    for tap, place in zip(windows.taps(windows.padded), windows.taps(places)):
        # The last NaN wins, and otherwise the first of the largest, as in torch. GCC would make
        # branches of a chain of `choose`.
        text = "{2} + (({3} - {2}) & (-int32({0} > {1}) | -int32({0} != {0}) | {2} >> 31))"
        yield Map(best, text, (tap, out, best, place.expand(out.shape)))
        yield elementwise(out, "maximum({x}, {top})", x=tap, top=out)
    yield copy(indices, best)


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(out: View, grad_output: View, indices: View, **_: Any) -> Statements:
    *planes, (height, down), (width, across) = out.axes
    if min(height, width) > 1 and down != width * across:
        raise Unsupported
    table = out.with_axes([*planes, *((size, 0) for size in indices.shape[-2:])])
    place = f"checked({{0}}, {height * width}, fault) * {across if width > 1 else down}"
    yield elementwise(out, "0")
    table, *inputs = (permuted(v, memory_order(out)) for v in (table, indices, grad_output))
    yield Scatter(table, f"{{table}}[{place}] += {{1}}", tuple(inputs), table)


def _divisor(windows: _Windows, given: dict[str, Any]) -> int:
    if any(windows.padding) and not given["count_include_pad"]:
        raise Unsupported
    return given["divisor_override"] or windows.kernel[0] * windows.kernel[1]


@rule("avg_pool2d")
def _average_pool(out: View, self: View, **given: Any) -> Statements:
    windows = _Windows(self, out, given)
    yield from windows.pad(self, "0")
    yield elementwise(out, "0")
    for tap in windows.taps(windows.padded):
        yield elementwise(out, "{total} + {x}", total=out, x=tap)
    yield elementwise(out, "{total} / {count}", total=out, count=_divisor(windows, given))


@rule("avg_pool2d_backward")
def _average_pool_backward(out: View, grad_output: View, **given: Any) -> Statements:
    windows = _Windows(out, grad_output, given)
    count = _divisor(windows, given)
    yield elementwise(windows.padded, "0")
    for tap in windows.taps(windows.padded):
        yield elementwise(tap, "{total} + {g} / {count}", total=tap, g=grad_output, count=count)
    if windows.padded != out:
        yield copy(out, windows.inner)
