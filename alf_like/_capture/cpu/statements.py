"""What torch calls are lowered to: loops, calls of our C++ routines, and calls left to torch."""

import dataclasses
import math
from typing import Any

import torch

from alf_like._capture.trace import Call, View

# prelude.h defines these names. A bool is a byte that holds 0 or 1.
C_TYPES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float32, torch.float64),
    )
} | {torch.bool: "uint8"}


class Unsupported(Exception):
    """The call has no lowering in this form, and is left to torch."""


def cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return text
    if target == torch.bool:
        return f"uint8({text} != 0)"
    if source.is_floating_point and target.itemsize < 4:  # Out of range, it wraps as in torch.
        text = f"int64({text})"
    return f"{C_TYPES[target]}({text})"


def literal(value: Any, dtype: torch.dtype) -> str:
    if isinstance(value, float):
        text = (
            "INF" if math.isinf(value) else "(INF - INF)" if math.isnan(value) else repr(abs(value))
        )
        text = f"-{text}" if math.copysign(1, value) < 0 else text
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        text = f"int64({value % 2**64}ULL)"
    else:
        raise Unsupported
    return f"uint8({text} != 0)" if dtype == torch.bool else f"{C_TYPES[dtype]}({text})"


@dataclasses.dataclass(frozen=True)
class Map:
    """`out = expression` at each position, where `{0}`, `{1}`, ... are the inputs there.

    All views have one shape. `{table}` is a pointer to that position in `table`, from which the
    expression may look anywhere. An expression that sets `fault` stops the graph with an error.
    """

    out: View
    expression: str
    inputs: tuple[View, ...] = ()
    table: View | None = None

    @property
    def reads(self) -> list[View]:
        return [*self.inputs, *([self.table] if self.table else [])]

    @property
    def writes(self) -> list[View]:
        return [self.out]


@dataclasses.dataclass(frozen=True)
class Scatter(Map):
    """Runs `expression` at each position in turn. It writes through the pointer `{table}`."""


@dataclasses.dataclass(frozen=True)
class Reduce(Map):
    """Combines the values of `expression` along the axes on which `out` has the stride 0.

    `kind` is `sum`, `maximum`, `minimum`, `argmax`, `argmin`, or `larger`, which may miss a NaN.
    """

    kind: str = "sum"


@dataclasses.dataclass(frozen=True)
class Routine:
    """C++ that calls `runtime` or a bundled `header`. In it `p0`, `p1`, ... point to `views`."""

    body: str
    views: list[View]
    reads: list[View]
    writes: list[View]
    header: str | None = None


class Check(Call):
    """A call of `REQUIRE(condition, message)` that the C++ makes itself."""


Statement = Map | Routine | Call
