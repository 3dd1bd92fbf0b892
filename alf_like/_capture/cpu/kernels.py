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
        """None if the short loops within it are too much to unroll."""
        inside = 1
        for axis in reversed(axes):
            if self.axes[axis][0] >= _SHORT:
                return axis
            if (inside := inside * self.axes[axis][0]) > _MOST_UNROLLED:
                break
        return None

    def along(self, view: View) -> list[int]:
        number = self.views.index(squeezed(view))
        return [axis for axis, (_, strides) in enumerate(self.axes) if strides[number]]


def _loop(statements: list[Map], kernel: Kernel) -> Code:
    views = [each.out for each in statements] + [v for each in statements for v in each.reads]
    in_memory = [view for view in views if view.buffer not in kernel.local] or views[:1]
    is_in_order = isinstance(statements[0], Scatter)
    space = _Space(in_memory, None if is_in_order else in_memory[0])
    values: dict[View, str] = {}
    before: list[str] = []
    lines: list[str] = []
    stores = {}
    for number, each in enumerate(statements):
        for view in map(squeezed, each.inputs):
            if view not in values:
                values[view] = name = f"a{len(values)}"
                is_local = view.buffer in kernel.local  # It was never written, and has no value.
                load = f"{C_TYPES[view.dtype]} {name} = {0 if is_local else space.element(view)};"
                (before if is_local or not space.along(view) else lines).append(load)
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
    return space.code("\n".join([*before, space.loops(range(len(space.axes)), body, is_parallel)]))


class _Reduction:
    def __init__(self, each: Reduce) -> None:
        self._each = each
        self._space = space = _Space([each.out, *each.inputs], each.inputs[0])
        self._kept = space.along(each.out)
        self._reduced = [axis for axis in range(len(space.axes)) if axis not in self._kept]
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
            total = f"{self._at_first} {C_TYPES[each.out.dtype]} total = {self._initial};\n"
            total += space.loops(self._reduced, self._combine("total"))
        return space.code(space.loops(self._kept, f"{total}\n{self._out} = total;"))

    def _combine(self, total: str) -> str:
        if self._each.kind == "sum":
            return f"{total} += {self._value};"
        function = f"{self._each.kind}<{C_TYPES[self._each.out.dtype]}>"
        return f"{total} = {function}({total}, {self._value});"

    def _by_whole_rows(self) -> str:
        space = self._space
        start = space.loops(self._kept, f"{self._at_first} {self._out} = {self._initial};")
        return f"{start}\n{space.loops(range(len(space.axes)), self._combine(self._out), True)}"

    def _place_of_best(self) -> str:
        """The first NaN wins, and otherwise the first of the best, as in torch."""
        test = f"best == best && !(x {'<=' if self._each.kind == 'argmax' else '>='} best)"
        step = f"auto x = {self._value}; if ({test}) {{ best = x; total = i{self._reduced[0]}; }}"
        start = f"{self._at_first} auto best = {self._value}; long total = 0;"
        return f"{start}\n{self._space.loops(self._reduced, step)}"

    def _sum_in_blocks(self) -> str:
        """Short sums in float32 are quick, and adding those up in float64 keeps the precision."""
        inner, length = f"i{self._reduced[-1]}", self._space.axes[self._reduced[-1]][0]
        pragma = '_Pragma("omp simd reduction(+:part)")' if length >= _SHORT else ""
        block = (
            f"for (long start = 0; start < {length}; start += {_SUM_BLOCK}) {{\n"
            f"float part = 0; long stop = minimum({length}L, start + {_SUM_BLOCK});\n{pragma}\n"
            f"for (long {inner} = start; {inner} < stop; {inner}++) {self._combine('part')}\n"
            "total += part;\n}"
        )
        return f"double total = 0;\n{self._space.loops(self._reduced[:-1], block)}"
