"""Links a trace's kernels, and the calls that are left to torch, into one function."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alf_like._capture.cpu import lowering, schedule
from alf_like._capture.cpu.kernels import write
from alf_like._capture.cpu.library import bundled, load
from alf_like._capture.cpu.products import runtime
from alf_like._capture.cpu.schedule import Kernel
from alf_like._capture.cpu.statements import C_TYPES, Check, Routine
from alf_like._capture.trace import Buffer, Call, Trace, View, with_tensors


class GraphFault(Exception):
    """A compiled graph stopped where torch would have raised an error."""


class Program:
    """Calling it runs the trace. It returns the outputs, which the next call overwrites.

    Attributes:
        left_to_torch: The operations that have no kernel of ours.
    """

    def __init__(self, trace: Trace) -> None:
        statements = [each for call in trace.calls for each in lowering.lower(call)]
        kernels = schedule.fuse(schedule.without_unused(statements, trace.outputs), trace.outputs)
        self._offsets, size = schedule.plan_memory(kernels, trace.outputs)
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._lasting: dict[Buffer, int] = {}  # Their places in the table of addresses.
        self._functions: dict[str, str] = {}
        self._faults = ["an index is out of range, or a whole number is divided by 0"]
        self._outputs: list[Tensor] = with_tensors(trace.outputs, self._tensor)
        parts: list[str | Call] = []
        for is_torch, run in itertools.groupby(kernels, lambda k: type(k.statements[0]) is Call):
            members: Any = list(run)
            parts += [k.statements[0] for k in members] if is_torch else [self._segment(members)]
        self.left_to_torch = [part.operation for part in parts if isinstance(part, Call)]
        headers = {each.header for each in statements if isinstance(each, Routine) and each.header}
        library = load(self._source(["prelude.h", "runtime.h", *sorted(headers)], parts))
        storages: Any = [self._arena, *(buffer.storage for buffer in self._lasting)]
        addresses = [runtime(), *(s.data_ptr() for s in storages)]
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._steps = [
            self._torch_step(part)
            if isinstance(part, Call)
            else functools.partial(library[f"segment{number}"], table)
            for number, part in enumerate(parts)
        ]

    def __call__(self) -> list[Tensor]:
        for step in self._steps:
            if number := step():
                raise GraphFault(self._faults[number - 1])
        return self._outputs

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
        return f"({C_TYPES[view.dtype]} *)(memory[{place}] + {start})"

    def _segment(self, kernels: Sequence[Kernel]) -> str:
        lines = []
        for kernel in kernels:
            if isinstance(check := kernel.statements[0], Check):
                condition, message = check.args
                self._faults.append(message)
                lines.append(f"if (!*{self._pointer(condition)}) return {len(self._faults)};")
                continue
            body, views = write(kernel)
            parameters = "".join(f", {C_TYPES[v.dtype]} *p{n}" for n, v in enumerate(views))
            function = (
                f"(Runtime runtime{parameters}) {{\nint fault = 0;\n{body}\nreturn fault;\n}}"
            )
            name = self._functions.setdefault(function, f"kernel{len(self._functions)}")
            call = f"{name}((Runtime)memory[0], {', '.join(map(self._pointer, views))})"
            lines.append(f"if ({call}) return 1;" if "fault" in body else f"{call};")
        return "\n".join(lines)

    def _source(self, headers: Sequence[str], parts: Sequence[str | Call]) -> str:
        kernels = (f"KERNEL {name}{function}" for function, name in self._functions.items())
        segments = (
            f'extern "C" SEGMENT segment{number}(char **memory) {{\n{part}\nreturn 0;\n}}'
            for number, part in enumerate(parts)
            if isinstance(part, str)
        )
        return "\n\n".join([*map(bundled, headers), *kernels, *segments])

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
