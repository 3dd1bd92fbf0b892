"""Sums, extremes and moments along axes, and what is made of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.rules.layouts import temporary_like
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Reduce, Scatter, Unsupported
from alf_like._capture.trace import View

_SHORT_SUM = 256
_LONGEST_PLAIN_SUM = 4096  # Across more rows, a running sum in float32 loses too much precision.


def reduced_axes(source: View, dim: int | Sequence[int] | None) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(source.ndim)
    return {axis % source.ndim for axis in dims} if source.ndim else set()


def one_per_row(like: View, axes: set[int], dtype: torch.dtype | None = None) -> View:
    """A temporary that has the size 1 along `axes`."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(like.shape))
    return temporary_like(like, shape, dtype)


def _with_kept_axes(out: View, source: View, axes: set[int]) -> View:
    """The result of reducing `source`, with the size 1 along `axes` whether it had them or not."""
    if out.ndim == source.ndim:
        return out
    kept = iter(out.axes)
    return out.with_axes([(1, 0) if axis in axes else next(kept) for axis in range(source.ndim)])


def reduce(kind: str, out: View, axes: set[int], template: str, **sources: Any) -> Statements:
    """Reduce `template` over `axes` of the first view that it names. The others broadcast."""
    first = sources[template.split("{")[1].split("}")[0]]
    out = _with_kept_axes(out, first, axes)
    spread = out.expand(first.shape)
    sizes = [first.shape[axis] for axis in axes if first.shape[axis] > 1]
    if kind.startswith("arg") and len(sizes) > 1:
        raise Unsupported
    if not sizes:
        yield elementwise(spread, "0" if kind.startswith("arg") else template, **sources)
        return
    if kind == "sum" and out.dtype == torch.float32 and _is_across_rows(first, axes):
        # Two steps have wider rows, which are quicker, and shorter sums.
        inner = min((n for n in axes if first.shape[n] > 1), key=first.strides.__getitem__)
        is_wide = len(sizes) > 1 and math.prod(sizes) > _SHORT_SUM
        if is_wide or math.prod(sizes) > _LONGEST_PLAIN_SUM:
            early = axes - {inner} if is_wide else axes
            part = one_per_row(first, early, out.dtype if is_wide else torch.float64)
            yield from reduce(kind, part, early, template, **sources)
            yield from reduce(kind, out, axes, "{part}", part=part)
            return
    dtype = first.dtype if kind.startswith("arg") else out.dtype
    value = elementwise(spread, template, dtype, **sources)
    yield Reduce(spread, value.expression, value.inputs, kind=kind)


def _is_across_rows(source: View, axes: set[int]) -> bool:
    strides = {axis: stride for axis, (size, stride) in enumerate(source.axes) if size > 1}
    return any(axis not in axes for axis in strides if strides[axis] == min(strides.values()))


def _plain_reduction(name: str, kind: str) -> None:
    @rule(name)
    def lower(out: Any, self: View, dim: Any = None, other: Any = None, **_: Any) -> Statements:
        if other or (name in ("any", "all") and (out.dtype != torch.bool or dim == [])):
            raise Unsupported
        axes = reduced_axes(self, dim)
        if not isinstance(out, View):
            out, places = out
            yield from reduce(f"arg{name}", places, axes, "{x}", x=self)
        is_any = kind == "sum" and out.dtype == torch.bool
        yield from reduce("maximum" if is_any else kind, out, axes, "{x}", x=self)


for _name, _kind in {
    **dict.fromkeys(("amax", "max", "any"), "maximum"),
    **dict.fromkeys(("amin", "min", "all", "_is_all_true"), "minimum"),
    **{name: name for name in ("sum", "argmax", "argmin")},
}.items():
    _plain_reduction(_name, _kind)


@rule("mean")
def mean(out: View, self: View, dim: Any = None, **_: Any) -> Statements:
    yield from reduce("sum", out, reduced_axes(self, dim), "{x}", x=self)
    yield elementwise(out, "{total} / {count}", total=out, count=self.numel // out.numel)


def _spread_rule(name: str, template: str) -> None:
    @rule(name, f"{name}_mean")
    def lower(out: Any, self: View, dim: Any, correction: float | None, **_: Any) -> Statements:
        axes = reduced_axes(self, dim)
        # In float64, as in torch, so that equal numbers have no spread at all.
        center, squares = (one_per_row(self, axes, torch.float64) for _ in range(2))
        yield from mean(center, self, dim)
        yield from reduce("sum", squares, axes, "({x} - {m}) * ({x} - {m})", x=self, m=center)
        count = max(0, self.numel // center.numel - (1 if correction is None else correction))
        if not isinstance(out, View):
            out, out_mean = out
            yield copy(_with_kept_axes(out_mean, self, axes), center)
        out = _with_kept_axes(out, self, axes)
        yield elementwise(out, template, torch.float64, squares=squares, count=count)


_spread_rule("var", "{squares} / {count}")
_spread_rule("std", "sqrt_({squares} / {count})")


@rule("prod")
def _prod(out: View, self: View, dim: int | None = None, **_: Any) -> Statements:
    spread = _with_kept_axes(out, self, reduced_axes(self, dim)).expand(self.shape)
    factor = elementwise(spread, "{x}", x=self)
    yield elementwise(out, "1")
    yield Scatter(spread, f"{{table}}[0] *= {factor.expression}", factor.inputs, spread)


@rule("dot")
def _dot(out: View, self: View, tensor: View) -> Statements:
    return reduce("sum", out, {0}, "{a} * {b}", a=self, b=tensor)


@rule("linalg_vector_norm")
def _norm(out: View, self: View, ord: float, dim: Any, **_: Any) -> Statements:
    if ord not in (1, 2, math.inf):
        raise Unsupported
    kind = "maximum" if ord == math.inf else "sum"
    template = "{x} * {x}" if ord == 2 else "absolute({x})"
    yield from reduce(kind, out, reduced_axes(self, dim), template, x=self)
    if ord == 2:
        yield elementwise(out, "sqrt_({total})", total=out)


def _running_rule(name: str, sign: str) -> None:
    @rule(name)
    def lower(out: View, self: View, dim: int, **_: Any) -> Statements:
        if not self.ndim or out.dtype == torch.bool:
            raise Unsupported
        if out != self:
            yield copy(out, self)
        # Torch keeps the running value of float32 in float64.
        wide = View.temporary(out.shape, torch.float64) if out.dtype == torch.float32 else out
        if wide != out:
            yield copy(wide, out)
        # With that axis outermost, the inner loop does not wait for its own results.
        others = wide.axes
        sums = wide.with_axes([others.pop(dim), *others])
        if (length := sums.shape[0] - 1) > 0:
            earlier, later = sums.slice(0, 0, length), sums.slice(0, 1, length)
            yield Scatter(later, f"{{table}}[0] {sign} {{0}}", (earlier,), later)
        if wide != out:
            yield copy(out, wide)


_running_rule("cumsum", "+=")
_running_rule("cumprod", "*=")


@rule("logsumexp")
def _logsumexp(out: View, self: View, dim: Sequence[int], **_: Any) -> Statements:
    axes = reduced_axes(self, dim)
    out = _with_kept_axes(out, self, axes)
    top = one_per_row(out, axes)
    yield from reduce("maximum", top, axes, "{x}", x=self)
    yield elementwise(top, "choose(absolute({top}) == T(INF), T(0), {top})", top=top)
    yield from reduce("sum", out, axes, "exp_({x} - {top})", x=self, top=top)
    yield elementwise(out, "log_({total}) + {top}", total=out, top=top)


def _softmax_rule(name: str, largest: str, result: str) -> None:
    @rule(name)
    def lower(out: View, self: View, dim: int, **_: Any) -> Statements:
        axes = reduced_axes(out, dim)
        top, total = one_per_row(out, axes), one_per_row(out, axes)
        yield from reduce(largest, top, axes, "{x}", x=self)
        yield elementwise(out, "exp_({x} - {top})", x=self, top=top)
        yield from reduce("sum", total, axes, "{x}", x=out)
        if "{log}" in result:
            yield elementwise(total, "log_({total})", total=total)
        yield elementwise(out, result, x=self, top=top, power=out, total=total, log=total)


def _softmax_backward_rule(name: str, summed: str, gradient: str) -> None:
    @rule(name)
    def lower(out: View, grad_output: View, output: View, dim: int, **_: Any) -> Statements:
        axes = reduced_axes(out, dim)
        total = one_per_row(out, axes)
        yield from reduce("sum", total, axes, summed, g=grad_output, y=output)
        yield elementwise(out, gradient, g=grad_output, y=output, total=total)


# A NaN reaches its whole row through the total, so the quicker `larger` will do.
_softmax_rule("_softmax", "larger", "{power} / {total}")
_softmax_rule("_safe_softmax", "maximum", "choose({top} == -T(INF), T(0), {power} / {total})")
_softmax_rule("_log_softmax", "larger", "{x} - {top} - {log}")
_softmax_backward_rule("_softmax_backward_data", "{g} * {y}", "{y} * ({g} - {total})")
_softmax_backward_rule("_log_softmax_backward_data", "{g}", "{g} - exp_({y}) * {total}")
