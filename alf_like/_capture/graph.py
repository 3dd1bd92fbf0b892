"""One variant of a step as a graph, with the Python state that the graph takes as fixed."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alf_like._capture import cpu, cuda
from alf_like._capture.guard import places
from alf_like._capture.guard.reads import NeedsImport, Reads
from alf_like._capture.guard.retrace import Differs, retrace
from alf_like._capture.guard.watch import Watch
from alf_like._capture.refusals import Untraceable
from alf_like._capture.trace import Trace
from alf_like._capture.tracer import trace
from alf_like.core import summary
from alf_like.core._streams import Stream, isolated_streams
from alf_like.core.nest import Nest, flatten, map_structure


class _Output(NamedTuple):
    """Stands for a summarised value that the graph computes."""

    group: int = 0  # Of scalars, which are stacked for each device. It counts from the end.


class _Summarized:
    """Runs the step, and makes what it summarises the outputs."""

    def __init__(self, step: Callable[[Nest], None], data: Nest) -> None:
        self._step, self._data = step, data
        self.items: list[summary._Item] = []

    def __call__(self, reads: Reads | None = None) -> list[Tensor]:
        # With a copy, a step that keeps its data keeps a tensor that it has computed.
        step, data = self._step, map_structure(Tensor.clone, self._data)
        items: list[summary._Item] = []
        with summary._recording_to(items.append):
            reads.run(lambda: step(data)) if reads else step(data)
        scalars: dict[torch.device, list[Tensor]] = {}
        others: list[Tensor] = []
        for kind, name, value in items:
            if isinstance(value, Tensor) and kind == "scalar":
                scalars.setdefault(value.device, []).append(value.detach().float().mean())
                value = _Output(list(scalars).index(value.device))
            elif isinstance(value, Tensor):
                others.append(value)
                value = _Output()
            self.items.append(summary._Item(kind, name, value))
        return [*others, *map(torch.stack, reversed(scalars.values()))]


class Graph:
    """It is traced when it is built, and compiled on request. Raises `Untraceable`.

    Args:
        is_due: Whether the step is about to run. Only then does what its Python sets up stay.

    Attributes:
        watch: The Python state that it has used.
    """

    def __init__(
        self, step: Callable[[Nest], None], data: Nest, stream: Stream, is_due: bool
    ) -> None:
        self._step, self._stream = step, stream
        self._data = map_structure(lambda leaf: leaf.detach().clone(), data)
        self._run: Callable[[], Sequence[Tensor]] | None = None
        imported: set[str] = set()
        may_settle = True
        while True:
            first, second = Reads(imported), Reads(imported)
            try:
                self._trace_twice(first, second, is_due)
                return
            except NeedsImport as needed:
                imported.add(str(needed))
                with isolated_streams(), contextlib.suppress(Exception):  # The step will see it.
                    importlib.import_module(str(needed))
            except Differs as difference:
                # A cache that is out of sight, or a library's, may have been filled.
                if not may_settle or not first.only_sets_up:
                    raise Untraceable(
                        first.objection
                        or f"on a second run {difference}. If it counts its calls, it has now "
                        "counted those of tracing too, which TrainerConfig.compile = False avoids"
                    ) from None
                may_settle = False

    def _trace_twice(self, first: Reads, second: Reads, is_due: bool) -> None:
        """A graph can stand for a step whose second run changes nothing, and does as the first."""
        step, is_kept = _Summarized(self._step, self._data), False
        try:
            with isolated_streams():
                torch.set_rng_state(self._stream.generator.get_state())
                self._trace: Trace = trace(lambda: step(first))
                self._items, self._caches = step.items, first.reach.caches
                if not first.objection:  # It has nothing to set up.
                    second = first
                with self._leaving_nothing_cached():
                    self._compare(None if second is first else second)
            if second.objection:
                raise Untraceable(second.objection)
            inputs = (t for t in self._trace.inputs if id(t) not in second.reach.places)
            bindings = (places.Binding(tensor, "a tensor's memory") for tensor in inputs)
            self.watch, is_kept = Watch([*second.reach.used_places(), *bindings]), is_due
        finally:
            if not is_kept:
                second.undo(second)
                first.undo(second)

    @contextlib.contextmanager
    def _leaving_nothing_cached(self) -> Iterator[None]:
        """A run that is only compared computes zeros, or computes from values of the past."""
        misses = [cache.cache_info().misses for cache in self._caches]
        try:
            yield
        finally:
            for cache, before in zip(self._caches, misses):
                if cache.cache_info().misses != before:  # So it has been losing entries anyway.
                    cache.cache_clear()

    def _compare(self, reads: Reads | None = None) -> None:
        step = _Summarized(self._step, self._data)
        retrace(self._trace, lambda: step(reads))
        if repr(step.items) != repr(self._items):
            pairs = zip(map(repr, self._items), step.items)
            name = next((new.name for old, new in pairs if old != repr(new)), "")
            raise Differs(f"it gives the summary '{name}' another value")

    def difference(self) -> str | None:
        """How the step's Python now differs from the graph, other than by what `watch` sees."""
        rewound = self.watch.rewound()
        with rewound as is_as_it_was, isolated_streams(), self._leaving_nothing_cached():
            if not is_as_it_was or self._difference() is None:
                return None
            with contextlib.suppress(Exception):  # A cache may only have to be filled again.
                trace(_Summarized(self._step, self._data))
            return self._difference()

    def _difference(self) -> str | None:
        try:
            self._compare()
        except Differs as problem:
            return str(problem)
        except Exception as error:
            return f"it does what it did not do before ({error})"
        return None

    @property
    def is_compiled(self) -> bool:
        return self._run is not None

    def compile(self) -> None:
        is_on_cpu = cuda.gpu_of(self._trace) is None
        program = (cpu.Program if is_on_cpu else cuda.Replayed)(self._trace)
        self._run = program.__call__  # Python calls a method faster than an object.

    def run_first(self, data: Nest) -> None:
        """As `run`, but a `GraphFault` leaves all as it was, for eager code to try."""
        restore, stream = self._trace.backup(), self._stream.state_dict()
        try:
            self.run(data)
        except cpu.GraphFault:
            restore()
            self._stream.load_state_dict(stream)
            raise

    def run(self, data: Nest) -> None:
        if data is not None:
            for slot, leaf in zip(flatten(self._data), flatten(data)):
                slot.copy_(leaf.detach())
        generator = self._stream.generator
        for draw in self._trace.draws:
            draw(generator=generator)
        outputs = self._run()  # type: ignore[misc]
        if self._items and summary.should_record_summaries():
            self._record_summaries(outputs)

    def _record_summaries(self, outputs: Sequence[Tensor]) -> None:
        """Hand on copies, since the graph's next run overwrites its outputs."""
        others, scalars = iter(outputs), {}
        for kind, name, value in self._items:
            if isinstance(value, _Output) and kind == "scalar":
                if value.group not in scalars:
                    scalars[value.group] = iter(outputs[-1 - value.group].tolist())
                value = next(scalars[value.group])
            elif isinstance(value, _Output):
                value = next(others).clone()
            summary._record(summary._Item(kind, name, value))
