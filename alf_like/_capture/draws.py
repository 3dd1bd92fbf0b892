"""Random operations as plain noise, which can be drawn before a graph runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_like._capture.refusals import REQUIRE, Untraceable
from alf_like._capture.trace import Draw

aten = torch.ops.aten


def generator_states() -> list[bytes]:
    """Of torch's global generators. Every draw changes them."""
    on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpu)]


def lifted(operation: Any, given: dict[str, Any], noise: Tensor) -> Draw | None:
    """What fills `noise` as `operation` fills its result, if that depends on no tensor."""
    name = operation.overloadpacket.__name__.removesuffix("_like")
    if any(isinstance(value, Tensor) for key, value in given.items() if key != "self"):
        return None
    if name in ("rand", "uniform_"):
        return Draw("uniform", noise, (given.get("from", 0), given.get("to", 1)))
    if name in ("randn", "normal_", "normal"):
        return Draw("normal", noise, (given.get("mean", 0), given.get("std", 1)))
    if name == "randint":
        return Draw("random", noise, (given.get("low", 0), given["high"]))
    if name == "randperm":
        return Draw("randperm", noise, (given["n"],))
    if name == "bernoulli_":
        return Draw("bernoulli", noise, (given["p"],))
    if name == "exponential_":
        return Draw("exponential", noise, (given["lambd"],))
    return None


def _normal(mean: Any, std: Any, **_: Any) -> Tensor:
    tensors = [part for part in (mean, std) if isinstance(part, Tensor)]
    if isinstance(std, Tensor):
        REQUIRE((std >= 0).all(), "torch.normal got a negative deviation, or NaN")
    like = torch.broadcast_tensors(*tensors)[0]
    return like.new_empty(like.shape).normal_() * std + mean


def _multinomial(self: Tensor, num_samples: int, replacement: bool, **_: Any) -> Tensor:
    if replacement and num_samples > 1:
        raise Untraceable("torch.multinomial draws several samples with replacement")
    are_weights = ((self >= 0) & (self < torch.inf)).all() & (self.sum(-1) > 0).all()
    REQUIRE(are_weights, "torch.multinomial got a row of zeros, a negative weight, NaN or infinity")
    race = self / torch.empty_like(self).exponential_()
    return race.argmax(-1, keepdim=True) if num_samples == 1 else race.topk(num_samples).indices


def _bernoulli(self: Tensor, **_: Any) -> Tensor:
    REQUIRE(((self >= 0) & (self <= 1)).all(), "torch.bernoulli got a chance outside 0 to 1")
    dtype = torch.promote_types(self.dtype, torch.float32)  # Coarser noise would be biased.
    return (self.new_empty(self.shape, dtype=dtype).uniform_() < self).to(self.dtype)


# Draws that depend on tensors, written as torch's CPU kernels compute them: from plain noise.
FROM_PLAIN_NOISE: dict[Any, Callable[..., Tensor]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.multinomial.default: _multinomial,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: lambda self, p, **_: torch.empty_like(self).bernoulli_(p),
}
