"""From tensors to NumPy's arrays, in processes that may never load torch."""

import sys
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> np.ndarray:
    """Also of a tensor that has a gradient, is on a GPU, or has a type that NumPy lacks."""
    if is_tensor(value):
        is_narrow = value.is_floating_point() and value.itemsize < 4
        return (value.float() if is_narrow else value).numpy(force=True)
    return np.asarray(value)
