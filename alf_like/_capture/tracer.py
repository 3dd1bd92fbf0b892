"""Records everything that a function does to tensors, backward passes included, as one graph.

The function takes no arguments. Every tensor that it reaches and did not create, such as a weight,
an optimizer's moment or the replay storage, becomes an input of the graph, and what it writes to
them stays an in-place write. So nothing has to be declared, and an algorithm needs no line for it.

Random draws on the CPU are lifted out: each becomes an input that is filled, before the graph runs,
with the numbers that eager code would draw.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from alf_like._capture import draws, loops
from alf_like._capture.refusals import REQUIRE, EscapeGuard, Untraceable, check_operation
from alf_like._capture.trace import (
    Buffer,
    Call,
    Draw,
    Trace,
    View,
    named_arguments,
    views_in,
    written_arguments,
)
from alf_like._process.memory import returning_freed_memory
from alf_like.core import _ranks
from alf_like.core._tracing import tracing
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.ops import _torch_private
from alf_like.ops._precision import convolution_precision

aten = torch.ops.aten

_RESHAPES = "it changes a tensor's shape in place ({})"


def trace(function: Callable[[], list[Tensor]]) -> Trace:
    """Run `function` once, record it, and undo what it wrote to tensors that existed before."""
    recorder = _Recorder()
    try:
        outputs = recorder.run(function)
    finally:
        recorder.undo_writes()
    recorder.check_generators()
    return loops.settled(recorder.finish(outputs))


def _without_dynamo() -> Any:
    """What is under `torch.compile` is traced as plain code. Importing Dynamo takes seconds."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


class Observer(_torch_private.DispatchMode):
    """Gets each torch call of a function, and has a `View` for each of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._problem: Untraceable | None = None
        self._buffers: dict[int, Buffer] = {}
        self._inputs: list[Tensor] = []
        # These let a temporary's data be freed, and keep its key from being used again.
        self._created: list[StorageWeakRef] = []

    def run(self, function: Callable[[], list[Tensor]]) -> list[Tensor]:
        guard = EscapeGuard()
        try:
            with (
                returning_freed_memory(),
                tracing(),
                _ranks.muted(),
                torch.autograd.set_multithreading_enabled(False),  # A GPU's has no context of ours.
                _torch_private.optimized_execution(False),  # TorchScript changes as it warms up.
                _without_dynamo(),
                guard,
                self,
            ):
                return [output.detach().clone() for output in function()]
        finally:
            if problem := guard.problem or self._problem:  # The function may have caught it.
                raise problem

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation.namespace == "profiler":
            return operation(*args, **kwargs or {})
        try:
            with _torch_private.without_function_modes():  # Our own calls need no guard.
                return self._observe(operation, args, kwargs or {})
        except Untraceable as problem:
            self._problem = self._problem or problem
            raise

    def _observe(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _note_temporary(self, storage: torch.UntypedStorage, buffer: Buffer) -> None:
        self._created.append(StorageWeakRef(storage))
        self._buffers[storage._cdata] = buffer

    def _views(self, nest: Nest) -> Nest:
        return map_structure(lambda x: self._view(x) if isinstance(x, Tensor) else x, nest)

    def _view(self, tensor: Tensor) -> View:
        storage = _plain(tensor).untyped_storage()
        if storage._cdata not in self._buffers:
            self._buffers[storage._cdata] = Buffer(storage.nbytes(), storage.device, storage)
            self._inputs.append(tensor)
        buffer, offset = self._buffers[storage._cdata], int(tensor.storage_offset())
        if storage.nbytes() != buffer.size:
            raise Untraceable(_RESHAPES.format("its memory is resized"))
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


class _Recorder(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Call] = []
        self._log: list[Call] = []
        self._borrowed: set[Buffer] = set()
        self._backups: dict[View, Tensor] = {}
        self._generators = draws.generator_states()
        self._draws: list[Draw] = []

    def _observe(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        count = len(self._log)
        views: tuple[Any, Any]
        if operation is aten.lift_fresh.default:  # torch.tensor or torch.from_numpy has made it.
            constant = args[0].clone()
            result, views = self._as_copy(constant.clone(), constant), ((constant,), kwargs)
            if not args[0].untyped_storage().resizable():
                self._borrowed.add(self._view(result).buffer)
            call = None
        else:
            views = self._views((args, kwargs))
            result, call = self._record(operation, args, kwargs, views)
        call = call or self._call(operation, views, result)
        self._log[count:] = [call]  # In place of those that we have made of it.
        return result

    def _record(
        self, operation: Any, args: Any, kwargs: dict[str, Any], views: Any
    ) -> tuple[Any, Call | None]:
        """The result, and the call if the graph is to make it as it is."""
        given = named_arguments(operation, args, kwargs)
        check_operation(operation, given)
        if operation is _torch_private.zeros_without_memory:
            with self:
                return aten.zeros.default(*args, **kwargs), None
        if operation in draws.FROM_PLAIN_NOISE:
            with self:
                return draws.FROM_PLAIN_NOISE[operation](**given), None
        if torch.Tag.inplace_view in operation.tags:
            is_lasting = self._view(args[0]).buffer.storage is not None
            if is_lasting or operation.overloadpacket is aten.set_:
                raise Untraceable(_RESHAPES.format(operation))
            return operation(*args, **kwargs), None
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random:
            self.check_generators()
        written = list(written_arguments(operation, given))
        before = list(map(self._before_writing, written))
        # A step may be traced before there is any data, so its checks are left to the graph.
        result = None if operation is REQUIRE else operation(*args, **kwargs)
        if before != self._views(written):
            raise Untraceable(_RESHAPES.format(operation))
        if is_random and (states := draws.generator_states()) != self._generators:
            is_on_cpu, self._generators = states[0] != self._generators[0], states
            if is_on_cpu:  # A CUDA graph makes its own draws as eager code would.
                return self._lift_draw(operation, given, result), None
        is_new = self._note_created(result)
        call = self._call(operation, views, result)
        if written or is_new or not views_in(call.result):
            self._calls.append(call)
        return result, call

    def _call(self, operation: Any, views: Any, result: Any) -> Call:
        precision = convolution_precision() if "convolution" in operation.__name__ else None
        modes = torch.is_grad_enabled(), precision
        return Call(operation, views[0], views[1], self._views(result), *modes)

    def check_generators(self) -> None:
        if draws.generator_states() != self._generators:
            raise Untraceable(
                "it seeds or rewinds torch's generator, as torch.utils.checkpoint does for dropout"
            )

    def _before_writing(self, tensor: Tensor) -> View:
        view = self._view(tensor)
        if view.buffer in self._borrowed:
            raise Untraceable("it writes to a NumPy array's memory; use a buffer")
        if view.buffer.storage is not None and view not in self._backups:
            self._backups[view] = tensor.detach().clone()
        return view

    def _lift_draw(self, operation: Any, given: dict[str, Any], result: Any) -> Tensor:
        draw = None
        if isinstance(result, Tensor):  # The layout is kept, as it decides the order of the draws.
            noise = result.new_empty_strided(result.shape, result.stride()).zero_()
            draw = draws.lifted(operation, given, noise)
        if draw is None:
            raise Untraceable(f"the random operation {operation} cannot be lifted out of a graph")
        self._draws.append(draw)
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
        for tensor in (leaf for leaf in flatten(result) if isinstance(leaf, Tensor)):
            storage = _plain(tensor).untyped_storage()
            if storage._cdata not in self._buffers:
                self._note_temporary(storage, Buffer(storage.nbytes(), storage.device))
        return len(self._created) > count

    def undo_writes(self) -> None:
        for view, value in reversed(self._backups.items()):
            view.tensor(view.buffer.storage).copy_(value)  # type: ignore[arg-type]

    def finish(self, outputs: list[Tensor]) -> Trace:
        views = self._views(outputs)
        return Trace(self._calls, views, self._inputs, self._draws, self._log)


def _plain(tensor: Tensor) -> Tensor:
    """`tensor`, if its values are just what its memory holds."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise Untraceable("it uses a sparse tensor or a subclass of Tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise Untraceable("it uses the conjugate of a complex tensor")
    return tensor
