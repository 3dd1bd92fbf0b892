"""Records everything that a function does to tensors, backward passes included, as one graph.

The function takes no arguments. Every tensor that it reaches and did not create, such as a weight,
an optimizer's moment or the replay storage, becomes an input of the graph, and what it writes to
them stays an in-place write. So nothing has to be declared, and an algorithm needs no line for it.

Random draws are lifted out: each becomes an input that is filled, before the graph runs, by the
same generator call that eager code would make.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.runtime._trace import (
    Buffer,
    Call,
    Trace,
    View,
    named_arguments,
    views_in,
    written_arguments,
)

aten = torch.ops.aten


class Untraceable(Exception):
    """A graph would not do what the function does. The message says why."""


def trace(function: Callable[[], list[Tensor]]) -> Trace:
    """Run `function` once, record it, and undo what it wrote to tensors that existed before."""
    recorder, guard = _Recorder(), _EscapeGuard()
    try:
        with _without_validation(), guard, recorder:
            outputs = [output.detach().clone() for output in function()]
    finally:
        recorder.undo_writes()
    if problem := guard.problem or recorder.problem:  # The function caught the exception.
        raise Untraceable(problem)
    return recorder.finish(outputs)


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    """`torch.distributions` checks its arguments with an `if` on their values."""
    distribution = torch.distributions.Distribution
    previous = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(previous)


_READS_VALUE = "it reads a tensor's value in Python ({}), as an `if` on a tensor or .item() does"
_ESCAPES = {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__"}
_ESCAPES |= {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__format__"}


class _EscapeGuard(TorchFunctionMode):
    """Refuses the calls that move values without passing through torch's dispatcher."""

    problem = ""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ESCAPES:
            self.problem = _READS_VALUE.format(name)
        elif function == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.problem = "it assigns to a tensor's .data; use copy_ instead"
        elif name == "backward":
            self.problem = "it calls backward; return a loss instead"
        elif name in ("tensor", "as_tensor", "asarray", "new_tensor") and any(
            isinstance(leaf, Tensor)
            for argument in (*args, *(kwargs or {}).values())
            if isinstance(argument, list | tuple)
            for leaf in flatten(argument)
        ):
            self.problem = f"it passes a list of tensors to torch.{name}; use torch.stack"
        if self.problem:
            raise Untraceable(self.problem)
        return function(*args, **(kwargs or {}))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _filler(operation: Any, given: dict[str, Any], noise: Tensor) -> Callable[..., Any] | None:
    """The call that fills `noise` as `operation` fills its result, if that depends on no tensor."""
    name = operation.overloadpacket.__name__.removesuffix("_like")
    if any(isinstance(value, Tensor) for key, value in given.items() if key != "self"):
        return None
    if name in ("rand", "uniform_"):
        return functools.partial(noise.uniform_, given.get("from", 0), given.get("to", 1))
    if name in ("randn", "normal_", "normal"):
        return functools.partial(noise.normal_, given.get("mean", 0), given.get("std", 1))
    if name == "randint":
        return functools.partial(noise.random_, given.get("low", 0), given["high"])
    if name == "randperm":
        return functools.partial(torch.randperm, given["n"], out=noise)
    if name == "bernoulli_":
        return functools.partial(noise.bernoulli_, given["p"])
    if name == "exponential_":
        return functools.partial(noise.exponential_, given["lambd"])
    return None


def _normal(mean: Any, std: Any, **_: Any) -> Tensor:
    tensors = [part for part in (mean, std) if isinstance(part, Tensor)]
    like = torch.broadcast_tensors(*tensors)[0]
    return like.new_empty(like.shape).normal_() * std + mean


def _multinomial(self: Tensor, num_samples: int, replacement: bool, **_: Any) -> Tensor:
    if replacement and num_samples > 1:
        raise Untraceable("torch.multinomial draws several samples with replacement")
    race = self / torch.empty_like(self).exponential_()
    return race.argmax(-1, keepdim=True) if num_samples == 1 else race.topk(num_samples).indices


def _bernoulli(self: Tensor, **_: Any) -> Tensor:
    return (self.new_empty(self.shape).uniform_() < self).to(self.dtype)


# Draws that depend on tensors, written as torch's CPU kernels compute them: from plain noise.
_FROM_PLAIN_NOISE: dict[Any, Callable[..., Tensor]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.multinomial.default: _multinomial,
    aten.bernoulli.default: _bernoulli,
}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.problem = ""
        self._calls: list[Call] = []
        self._buffers: dict[int, Buffer] = {}
        self._inputs: list[Tensor] = []
        self._created: dict[int, Any] = {}  # Storages, kept so that no address is used twice.
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._draws: list[Callable[..., Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import Dynamo, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._record(operation, args, kwargs or {})
        except Untraceable as problem:
            self.problem = str(problem)
            raise

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if operation is aten._efficientzerotensor.default:  # Its result has no memory.
            operation = aten.zeros.default
        given = named_arguments(operation, args, kwargs)
        self._check(operation, given)
        if operation in _FROM_PLAIN_NOISE:
            with self:
                return _FROM_PLAIN_NOISE[operation](**given)
        if operation is aten.lift_fresh.default:  # A constant, as from torch.tensor(1.0).
            return self._as_copy(args[0].clone(), args[0].clone())
        arg_views, kwarg_views = self._views((args, kwargs))
        written = list(written_arguments(operation, given))
        for tensor in written:
            if _storage(tensor) not in self._created:
                self._backups.append((tensor.detach(), tensor.detach().clone()))
        shapes = [tensor.shape for tensor in written]
        result = operation(*args, **kwargs)
        if torch.Tag.inplace_view in operation.tags:
            return result
        if shapes != [tensor.shape for tensor in written]:
            raise Untraceable(f"it changes a tensor's shape in place ({operation})")
        if torch.Tag.nondeterministic_seeded in operation.tags and given.get("dropout_p") != 0:
            return self._lift_draw(operation, given, result)
        self._note_created(result)
        call = Call(operation, arg_views, kwarg_views, self._views(result))
        if written or call.new_results() or not views_in(call.result):
            self._calls.append(call)
        return result

    def _check(self, operation: Any, given: dict[str, Any]) -> None:
        name, tags = operation.overloadpacket.__name__, operation.tags
        if torch.Tag.data_dependent_output in tags:
            raise Untraceable(_READS_VALUE.format(name))
        # Indexing has a fixed shape unless an index is a mask, of one byte per element.
        has_fixed_shape = name == "index" and all(
            index.dtype.itemsize > 1 for index in flatten(given["indices"])
        )
        if torch.Tag.dynamic_output_shape in tags and not has_fixed_shape:
            raise Untraceable(f"a shape depends on values ({name}); use torch.where or a mask")
        if given.get("generator") is not None:
            raise Untraceable("it draws from a torch.Generator of its own")
        if torch.Tag.inplace_view in tags and (
            _storage(given["self"]) not in self._created or name in ("resize_", "set_")
        ):
            raise Untraceable(f"it changes a tensor's shape in place ({name})")

    def _lift_draw(self, operation: Any, given: dict[str, Any], result: Any) -> Tensor:
        filler = None
        if isinstance(result, Tensor):  # The layout is kept, as it decides the order of the draws.
            noise = result.new_empty_strided(result.shape, result.stride()).zero_()
            filler = _filler(operation, given, noise)
        if filler is None:
            raise Untraceable(f"the random operation {operation} cannot be lifted out of a graph")
        is_cpu = noise.device.type == "cpu"  # A GPU draws from its own generator.
        self._draws.append(filler if is_cpu else lambda generator: filler())
        return self._as_copy(result, noise)

    def _as_copy(self, result: Tensor, source: Tensor) -> Tensor:
        """Record that `result` gets its values from `source`, which becomes an input."""
        if self._note_created(result):
            view = self._view(result)
            layout = (view.shape, view.strides)
            options = {"dtype": result.dtype, "device": result.device}
            self._calls.append(Call(aten.empty_strided.default, layout, options, view))
        views = self._views((result, source))
        self._calls.append(Call(aten.copy_.default, views, {}, views[0]))
        return result

    def _note_created(self, result: Any) -> bool:
        """Give each new storage in `result` a buffer. Returns whether there was one."""
        count = len(self._created)
        for tensor in flatten(result):
            if isinstance(tensor, Tensor) and _storage(_plain(tensor)) not in self._buffers:
                storage = self._created[_storage(tensor)] = tensor.untyped_storage()
                self._buffers[_storage(tensor)] = Buffer(storage.nbytes(), storage.device)
        return len(self._created) > count

    def _views(self, nest: Nest) -> Nest:
        return map_structure(lambda x: self._view(x) if isinstance(x, Tensor) else x, nest)

    def _view(self, tensor: Tensor) -> View:
        if _storage(_plain(tensor)) not in self._buffers:
            storage = tensor.untyped_storage()
            self._buffers[_storage(tensor)] = Buffer(storage.nbytes(), storage.device, storage)
            self._inputs.append(tensor)
        buffer, offset = self._buffers[_storage(tensor)], int(tensor.storage_offset())
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def undo_writes(self) -> None:
        for tensor, value in reversed(self._backups):
            tensor.copy_(value)

    def finish(self, outputs: list[Tensor]) -> Trace:
        return Trace(self._calls, self._views(outputs), self._inputs, self._draws)


def _plain(tensor: Tensor) -> Tensor:
    """`tensor`, if its values are just what its memory holds."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise Untraceable("it uses a sparse tensor or a subclass of Tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise Untraceable("it uses the conjugate of a complex tensor")
    return tensor
