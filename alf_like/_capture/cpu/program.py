"""Links a trace's kernels, and the calls that are left to torch, into one function."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_like._capture import loops
from alf_like._capture.cpu import draws, lowering, schedule
from alf_like._capture.cpu.kernels import write
from alf_like._capture.cpu.library import bundled, load
from alf_like._capture.cpu.products import runtime
from alf_like._capture.cpu.schedule import Kernel
from alf_like._capture.cpu.statements import C_TYPES, Check, Routine, Statement
from alf_like._capture.trace import Buffer, Call, Trace, View, with_tensors
from alf_like.core._streams import Stream


class GraphFault(Exception):
    """A compiled graph stopped where torch would have raised an error."""


_BOTH = "once(memory);\nreturn each_time(memory);"
# `goes_on` is null or a flag, and `kept` is null or has room for the last output of each pass.
_REPEAT = """extern "C" long repeat(char **memory, long times, const char *goes_on, char *kept) {{
once(memory);
for (long done = 1;; done++) {{
draw(memory);
if (int fault = each_time(memory)) return -fault;
if (kept) __builtin_memcpy(kept + (done - 1) * {size}, {output}, {size});
if (done == times || (goes_on && !*goes_on)) return done;
}}
}}"""


def _statements(trace: Trace) -> list[Statement]:
    """A loop stays one unless it calls torch."""
    lowered = [each for call in trace.calls for each in lowering.lower(call)]
    statements = schedule.without_unused(lowered, trace.outputs)
    for begin, body, _ in loops.stretches(statements):
        if begin and any(map(_is_left_to_torch, body)):
            return _statements(loops.unrolled(trace))
    return statements


def _is_left_to_torch(statement: Statement) -> bool:
    return type(statement) is Call and statement.operation.namespace != "alf_like_loop"


class Program:
    """Calling it runs the trace. It returns the outputs, which the next call overwrites.

    Attributes:
        left_to_torch: The operations that have no kernel of ours.
        draws: Whether it makes the trace's draws, from `stream`. If not, its caller must.
        repeats: Whether it has `repeat`.
        entry: If so, the addresses of that function in C++ and of its `memory`.
    """

    def __init__(self, trace: Trace, stream: Stream | None = None) -> None:
        statements = _statements(trace)
        kernels = schedule.fuse(statements, trace.outputs)
        is_one_segment = not any(map(_is_left_to_torch, statements))
        once: list[Kernel] = []
        if is_one_segment:
            noises = [View.lasting(draw.noise) for draw in trace.draws]
            once, kernels = schedule.hoisted(kernels, noises)
        self._offsets, size = schedule.plan_memory(once, kernels, trace.outputs)
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._lasting: dict[Buffer, int] = {}  # Their places in the table of addresses.
        self._functions: dict[str, str] = {}
        self._headers: set[str] = set()
        self._faults = ["an index is out of range, or a whole number is divided by 0"]
        self._outputs: list[Tensor] = with_tensors(trace.outputs, self._tensor)
        segments: dict[str, str] = {}
        if is_one_segment:
            segments = {"once": self._segment(once), "each_time": self._segment(kernels)}
        parts = [_BOTH] if is_one_segment else self._parts(kernels)
        self.left_to_torch = [part.operation for part in parts if isinstance(part, Call)]
        routines = draws.routines(trace.draws, stream) if stream else []
        segments |= {f"segment{n}": part for n, part in enumerate(parts) if isinstance(part, str)}
        segments["draw"] = self._segment([Kernel([routine], ()) for routine in routines])
        repeat = [self._repeat_source(trace.outputs)] if is_one_segment else []
        library = load("\n\n".join([self._source(segments), *repeat]))
        storages: Any = [self._arena, *(buffer.storage for buffer in self._lasting)]
        addresses = [runtime(), *(storage.data_ptr() for storage in storages)]
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._steps = [
            self._torch_step(part)
            if isinstance(part, Call)
            else functools.partial(library[f"segment{number}"], table)
            for number, part in enumerate(parts)
        ]
        draw = functools.partial(library["draw"], table)
        self.draws = bool(stream and routines and draws.agree_with_torch(trace.draws, stream, draw))
        if self.draws:
            self._steps.insert(0, draw)
        self.repeats = is_one_segment and (self.draws or not trace.draws)
        if self.repeats:
            function = library["repeat"]
            function.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
            function.restype = ctypes.c_long
            self._repeat = functools.partial(function, table)
            self.entry = ctypes.cast(function, ctypes.c_void_p).value, ctypes.addressof(table)

    def __call__(self) -> list[Tensor]:
        for step in self._steps:
            if number := step():
                raise self.fault(number)
        return self._outputs

    def repeat(self, times: int, goes_on: Tensor | None, kept: Tensor | None) -> int:
        """Run up to `times` times in one call, and stop after a run that leaves `goes_on` false.

        Each run copies its last output to its row of `kept`. Returns the number of runs.
        """
        addresses = (None if each is None else each.data_ptr() for each in (goes_on, kept))
        if (done := self._repeat(times, *addresses)) < 0:
            raise self.fault(-done)
        return done

    def fault(self, number: int) -> GraphFault:
        return GraphFault(self._faults[number - 1])

    def _repeat_source(self, outputs: Sequence[View]) -> str:
        if not outputs:
            return _REPEAT.format(output="memory", size=0)
        last = outputs[-1]
        return _REPEAT.format(output=self._pointer(last), size=last.numel * last.dtype.itemsize)

    def _tensor(self, view: View) -> Tensor:
        if view.buffer.storage is None:
            return view.tensor(self._arena, self._offsets[view.buffer])
        return view.tensor(view.buffer.storage)

    def _pointer(self, view: View) -> str:
        place, start = 1, view.offset * view.dtype.itemsize
        if view.buffer.storage is None:
            start += self._offsets.get(view.buffer, 0)
        else:
            place = self._lasting.setdefault(view.buffer, len(self._lasting) + 2)
        shift = f" + pass * {schedule.padded(view.buffer.size)}" * (view.buffer.passes > 1)
        return f"({C_TYPES.get(view.dtype, 'char')} *)(memory[{place}] + {start}{shift})"

    def _parts(self, kernels: Sequence[Kernel]) -> list[str | Call]:
        parts: list[str | Call] = []
        runs = itertools.groupby(kernels, lambda kernel: _is_left_to_torch(kernel.statements[0]))
        for is_torch, run in runs:
            members: Any = list(run)
            parts += [k.statements[0] for k in members] if is_torch else [self._segment(members)]
        return parts

    def _segment(self, kernels: Sequence[Kernel]) -> str:
        return "\n".join(map(self._line, kernels))

    def _line(self, kernel: Kernel) -> str:
        first = kernel.statements[0]
        if loop := loops.loop_begun_by(first):
            if loop.is_backward:
                return f"for (long pass = {loop.length - 1}; pass >= 0; pass--) {{"
            return f"for (long pass = 0; pass < {loop.length}; pass++) {{"
        if loops.is_end(first):
            return "}"
        if isinstance(first, Check):
            condition, message = first.args
            self._faults.append(message)
            return f"if (!*{self._pointer(condition)}) return {len(self._faults)};"
        if isinstance(first, Routine) and first.header:
            self._headers.add(first.header)
        body, views = write(kernel)
        parameters = "".join(f", {C_TYPES[v.dtype]} *p{n}" for n, v in enumerate(views))
        function = f"(Runtime runtime{parameters}) {{\nint fault = 0;\n{body}\nreturn fault;\n}}"
        name = self._functions.setdefault(function, f"kernel{len(self._functions)}")
        call = f"{name}((Runtime)memory[0], {', '.join(map(self._pointer, views))})"
        return f"if ({call}) return 1;" if "fault" in body else f"{call};"

    def _source(self, segments: dict[str, str]) -> str:
        headers = map(bundled, ["prelude.h", "runtime.h", *sorted(self._headers)])
        kernels = (f"KERNEL {name}{function}" for function, name in self._functions.items())
        functions = (
            f'extern "C" SEGMENT {name}(char **memory) {{\n{body}\nreturn 0;\n}}'
            for name, body in segments.items()
        )
        return "\n\n".join([*headers, *kernels, *functions])

    def _torch_step(self, call: Call) -> Callable[[], None]:
        args, kwargs = with_tensors((call.args, call.kwargs), self._tensor)
        homes = [(place, self._tensor(view)) for place, view in call.new_results()]

        def step() -> None:
            try:
                results = call.make(args, kwargs)
            except (IndexError, RuntimeError) as error:
                raise GraphFault(f"{call.operation} failed ({error})") from error
            for place, home in homes:
                home.copy_(results[place])

        return step
