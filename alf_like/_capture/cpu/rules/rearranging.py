"""Joining, padding and moving, to places that are known when the graph is built."""

from collections.abc import Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.trace import View


@rule("cat")
def _cat(out: View, tensors: list[View], dim: int) -> Statements:
    start = 0
    for part in (part for part in tensors if part.numel):
        yield copy(out.slice(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@rule("stack")
def _stack(out: View, tensors: list[View], dim: int) -> Statements:
    return (copy(out.select(dim, number), part) for number, part in enumerate(tensors))


@rule("select_backward")
def _select_backward(out: View, grad_output: View, dim: int, index: int, **_: Any) -> Statements:
    yield elementwise(out, "0")
    yield copy(out.select(dim, index % out.shape[dim]), grad_output)


@rule("slice_backward")
def _slice_backward(
    out: View, grad_output: View, dim: int, start: int, end: int, step: int, **_: Any
) -> Statements:
    first = range(out.shape[dim])[start:end:step].start
    yield elementwise(out, "0")
    yield copy(out.slice(dim, first, grad_output.shape[dim], step), grad_output)


@rule("constant_pad_nd")
def _pad(out: View, self: View, pad: Sequence[int], value: float) -> Statements:
    yield elementwise(out, "{value}", value=value)
    for axis, before, after in zip(reversed(range(out.ndim)), pad[::2], pad[1::2]):
        length = self.shape[axis] + min(before, 0) + min(after, 0)  # A negative width cuts.
        out, self = (
            out.slice(axis, max(before, 0), length),
            self.slice(axis, max(-before, 0), length),
        )
    if self.numel:
        yield copy(out, self)


@rule("flip")
def _flip(out: View, self: View, dims: Sequence[int]) -> Statements:
    for dim in dims if self.ndim else ():
        self = self.slice(dim, self.shape[dim] - 1, self.shape[dim], -1)
    yield copy(out, self)


@rule("roll")
def _roll(out: View, self: View, shifts: Sequence[int], dims: Sequence[int]) -> Statements:
    if not dims:  # It rolls the flattened tensor.
        source, rolled = (View.temporary(out.shape, out.dtype) for _ in range(2))
        flat = [(out.numel, 1)]
        yield copy(source, self)
        yield from _roll(rolled.with_axes(flat), source.with_axes(flat), shifts, [0])
        yield copy(out, rolled)
        return
    rolled = out if len(dims) == 1 else View.temporary(out.shape, out.dtype)
    dim, size = dims[0], out.shape[dims[0]]
    shift = shifts[0] % size
    yield copy(rolled.slice(dim, shift, size - shift), self.slice(dim, 0, size - shift))
    if shift:
        yield copy(rolled.slice(dim, 0, shift), self.slice(dim, size - shift, shift))
    if len(dims) > 1:
        yield from _roll(out, rolled, shifts[1:], dims[1:])


@rule("repeat")
def _repeat(out: View, self: View, repeats: Sequence[int]) -> Statements:
    out_axes, source_axes = [], []
    padded = [(1, 0)] * (out.ndim - self.ndim) + self.axes
    for count, out_stride, (size, stride) in zip(repeats, out.strides, padded):
        out_axes += [(count, size * out_stride), (size, out_stride)]
        source_axes += [(count, 0), (size, stride)]
    yield copy(out.with_axes(out_axes), self.with_axes(source_axes))


def _triangle_rule(name: str) -> None:
    @rule(name)
    def lower(out: View, self: View, diagonal: int) -> Statements:
        mask = getattr(torch.ones(out.shape[-2:], dtype=torch.bool), name)(diagonal)
        yield elementwise(out, "choose({mask}, {x}, T(0))", mask=View.lasting(mask), x=self)


_triangle_rule("tril")
_triangle_rule("triu")
