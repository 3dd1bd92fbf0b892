"""Lets the platform's own steps take short cuts that a graph could not."""

import torch


def is_traced() -> bool:
    """If not, code may look at a tensor's value, or use NumPy, in place of several torch calls."""
    return torch._C._len_torch_dispatch_stack() > 0
