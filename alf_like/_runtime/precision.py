"""`enable_amp`. bfloat16 has the range of float32, so losses need no scaling."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from alf_like.core.errors import ConfigError
from alf_like.ops import _torch_private

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _in_bfloat16(device: torch.device) -> Iterator[None]:
    uses_onednn = torch.backends.mkldnn.enabled
    # Torch hands an LSTM to oneDNN even where that has no bfloat16, and fails.
    torch.backends.mkldnn.enabled = uses_onednn and _torch_private.onednn_has_bfloat16()  # type: ignore[assignment]
    try:
        # A cached copy of a weight that was first used under no_grad would pass no gradient.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = uses_onednn


def mixed_precision(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[None]:
    return _in_bfloat16(device) if enabled else contextlib.nullcontext()


def check_bfloat16(device: torch.device) -> None:
    _torch_private.onednn_has_bfloat16()  # A trace would refuse this custom operation.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError(
            f"enable_amp needs bfloat16, which the {torch.cuda.get_device_name(device)} lacks. "
            "Set TrainerConfig.enable_amp = False.",
            "TrainerConfig.enable_amp",
        )
    instructions = map(_torch_private.cpu_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))
    if device.type == "cpu" and not any(instructions):
        _log.warning("This processor has no bfloat16 instructions, so enable_amp slows it down.")
