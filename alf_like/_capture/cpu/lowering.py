"""Turns torch calls into statements. A call that has no lowering stays a call to torch."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import NAMES, elementwise
from alf_like._capture.cpu.elementwise import lower as lower_elementwise
from alf_like._capture.cpu.products import product
from alf_like._capture.cpu.statements import (
    C_TYPES,
    Check,
    Map,
    Reduce,
    Routine,
    Scatter,
    Statement,
    Unsupported,
    literal,
)
from alf_like._capture.refusals import REQUIRE
from alf_like._capture.trace import Call, View, views_in

# Sizes from which torch's own kernels are the better ones.
_LOOP_FOR_THREADS = 2**20  # Elements.
_LONGEST_PLAIN_SUM = 4096  # Across rows, torch keeps more precision than a running sum does.
_MOST_ACTIONS_ON_STACK = 2**15

_Statements = Iterator[Statement]
_Rule = Callable[..., _Statements]
_RULES: dict[str, _Rule] = {}
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def lower(call: Call) -> list[Statement]:
    operation, given = call.operation, call.given
    name, views = operation.overloadpacket.__name__.removesuffix("_"), call.views
    if operation.namespace == "alf_like":
        return [_walk(name, call)]
    if operation.namespace != "aten" or any(a.is_out for a in operation._schema.arguments):
        return [call]
    if name in _UNINITIALIZED or (call.writes and not any(view.numel for view in call.writes)):
        return []
    if name == "cat":  # It may be given empty tensors.
        views = [view for view in views if view.numel]
    if any(view.dtype not in C_TYPES or not view.numel for view in views):
        return [call]
    if operation is REQUIRE:
        return [Check(**vars(call))]
    if torch.get_num_threads() > 1 and any(view.numel >= _LOOP_FOR_THREADS for view in call.writes):
        return [call]
    if any(a != b and a.may_overlap(b) for a in call.writes for b in call.reads):
        return [call]
    if name == "arange":  # Its values are known now.
        return [_copy(call.result, View.lasting(operation(*call.args, **call.kwargs)))]
    try:
        if name in NAMES:
            return [lower_elementwise(name, given, call.result)]
        if name in _RULES and isinstance(call.result, View):
            return list(_RULES[name](call.result, **given))
    except Unsupported:
        pass
    return [call]


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Registers a function of an operation's result and of its arguments, by torch's names."""

    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _copy(out: View, source: View) -> Map:
    return elementwise(out, "{source}", source=source)


def _walk(name: str, call: Call) -> Statement:
    """The operations of `ops/_tree.py`, all of whose tensors are contiguous."""
    shape = call.args[0].shape
    if shape[-1] > _MOST_ACTIONS_ON_STACK:
        return call
    values = (*call.args, *views_in(call.result))
    views = views_in(values)
    arguments = (
        f"p{views.index(v)}" if isinstance(v, View) else literal(v, torch.float64) for v in values
    )
    body = f"{name}<{', '.join(map(str, shape))}>({', '.join(arguments)});"
    return Routine(body, views, call.reads, call.writes, "tree.h")


# Matrix products.


@_rule("mm", "bmm")
def _mm(out: View, self: View, mat2: View, **_: Any) -> _Statements:
    return product(out, self, mat2)


@_rule("addmm", "baddbmm")
def _addmm(out: View, self: View, beta: float, alpha: float, **factors: Any) -> _Statements:
    if (beta, alpha) != (1, 1) or out.buffer is self.buffer:
        raise Unsupported
    left, right = (factors[name] for name in sorted(factors)[:2])
    return product(out, left, right, self)


# Reductions.


def _reduced_axes(source: View, dim: int | Sequence[int] | None) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(source.ndim)
    return {axis % source.ndim for axis in dims} if source.ndim else set()


def _reduce(kind: str, out: View, axes: set[int], template: str, **sources: Any) -> _Statements:
    """Reduce `template` over `axes`. `out` may have kept them, with the size 1."""
    first = next(iter(sources.values()))
    has_all_axes = out.ndim == first.ndim
    kept = (stride for n, stride in enumerate(out.strides) if not (has_all_axes and n in axes))
    strides = [0 if axis in axes else next(kept) for axis in range(first.ndim)]
    spread = out.with_axes(list(zip(first.shape, strides)))
    sizes = [first.shape[axis] for axis in axes if first.shape[axis] > 1]
    is_across_rows = out.numel > 1 and kind == "sum" and math.prod(sizes) > _LONGEST_PLAIN_SUM
    if is_across_rows or (kind.startswith("arg") and len(sizes) > 1):
        raise Unsupported
    if not sizes:
        yield elementwise(spread, "0" if kind.startswith("arg") else template, **sources)
        return
    dtype = first.dtype if kind.startswith("arg") else out.dtype
    value = elementwise(spread, template, dtype, **sources)
    yield Reduce(spread, value.expression, value.inputs, kind=kind)


def _plain_reduction(name: str, kind: str) -> None:
    @_rule(name)
    def rule(out: View, self: View, dim: Any = None, other: Any = None, **_: Any) -> _Statements:
        is_odd_test = name in ("any", "all") and (out.dtype != torch.bool or dim == [])
        if other or is_odd_test or (kind == "sum" and out.dtype == torch.bool):
            raise Unsupported
        return _reduce(kind, out, _reduced_axes(self, dim), "{x}", x=self)


for _name, _kind in {
    **dict.fromkeys(("amax", "max", "any"), "maximum"),
    **dict.fromkeys(("amin", "min", "all", "_is_all_true"), "minimum"),
    **{name: name for name in ("sum", "argmax", "argmin")},
}.items():
    _plain_reduction(_name, _kind)


@_rule("mean")
def _mean(out: View, self: View, dim: Any = None, **_: Any) -> _Statements:
    yield from _reduce("sum", out, _reduced_axes(self, dim), "{x}", x=self)
    yield elementwise(out, "{total} / {count}", total=out, count=self.numel // out.numel)


@_rule("dot")
def _dot(out: View, self: View, tensor: View) -> _Statements:
    return _reduce("sum", out, {0}, "{a} * {b}", a=self, b=tensor)


@_rule("linalg_vector_norm")
def _norm(out: View, self: View, ord: float, dim: Any, **_: Any) -> _Statements:
    if ord != 2:
        raise Unsupported
    yield from _reduce("sum", out, _reduced_axes(self, dim), "{x} * {x}", x=self)
    yield elementwise(out, "sqrt_({total})", total=out)


@_rule("cumsum")
def _cumsum(out: View, self: View, dim: int, **_: Any) -> _Statements:
    if not self.ndim or out.dtype not in (torch.float64, torch.int64):  # Torch sums in these.
        raise Unsupported
    if out != self:
        yield _copy(out, self)
    # With that axis outermost, the inner loop does not wait for its own results.
    others = out.axes
    sums = out.with_axes([others.pop(dim), *others])
    if (length := sums.shape[0] - 1) > 0:
        earlier, later = sums.slice(0, 0, length), sums.slice(0, 1, length)
        yield Scatter(later, "{table}[0] += {0}", (earlier,), later)


def _one_per_row(like: View, dim: int) -> tuple[View, set[int]]:
    axes = _reduced_axes(like, dim)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(like.shape))
    return View.temporary(shape, like.dtype), axes


def _softmax_rule(name: str, result: str, summed: str, gradient: str) -> None:
    @_rule(name)
    def forward(out: View, self: View, dim: int, **_: Any) -> _Statements:
        (top, axes), (total, _axes) = _one_per_row(out, dim), _one_per_row(out, dim)
        yield from _reduce("maximum", top, axes, "{x}", x=self)
        yield elementwise(out, "exp_({x} - {top})", x=self, top=top)
        yield from _reduce("sum", total, axes, "{x}", x=out)
        if "{log}" in result:
            yield elementwise(total, "log_({total})", total=total)
        yield elementwise(out, result, x=self, top=top, power=out, total=total, log=total)

    @_rule(f"{name}_backward_data")
    def backward(out: View, grad_output: View, output: View, dim: int, **_: Any) -> _Statements:
        total, axes = _one_per_row(out, dim)
        yield from _reduce("sum", total, axes, summed, g=grad_output, y=output)
        yield elementwise(out, gradient, g=grad_output, y=output, total=total)


_softmax_rule("_softmax", "{power} / {total}", "{g} * {y}", "{y} * ({g} - {total})")
_softmax_rule("_log_softmax", "{x} - {top} - {log}", "{g}", "{g} - exp_({y}) * {total}")


# Joining and padding.


@_rule("cat")
def _cat(out: View, tensors: list[View], dim: int) -> _Statements:
    start = 0
    for part in (part for part in tensors if part.numel):
        yield _copy(out.slice(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@_rule("stack")
def _stack(out: View, tensors: list[View], dim: int) -> _Statements:
    return (_copy(out.select(dim, number), part) for number, part in enumerate(tensors))


@_rule("select_backward")
def _select_backward(out: View, grad_output: View, dim: int, index: int, **_: Any) -> _Statements:
    yield elementwise(out, "0")
    yield _copy(out.select(dim, index % out.shape[dim]), grad_output)


@_rule("slice_backward")
def _slice_backward(
    out: View, grad_output: View, dim: int, start: int, end: int, step: int, **_: Any
) -> _Statements:
    first = range(out.shape[dim])[start:end:step].start
    yield elementwise(out, "0")
    yield _copy(out.slice(dim, first, grad_output.shape[dim], step), grad_output)


# Indexing. Offsets are worked out and checked first, so that the copying loop stays plain.


def _offsets(shape: tuple[int, ...], check: str, *terms: tuple[View, tuple[int, int]]) -> Map:
    """The offset that indices give, each along an axis with a size and a stride."""
    parts = [
        f"{check}({{{n}}}, {size}, fault) * {stride}" for n, (_, (size, stride)) in enumerate(terms)
    ]
    indices = tuple(index.expand(shape) for index, _ in terms)
    return Map(View.temporary(shape, torch.int64), " + ".join(parts), indices)


def _look_up(out: View, source: View, first: int, count: int, offsets: Map) -> _Statements:
    """`offsets` replaces `count` axes of `source` from `first` on."""
    index, after = offsets.out, source.axes[first + count :]
    table = source.with_axes([*source.axes[:first], *((n, 0) for n in index.shape), *after])
    spread = index.with_axes(index.axes + [(1, 0)] * len(after)).expand(out.shape)
    yield offsets
    yield Map(out, "{table}[{0}]", (spread,), table)


@_rule("index")
def _index(out: View, self: View, indices: list[View | None]) -> _Statements:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes[-1] - axes[0] >= len(axes):
        raise Unsupported
    shape = out.shape[axes[0] : out.ndim - (self.ndim - 1 - axes[-1])]
    terms = zip(views_in(indices), self.axes[axes[0] :])
    return _look_up(out, self, axes[0], len(axes), _offsets(shape, "wrapped", *terms))


@_rule("index_put")
def _index_put(
    out: View, self: View, indices: list[View | None], values: View, accumulate: bool
) -> _Statements:
    """For one list of places in a vector. Of two values for one place, the later stays."""
    index = indices[0]
    if out.ndim != 1 or index is None or accumulate:
        raise Unsupported
    if index.dtype != torch.int64 or (values.shape, values.dtype) != (index.shape, out.dtype):
        raise Unsupported
    offsets = _offsets(index.shape, "wrapped", (index, out.axes[0]))
    table = out.with_axes([(size, 0) for size in index.shape])
    if out != self:
        yield _copy(out, self)
    yield offsets
    yield Scatter(table, "{table}[{0}] = {1}", (offsets.out, values), table)


@_rule("index_select")
def _index_select(out: View, self: View, dim: int, index: View) -> _Statements:
    if not self.ndim:
        raise Unsupported
    offsets = _offsets((index.numel,), "checked", (index, self.axes[dim]))
    return _look_up(out, self, dim % self.ndim, 1, offsets)


def _along(source: View, dim: int, index: View) -> tuple[Map, View]:
    """For `gather` and `scatter`: the offsets along `dim`, and the view that they start from."""
    if not source.ndim or index.ndim != source.ndim:
        raise Unsupported
    axes = list(zip(index.shape, source.strides))
    axes[dim] = (index.shape[dim], 0)
    return _offsets(index.shape, "checked", (index, source.axes[dim])), source.with_axes(axes)


@_rule("gather")
def _gather(out: View, self: View, dim: int, index: View, **_: Any) -> _Statements:
    offsets, table = _along(self, dim, index)
    yield offsets
    yield Map(out, "{table}[{0}]", (offsets.out,), table)


@_rule("scatter_add")
def _scatter_add(out: View, self: View, dim: int, index: View, src: View) -> _Statements:
    offsets, table = _along(out, dim, index)
    if out.dtype == torch.bool or src.ndim != index.ndim:
        raise Unsupported
    if out != self:
        yield _copy(out, self)
    yield offsets
    values = dataclasses.replace(src, shape=index.shape)
    yield Scatter(table, "{table}[{0}] += {1}", (offsets.out, values), table)


def _write_along(
    out: View, self: View, dim: int, index: View, source: View, sign: str
) -> _Statements:
    if index.ndim != 1 or not out.ndim or source.ndim != out.ndim:
        raise Unsupported
    dim %= out.ndim
    offsets = _offsets(index.shape, "checked", (index, out.axes[dim]))
    axes = [(size, 0) for size in source.shape]
    axes[dim] = offsets.out.axes[0]
    table = out.with_axes([*out.axes[:dim], (index.numel, 0), *out.axes[dim + 1 :]])
    if out != self:
        yield _copy(out, self)
    yield offsets
    yield Scatter(
        table, f"{{table}}[{{0}}] {sign} {{1}}", (offsets.out.with_axes(axes), source), table
    )


@_rule("index_add")
def _index_add(
    out: View, self: View, dim: int, index: View, source: View, alpha: float
) -> _Statements:
    if alpha != 1 or out.dtype == torch.bool:
        raise Unsupported
    return _write_along(out, self, dim, index, source, "+=")


@_rule("index_copy")
def _index_copy(out: View, self: View, dim: int, index: View, source: View) -> _Statements:
    return _write_along(out, self, dim, index, source, "=")
