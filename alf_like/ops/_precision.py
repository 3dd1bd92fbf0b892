"""How cuDNN rounds the inputs of convolutions. By default it keeps only 10 bits (TF32)."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_CONVOLUTIONS: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]


def convolution_precision() -> str:
    return _CONVOLUTIONS.fp32_precision


@contextlib.contextmanager
def convolving_in(precision: str) -> Iterator[None]:
    """`precision` is `'ieee'` for all of float32, or `'tf32'`."""
    previous, _CONVOLUTIONS.fp32_precision = convolution_precision(), precision
    try:
        yield
    finally:
        _CONVOLUTIONS.fp32_precision = previous


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Inside the block, `enable_amp` is off and convolutions keep all the bits of float32."""
    with torch.autocast(device.type, enabled=False), convolving_in("ieee"):
        yield
