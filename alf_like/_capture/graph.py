"""One variant of a step as a graph, with the Python state that the graph takes as fixed."""

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alf_like._capture import cpu, cuda, loops
from alf_like._capture.guard import places
from alf_like._capture.guard.reads import NeedsImport, Reads
from alf_like._capture.guard.retrace import Differs, retrace
from alf_like._capture.guard.watch import Watch
from alf_like._capture.refusals import Untraceable
from alf_like._capture.trace import Trace
from alf_like._capture.tracer import trace
from alf_like.core import summary
from alf_like.core._streams import Stream, isolated_streams
from alf_like.core._tracing import NeedsUnrolling, may_loop, setting
from alf_like.core.nest import Nest, flatten, map_structure

_SECONDS_IN_ONE_CALL = 0.1  # Of a compiled loop. Python sees no signal until it returns.


def most_at_once(done: int, seconds: float) -> int:
    """How many passes to ask of the next call of a loop, after one that has made `done`."""
    return 2 + int(done * _SECONDS_IN_ONE_CALL / seconds)


class _Output(NamedTuple):
    """Stands for a summarised value that the graph computes."""

    group: int = 0  # Of scalars, which are stacked for each device. It counts from the end.


class _Summarized:
    """Runs the step, and makes what it summarises the outputs."""

    def __init__(self, step: Callable[[Nest], None], data: Nest, has_loops: bool) -> None:
        self._step, self._data, self._has_loops = step, data, has_loops
        self.items: list[summary._Item] = []

    def __call__(self, reads: Reads | None = None) -> list[Tensor]:
        # With a copy, a step that keeps its data keeps a tensor that it has computed.
        step, data = self._step, map_structure(Tensor.clone, self._data)
        items: list[summary._Item] = []
        with summary._recording_to(items.append), setting(may_loop, self._has_loops):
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
        stream: Where it draws from, if not from torch's global stream.
        is_due: Whether the step is about to run. Only then does what its Python sets up stay.

    Attributes:
        watch: The Python state that it has used.
        repeating: Once it is compiled, its program if that can run without Python.
        entry: Then, the addresses of that program's `repeat` in C++ and of its memory.
    """

    def __init__(
        self, step: Callable[[Nest], None], data: Nest, stream: Stream | None, is_due: bool
    ) -> None:
        self._step, self._stream = step, stream
        self._data = map_structure(lambda leaf: leaf.detach().clone(), data)
        self._run: Callable[[], Sequence[Tensor]] | None = None
        self._has_loops, self._most_at_once = True, 1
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
            except NeedsUnrolling:
                self._has_loops = False
            except Differs as difference:
                # A cache that is out of sight, or a library's, may have been filled.
                if not may_settle or not first.only_sets_up:
                    raise Untraceable(
                        first.objection
                        or f"on a second run {difference}. If it counts its calls, it has now "
                        "counted those of tracing too, which TrainerConfig.compile = False avoids"
                    ) from None
                may_settle = False

    def _summarized(self) -> _Summarized:
        return _Summarized(self._step, self._data, self._has_loops)

    def _trace_twice(self, first: Reads, second: Reads, is_due: bool) -> None:
        """A graph can stand for a step whose second run changes nothing, and does as the first."""
        step, is_kept = self._summarized(), False
        try:
            with isolated_streams():
                if self._stream is not None:
                    torch.set_rng_state(self._stream.state)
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
        step = self._summarized()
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
            with contextlib.suppress(
                Exception, NeedsUnrolling
            ):  # A cache may only have to be filled again.
                trace(self._summarized())
            return self._difference()

    def _difference(self) -> str | None:
        try:
            self._compare()
        except Differs as problem:
            return str(problem)
        except (Exception, NeedsUnrolling) as error:
            return f"it does what it did not do before ({error})"
        return None

    @property
    def is_compiled(self) -> bool:
        return self._run is not None

    def compile(self) -> None:
        self._draws = self._trace.draws
        self.repeating: cpu.Program | None = None
        if cuda.gpu_of(self._trace) is not None:
            self._run = cuda.Replayed(loops.unrolled(self._trace)).__call__
            return
        program = cpu.Program(self._trace, self._stream)
        self._run = program.__call__  # Python calls a method faster than an object.
        self._draws = [] if program.draws else self._draws
        if program.repeats:
            self.repeating, self.entry = program, np.array(program.entry, np.int64)
            self.entry_address = self.entry.ctypes.data

    @property
    def needs_python(self) -> bool:
        """For a run, as things are now."""
        return self.repeating is None or bool(self._items and summary.should_record_summaries())

    def run_first(self, data: Nest) -> None:
        """As `run`, but a `GraphFault` leaves all as it was, for eager code to try."""
        restore = self._trace.backup()
        state = self._stream.state.clone() if self._stream else torch.get_rng_state()
        try:
            self.run(data)
        except cpu.GraphFault:
            restore()
            self._stream.state.copy_(state) if self._stream else torch.set_rng_state(state)
            raise

    def run(self, data: Nest) -> None:
        if data is not None:
            for slot, leaf in zip(flatten(self._data), flatten(data)):
                slot.copy_(leaf.detach())
        if self._draws:
            with self._stream or contextlib.nullcontext():
                for draw in self._draws:
                    draw()
        outputs = self._run()  # type: ignore[misc]
        if self._items and summary.should_record_summaries():
            self._record_summaries(outputs)

    def repeat(self, times: int, goes_on: Tensor | None) -> int:
        """Run at least once and at most `times` times, while `goes_on`. Returns how often."""
        items = self._items if summary.should_record_summaries() else []
        if self.repeating is None or any(item.kind != "scalar" for item in items):
            self.run(None)
            return 1
        times, start = min(times, self._most_at_once), time.perf_counter()
        count = sum(isinstance(item.value, _Output) for item in items)
        kept = torch.empty(times, count, dtype=torch.float32) if count else None
        done = self.repeating.repeat(times, goes_on, kept)
        self._most_at_once = most_at_once(done, time.perf_counter() - start)
        columns = iter(() if kept is None else kept[:done].T.tolist())
        for _, name, value in items:
            values = next(columns) if isinstance(value, _Output) else [float(np.mean(value))] * done
            summary._record(summary._Item("scalars", name, values))
        return done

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
