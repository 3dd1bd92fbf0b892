"""Reading and writing at places that tensors give.

Offsets are worked out and checked first, so that the copying loop stays plain.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Map, Scatter, Unsupported
from alf_like._capture.trace import View, views_in


class _Places(NamedTuple):
    """Each chosen element lies `offsets` from its position in `table`. Both have one shape."""

    finding: Map  # It computes the offsets.
    table: View
    offsets: View

    def read(self, out: View) -> Statements:
        yield self.finding
        yield Map(out, "{table}[{0}]", (self.offsets.expand(out.shape),), self.table)

    def write(self, out: View, self_: View, values: View | float, adds: bool) -> Statements:
        """`out` is `self_` with `values` here. Of two values for one place, the later stays."""
        if adds and out.dtype == torch.bool:
            raise Unsupported
        if out != self_:
            yield copy(out, self_)
        yield self.finding
        value = elementwise(self.table, "{x}", x=values)
        text = f"{{table}}[{{{len(value.inputs)}}}] {'+=' if adds else '='} {value.expression}"
        yield Scatter(self.table, text, (*value.inputs, self.offsets), self.table)


def _offsets(shape: tuple[int, ...], check: str, *terms: tuple[View, tuple[int, int]]) -> Map:
    """The offset that indices give, each along an axis with a size and a stride."""
    parts = [
        f"{check}({{{n}}}, {size}, fault) * {stride}" for n, (_, (size, stride)) in enumerate(terms)
    ]
    indices = tuple(index.expand(shape) for index, _ in terms)
    return Map(View.temporary(shape, torch.int64), " + ".join(parts), indices)


def _indexed(source: View, indices: Sequence[View | None], check: str) -> _Places:
    """`source[indices]`. The indices' axes come first, unless they replace adjacent axes."""
    axes, given = [n for n, index in enumerate(indices) if index is not None], views_in(indices)
    if any(index.dtype.itemsize == 1 for index in given):  # A mask.
        raise Unsupported
    ndim = max(index.ndim for index in given)
    shape = tuple(map(max, zip(*((1,) * (ndim - each.ndim) + each.shape for each in given))))
    finding = _offsets(shape, check, *zip(given, (source.axes[n] for n in axes)))
    others = [axis for n, axis in enumerate(source.axes) if n not in axes]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    table = source.with_axes([*others[:first], *((size, 0) for size in shape), *others[first:]])
    offsets = finding.out.with_axes(finding.out.axes + [(1, 0)] * len(others[first:]))
    return _Places(finding, table, offsets.expand(table.shape))


def _selected(source: View, dim: int, index: View) -> _Places:
    if not source.ndim:
        raise Unsupported
    return _indexed(
        source, [*[None] * (dim % source.ndim), index.expand((index.numel,))], "checked"
    )


def _along(source: View, dim: int, index: View) -> _Places:
    """For `gather` and `scatter`."""
    if not source.ndim or index.ndim != source.ndim:
        raise Unsupported
    axes = list(zip(index.shape, source.strides))
    axes[dim] = (index.shape[dim], 0)
    finding = _offsets(index.shape, "checked", (index, source.axes[dim]))
    return _Places(finding, source.with_axes(axes), finding.out)


@rule("index")
def _index(out: View, self: View, indices: list[View | None]) -> Statements:
    return _indexed(self, indices, "wrapped").read(out)


@rule("index_put", "_index_put_impl")
def _index_put(
    out: View, self: View, indices: list[View | None], values: View, accumulate: bool, **_: Any
) -> Statements:
    mask, *others = views_in(indices)
    if mask.dtype == torch.bool and not others and values.numel == 1 and not accumulate:
        mask = mask.with_axes(mask.axes + [(1, 0)] * (out.ndim - indices.index(mask) - mask.ndim))
        value = values.with_axes([])
        yield elementwise(out, "choose({mask}, {value}, {x})", mask=mask, value=value, x=self)
        return
    places = _indexed(out, indices, "wrapped")
    if values.dtype != out.dtype or values.ndim > places.table.ndim:
        raise Unsupported
    yield from places.write(out, self, values, accumulate)


@rule("index_select")
def _index_select(out: View, self: View, dim: int, index: View) -> Statements:
    return _selected(self, dim, index).read(out)


@rule("index_add", "index_copy")
def _index_add_or_copy(
    out: View, self: View, dim: int, index: View, source: View, alpha: float | None = None
) -> Statements:
    if alpha not in (1, None) or source.ndim != out.ndim:
        raise Unsupported
    return _selected(out, dim, index).write(out, self, source, adds=alpha is not None)


@rule("gather")
def _gather(out: View, self: View, dim: int, index: View, **_: Any) -> Statements:
    return _along(self, dim, index).read(out)


@rule("scatter")
def _scatter(
    out: View,
    self: View,
    dim: int,
    index: View,
    src: View | None = None,
    value: float = 0,
    reduce: str | None = None,
) -> Statements:
    if reduce not in (None, "add") or (src and src.ndim != index.ndim):
        raise Unsupported
    values = dataclasses.replace(src, shape=index.shape) if src else value
    return _along(out, dim, index).write(out, self, values, adds=reduce == "add")


@rule("scatter_add")
def _scatter_add(out: View, self: View, dim: int, index: View, src: View) -> Statements:
    return _scatter(out, self, dim, index, src, reduce="add")


@rule("embedding")
def _embedding(out: View, weight: View, indices: View, **_: Any) -> Statements:
    return _indexed(weight, [indices], "checked").read(out)


@rule("embedding_dense_backward")
def _embedding_backward(
    out: View,
    grad_output: View,
    indices: View,
    padding_idx: int,
    scale_grad_by_freq: bool,
    **_: Any,
) -> Statements:
    if scale_grad_by_freq:
        raise Unsupported
    yield elementwise(out, "0")
    yield from _indexed(out, [indices], "checked").write(out, out, grad_output, adds=True)
    if 0 <= padding_idx < out.shape[0]:
        yield elementwise(out.select(0, padding_idx), "0")
