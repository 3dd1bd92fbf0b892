"""Keeps the graphs of one step true to its Python.

Before each call a quick check looks at the Python state that the graph has used, and if that has
changed the step is traced again. Under it lies a backstop, `verify`, for state that the check
cannot see.
"""

import logging
import time
from collections.abc import Callable, Hashable
from typing import Any

import optree
from torch import Tensor, nn

from alf_like._capture.cpu import GraphFault
from alf_like._capture.graph import Graph
from alf_like._capture.guard.places import Binding, Place
from alf_like._capture.guard.python_state import Snapshot
from alf_like._capture.refusals import Untraceable
from alf_like.core._streams import Stream
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.core.nest import Nest

_log = logging.getLogger(__name__)

MAX_GRAPHS = 8
MAX_CHANGES = 5
# About as many calls as it takes a graph to repay its compiling. Each change is forgotten then.
_CALLS_TO_REPAY = 10_000
_BACKSTOP_SHARE = 0.002  # Of the time.
_CALLS_PER_LOOK_AT_CLOCK = 64


class Failure(Exception):
    """Tracing or compiling has raised an error. Eager code will show whether it is the step's."""

    def __init__(self, who: str, error: Exception) -> None:
        _log.debug("%s failed.", who, exc_info=error)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        super().__init__(f"{who} failed ({cause})")


class GraphCache:
    """Where no graph can do the step, it raises `Untraceable` or `Failure` and has done nothing."""

    def __init__(
        self,
        name: str,
        step: Callable[[Any, Nest], None],
        restore: Callable[[], None],
        stream: Stream | None,
        is_required: bool,
    ) -> None:
        self._name, self._step, self._restore = name, step, restore
        self._stream, self._is_required = stream, is_required
        self._graphs: dict[Hashable, Graph] = {}  # Those that have run.
        self._ahead: dict[Hashable, Graph] = {}
        self._unverified: set[Graph] = set()
        self._num_calls = self._repaid_at = 0
        self._verify_at, self._look_at_clock_at = 0.0, _CALLS_PER_LOOK_AT_CLOCK
        # The graphs that had run before a resume, and whether their state had changed since.
        self._inherited: dict[str, bool] = {}
        self._at_start: list[Place] = []

    def run(
        self, key: Hashable, variant: Hashable, data: Nest, times: int, goes_on: Tensor | None
    ) -> int:
        """Run the step at least once, and as `Graph.repeat` does. Returns how often."""
        self._num_calls += 1
        if (graph := self._about_to_run(key)) is None:
            self._run_anew(key, variant, data)
            return 1
        try:
            if times == 1:
                graph.run(data)
                return 1
            done = graph.repeat(times, goes_on)
            self._num_calls += done - 1
            return done
        except GraphFault as fault:
            raise self._stopped_by(fault) from None

    def _about_to_run(self, key: Hashable) -> Graph | None:
        """The graph, if there is one and it is still true to its Python."""
        graph = self._graphs.get(key)
        if graph is None or graph.watch.changed():
            return None
        if self._num_calls >= self._look_at_clock_at:
            self._look_at_clock_at = self._num_calls + _CALLS_PER_LOOK_AT_CLOCK
            if time.monotonic() > self._verify_at:
                self.verify()
        self._unverified.add(graph)
        return graph

    def _stopped_by(self, fault: GraphFault) -> TrainingError:
        return TrainingError(
            f"in {self._name}, {fault}. TrainerConfig.compile = False shows the line."
        )

    def native(self, key: Hashable) -> Graph | None:
        """For C++ that is about to call it, until Python runs again. `note_calls` must follow."""
        graph = self._graphs.get(key)
        return None if graph is None or graph.needs_python else self._about_to_run(key)

    def note_calls(self, key: Hashable, count: int, fault: int) -> None:
        """Those of all graphs. The last, of `key`, may have given the number of a fault."""
        self._num_calls += count
        if fault and (program := self._graphs[key].repeating):
            raise self._stopped_by(program.fault(fault))

    def _run_anew(self, key: Hashable, variant: Hashable, data: Nest) -> None:
        if key in self._graphs:
            self._note_change(self._graphs[key].watch.changed())
        graph = self._new_graph(key, variant, data)
        self._compile(graph)
        try:
            graph.run_first(data)
        except GraphFault as fault:
            raise Failure("its first compiled run", fault) from None
        self._graphs[key] = graph
        self._unverified.add(graph)

    def _new_graph(self, key: Hashable, variant: Hashable, data: Nest) -> Graph:
        if len({*map(repr, self._graphs), *self._inherited, repr(key)}) > MAX_GRAPHS:
            raise Untraceable(f"it comes in more than {MAX_GRAPHS} shapes or variants")
        graph = self._ahead.pop(key, None)
        if graph is None or graph.watch.changed() or graph.difference():
            graph = self._traced(variant, data, is_due=True)
        if (had_changed := self._inherited.pop(repr(key), None)) is not None:
            changed = graph.watch.sees_any(self._at_start)
            if had_changed or changed:  # An unbroken run finds that out now.
                self._note_change([changed] if changed else [])
        return graph

    def _traced(self, variant: Hashable, data: Nest, is_due: bool) -> Graph:
        step, restore, start = self._step, self._restore, time.monotonic()

        def function(given: Nest) -> None:
            step(variant, given)
            restore()

        restore()
        try:
            graph = Graph(function, data, self._stream, is_due)
        except (Untraceable, ConfigError):
            raise
        except Exception as error:
            raise Failure("tracing", error) from None
        self._verify_at = self._verify_at or start + (time.monotonic() - start) / _BACKSTOP_SHARE
        return graph

    def _compile(self, graph: Graph) -> None:
        if graph.is_compiled:
            return
        _log.info("Compiling %s.", self._name)
        start = time.monotonic()
        try:
            graph.compile()
        except Exception as error:
            raise Failure("the compiler", error) from None
        _log.debug("Compiled %s in %.1f s.", self._name, time.monotonic() - start)

    def _note_change(self, places: list[Place]) -> None:
        """Drop the graphs, whose Python state has changed. Raises if that has been too often."""
        self._drop_graphs()
        name = next((name for place in places for name in place.changes()), "a value")
        if self._is_required and places and all(map(_is_frozen_or_thawed, places)):
            return
        self._repaid_at = max(self._repaid_at, self._num_calls) + _CALLS_TO_REPAY
        if self._repaid_at - self._num_calls > MAX_CHANGES * _CALLS_TO_REPAY:
            raise Untraceable(
                f"it uses {name}, which keeps changing; use a buffer that is changed in place, or "
                "a Hyperparameter with a scheduler"
            )
        _log.info("Tracing %s again, since %s has changed.", self._name, name)

    def _drop_graphs(self) -> None:
        self.verify()
        self._graphs.clear()
        self._inherited.clear()

    def verify(self) -> None:
        """The backstop. Stops the run if a graph that has run may have missed a change."""
        start = time.monotonic()
        for graph in (graph for graph in self._graphs.values() if graph in self._unverified):
            if difference := graph.difference():
                raise TrainingError(
                    f"{self._name} no longer does what it was compiled from: {difference}. A value "
                    "has changed in a place that cannot be watched, so training may have gone on "
                    "with the old one. Nothing since the last checkpoint is saved. Keep the value "
                    "in an attribute or a Hyperparameter, or set TrainerConfig.compile = False, "
                    "and run the command again."
                )
        if self._unverified:
            self._unverified.clear()
            self._verify_at = start + (time.monotonic() - start) / _BACKSTOP_SHARE

    def trace_ahead(self, variant: Hashable) -> None:
        if variant not in self._graphs and variant not in self._ahead:
            self._ahead[variant] = self._traced(variant, None, is_due=False)

    def compile_ahead(self) -> None:
        for graph in self._ahead.values():
            self._compile(graph)

    def clear(self) -> None:
        self._drop_graphs()
        self._ahead.clear()

    def was_current_when_saved(self, key: Hashable) -> bool:
        return self._inherited.get(repr(key)) is False

    def note_resumed(self, root: nn.Module) -> None:
        self._at_start = Snapshot(root).places

    def state_dict(self) -> dict[str, Any]:
        graphs = {repr(key): bool(graph.watch.changed()) for key, graph in self._graphs.items()}
        debt = max(0, self._repaid_at - self._num_calls)
        return {"graphs": self._inherited | graphs, "debt": debt}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inherited = dict(state.get("graphs", {}))
        self._repaid_at = self._num_calls + state.get("debt", 0)


def key_of(variant: Hashable, data: Nest) -> Hashable:
    leaves, structure = optree.tree_flatten(data)
    return (variant, structure, *((leaf.shape, leaf.dtype) for leaf in leaves))


def _is_frozen_or_thawed(place: Place) -> bool:
    return isinstance(place, Binding) and place.differences(place.copy) == ["requires_grad"]
