"""Runs a step of the platform, such as acting or a whole update, as a compiled graph or eagerly.

A slow result is acceptable and a silently different one is not. So a step falls back to eager
code, with one log line, whenever a graph might not do what its Python does.
"""

from __future__ import annotations

import dataclasses
import logging
import operator
import random
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from alf_like.core import summary
from alf_like.core._streams import Stream
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest, flatten, map_structure
from alf_like.runtime import _compiler, _cuda_graphs
from alf_like.runtime._outside_reads import OutsideReads
from alf_like.runtime._python_state import Snapshot, leaving_no_trace, recording_reads
from alf_like.runtime._refusals import Untraceable
from alf_like.runtime._trace import Trace
from alf_like.runtime._tracer import trace

_log = logging.getLogger(__name__)

MAX_GRAPHS = 8
_OUTPUT = object()  # Stands for a summarised value that the graph computes.
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


@dataclasses.dataclass(frozen=True)
class CaptureMode:
    enabled: bool
    required: bool = False  # With `compile=True`, an eager update is an error.


class _Graph:
    """One variant of a step: traced when it is built, and compiled on request."""

    def __init__(self, step: Callable[[Nest], None], root: nn.Module, data: Nest) -> None:
        self.data = map_structure(lambda leaf: leaf.detach().clone(), data)
        self.items: list[summary._Item] = []
        self.run: Callable[[], Sequence[Tensor]] | None = None
        with leaving_no_trace(root):
            before, streams = Snapshot(root), _python_streams()
            outside = OutsideReads(before.watch_outside)
            try:
                with recording_reads() as reads, outside.recording():
                    self.trace: Trace = trace(lambda: self._with_summaries(step))
                changed = before.changes()
            finally:
                before.restore()
            if changed:
                raise Untraceable(f"it changes the Python value '{changed[0]}'; use a buffer")
            if outside.reads_clock:
                raise Untraceable("it reads the clock")
            if streams != _python_streams():
                raise Untraceable("it draws from Python's or NumPy's random numbers; use torch's")
        self._snapshot = Snapshot(root, only=reads)
        for owner, name in outside.names:
            self._snapshot.watch_outside(owner, name)
        if self._snapshot.iterators:
            raise Untraceable(f"it reads the iterator '{self._snapshot.iterators[0]}'")
        reached = {tensor.untyped_storage().data_ptr() for tensor in self.trace.inputs}
        registered = (*root.parameters(), *root.buffers())
        owned = (tensor for tensor in registered if tensor.untyped_storage().data_ptr() in reached)
        self._tensors = list({id(t): t for t in (*owned, *self.trace.inputs)}.values())
        self._parameters = [t for t in self._tensors if isinstance(t, nn.Parameter)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._trainable = list(map(_REQUIRES_GRAD, self._parameters))

    def fits_trainable(self) -> bool:
        """Whether the same parameters are frozen as when it was traced."""
        return list(map(_REQUIRES_GRAD, self._parameters)) == self._trainable

    def _with_summaries(self, step: Callable[[Nest], None]) -> list[Tensor]:
        """Run the step, and make what it summarises the outputs: all scalars in the last."""
        with summary._recording_to(self.items.append):
            step(self.data)
        scalars: list[Tensor] = []
        others: list[Tensor] = []
        for position, (kind, name, value) in enumerate(self.items):
            if isinstance(value, Tensor):
                self.items[position] = summary._Item(kind, name, _OUTPUT)
                if kind == "scalar":
                    scalars.append(value.detach().float().mean())
                else:
                    others.append(value)
        self._has_scalars = bool(scalars)
        return [*others, torch.stack(scalars)] if scalars else others

    def staleness(self) -> str | None:
        """What has changed in Python that the graph took as fixed."""
        if changed := self._snapshot.changes():
            return (
                f"it reads the Python value '{changed[0]}', which has changed; use a "
                "Hyperparameter, or a buffer that is changed in place"
            )
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "a tensor's .data was assigned to; use copy_ instead"
        return None

    def record_summaries(self, outputs: Sequence[Tensor]) -> None:
        """Hand on copies, since the graph's next run overwrites its outputs."""
        scalars = iter(outputs[-1].tolist() if self._has_scalars else ())
        others = iter(outputs)
        for kind, name, value in self.items:
            if value is _OUTPUT:
                value = next(scalars) if kind == "scalar" else next(others).clone()
            summary._record(summary._Item(kind, name, value))


def _compiled(trace: Trace) -> Callable[[], Sequence[Tensor]]:
    if _cuda_graphs.uses_gpu(trace):
        return _cuda_graphs.Replayed(trace)
    return _compiler.Program(trace)


def _python_streams() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


class Captured:
    """A step `function(variant, data)` that works by writing to tensors and calling `summary`.

    `variant` is any hashable that selects its control flow, and `data` is a nest of tensors or
    None. Each variant and each shape of data gets a graph of its own.

    Args:
        name: What the step is, for the log.
        root: The module whose Python attributes the step may read.
        stream: Where its random numbers come from, compiled or not.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, Nest], None],
        root: nn.Module,
        stream: Stream,
        mode: CaptureMode,
    ) -> None:
        self.is_compiled = mode.enabled
        self._name = name
        self._function = function
        self._root = root
        self._stream = stream
        self._mode = mode
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, variant: Hashable = None, data: Nest = None) -> None:
        graph = self._fresh_graph(variant, data) if self.is_compiled else None
        if graph is None or graph.run is None:
            with self._stream:
                self._function(variant, data)
            return
        if data is not None:
            for slot, leaf in zip(flatten(graph.data), flatten(data)):
                slot.copy_(leaf.detach())
        generator = self._stream.generator
        for draw in graph.trace.draws:
            draw(generator=generator)
        try:
            outputs = graph.run()
        except _compiler.GraphFault as fault:
            raise TrainingError(
                f"in {self._name}, {fault}. TrainerConfig.compile = False shows the line."
            ) from None
        if graph.items and summary.should_record_summaries():
            graph.record_summaries(outputs)

    def _fresh_graph(self, variant: Hashable, data: Nest) -> _Graph | None:
        graph = self._graphs.get(variant) if data is None else None
        if graph is None or graph.run is None:
            graph = self.trace(variant, data)
            self.compile()
        if graph is not None and (reason := graph.staleness()):
            self._fall_back(reason)
        elif graph is not None and not graph.fits_trainable():
            self._graphs.clear()
            return self._fresh_graph(variant, data)
        return graph if self.is_compiled else None

    def trace(self, variant: Hashable = None, data: Nest = None) -> _Graph | None:
        """Trace this variant, unless that has been done. It changes nothing."""
        key = variant
        if data is not None:
            leaves, structure = optree.tree_flatten(data)
            key = (variant, structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if not self.is_compiled or key in self._graphs:
            return self._graphs.get(key)
        try:
            if len(self._graphs) == MAX_GRAPHS:
                raise Untraceable(f"it comes in more than {MAX_GRAPHS} shapes or variants")
            self._graphs[key] = _Graph(lambda d: self._function(variant, d), self._root, data)
        except Untraceable as problem:
            self._fall_back(str(problem))
        return self._graphs.get(key)

    def compile(self) -> None:
        """Compile whatever has been traced."""
        for graph in [graph for graph in self._graphs.values() if graph.run is None]:
            _log.info("Compiling %s.", self._name)
            start = time.monotonic()
            try:
                graph.run = _compiled(graph.trace)
            except Exception as error:
                _log.debug("The compiler failed.", exc_info=True)
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                self._fall_back(f"the compiler failed ({cause})")
                return
            _log.debug("Compiled %s in %.1f s.", self._name, time.monotonic() - start)

    def _fall_back(self, reason: str) -> None:
        if self._mode.required:
            raise ConfigError(
                f"compile is True, but {self._name} cannot be compiled: {reason}. "
                "Or set TrainerConfig.compile = 'auto' to let it run eagerly.",
                "TrainerConfig.compile",
            )
        _log.warning("Running %s eagerly: %s.", self._name, reason)
        self.is_compiled = False
        self._graphs.clear()

    def start_afresh(self) -> None:
        """Forget whether an earlier start of the run was eager."""
        self.is_compiled = self._mode.enabled

    def state_dict(self) -> dict[str, Any]:
        is_stale = any(graph.staleness() for graph in self._graphs.values())
        return {"is_compiled": self.is_compiled and not is_stale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A step that has fallen back stays eager, as it does in an unbroken run."""
        self.is_compiled &= state["is_compiled"] or self._mode.required
