"""The fused form of `scaled_dot_product_attention`. Its other forms are made of plain calls."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch

from alf_like._capture.cpu.elementwise import copy, elementwise
from alf_like._capture.cpu.products import product
from alf_like._capture.cpu.rules.layouts import as_column, permuted, split
from alf_like._capture.cpu.rules.reductions import one_per_row, reduce
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Statement, Unsupported
from alf_like._capture.trace import View

# Torch's kernel keeps only a block of the scores, and skips blocks that lie in the future.
_MOST_SCORES, _MOST_SCORES_OF_A_HEAD = 2**22, 2**15
_FEW_QUERIES = 8


def _transposed(view: View) -> View:
    return permuted(view, [0, 1, 3, 2])


def _as_one_batch(view: View) -> View | None:
    """`[batch, heads, ...]` as `[batch * heads, ...]`, if its strides allow it."""
    (batch, outer), (heads, inner), *rest = view.axes
    if min(batch, heads) > 1 and outer != heads * inner:
        return None
    return view.with_axes([(batch * heads, inner if heads > 1 else outer), *rest])


def _product(out: View, left: View, right: View) -> Statements:
    if out.strides[2] < out.strides[3]:
        out, left, right = map(_transposed, (out, right, left))
    out_view, left_view, right_view = map(_as_one_batch, (out, left, right))
    assert left_view and right_view
    result = out_view or View.temporary((left_view.shape[0], *out.shape[2:]), out.dtype)
    yield from product(result, left_view, right_view)
    if not out_view:
        yield copy(out, split(result, 0, out.shape[1]))


def _factor(view: View) -> Generator[Statement, None, View]:
    """`view`, or a copy that `_product` can take."""
    if _as_one_batch(view):
        return view
    dense = View.temporary(view.shape, view.dtype)
    yield copy(dense, view)
    return dense


def _scores_like(query: View, key: View) -> View:
    """`[batch, heads, queries, keys]`. With the queries innermost, a softmax needs no shuffles."""
    *batch, queries, _ = query.shape
    most = min(_MOST_SCORES // math.prod(batch), _MOST_SCORES_OF_A_HEAD)
    if key.shape[:2] != query.shape[:2] or queries * key.shape[2] > most:
        raise Unsupported
    if queries < _FEW_QUERIES:
        return View.temporary((*batch, queries, key.shape[2]), query.dtype)
    return _transposed(View.temporary((*batch, key.shape[2], queries), query.dtype))


def _logits(
    out: View, query: View, key: View, is_causal: bool, attn_mask: View | None, scale: float
) -> Statements:
    yield from _product(out, query, _transposed(key))
    template, mask = "{x} * {scale}", None
    if is_causal:
        template = f"choose({{mask}}, {template}, -T(INF))"
        mask = View.lasting(torch.ones(out.shape[2:]).tril().bool().T.contiguous().T)
    template += " + {bias}" if attn_mask else ""
    yield elementwise(out, template, x=out, scale=scale, mask=mask, bias=attn_mask)


def _settings(query: View, given: dict[str, Any]) -> tuple[bool, View | None, float]:
    if given["dropout_p"]:
        raise Unsupported
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    return given["is_causal"], given["attn_mask"], scale


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    outs: Sequence[View], query: View, key: View, value: View, **given: Any
) -> Statements:
    out, log_total = outs
    query, key, value = (
        (yield from _factor(query)),
        (yield from _factor(key)),
        (yield from _factor(value)),
    )
    scores = _scores_like(query, key)
    top, total = one_per_row(scores, {3}), one_per_row(scores, {3})
    yield from _logits(scores, query, key, *_settings(query, given))
    yield from reduce("maximum", top, {3}, "{x}", x=scores)
    # A query that may attend to no key gets zeros.
    yield elementwise(top, "choose({top} == -T(INF), T(0), {top})", top=top)
    yield elementwise(scores, "exp_({x} - {top})", x=scores, top=top)
    yield from reduce("sum", total, {3}, "{x}", x=scores)
    yield elementwise(total, "choose({total} == 0, T(1), {total})", total=total)
    yield elementwise(as_column(log_total), "{top} + log_({total})", top=top, total=total)
    yield from _product(out, scores, value)
    yield elementwise(out, "{x} / {total}", x=out, total=total)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(outs: Sequence[View], /, **given: Any) -> Statements:
    factors = []
    for name in ("query", "key", "value", "grad_out"):
        factors.append((yield from _factor(given[name])))
    query, key, value, gradient = factors
    settings = _settings(query, given)
    weights, slopes = _scores_like(query, key), _scores_like(query, key)
    mean, log_total = one_per_row(weights, {3}), one_per_row(weights, {3})
    yield copy(log_total, as_column(given["logsumexp"]))
    yield from reduce("sum", mean, {3}, "{g} * {y}", g=gradient, y=given["out"])
    yield from _product(slopes, gradient, _transposed(value))
    yield from _logits(weights, query, key, *settings)
    yield elementwise(weights, "exp_({x} - {log_total})", x=weights, log_total=log_total)
    template = "{p} * ({x} - {mean}) * {scale}"
    yield elementwise(slopes, template, p=weights, x=slopes, mean=mean, scale=settings[-1])
    yield from _product(outs[0], slopes, key)
    yield from _product(outs[1], _transposed(slopes), query)
    yield from _product(outs[2], _transposed(weights), gradient)
