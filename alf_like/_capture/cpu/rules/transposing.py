"""Copies a loop's large inputs into the order in which it reads them, if they are in another.

A loop would read them number by number. `transpose.h` moves sixteen at a time.
"""

import dataclasses
from collections.abc import Generator

import torch

from alf_like._capture.cpu.rules.layouts import temporary_like
from alf_like._capture.cpu.rules.registry import Statements
from alf_like._capture.cpu.statements import Map, Routine, Statement
from alf_like._capture.trace import View

_FEWEST_ELEMENTS = 2048
_SQUARE = 4


def _transposition(out: View, source: View) -> Routine | None:
    """`out = source`, if their contiguous axes differ, and are long enough."""
    if {out.dtype, source.dtype} != {torch.float32} or out.numel < _FEWEST_ELEMENTS:
        return None
    axes: list[tuple[int, int, int]] = []
    for to, from_, size in sorted(zip(out.strides, source.strides, out.shape), reverse=True):
        if size > 1 and axes and axes[-1][:2] == (size * to, size * from_):
            axes[-1] = (to, from_, size * axes[-1][2])
        elif size > 1:
            axes.append((to, from_, size))
    *outer, (to, from_, rows) = axes
    across = next((axis for axis in outer if axis[1] == 1), None)
    if not across or to != 1 or min(rows, across[2]) < _SQUARE or 0 in (a[1] for a in axes):
        return None
    outer.remove(across)
    loops = "".join(f"for (long i{n} = 0; i{n} < {a[2]}; i{n}++)\n" for n, a in enumerate(outer))
    starts = ("".join(f" + i{n} * {a[side]}" for n, a in enumerate(outer)) for side in (1, 0))
    call = "transpose::copy<{}, {}, {}, {}>(p0{}, p1{});"
    body = loops + call.format(rows, across[2], from_, across[0], *starts)
    return Routine(body, [source, out], [source], [out], "rules/transpose.h")


def aligned(view: View, like: View) -> Generator[Statement, None, View]:
    """`view`, or a copy of it in the order of `like`, which has the same shape."""
    if view.strides == like.strides or view.numel < _FEWEST_ELEMENTS:
        return view
    home = temporary_like(like, dtype=view.dtype)
    if routine := _transposition(home, view):
        yield routine
        return home
    return view


def with_aligned_inputs(statement: Statement) -> Statements:
    if type(statement) is not Map:
        yield statement
    elif statement.expression == "{0}" and (
        routine := _transposition(statement.out, statement.inputs[0])
    ):
        yield routine
    else:
        inputs = []
        for view in statement.inputs:
            inputs.append((yield from aligned(view, statement.out)))
        yield dataclasses.replace(statement, inputs=tuple(inputs))
