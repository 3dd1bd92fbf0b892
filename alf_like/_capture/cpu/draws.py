"""A graph's random draws in C++, where `draws.h` has them all and agrees with torch."""

from collections.abc import Callable, Sequence

import torch

from alf_like._capture.cpu.statements import Routine, literal
from alf_like._capture.trace import Draw, View
from alf_like.core._streams import Stream

_TYPES: dict[str, tuple[torch.dtype, ...]] = {
    **dict.fromkeys(("uniform", "normal", "exponential"), (torch.float32, torch.float64)),
    "bernoulli": (torch.float32, torch.float64, torch.bool),
    "random": (torch.int64,),
}
_WIDEST_RANGE = 2**28  # For a wider one, torch takes two words.


def _has_routine(draw: Draw) -> bool:
    is_wide = draw.kind == "random" and draw.arguments[1] - draw.arguments[0] >= _WIDEST_RANGE
    is_usual = draw.noise.dtype in _TYPES.get(draw.kind, ()) and draw.noise.is_contiguous()
    return is_usual and not is_wide


def routines(draws: Sequence[Draw], stream: Stream) -> list[Routine]:
    """One for each draw, or else none."""
    if not all(map(_has_routine, draws)):
        return []
    state = View.lasting(stream.state)

    def routine(draw: Draw) -> Routine:
        noise = View.lasting(draw.noise)
        dtype = torch.float64 if draw.kind == "bernoulli" else noise.dtype
        arguments = ", ".join(literal(value, dtype) for value in draw.arguments)
        body = f"draw_{draw.kind}((Generator *)p0, p1, {noise.numel}, {arguments});"
        return Routine(body, [state, noise], [state], [state, noise], "draws.h")

    return list(map(routine, draws))


def agree_with_torch(draws: Sequence[Draw], stream: Stream, make: Callable[[], object]) -> bool:
    """Whether `make` fills the noise as torch does, and leaves the same state. It is put back."""
    start = stream.state_dict()
    try:
        with stream:
            expected = [draw().clone() for draw in draws]
        end = stream.state_dict()["state"]
        stream.load_state_dict(start)
        make()
        pairs = zip(draws, expected)
        are_close = all(draw.noise.allclose(noise, 1e-4, 1e-4) for draw, noise in pairs)
        return are_close and torch.equal(stream.state, end)
    finally:
        stream.load_state_dict(start)
