"""The quick check before each call of a graph: is the Python state that it used still the same?"""

from __future__ import annotations

import collections
import contextlib
import gc
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from alf_like.runtime import _places
from alf_like.runtime._places import Place
from alf_like.runtime._stamps import Stamps, touched

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_HOOKS = operator.attrgetter("_backward_hooks")


def _modes() -> tuple[Any, ...]:
    autocasts = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocasts


class _TorchModes(Place):
    """What the code around a step may have switched."""

    def read(self) -> tuple[Any, ...]:
        return _modes()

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

    def __init__(self, places: Iterable[Place]) -> None:
        self.places = [place for place in places if not place.changes_with_use]
        self.places.append(_TorchModes(None, "torch's default type, autocast or grad mode"))
        for place in self.places:
            place.mark()
        self._sort()

    def _sort(self) -> None:
        kinds = collections.defaultdict(list)
        for place in self.places:
            kinds[type(place)].append(place)
        groups = [kinds.pop(kind, []) for kind in (_places.Entries, _places.Cell, _places.Class)]
        self._stamped = [place for group in groups for place in group]
        self._stamps = Stamps(*([place.target for place in group] for group in groups))
        self._sized, self._holders, self._tensors = (
            [place.target for place in kinds.pop(kind, [])]
            for kind in (_places.Items, _places.Referents, _places.Binding)
        )
        self._holders += self._sized
        self._trained = [t for t in self._tensors if t.requires_grad or type(t) is not Tensor]
        kinds.pop(_TorchModes)
        self._others = [place for group in kinds.values() for place in group]
        self._old_stamps = self._stamps()
        self._old_pointers = gc.get_referents(*self._holders)
        self._old_values = self._values(self._old_pointers)

    def _values(self, pointers: list[Any]) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(_REQUIRES_GRAD, self._trained),
            *map(_HOOKS, self._trained),
            *map(len, self._sized),
            len(pointers),
            *_modes(),
        ]

    def changed(self) -> list[Place]:
        stamps, pointers = self._stamps(), gc.get_referents(*self._holders)
        values, suspects = self._values(pointers), self._others
        if values != self._old_values or not all(map(operator.is_, pointers, self._old_pointers)):
            suspects = self.places
        elif stamps != self._old_stamps:  # Most often by an attribute that the step does not use.
            suspects = suspects + [self._stamped[n] for n in touched(self._old_stamps, stamps)]
        changed = suspects and [place for place in suspects if place.differences(place.copy)]
        if not changed and suspects is not self._others:
            self._old_stamps, self._old_pointers, self._old_values = stamps, pointers, values
        return changed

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
