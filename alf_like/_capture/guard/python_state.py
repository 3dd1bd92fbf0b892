"""An algorithm's Python attributes: to undo what evaluation does, and to see what is unsaved."""

import argparse
import contextlib
import inspect
import io
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn, optim, quasirandom

from alf_like._capture.guard import places
from alf_like._capture.guard.eval_mode import EvalMode
from alf_like._capture.guard.places import MODULE_TABLES, Place
from alf_like.core._streams import isolated_streams
from alf_like.core.hyperparameter import Hyperparameter

_NO_STATE = {*vars(nn.Module()), "_attachments", "_supervision", "_declarations"}
_NO_STATE -= {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
# An object of theirs, such as a logger or a trainer, is not the algorithm's to put back.
_LIBRARIES = {*sys.stdlib_module_names, "alf_like", "gin", "numpy", "torch"} - {"__main__"}
_STATEFUL = (optim.Optimizer, optim.lr_scheduler.LRScheduler, quasirandom.SobolEngine)


class _Attributes(places.Entries):
    """Those of a module, without what torch and the platform keep there."""

    order_counts = False

    def __init__(self, module: nn.Module, name: str) -> None:
        self._ignored = _NO_STATE | ({"source"} if isinstance(module, Hyperparameter) else set())
        # The hooks of weight_norm, spectral_norm and pruning compute an attribute in each pass.
        for hook in getattr(module, "_forward_pre_hooks", {}).values():
            self._ignored |= {getattr(hook, key, "") for key in ("name", "_tensor_name")}
        super().__init__(vars(module), name)

    def read(self) -> dict[Any, Any]:
        return {key: value for key, value in self.target.items() if key not in self._ignored}


def _is_algorithms_own(value: Any) -> bool:
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    return type(value).__module__.partition(".")[0] not in _LIBRARIES and not inspect.isclass(value)


class Snapshot:
    """The attributes of a module tree, and of the containers and users' objects that they hold.

    Args:
        tensor_values: Whether to watch the values of tensors that are neither parameter nor buffer.
        without: Objects to leave out, wherever the tree holds them.

    Attributes:
        unregistered: Where it found trainable parameters that are not the root's.
        iterators: Where it found iterators, whose state it cannot see.
    """

    def __init__(
        self, root: nn.Module, tensor_values: bool = False, without: Iterable[object] = ()
    ) -> None:
        self._tensor_values = tensor_values
        registered = dict((*root.named_parameters(), *root.named_buffers()))
        self._seen = set(map(id, (*registered.values(), *without))) - {id(root)}
        self.places: list[Place] = [
            places.Binding(tensor, name)
            for name, tensor in registered.items()
            if places.has_own_memory(tensor)
        ]
        self.unregistered: list[str] = []
        self.iterators: list[str] = []
        pending: list[tuple[str, Any]] = [("", root)]
        while pending:
            name, value = pending.pop()
            if not isinstance(value, places.PLAIN) and id(value) not in self._seen:
                self._seen.add(id(value))
                found = list(self._places_of(name, value))
                self.places += found
                parts = [part for place in found for part in place.parts()]
                if isinstance(value, tuple):
                    parts += [(name, item) for item in value]
                pending += reversed(parts)

    def _places_of(self, name: str, value: Any) -> Iterator[Place]:
        if isinstance(value, nn.Module):
            template = f"{name}.{{}}" if name else "{}"
            tables = map(vars(value).get, MODULE_TABLES)  # TorchScript's are no dicts.
            yield from (places.Entries(t, template) for t in tables if isinstance(t, dict))
            yield _Attributes(value, template)
        elif isinstance(value, Tensor):
            if isinstance(value, nn.Parameter) and value.requires_grad:
                self.unregistered.append(name)
            if self._tensor_values and places.has_own_memory(value):
                yield places.Values(value, name)
        elif (contents := places.contents_of(value, name)) is not None:
            yield contents
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        elif _is_algorithms_own(value) or (self._tensor_values and isinstance(value, _STATEFUL)):
            if (table := places.dictionary_of(value)) is not None:
                yield places.Entries(table, name)
            yield from (places.Member(value, name, d) for _, d in places.slots_of(type(value)))

    def changes(self) -> list[str]:
        """The names of the attributes that are no longer as they were."""
        return [name for place in self.places for name in place.changes()]

    def restore(self) -> None:
        for place in self.places:
            if place.can_go_back and place.differences(place.copy):
                place.write(place.copy)


@contextlib.contextmanager
def leaving_no_trace(root: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Undo what the block does to buffers, modes, attributes and the global random streams."""
    snapshot = Snapshot(root, tensor_values=True)
    buffers = [(buffer, buffer.detach().clone()) for buffer in root.buffers()]
    try:
        with isolated_streams(seed):
            yield
    finally:
        snapshot.restore()
        EvalMode(root).restore()
        for buffer, value in buffers:
            buffer.detach().copy_(value)
