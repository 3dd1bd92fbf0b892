"""Compares compiled graphs with torch's own kernels."""

import torch

from alf_like._capture.cpu import Program
from alf_like._capture.tracer import trace


def compiled(function):
    return Program(trace(function))


def assert_matches_torch(function, **tolerance):
    """`function` takes nothing, changes nothing that outlives it, and returns a list of tensors."""
    program = compiled(function)
    expected = [tensor.detach() for tensor in function()]
    for _ in range(2):  # The second call finds the first one's values in its temporaries.
        torch.testing.assert_close(program(), expected, equal_nan=True, **tolerance)
    return program
