"""Turns torch calls into statements. A call that has no lowering stays a call to torch."""

import torch

from alf_like._capture.cpu.elementwise import NAMES, copy
from alf_like._capture.cpu.elementwise import lower as lower_elementwise
from alf_like._capture.cpu.rules import RULES, with_aligned_inputs
from alf_like._capture.cpu.statements import (
    C_TYPES,
    Check,
    Routine,
    Statement,
    Unsupported,
    literal,
)
from alf_like._capture.refusals import REQUIRE
from alf_like._capture.trace import Call, View, views_in

_MOST_ACTIONS_ON_STACK = 2**15

_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WITH_EMPTY_TENSORS = {"cat", "native_batch_norm", "native_batch_norm_backward"}
_CONSTANT = {"arange", "linspace", "eye"}  # Their values are known when the graph is built.


def lower(call: Call) -> list[Statement]:
    return [each for statement in _statements(call) for each in with_aligned_inputs(statement)]


def _statements(call: Call) -> list[Statement]:
    operation, given = call.operation, call.given
    name, views = operation.overloadpacket.__name__.removesuffix("_"), call.views
    if operation.namespace == "alf_like":
        return [_walk(name, call)]
    if operation.namespace != "aten" or any(a.is_out for a in operation._schema.arguments):
        return [call]
    if name in _UNINITIALIZED or (call.writes and not any(view.numel for view in call.writes)):
        return []
    if name in _WITH_EMPTY_TENSORS:
        views = [view for view in views if view.numel]
    if any(view.dtype not in C_TYPES or not view.numel for view in views):
        return [call]
    if operation is REQUIRE:
        return [Check(**vars(call))]
    if any(a != b and a.may_overlap(b) for a in call.writes for b in call.reads):
        return [call]
    if name in _CONSTANT and not call.reads:
        return [copy(call.result, View.lasting(operation(*call.args, **call.kwargs)))]
    try:
        if name in NAMES:
            return [lower_elementwise(name, given, call.result)]
        if name in RULES:
            return list(RULES[name](call.result, **given))
    except Unsupported:
        pass
    return [call]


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
