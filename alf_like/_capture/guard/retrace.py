"""The backstop: runs a step's Python again, and compares its torch calls with those of its trace.

It needs no knowledge of where Python keeps its state. No call is carried out, so no weight, buffer
or random stream can change, and a large model costs no more than a small one with as many calls.
"""

import dataclasses
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optree
import torch
from torch import Tensor

from alf_like._capture.guard.places import same
from alf_like._capture.refusals import Untraceable
from alf_like._capture.trace import Call, Trace, View, views_in, written_arguments
from alf_like._capture.tracer import Observer
from alf_like.core.nest import map_structure

aten = torch.ops.aten
# A line in one of these says less than one elsewhere, and least in the first.
_FOLDERS = [f"{folder}/" for folder in (Path(torch.__file__).parent, *Path(__file__).parents[1:3])]


class Differs(Untraceable):
    """The message names the first line that does something else, and what."""


def retrace(trace: Trace, function: Callable[[], list[Tensor]]) -> None:
    """Raises `Untraceable` unless `function` makes the calls of `trace` again."""
    checker = _Checker(trace)
    checker.run(function)
    if next(checker.expected, None) is not None:
        raise Differs("it ends sooner than it did")


def _line() -> str:
    """The innermost line of the step that is running: one of the user's, if there is any."""
    frames = itertools.takewhile(
        lambda entry: entry[0].f_code is not Observer.run.__code__,
        traceback.walk_stack(sys._getframe()),
    )
    places = [(frame.f_code.co_filename, number) for frame, number in frames]
    file, number = min(places, key=lambda place: list(map(place[0].startswith, _FOLDERS)))
    return f"{file}:{number} (`{linecache.getline(file, number).strip()}`)"


class _Checker(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.expected, self._calls = iter(trace.log), trace.calls
        buffers = {view.buffer for call in trace.log for view in views_in((call.args, call.kwargs))}
        self._buffers = {b.storage._cdata: b for b in buffers if b.storage is not None}

    def _observe(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = next(self.expected, None)
        if call is None or call.operation is not operation:
            before = "nothing" if call is None else call.operation.overloadpacket.__name__
            name = operation.overloadpacket.__name__
            raise Differs(f"{_line()} calls {name} where there was {before}")
        if operation is aten.lift_fresh.default:
            old, new = call.args[0], args[0]
            is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
            if not is_alike or not torch.isclose(old, new, 0, 0, True).all():
                raise Differs(f"{_line()} makes a tensor of other values")
            return self._result(call, [], [])
        nests: list[Any] = [(args, kwargs), (call.args, call.kwargs)]
        (tensors, structure), (expected, old_structure) = map(optree.tree_flatten, nests)
        views = [self._view(leaf) if isinstance(leaf, Tensor) else leaf for leaf in tensors]
        if structure != old_structure or call.has_grad_mode != torch.is_grad_enabled():
            raise Differs(f"{_line()} calls {operation.overloadpacket.__name__} in another way")
        for old, new in zip(expected, views):
            is_same = same(old, new) or (type(old) is type(new) and old == new)
            if not is_same and not self._is_equal_constant(old, new):
                what = "another tensor" if isinstance(new, View) else f"{new!r} in place of {old!r}"
                raise Differs(f"{_line()} gives {operation.overloadpacket.__name__} {what}")
        return self._result(call, tensors, expected, lambda: operation(*args, **kwargs))

    def _is_equal_constant(self, old: Any, new: Any) -> bool:
        """Such as a table that a cache has made anew."""
        if not isinstance(old, View) or not isinstance(new, View):
            return False
        ours, theirs = old.buffer.storage, new.buffer.storage
        if ours is None or theirs is None or dataclasses.replace(new, buffer=old.buffer) != old:
            return False
        is_written = any(v.buffer is old.buffer for call in self._calls for v in call.writes)
        return not is_written and torch.equal(old.tensor(ours), new.tensor(theirs))

    def _result(self, call: Call, tensors: list[Any], views: list[Any], make: Any = None) -> Any:
        """Zeros for what the call would compute. Only views are really made."""
        given = {v: tensor for v, tensor in zip(views, tensors) if isinstance(v, View)}
        storages = {view.buffer: tensor.untyped_storage() for view, tensor in given.items()}
        results = views_in(call.result)
        makes_views = results and all(view.buffer in storages for view in results)
        is_in_place = torch.Tag.inplace_view in call.operation.tags
        if is_in_place or (makes_views and not any(written_arguments(call.operation, call.given))):
            return make()

        def tensor_of(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            if view in given:
                return given[view]
            if (buffer := view.buffer) not in storages:
                zeros = torch.zeros(buffer.size, dtype=torch.uint8, device=buffer.device)
                storages[buffer] = zeros.untyped_storage()
                self._note_temporary(storages[buffer], buffer)
            return view.tensor(storages[buffer])

        return map_structure(tensor_of, call.result)
