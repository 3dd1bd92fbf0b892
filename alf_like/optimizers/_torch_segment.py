"""A torch optimizer at work. To a graph its step is one operation, which runs in Python."""

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_like.core import _ranks
from alf_like.core._plain import NotPlain, decode, encode
from alf_like.core._streams import GENERATORS, isolated_streams
from alf_like.core._tracing import is_traced
from alf_like.core.errors import ConfigError, _cause
from alf_like.optimizers.torch_optimizer import TorchOptimizer

_TRIAL_STEPS = 8
_TORCHS_OWN = {"defaults", "state", "param_groups", "params"}


class _Running:
    """A built torch optimizer, which is given its gradients and its scheduled settings."""

    def __init__(self, rule: TorchOptimizer, tensors: Sequence[nn.Parameter]) -> None:
        self._tensors, self._followed = tensors, rule._followed()
        self.optimizer, self._given = rule._built(tensors), rule._first_values()
        self._written = dict(self._given)
        self._at_first = [dict(group) for group in self.optimizer.param_groups]
        # What the configuration has put into each table. Anything else there is state.
        self._configured = [
            {key: repr(value) for key, value in table.items() if key not in _TORCHS_OWN}
            for table in self._tables()
        ]

    def _tables(self) -> list[dict[str, Any]]:
        return [*self.optimizer.param_groups, vars(self.optimizer)]

    def follow(self) -> None:
        """Only a new value is written, since some optimizers adapt their own settings."""
        for key, hyperparameter in self._followed.items():
            value = hyperparameter.value.item()
            if hyperparameter.source is not None and value != self._written.get(key):
                self._write(key, value)

    def _write(self, key: str, value: float) -> None:
        """A group that began with a multiple of the given value, such as 0, keeps that factor."""
        self._written[key], given = value, self._given.get(key)
        groups = zip(self.optimizer.param_groups, self._at_first, self._configured)
        for group, first, configured in groups:
            group[key] = first[key] * (value / given) if given and first[key] != given else value
            configured[key] = repr(group[key])

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        self.follow()
        homes = [tensor.data for tensor in self._tensors]
        for tensor, gradient in zip(self._tensors, gradients):
            tensor.grad = gradient
        self.optimizer.step()
        for tensor, home in zip(self._tensors, homes):
            tensor.grad = None
            if tensor.data_ptr() != home.data_ptr():  # Graphs hold the old address.
                tensor.data = home.copy_(tensor.data)

    def state(self) -> Any:
        """As plain data, and without the settings, so that those of a resumed run win."""
        stored = {k: v for k, v in self.optimizer.state_dict().items() if k != "param_groups"}
        changed = list(map(_changed, self._tables(), self._configured))
        return encode((stored, changed, self._written, self._tensors[0].device.type))

    def load(self, state: Any) -> None:
        optimizer, device = self.optimizer, self._tensors[0].device
        stored, changed, written, device_type = decode(state, device)
        is_torchs = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        if is_torchs and device_type == device.type:
            # Under a parameter's number, torch would convert all its state to the parameter's type.
            ordered = dict(enumerate(p for g in optimizer.param_groups for p in g["params"]))
            stored["state"] = {ordered.get(key, key): own for key, own in stored["state"].items()}
        optimizer.load_state_dict(optimizer.state_dict() | stored)
        for key in (k for k in self._followed if written.get(k) not in (None, self._given.get(k))):
            self._write(key, written[key])
        for table, values in zip(self._tables(), changed):
            table.update(values)


def _changed(table: dict[str, Any], configured: dict[str, str]) -> dict[str, Any]:
    """The plain data that an optimizer has itself put into a group, or into its attributes."""
    found = {}
    for key in (key for key in table if key not in _TORCHS_OWN):
        try:
            encode(value := table[key])
        except NotPlain:
            continue  # If it matters, `_try` finds that out.
        arrays = list(_arrays_in(value))
        is_state = bool(arrays) or repr(value) != configured.get(key)
        if is_state and not any(isinstance(array, nn.Parameter) for array in arrays):
            found[key] = value
    return found


def _arrays_in(value: Any) -> Iterator[Any]:
    """Tensors, arrays and random generators, whose text does not show every change."""
    if hasattr(value, "shape") or isinstance(value, (*GENERATORS, torch.Generator)):
        yield value
    elif isinstance(value, Collection) and not isinstance(value, str):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _arrays_in(item)


def _try(rule: TorchOptimizer, parameters: Sequence[nn.Parameter]) -> list[str]:
    """Raises unless a run that is saved and resumed steps as a plain loop does, bit for bit.

    It steps copies of the smallest parameter of each kind. Returns the keys of their state.
    """
    by_size = sorted(parameters, key=Tensor.numel, reverse=True)
    samples = list({(p.ndim, p.dtype): p for p in by_size}.values())
    theirs, ours = ([_copy(p) for p in samples] for _ in range(2))
    with isolated_streams(seed=0):
        plain = _Running(rule, theirs)
    with isolated_streams(seed=0):
        running = _Running(rule, ours)
    plain.follow()
    for number in range(_TRIAL_STEPS):
        if number == 2:
            state = encode(running.state(), copy_tensors=True)
            (running := _Running(rule, ours)).load(decode(state))
        with isolated_streams(seed=number):
            for tensor in theirs:
                tensor.grad = torch.randn_like(tensor)
            plain.optimizer.step()
        with isolated_streams(seed=number):
            running.step([torch.randn_like(tensor) for tensor in ours])
    if not all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in zip(ours, theirs)):
        raise ConfigError(
            "after a resume it takes other steps than in a plain loop. Have its state_dict return "
            "all of its state, and have its step change the parameters in place"
        )
    states = [own for own in plain.optimizer.state.values() if isinstance(own, dict)]
    return sorted({str(key) for own in states for key in own})


def _copy(parameter: nn.Parameter) -> nn.Parameter:
    copy = nn.Parameter(parameter.detach().clone())
    vars(copy).update(vars(parameter))  # Some optimizers look for marks on a parameter.
    return copy


class TorchSegment:
    """Parameters that a `TorchOptimizer` steps. To a `ParameterGroup` it is like a `Segment`."""

    def __init__(self, rule: TorchOptimizer, parameters: dict[str, nn.Parameter]) -> None:
        self.rule, self.parameters = rule, parameters
        self._tensors = list(parameters.values())
        self.sizes = [tensor.numel() for tensor in self._tensors]
        try:
            with isolated_streams(), torch.no_grad():
                self._keys = _try(rule, self._tensors)
                self._running = _Running(rule, self._tensors)
        except Exception as error:
            raise ConfigError(_refusal(rule, self._tensors, error), "TorchOptimizer.cls") from error
        self._number = next(_numbers)
        _segments[self._number] = self

    def step(self, gradient: Tensor, reached: Sequence[bool] | None, gate: Tensor | None) -> None:
        reached = reached or [True] * len(self.sizes)
        if is_traced():
            _STEP(self._number, self._tensors, gradient, reached, gate, _ON_HOST)
        elif gate is None or gate.item():
            # A copy, since the optimizer may keep or change it, as it may in a plain loop.
            parts = zip(self._tensors, gradient.clone().split(self.sizes), reached)
            self._running.step([_like(p, part) if flag else None for p, part, flag in parts])

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint must agree in the shapes of all tensors but those within a tuple."""
        # Torch's state goes by position, and those that are spared weight decay come last.
        names = ("undecayed/" * self.rule._spares(p) + n for n, p in self.parameters.items())
        layout = dict.fromkeys([*names, *self._keys], torch.empty(0))
        return {self.rule._kind: layout, "state": (self._running.state(),)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._running.load(*state["state"])

    def history(self) -> dict[str, Any]:
        return {}

    def load_history(self, history: dict[str, Any]) -> None:
        """Its parameters stay where they are, and torch counts the steps of each."""


def _like(parameter: Tensor, flat: Tensor) -> Tensor:
    """A gradient has its parameter's type and layout. Fused kernels rely on that."""
    shaped = flat.view_as(parameter)
    if parameter.dtype == flat.dtype and parameter.is_contiguous():
        return shaped
    return torch.empty_like(parameter).copy_(shaped)


def _refusal(rule: TorchOptimizer, tensors: Sequence[Tensor], error: Exception) -> str:
    cause = f"its state cannot be saved: {error}" if isinstance(error, NotPlain) else _cause(error)
    message = f"TorchOptimizer cannot use {rule._kind}: {cause.rstrip('.')}."
    matrices = [tensor for tensor in tensors if tensor.ndim == 2]
    try:
        with isolated_streams(), torch.no_grad():
            _try(rule, matrices)  # type: ignore[arg-type]
    except Exception:
        return message
    return (
        f"{message} It does take matrices. Give it only those, as in "
        "SplitOptimizer([Part(TorchOptimizer(...), hidden_matrices=True)])."
    )


_numbers = itertools.count()
_segments: weakref.WeakValueDictionary[int, TorchSegment] = weakref.WeakValueDictionary()
_ON_HOST = torch.zeros(())  # As an argument, it keeps the step out of a CUDA graph.


def _step(number: int, _: Any, gradient: Tensor, reached: Any, gate: Any, on_host: Tensor) -> None:
    if not _ranks._is_muted.get():  # A trial run's writes are undone, and Python's could not be.
        _segments[number].step(gradient, reached, gate)


_LIBRARY = torch.library.Library("alf_like_optim", "DEF")
_LIBRARY.define(
    "step(int number, Tensor(a!)[] parameters, Tensor gradient, bool[] reached, Tensor? gate, "
    "Tensor on_host) -> ()"
)
_LIBRARY.impl("step", _step, "CompositeExplicitAutograd")
_STEP = torch.ops.alf_like_optim.step.default
