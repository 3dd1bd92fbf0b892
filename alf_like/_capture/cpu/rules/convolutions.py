"""Convolutions over one or two axes. `convolution.h` has their loop, which runs along channels."""

import dataclasses
import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.rules.layouts import (
    Axes,
    memory_order,
    offsets,
    permuted,
    split,
    temporary_like,
)
from alf_like._capture.cpu.rules.reductions import reduce
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Routine, Statement, Unsupported
from alf_like._capture.cpu.threads import in_parts, num_parts
from alf_like._capture.trace import View

_PANEL, _ROWS = 16, 6  # As in the header. Channels are padded to whole panels.
_MULTIPLICATIONS_FOR_A_COPY = 4  # They take about as long.
_MOST_PANELS_IN_A_ROW, _ROWS_WORTH_PACKING = 4, 24  # With more, each panel is made contiguous.
# Multiplications from which torch's own kernels are the better ones.
_LARGE = 2**34
_LARGE_IF_WIDE, _WIDE = 2**26, 2**18  # So many weights overflow the second cache.
_LARGE_IF_MOSTLY_PADDING = 2**23


class _Matrix(NamedTuple):
    """Several axes of a view's memory count as its rows, and several as its columns."""

    view: View
    rows: Axes
    columns: Axes


def _multiply(out: _Matrix, left: _Matrix, right: View, adds: bool = False) -> Statements:
    """`right` is `[depth, panels, _PANEL]`, and a column of `out` is a panel too."""
    tables = [offsets(axes) for axes in (left.rows, left.columns, out.rows, out.columns)]
    if right.shape[1] > _MOST_PANELS_IN_A_ROW and tables[0].numel >= _ROWS_WORTH_PACKING:
        packed = permuted(View.temporary(permuted(right, [1, 0, 2]).shape, right.dtype), [1, 0, 2])
        yield copy(packed, right)
        right = packed
    (depth, panels, _), (row, panel, _) = right.shape, right.strides
    # Threads get whole tiles, and whole images if windows overlap, so they change no number.
    rows = tables[0].numel
    unit = _ROWS * (rows // out.rows[0][0] if adds else 1)
    units, start = -(-rows // unit), f"first * {unit}"
    body = (
        f"using namespace convolution;\nmultiply<{panels}>(minimum(stop * {unit}, {rows}L) - "
        f"{start}, {depth}, Matrix{{p0, p1 + {start}, p2}}, p3, {row}, {panel}, "
        f"Matrix{{p4, p5 + {start}, p6}}, {int(adds)});"
    )
    body = in_parts(
        num_parts(rows * right.numel // _MULTIPLICATIONS_FOR_A_COPY, units), units, body
    )
    views = [left.view, *tables[:2], right, out.view, *tables[2:]]
    reads = [left.view, right, *tables, *([out.view] if adds else [])]
    yield Routine(body, views, reads, [out.view], "rules/convolution.h")


def _in_panels(shape: Sequence[int]) -> View:
    """A temporary whose last axis is padded."""
    return View.temporary((*shape[:-1], -(-shape[-1] // _PANEL) * _PANEL), torch.float32)


def _by_panel(view: View) -> _Matrix:
    *rows, (channels, _) = view.axes
    return _Matrix(view, rows, [(channels // _PANEL, _PANEL)])


def _corner(view: View, shape: Sequence[int], starts: Sequence[int] = ()) -> View:
    offset = view.offset + sum(start * stride for start, stride in zip(starts, view.strides))
    return dataclasses.replace(view, shape=tuple(shape), offset=offset)


def _fill(padded: View, source: View, starts: Sequence[int] = ()) -> Statements:
    if padded.shape != source.shape:
        yield elementwise(padded, "0")
    yield copy(_corner(padded, source.shape, starts), source)


class _Convolution:
    """It keeps its views as `[batch, *sides, channels]` and `[filters, *kernel, channels]`."""

    def __init__(
        self,
        input: View,
        weight: View,
        output: View,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        **_: Any,
    ) -> None:
        if groups != 1 or input.dtype != torch.float32 or input.ndim != weight.ndim:
            raise Unsupported
        self._input, self._weight, self._output = map(_channels_last, (input, weight, output))
        # One number stands for all axes.
        self._stride, padding, self._dilation = (
            list(each) * ((input.ndim - 2) // len(each)) for each in (stride, padding, dilation)
        )
        self._starts = (0, *padding, 0)
        self._padded_shape = tuple(n + 2 * pad for n, pad in zip(self._input.shape, self._starts))
        self._products = output.numel * math.prod(weight.shape[1:])

    def _check_size(self, channels: int) -> None:
        waste = -(-channels // _PANEL) * _PANEL / channels
        limit = _LARGE_IF_WIDE if self._weight.numel >= _WIDE else _LARGE
        limit = _LARGE_IF_MOSTLY_PADDING if waste >= 2 else limit
        if self._products * waste >= limit:
            raise Unsupported

    def _windows(self, padded: View) -> _Matrix:
        """A row for each position of the output, and a column for each weight of a filter."""
        batch, *sides, channels = padded.axes
        rows, taps = (
            [(n, step * stride) for n, step, (_, stride) in zip(view.shape[1:-1], steps, sides)]
            for view, steps in ((self._output, self._stride), (self._weight, self._dilation))
        )
        return _Matrix(padded, [batch, *rows], [*taps, channels])

    def _input_windows(self) -> Generator[Statement, None, tuple[_Matrix, View]]:
        """With columns in the order of memory, and the weight as `[*those columns, filters]`."""
        self._check_size(self._weight.shape[0])
        padded = self._input
        if self._padded_shape != padded.shape:
            padded = temporary_like(padded, self._padded_shape)
            yield from _fill(padded, self._input, self._starts)
        _, positions, taps = self._windows(padded)
        order = [axis for axis in memory_order(padded) if axis]
        windows = _Matrix(padded, positions, [taps[axis - 1] for axis in order])
        return windows, permuted(self._weight, [*order, 0])

    def forward(self, bias: View | None) -> Statements:
        windows, weight = yield from self._input_windows()
        weights, sums = _in_panels(weight.shape), _in_panels(self._output.shape)
        yield from _fill(weights, weight)
        yield from _multiply(_by_panel(sums), windows, _as_panels(weights, weights.ndim - 1))
        yield _finish(self._output, _corner(sums, self._output.shape), bias)

    def weight_gradient(self) -> Statements:
        (padded, positions, taps), weight = yield from self._input_windows()
        gradient, sums = _in_panels(self._output.shape), _in_panels(weight.shape)
        if gradient.axes == self._output.axes:
            gradient = self._output
        else:
            yield from _fill(gradient, self._output)
        right = _as_panels(gradient, gradient.ndim - 1)
        yield from _multiply(_by_panel(sums), _Matrix(padded, taps, positions), right)
        yield copy(weight, _corner(sums, weight.shape))

    def input_gradient(self, bias: View | None = None) -> Statements:
        self._check_size(self._input.shape[-1])
        weights, sums = _in_panels(self._weight.shape), _in_panels(self._padded_shape)
        yield from _fill(weights, self._weight)
        yield elementwise(sums, "0")
        _, positions, taps = self._windows(sums)
        out = _Matrix(sums, positions, [*taps[:-1], *_by_panel(sums).columns])
        left = _Matrix(self._output, self._output.axes[:-1], self._output.axes[-1:])
        yield from _multiply(out, left, _as_panels(weights, 1), adds=True)
        yield _finish(self._input, _corner(sums, self._input.shape, self._starts), bias)


def _as_panels(dense: View, ndim: int) -> View:
    """Its first `ndim` axes become the rows."""
    rows, width = math.prod(dense.shape[:ndim]), math.prod(dense.shape[ndim:])
    return split(dense.with_axes([(rows, width), (width, 1)]), 1, _PANEL)


def _channels_last(view: View) -> View:
    return permuted(view, [0, *range(2, view.ndim), 1])


def _finish(out: View, sums: View, bias: View | None) -> Statement:
    """With torch's order of axes, so that it shares a loop with the activation that follows."""
    order = [0, out.ndim - 1, *range(1, out.ndim - 1)]
    bias = bias and permuted(bias.expand(out.shape), order)
    template = "{sums} + {bias}" if bias else "{sums}"
    return elementwise(permuted(out, order), template, sums=permuted(sums, order), bias=bias)


@rule("convolution")
def _convolution(
    out: View, input: View, weight: View, bias: View | None, transposed: bool, **given: Any
) -> Statements:
    if transposed:
        return _Convolution(out, weight, input, **given).input_gradient(bias)
    return _Convolution(input, weight, out, **given).forward(bias)


@rule("convolution_backward")
def _convolution_backward(
    outs: Sequence[View | None],
    grad_output: View,
    input: View,
    weight: View,
    transposed: bool,
    **given: Any,
) -> Statements:
    for_input, for_weight, for_bias = outs
    if for_input and transposed:
        yield from _Convolution(grad_output, weight, for_input, **given).forward(None)
    elif for_input:
        yield from _Convolution(for_input, weight, grad_output, **given).input_gradient()
    if for_weight:
        source, result = (grad_output, input) if transposed else (input, grad_output)
        yield from _Convolution(source, for_weight, result, **given).weight_gradient()
    if for_bias:
        yield from reduce("sum", for_bias, set(range(input.ndim)) - {1}, "{g}", g=grad_output)
