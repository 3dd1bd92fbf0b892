"""`enable_amp`. bfloat16 has the range of float32, so losses need no scaling."""

import contextlib
import logging

import torch

from alf_like.core.errors import ConfigError

_log = logging.getLogger(__name__)

_FLOAT32 = contextlib.nullcontext()


def mixed_precision(
    device: torch.device, enabled: bool
) -> contextlib.AbstractContextManager[object]:
    if not enabled:
        return _FLOAT32
    # A cached copy of a weight that was first used under no_grad would pass no gradient.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def check_bfloat16(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError(
            f"enable_amp needs bfloat16, which the {torch.cuda.get_device_name(device)} lacks. "
            "Set TrainerConfig.enable_amp = False.",
            "TrainerConfig.enable_amp",
        )
    found = torch.cpu.get_capabilities()
    if device.type == "cpu" and not any(found.get(n) for n in ("avx512_bf16", "amx_bf16", "bf16")):
        _log.warning("This processor has no bfloat16 instructions, so enable_amp slows it down.")
