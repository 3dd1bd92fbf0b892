"""Records everything that a function does to tensors, backward passes included, as one graph.

The function takes no arguments. Every tensor that it reaches and did not create, such as a weight,
an optimizer's moment or the replay storage, becomes an input of the graph, and what it writes to
them stays an in-place write. So nothing has to be declared, and an algorithm needs no line for it.

Random draws are lifted out: each becomes an input that is filled, before the graph runs, by the
same generator call that eager code would make.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from alf_like.core.nest import flatten, map_structure

aten = torch.ops.aten


class Untraceable(Exception):
    """A graph would not do what the function does. The message says why."""


@dataclasses.dataclass
class Trace:
    graph: fx.GraphModule
    inputs: list[Tensor]
    draws: list[Callable[..., Any]]  # Each fills an input, given `generator=`.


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


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    """Two tensors with one geometry are the same memory, whichever objects stand for them."""
    return (_storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


def _named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = operation._schema.arguments
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(schema, args)} | kwargs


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
        self._graph = fx.Graph()
        self._nodes: dict[tuple[Any, ...], fx.Node] = {}
        self._inputs: list[tuple[fx.Node, Tensor]] = []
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
        given = _named_arguments(operation, args, kwargs)
        self._check(operation, given)
        if operation in _FROM_PLAIN_NOISE:
            with self:
                return _FROM_PLAIN_NOISE[operation](**given)
        if operation is aten.lift_fresh.default:  # A constant, as from torch.tensor(1.0).
            return self._note(args[0], self._call(aten.clone.default, self._input(args[0].clone())))
        node_args, node_kwargs = map_structure(self._node, (args, kwargs))
        self._back_up_writes(operation, given)
        result = operation(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in operation.tags and given.get("dropout_p") != 0:
            return self._note(result, self._lift_draw(operation, given, result))
        if torch.Tag.inplace_view in operation.tags:
            # The old shape may still be in use under another name.
            name = operation.overloadpacket.__name__.removesuffix("_")
            operation = getattr(getattr(aten, name), operation._overloadname)
        return self._note(result, self._graph.call_function(operation, node_args, node_kwargs))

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

    def _lift_draw(self, operation: Any, given: dict[str, Any], result: Any) -> fx.Node:
        noise = torch.zeros_like(result) if isinstance(result, Tensor) else None
        if noise is not None and not result.is_contiguous():  # Layout decides the order of draws.
            noise = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype)
        filler = None if noise is None else _filler(operation, given, noise)
        if filler is None or noise is None:
            raise Untraceable(f"the random operation {operation} cannot be lifted out of a graph")
        self._draws.append(filler)
        if result is given.get("self"):
            return self._call(aten.copy_.default, self._node(result), self._input(noise))
        return self._call(aten.clone.default, self._input(noise))

    def _call(self, operation: Any, *args: Any) -> fx.Node:
        return self._graph.call_function(operation, args)

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise Untraceable("it uses a sparse tensor or a subclass of Tensor")
        if _geometry(value) not in self._nodes:
            if _storage(value) in self._created:
                raise Untraceable("it makes a view of a tensor that torch does not report")
            self._nodes[_geometry(value)] = self._input(value)
        return self._nodes[_geometry(value)]

    def _input(self, tensor: Tensor) -> fx.Node:
        node = self._graph.placeholder(f"found_{len(self._inputs)}")
        self._inputs.append((node, tensor.detach()))
        return node

    def _note(self, result: Any, node: fx.Node) -> Any:
        if isinstance(result, Tensor):
            if all(_storage(result) != _storage(tensor) for _, tensor in self._inputs):
                self._created[_storage(result)] = result.untyped_storage()
            self._nodes.setdefault(_geometry(result), node)
        elif isinstance(result, list | tuple):
            for position, part in enumerate(result):
                self._note(part, self._call(operator.getitem, node, position))
        return result

    def _back_up_writes(self, operation: Any, given: dict[str, Any]) -> None:
        for argument in operation._schema.arguments:
            # Batch norm's schema does not admit that it writes its running statistics.
            is_statistic = argument.name.startswith("running_")
            if is_statistic or (argument.alias_info and argument.alias_info.is_write):
                for tensor in flatten(given.get(argument.name)):
                    if _storage(tensor) not in self._created:
                        self._backups.append((tensor.detach(), tensor.detach().clone()))

    def undo_writes(self) -> None:
        for tensor, value in reversed(self._backups):
            tensor.copy_(value)

    def finish(self, outputs: list[Tensor]) -> Trace:
        """Close the graph, with one input for each storage so that no two inputs overlap."""
        graph = self._graph
        graph.output([self._node(output) for output in outputs])
        by_storage: dict[int, list[tuple[fx.Node, Tensor]]] = {}
        for node, tensor in self._inputs:
            by_storage.setdefault(_storage(tensor), []).append((node, tensor))
        inputs = [_whole([tensor for _, tensor in group]) for group in by_storage.values()]
        with graph.inserting_before(next(iter(graph.nodes))):
            placeholders = [graph.placeholder(f"input_{n}") for n in range(len(inputs))]
            for placeholder, group in zip(placeholders, by_storage.values()):
                for node, tensor in group:
                    view = placeholder if len(group) == 1 else self._view(placeholder, tensor)
                    node.replace_all_uses_with(view)
        for node, _ in self._inputs:
            graph.erase_node(node)
        ordered = fx.Graph()
        copies = {node: ordered.placeholder(node.name) for node in placeholders}
        ordered.output(ordered.graph_copy(graph, copies))
        return Trace(fx.GraphModule({}, ordered), inputs, self._draws)

    def _view(self, whole: fx.Node, tensor: Tensor) -> fx.Node:
        start, shape = int(tensor.storage_offset()), list(tensor.shape)
        if not tensor.is_contiguous():
            return self._call(aten.as_strided.default, whole, shape, list(tensor.stride()), start)
        part = self._call(aten.slice.Tensor, whole, 0, start, start + tensor.numel())
        return self._call(aten.view.default, part, shape)


def _whole(tensors: list[Tensor]) -> Tensor:
    """The only tensor, or else a vector over all the storage that they share."""
    if len(tensors) == 1:
        return tensors[0]
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise Untraceable("it sees one piece of memory as two types")
    return tensors[0].new_empty(0).set_(tensors[0].untyped_storage())
