"""Layer, group and batch normalisation, which differ in the axes that they average over."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import elementwise
from alf_like._capture.cpu.rules.layouts import is_contiguous, split
from alf_like._capture.cpu.rules.reductions import mean as mean_of
from alf_like._capture.cpu.rules.reductions import one_per_row, reduce
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.rules.transposing import aligned
from alf_like._capture.cpu.statements import Routine, Unsupported
from alf_like._capture.trace import View, views_in

_HEADER = "rules/layer_norm.h"
_ROW_MULTIPLE, _MOST_FOR_HEADER = 32, 4096  # It does not sum in parts.
_STANDARD = "(({x} - {mean}) * {rstd})"
_INPUT_GRADIENT = f"{{g}} - {{total}} * {{share}} - {_STANDARD} * ({{slope}} * {{share}})"


def _as_rows(x: View, axes: set[int], *others: View) -> str | None:
    """The number of rows and their length, for `layer_norm.h`, if it can take these views."""
    length = math.prod(x.shape[axis] for axis in axes)
    fits = axes == set(range(min(axes), x.ndim)) and all(map(is_contiguous, (x, *others)))
    fits &= x.dtype == torch.float32
    fits &= length % _ROW_MULTIPLE == 0 and max(length, x.numel // length) <= _MOST_FOR_HEADER
    return f"{x.numel // length}, {length}" if fits else None


def _moments(x: View, axes: set[int], mean: View, variance: View) -> Statements:
    if sizes := _as_rows(x, axes, mean, variance):
        body = f"layer_norm::moments<{sizes}>(p0, p1, p2);"
        yield Routine(body, [x, mean, variance], [x], [mean, variance], _HEADER)
        return
    yield from mean_of(mean, x, list(axes))
    yield from reduce("sum", variance, axes, "({x} - {mean}) * ({x} - {mean})", x=x, mean=mean)
    yield elementwise(variance, "{total} / {count}", total=variance, count=x.numel // mean.numel)


def _invert(rstd: View, variance: View, eps: float) -> Statements:
    yield elementwise(rstd, "1 / sqrt_({variance} + {eps})", variance=variance, eps=eps)


def _apply(out: View, **views: Any) -> Statements:
    scaled = _STANDARD + (" * {weight}" if views["weight"] else "")
    yield elementwise(out, scaled + (" + {bias}" if views["bias"] else ""), **views)


def _normalize(out: View, x: View, axes: set[int], eps: float, **views: Any) -> Statements:
    x = yield from aligned(x, out)
    yield from _moments(x, axes, views["mean"], views["rstd"])
    yield from _invert(views["rstd"], views["rstd"], eps)
    yield from _apply(out, x=x, **views)


def _gradients(
    outs: Sequence[View | None], axes: set[int], shared: set[int], **views: Any
) -> Statements:
    """`axes` are averaged over, and the weights are `shared` along those."""
    for_input, for_weight, for_bias = outs
    x = views["x"] = yield from aligned(views["x"], for_input or views["g"])
    views["g"] = yield from aligned(views["g"], x)
    if for_weight:
        yield from reduce("sum", for_weight, shared, f"{{g}} * {_STANDARD}", **views)
    if for_bias:
        yield from reduce("sum", for_bias, shared, "{g}", **views)
    if for_input:
        g = "{g} * {weight}" if views["weight"] else "{g}"
        total, slope = one_per_row(x, axes), one_per_row(x, axes)
        yield from reduce("sum", total, axes, g, **views)
        yield from reduce("sum", slope, axes, f"{g} * {_STANDARD}", **views)
        template = f"({_INPUT_GRADIENT.replace('{g}', g)}) * {{rstd}}"
        share = total.numel / x.numel
        yield elementwise(for_input, template, total=total, slope=slope, share=share, **views)


@rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[View], input: View, normalized_shape: Sequence[int], **given: Any
) -> Statements:
    axes = set(range(input.ndim - len(normalized_shape), input.ndim))
    return _normalize(outs[0], input, axes, mean=outs[1], rstd=outs[2], **given)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    outs: Sequence[View | None],
    grad_out: View,
    input: View,
    normalized_shape: Sequence[int],
    **given: Any,
) -> Statements:
    first = input.ndim - len(normalized_shape)
    axes = set(range(first, input.ndim))
    for_input, for_weights = outs[0], views_in(outs[1:])
    if for_input and given["weight"] and len(for_weights) != 1:
        input = yield from aligned(input, for_input)
        grad_out = yield from aligned(grad_out, for_input)
        views = [input, grad_out, given["weight"], given["mean"], given["rstd"], *views_in(outs)]
        if sizes := _as_rows(input, axes, *views):
            yield from (elementwise(out, "0") for out in for_weights)
            pointers = ", ".join(f"p{number}" for number in range(len(views)))
            body = f"layer_norm::gradients<{sizes}, {int(bool(for_weights))}>({pointers});"
            yield Routine(body, views, views[:5] + for_weights, views[5:], _HEADER)
            return
    yield from _gradients(outs, axes, set(range(first)), x=input, g=grad_out, **given)


def _for_channels(vector: Any, ndim: int) -> Any:
    """It broadcasts along the second of `ndim` axes. The vector may be None."""
    return vector and vector.with_axes([(1, 0), *vector.axes, *[(1, 0)] * (ndim - 2)])


class _Groups:
    """Views as `[batch, groups, channels of a group, ...]`."""

    def __init__(self, input: View, count: int) -> None:
        self._ndim, self._size = input.ndim, input.shape[1] // count
        self.axes, self.shared = set(range(2, input.ndim + 1)), {0, *range(3, input.ndim + 1)}

    def data(self, view: Any) -> Any:
        return view and split(view, 1, self._size)

    def vector(self, view: View | None) -> Any:
        return self.data(_for_channels(view, self._ndim))

    def moments(self, mean: View, rstd: View) -> dict[str, View]:
        ones = [(1, 0)] * len(self.axes)
        return {"mean": mean.with_axes(mean.axes + ones), "rstd": rstd.with_axes(rstd.axes + ones)}


@rule("native_group_norm")
def _group_norm(
    outs: Sequence[View], input: View, group: int, eps: float, **given: Any
) -> Statements:
    groups = _Groups(input, group)
    views = {name: groups.vector(given[name]) for name in ("weight", "bias")}
    views |= groups.moments(*outs[1:])
    return _normalize(groups.data(outs[0]), groups.data(input), groups.axes, eps, **views)


@rule("native_group_norm_backward")
def _group_norm_backward(
    outs: Sequence[View | None], grad_out: View, input: View, group: int, **given: Any
) -> Statements:
    groups = _Groups(input, group)
    views = {"x": groups.data(input), "g": groups.data(grad_out)}
    views |= groups.moments(given["mean"], given["rstd"])
    outs = [groups.data(outs[0]), *map(groups.vector, outs[1:])]
    return _gradients(
        outs, groups.axes, groups.shared, weight=groups.vector(given["weight"]), **views
    )


@rule("native_batch_norm")
def _batch_norm(
    outs: Sequence[View], input: View, training: bool, momentum: float, eps: float, **vectors: Any
) -> Statements:
    if not input.numel:
        raise Unsupported
    views = {name: _for_channels(vector, input.ndim) for name, vector in vectors.items()}
    axes = set(range(input.ndim)) - {1}
    mean, variance, rstd = views["running_mean"], views["running_var"], one_per_row(input, axes)
    if training:
        mean, rstd = (_for_channels(out, input.ndim) for out in outs[1:])
        variance, count = one_per_row(input, axes), input.numel // rstd.numel
        yield from _moments(input, axes, mean, variance)
        unbiased = "{new} * {count} / ({count} - 1)"
        for name, new, value in (
            ("running_mean", mean, "{new}"),
            ("running_var", variance, unbiased),
        ):
            if old := views[name]:
                template = f"{{rate}} * ({value}) + (1 - {{rate}}) * {{old}}"
                yield elementwise(old, template, old=old, new=new, rate=momentum, count=count)
    yield from _invert(rstd, variance, eps)
    yield from _apply(outs[0], x=input, mean=mean, rstd=rstd, **views)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    outs: Sequence[View | None], grad_out: View, input: View, train: bool, eps: float, **given: Any
) -> Statements:
    if not input.numel:
        raise Unsupported
    axes = set(range(input.ndim)) - {1}
    names = (
        "weight",
        *(("save_mean", "save_invstd") if train else ("running_mean", "running_var")),
    )
    weight, mean, rstd = (_for_channels(given[name], input.ndim) for name in names)
    if not train:
        variance, rstd = rstd, one_per_row(input, axes)
        yield from _invert(rstd, variance, eps)
    grad_out = yield from aligned(grad_out, input)
    views: dict[str, Any] = {
        "x": input,
        "g": grad_out,
        "mean": mean,
        "rstd": rstd,
        "weight": weight,
    }
    # The gradients of the weight and the bias are also the sums that the input's needs.
    slope, total = (_for_channels(out, input.ndim) or one_per_row(input, axes) for out in outs[1:])
    yield from _gradients((None, slope, total), axes, axes, **views)
    if outs[0]:
        scale = "({rstd} * {weight})" if weight else "{rstd}"
        template, share = (
            f"({_INPUT_GRADIENT if train else '{g}'}) * {scale}",
            total.numel / input.numel,
        )
        yield elementwise(outs[0], template, total=total, slope=slope, share=share, **views)
