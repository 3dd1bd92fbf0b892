"""Writes the C++ of one kernel. Sizes and strides are constants, and memory comes as pointers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from alf_like._capture.cpu.schedule import Kernel, squeezed
from alf_like._capture.cpu.statements import C_TYPES, Map, Reduce, Routine, Scatter
from alf_like._capture.cpu.threads import in_parts, num_parts
from alf_like._capture.trace import View

_SIMD = '_Pragma("omp simd")'
_UNROLL = '_Pragma("GCC unroll 8")'
_SHORT = 8  # A loop below this length is not worth vectorising.
_MOST_UNROLLED = 4
_AT_ONCE = 4  # Terms of a reduction that are combined before they meet its total.
_RUN = 16  # It makes whole vectors.
_SUM_BLOCK = 256


class Code(NamedTuple):
    """The body of a function whose parameters `p0`, `p1`, ... point to the start of `views`."""

    body: str
    views: list[View]


def write(kernel: Kernel) -> Code:
    first = kernel.statements[0]
    if isinstance(first, Routine):
        return Code(first.body, first.views)
    if isinstance(first, Reduce):
        return _Reduction(first).code()
    return _loop(cast(list[Map], kernel.statements), kernel)


class _Space:
    """The axes of a loop over views of one shape, outermost first, merged where all allow it."""

    def __init__(self, views: Sequence[View], leader: View | None) -> None:
        self.views = list(dict.fromkeys(map(squeezed, views)))
        axes = [
            (size, [v.strides[n] for v in self.views]) for n, size in enumerate(self.views[0].shape)
        ]
        if leader is not None:  # The loop follows its memory.
            position = self.views.index(squeezed(leader))
            axes.sort(key=lambda axis: -axis[1][position])
        self.axes: list[tuple[int, list[int]]] = []
        for size, strides in axes:
            if self.axes and self.axes[-1][1] == [size * stride for stride in strides]:
                size *= self.axes.pop()[0]
            self.axes.append((size, strides))
        self._shared, self._parts = 0, 1

    def element(self, view: View) -> str:
        number = self.views.index(squeezed(view))
        terms = [
            f"i{n} * {strides[number]}"
            for n, (_, strides) in enumerate(self.axes)
            if strides[number]
        ]
        return f"p{number}[{' + '.join(terms) or 0}]"

    def share(self, axis: int, cost: int) -> None:
        """Divide `axis` among threads, if it pays. `cost` is the work at one position."""
        work = cost * math.prod(size for size, _ in self.axes)
        self._shared, self._parts = axis, num_parts(work, self.axes[axis][0])

    def code(self, body: str) -> Code:
        if self._parts > 1:
            body = in_parts(self._parts, self.axes[self._shared][0], body)
        return Code(body, self.views)

    def loops(self, axes: Sequence[int], body: str, is_parallel: bool = False) -> str:
        """With `is_parallel`, the innermost long loop is vectorised."""
        lines = []
        vectorised = self.innermost_long(axes) if is_parallel else None
        for n in axes:
            if n == vectorised:
                lines.append(_SIMD)
            elif vectorised is not None and n > vectorised:
                lines.append(_UNROLL)
            is_shared = self._parts > 1 and n == self._shared
            first, stop = ("first", "stop") if is_shared else (0, self.axes[n][0])
            lines.append(f"for (long i{n} = {first}; i{n} < {stop}; i{n}++)")
        return "\n".join([*lines, "{", body, "}"])

    def innermost_long(self, axes: Sequence[int]) -> int | None:
        """None if it has short loops within it, which are too long to unroll, or leave gaps."""
        inside = 1
        for axis in reversed(axes):
            size, strides = self.axes[axis]
            if size >= _SHORT:
                # For rows with gaps, GCC takes seconds to write shuffles that gain nothing.
                has_gaps = inside > 1 and max(strides) > inside
                return None if has_gaps else axis
            if (inside := inside * size) > _MOST_UNROLLED:
                break
        return None

    def along(self, view: View) -> list[int]:
        number = self.views.index(squeezed(view))
        return [axis for axis, (_, strides) in enumerate(self.axes) if strides[number]]


def _is_interleaved(view: View) -> bool:
    """Whether it is a matrix of short rows. GCC vectorises only a loop that follows those."""
    axes = sorted(squeezed(view).axes, key=lambda axis: axis[1])
    return len(axes) == 2 and axes[0] == (axes[1][1], 1) and axes[0][0] <= _MOST_UNROLLED


def _loop(statements: list[Map], kernel: Kernel) -> Code:
    views = [each.out for each in statements] + [v for each in statements for v in each.reads]
    in_memory = [view for view in views if view.buffer not in kernel.local] or views[:1]
    is_in_order = isinstance(statements[0], Scatter)
    space = _Space(in_memory, None if is_in_order else max(in_memory, key=_is_interleaved))
    values: dict[View, str] = {}
    before: list[str] = []
    for_each_row: list[str] = []
    lines: list[str] = []
    axes = range(len(space.axes))
    inner = axes if is_in_order else axes[space.innermost_long(axes) or 0 :]
    stores = {}
    for number, each in enumerate(statements):
        for view in map(squeezed, each.inputs):
            if view not in values:
                values[view] = name = f"a{len(values)}"
                is_local = view.buffer in kernel.local  # It was never written, and has no value.
                load = f"{C_TYPES[view.dtype]} {name} = {0 if is_local else space.element(view)};"
                along = [] if is_local else space.along(view)
                (lines if {*along} & {*inner} else for_each_row if along else before).append(load)
        table = f"(&{space.element(each.table)})" if each.table else ""
        text = each.expression.format(*(values[squeezed(v)] for v in each.inputs), table=table)
        if is_in_order:
            lines.append(f"{text};")
            continue
        lines.append(f"{C_TYPES[each.out.dtype]} v{number} = {text};")
        values[squeezed(each.out)] = f"v{number}"
        if each.out.buffer not in kernel.local:
            stores[space.element(each.out)] = f"v{number}"
    body = "\n".join(lines + [f"{element} = {value};" for element, value in stores.items()])
    is_parallel = not is_in_order and "fault" not in body
    if is_parallel and space.axes:
        space.share(0, len(lines) // 2 + 1)
    row = "\n".join([*for_each_row, space.loops(inner, body, is_parallel)])
    return space.code("\n".join([*before, space.loops(axes[: inner.start], row)]))


class _Reduction:
    def __init__(self, each: Reduce) -> None:
        self._each = each
        self._space = space = _Space([each.out, *each.inputs], each.inputs[0])
        self._kept = space.along(each.out)
        self._reduced = [axis for axis in range(len(space.axes)) if axis not in self._kept]
        self._type = C_TYPES[each.out.dtype]
        self._out = space.element(each.out)
        self._value = each.expression.format(*map(space.element, each.inputs))
        self._at_first = " ".join(f"long i{axis} = 0;" for axis in self._reduced)
        self._initial = "0" if each.kind == "sum" else self._value

    def code(self) -> Code:
        each, space = self._each, self._space
        if self._kept:
            space.share(self._kept[0], 1)
        if each.kind.startswith("arg"):
            total = self._place_of_best()
        elif len(space.axes) - 1 in self._kept and space.axes[-1][0] >= _SHORT:
            return space.code(self._by_whole_rows())
        elif each.kind == "sum" and each.out.dtype == torch.float32:
            total = self._sum_in_blocks()
        else:
            total = f"{self._at_first} {self._type} total = {self._initial};\n"
            total += space.loops(self._reduced, f"total = {self._combined('total', self._value)};")
        return space.code(space.loops(self._kept, f"{total}\n{self._out} = total;"))

    def _combined(self, a: str, b: str) -> str:
        if self._each.kind == "sum":
            return f"({a} + {b})"
        return f"{self._each.kind}<{self._type}>({a}, {b})"

    def _terms(self, *places: str) -> str:
        """Combines the values at these places along the last reduced axis."""
        if half := len(places) // 2:
            return self._combined(self._terms(*places[:half]), self._terms(*places[half:]))
        return f"({{ long i{self._reduced[-1]} = {places[0]}; ({self._type})({self._value}); }})"

    def _by_whole_rows(self) -> str:
        space, last = self._space, self._reduced[-1]
        length = space.axes[last][0]
        whole = length - length % _AT_ONCE

        def add(*rows: str) -> str:
            body = f"{self._out} = {self._combined(self._out, self._terms(*rows))};"
            return space.loops(range(last + 1, len(space.axes)), body, True)

        body = f"for (long row = 0; row < {whole}; row += {_AT_ONCE})\n"
        body += add(*(f"row + {n}" for n in range(_AT_ONCE)))
        if whole < length:
            body += add(*map(str, range(whole, length)))
        start = space.loops(self._kept, f"{self._at_first} {self._out} = {self._initial};")
        return f"{start}\n{space.loops(range(last), body)}"

    def _place_of_best(self) -> str:
        """The first NaN wins, and otherwise the first of the best, as in torch."""
        test = f"best == best && !(x {'<=' if self._each.kind == 'argmax' else '>='} best)"
        step = f"auto x = {self._value}; if ({test}) {{ best = x; total = i{self._reduced[0]}; }}"
        start = f"{self._at_first} auto best = {self._value}; long total = 0;"
        return f"{start}\n{self._space.loops(self._reduced, step)}"

    def _sum_in_blocks(self) -> str:
        """Short sums in float32 are quick, and adding those up in float64 keeps the precision."""
        length = self._space.axes[self._reduced[-1]][0]
        run = length // (_AT_ONCE * _RUN) * _RUN  # So many runs are summed side by side.
        spans = [(0, run, [f"at + {n * run}" for n in range(_AT_ONCE)])]
        spans.append((_AT_ONCE * run, length, ["at"]))
        blocks = "\n".join(self._blocks(*span) for span in spans if span[0] < span[1])
        return f"double total = 0;\n{self._space.loops(self._reduced[:-1], blocks)}"

    def _blocks(self, start: int, end: int, places: Sequence[str]) -> str:
        pragma = '_Pragma("omp simd reduction(+:part)")' if end - start >= _SHORT else ""
        return (
            f"for (long start = {start}; start < {end}; start += {_SUM_BLOCK}) {{\n"
            f"float part = 0; long end = minimum({end}L, start + {_SUM_BLOCK});\n{pragma}\n"
            f"for (long at = start; at < end; at++) part += {self._terms(*places)};\n"
            "total += part;\n}"
        )
