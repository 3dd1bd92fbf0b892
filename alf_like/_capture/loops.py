"""The loops in a trace. `ops.scan` runs its body once, between two marks, for all of its passes.

What a pass computes is gone with the next, unless the backward loop reads it. Then each pass has
memory of its own for it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from alf_like._capture.trace import Buffer, Call, Trace, View
from alf_like.core._tracing import NeedsUnrolling
from alf_like.core.nest import map_structure
from alf_like.ops._scan import BEGIN, END, STACKED


class Loop(NamedTuple):
    """The arguments of `BEGIN`. A backward loop has the counter of its forward one."""

    counter: View
    length: int
    is_backward: bool


def loop_begun_by(statement: Any) -> Loop | None:
    is_mark = isinstance(statement, Call) and statement.operation is BEGIN
    return Loop(*statement.args) if is_mark else None


def is_end(statement: Any) -> bool:
    return isinstance(statement, Call) and statement.operation is END


def stretches(statements: Sequence[Any]) -> Iterator[tuple[Call | None, list[Any], Call | None]]:
    """Cuts them at the marks. Each piece comes between its two marks, or two Nones."""
    begin: Call | None = None
    piece: list[Any] = []
    for each in statements:
        if loop_begun_by(each):
            if begin is not None:
                raise NeedsUnrolling
            yield None, piece, None
            begin, piece = each, []
        elif is_end(each):
            yield begin, piece, each
            begin, piece = None, []
        else:
            piece.append(each)
    yield None, piece, None


def settled(trace: Trace) -> Trace:
    """With what outlasts a loop made before it, and with `Buffer.passes` set.

    Raises `NeedsUnrolling` if one pass cannot stand for them all.
    """
    noises = {draw.noise.untyped_storage()._cdata for draw in trace.draws}
    made_in: dict[Buffer, Loop] = {}
    calls: list[Call] = []
    for begin, body, end in stretches(trace.calls):
        loop = loop_begun_by(begin)
        for buffer in (view.buffer for call in body for view in call.reads):
            if loop and buffer.storage is not None and buffer.storage._cdata in noises:
                raise NeedsUnrolling  # Each pass needs other numbers.
            if forward := made_in.get(buffer):
                if loop != forward._replace(is_backward=True) or forward.is_backward:
                    raise NeedsUnrolling  # Python has kept it, as in a list.
                buffer.passes = forward.length
        if loop and begin and end:
            calls += [_allocation(call.result) for call in body if call.operation is STACKED]
            body = [call for call in body if call.operation is not STACKED]
            made_in |= {view.buffer: loop for call in body for _, view in call.new_results()}
            body = [begin, *body, end]
        calls += body
    return dataclasses.replace(trace, calls=calls)


def _allocation(view: View) -> Call:
    options = {"dtype": view.dtype, "device": view.buffer.device}
    return Call(torch.ops.aten.zeros.default, (view.shape,), options, view)


def unrolled(trace: Trace) -> Trace:
    """The same with a copy of the body for each pass, for what cannot run a loop."""
    copy_for = functools.cache(lambda buffer, number: Buffer(buffer.size, buffer.device))
    in_loops: set[Buffer] = set()

    def in_pass(number: int, leaf: Any) -> Any:
        if isinstance(leaf, View) and leaf.buffer in in_loops:
            return dataclasses.replace(leaf, buffer=copy_for(leaf.buffer, number))
        return leaf

    calls: list[Call] = []
    for begin, body, _ in stretches(trace.calls):
        if (loop := loop_begun_by(begin)) is None:
            calls += body
            continue
        in_loops.update(view.buffer for call in body for _, view in call.new_results())
        for number in range(loop.length)[:: -1 if loop.is_backward else 1]:
            for call in body:
                parts = {"args": call.args, "kwargs": call.kwargs, "result": call.result}
                renamed = map_structure(functools.partial(in_pass, number), parts)
                calls.append(dataclasses.replace(call, **renamed))
    return dataclasses.replace(trace, calls=calls)
