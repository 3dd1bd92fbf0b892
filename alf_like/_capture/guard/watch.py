"""The quick check before each call of a graph: is the Python state that it used still the same?"""

import collections
import contextlib
import contextvars
import gc
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from alf_like._capture.guard import places
from alf_like._capture.guard.places import Place
from alf_like._capture.guard.stamps import AllStamps, Stamps, TensorStamps, touched
from alf_like.ops import _torch_private

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_END = [object()]
_TOUCHES_OF_BUSY = 100
_MISSING = itertools.repeat(places.MISSING)


def _changed(among: list[Place]) -> list[Place]:
    return [place for place in among if place.differences(place.copy)]


def _has_few_steady_entries(place: Place) -> bool:
    if not place.keys or len(place.keys) > len(place.copy):
        return False
    return all(place.copy.get(key) is dict.get(place.target, key) for key in place.keys)


class _TorchModes(Place):
    """What the code around a step may have switched."""

    def read(self) -> tuple[Any, ...]:
        autocasts = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        return torch.is_grad_enabled(), torch.get_default_dtype(), *autocasts

    def write(self, content: tuple[Any, ...]) -> None:
        torch.set_grad_enabled(content[0])
        torch.set_default_dtype(content[1])
        torch.set_autocast_enabled("cpu", content[2])
        torch.set_autocast_enabled("cuda", content[3])


class Watch:
    """Takes the places as they are now.

    To compare a thousand of them one by one would take longer than a small update. So each kind has
    stamps, which are read for all at once and are the same as long as nothing has been touched.
    """

    def __init__(self, used: Iterable[Place]) -> None:
        self.places = [place for place in used if not place.changes_with_use]
        self.places.append(_TorchModes(None, "torch's default type, autocast or grad mode"))
        for place in self.places:
            place.mark()
        self._holding = {id(p.target) for p in self.places if type(p) is not places.Class}
        self._busy: set[Place] = set()
        self._touches: collections.Counter[Place] = collections.Counter()
        self._sort()

    def _sort(self) -> None:
        kinds = collections.defaultdict(list)
        for place in self.places:
            if place not in self._busy:
                kinds[type(place)].append(place)
        stamped = (places.Entries, places.Cell, places.Class)
        for kind in stamped:  # Memory is read fastest in order.
            kinds[kind].sort(key=lambda place: id(place.target))
        self._stamped = [place for kind in stamped for place in kinds[kind]]
        listed = (places.Items, places.Referents, places.Variable, places.Binding, _TorchModes)
        tables, self._cells, objects, sized, holders, self._variables, tensors, _ = (
            [place.target for place in kinds.pop(kind, [])] for kind in (*stamped, *listed)
        )
        self._others = [place for group in kinds.values() for place in group]
        # The mark after each shows where its part ends, and so any change in length.
        self._holders = [each for holder in holders + sized for each in (holder, _END)]
        self._tables = [place.target for place in self._busy for _ in place.keys or ()]
        self._keys = [key for place in self._busy for key in place.keys or ()]
        self._trained = [t for t in tensors if t.requires_grad or type(t) is not Tensor]
        self._stamps, self._tensors = Stamps(tables, self._cells, objects), TensorStamps(tensors)
        self._all = AllStamps(self._tensors, self._stamps)
        self._has_same_modes = _torch_private.GlobalStateGuard().check
        self._old_pointers = self._pointers()
        self._take_stamps()

    def _take_stamps(self) -> None:
        self._all.expect(stamps := self._stamps.read())
        self._old_stamps = stamps.tobytes()
        self._in_cells = gc.get_referents(*self._cells)  # So that no other gets their addresses.

    def _pointers(self) -> list[Any]:
        pointers = list(map(_REQUIRES_GRAD, self._trained))
        if self._variables:
            pointers += map(contextvars.ContextVar.get, self._variables, _MISSING)
        if self._tables:
            pointers += map(dict.get, self._tables, self._keys, _MISSING)
        if self._holders:
            pointers += gc.get_referents(*self._holders)
        return pointers

    def changed(self) -> list[Place]:
        is_untouched = self._all.hold()
        if not (
            self._has_same_modes()
            and (is_untouched or self._tensors.hold())
            and all(map(operator.is_, self._pointers(), self._old_pointers))
        ):
            if not (changed := _changed(self.places)):
                self._sort()
            return changed
        if is_untouched or (stamps := self._stamps.read().tobytes()) == self._old_stamps:
            return self._others and _changed(self._others)
        # Most often that is by an attribute which the step does not use.
        suspects = [self._stamped[n] for n in touched(self._old_stamps, stamps)]
        if not (changed := _changed(self._others + suspects)):
            self._take_stamps()
            self._note_touched(suspects)
        return changed

    def _note_touched(self, touched: list[Place]) -> None:
        """An object that counts something is touched all the time. Its entries are read instead."""
        self._touches.update(touched)
        often = (place for place in touched if self._touches[place] == _TOUCHES_OF_BUSY)
        if busy := {place for place in often if _has_few_steady_entries(place)}:
            self._busy |= busy
            self._sort()

    def watches(self, target: Any) -> bool:
        """Whether the step has used an entry of a dictionary, or a slot of an object."""
        return id(target) in self._holding

    def sees_any(self, others: Iterable[Place]) -> Place | None:
        """One of those that has changed in an entry which is watched here too."""
        keys = {id(place.target): place.keys for place in self.places}
        for other in others:
            if id(other.target) in keys and (found := other.differences(other.copy)):
                watched = keys[id(other.target)]
                if watched is None or watched.intersection(found):
                    return other
        return None

    @contextlib.contextmanager
    def rewound(self) -> Iterator[bool]:
        """For the length of the block all is as it was, if that can be done. It says whether."""
        changed = self.changed()
        can_go_back = all(place.can_go_back for place in changed)
        with contextlib.ExitStack() as forward:
            for place in changed if can_go_back else ():
                forward.callback(place.write, place.read())
                place.write(place.copy)
            yield can_go_back
