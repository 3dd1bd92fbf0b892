"""Losses, which may reduce what they compute for each element."""

from typing import Any

import torch

from alf_like._capture.cpu.elementwise import elementwise
from alf_like._capture.cpu.rules.reductions import reduce
from alf_like._capture.cpu.rules.registry import Statements, rule
from alf_like._capture.cpu.statements import Map, Scatter, Unsupported
from alf_like._capture.trace import View

_NONE, _MEAN = 0, 1  # Torch's numbers for a `reduction`.
_ERROR = "({self} - {target})"


def _loss(name: str, value: str, slope: str | None = None) -> None:
    @rule(name)
    def forward(out: View, /, reduction: int, **given: Any) -> Statements:
        if given.get("weight") or given.get("pos_weight") or given.get("beta") == 0:
            raise Unsupported
        if reduction == _NONE:
            yield elementwise(out, value, **given)
            return
        each = View.temporary(given["self"].shape, out.dtype)
        if given["target"].shape != each.shape:
            raise Unsupported
        yield elementwise(each, value, **given)
        yield from reduce("sum", out, set(range(each.ndim)), "{x}", x=each)
        if reduction == _MEAN:
            yield elementwise(out, "{total} / {count}", total=out, count=each.numel)

    def backward(out: View, /, reduction: int, **given: Any) -> Statements:
        if given.get("beta") == 0:
            raise Unsupported
        count = given["self"].numel if reduction == _MEAN else 1
        yield elementwise(out, f"{slope} * {{grad_output}} / {{count}}", count=count, **given)

    if slope:
        rule(f"{name}_backward")(backward)


_loss("mse_loss", f"{_ERROR} * {_ERROR}", f"2 * {_ERROR}")
_loss(
    "huber_loss",
    f"choose(absolute{_ERROR} < {{delta}}, T(0.5) * {_ERROR} * {_ERROR}, "
    f"{{delta}} * (absolute{_ERROR} - T(0.5) * {{delta}}))",
    f"minimum(maximum({_ERROR}, -{{delta}}), {{delta}})",
)
_loss(
    "smooth_l1_loss",
    f"choose(absolute{_ERROR} < {{beta}}, T(0.5) * {_ERROR} * {_ERROR} / {{beta}}, "
    f"absolute{_ERROR} - T(0.5) * {{beta}})",
    f"minimum(maximum({_ERROR} / {{beta}}, T(-1)), T(1))",
)
_LOG_SIGMOID = "(minimum({self}, T(0)) - log1p_(exp_(-absolute({self}))))"
_loss("binary_cross_entropy_with_logits", f"(1 - {{target}}) * {{self}} - {_LOG_SIGMOID}")


@rule("log_sigmoid_forward")
def _log_sigmoid(outs: tuple[View, View], self: View) -> Statements:
    yield elementwise(outs[0], _LOG_SIGMOID, self=self)
    yield elementwise(outs[1], "exp_(-absolute({self}))", self=self)


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(out: View, **given: View) -> Statements:
    template = "{grad_output} * choose({self} < 0, T(1), {buffer}) / (1 + {buffer})"
    yield elementwise(out, template, None, **given)


def _classes(
    scores: View, target: View, weight: View | None, ignored: int
) -> tuple[Map, Map, View]:
    """Whether each row counts, the offset of its class, and where the offsets start from."""
    if weight or scores.ndim != 2 or target.dtype != torch.int64:
        raise Unsupported
    counts, offsets = (View.temporary(target.shape, t) for t in (torch.bool, torch.int64))
    size, stride = scores.axes[1]
    place = f"checked({{1}} ? {{0}} : 0, {size}, fault) * {stride}"
    test = elementwise(counts, "{target} != {ignored}", torch.int64, target=target, ignored=ignored)
    return test, Map(offsets, place, (target, counts)), scores.select(1, 0)


@rule("nll_loss_forward")
def _nll_loss(
    outs: tuple[View, View],
    self: View,
    target: View,
    weight: Any,
    reduction: int,
    ignore_index: int,
) -> Statements:
    out, count = outs
    counts, offsets, table = _classes(self, target, weight, ignore_index)
    each = out if reduction == _NONE else View.temporary(target.shape, out.dtype)
    yield from (counts, offsets)
    yield Map(each, "{1} ? -{table}[{0}] : 0", (offsets.out, counts.out), table)
    if reduction == _NONE:
        yield elementwise(count, "0")
        return
    yield from reduce("sum", count, {0}, "{x}", x=counts.out)
    yield from reduce("sum", out, {0}, "{x}", x=each)
    if reduction == _MEAN:
        yield elementwise(out, "{total} / {count}", total=out, count=count)


@rule("nll_loss_backward")
def _nll_loss_backward(
    out: View, grad_output: View, target: View, reduction: int, total_weight: View, **given: Any
) -> Statements:
    counts, offsets, table = _classes(out, target, given["weight"], given["ignore_index"])
    count = total_weight if reduction == _MEAN else 1
    each = View.temporary(target.shape, out.dtype)
    yield from (counts, offsets, elementwise(out, "0"))
    template = "choose({mask}, -{g} / {count}, T(0))"
    yield elementwise(each, template, mask=counts.out, g=grad_output, count=count)
    yield Scatter(table, "{table}[{0}] = {1}", (offsets.out, each), table)
