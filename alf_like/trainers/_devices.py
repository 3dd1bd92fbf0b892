"""What `TrainerConfig.device` comes to."""

import torch

from alf_like.core import _ranks
from alf_like.core.errors import ConfigError

_KEY = "TrainerConfig.device"


def started_device(name: str) -> torch.device:
    """Call it before any stream is seeded: only a GPU that has started has one to put back."""
    device = _named(name)
    if device.type == "cpu":
        return device
    try:
        if device.index is not None:  # The global random streams include only the current GPU's.
            torch.cuda.set_device(device)
        torch.ones((), device=device).add(1).item()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{_KEY} is {name!r}, but torch {torch.__version__} cannot compute on that GPU: "
            f"{cause}. Update the driver, install a build of torch for this GPU and driver, or "
            "use 'cpu'.",
            _KEY,
        ) from None
    return device


def _named(name: str) -> torch.device:
    ranks = _ranks.current()
    if name == "cuda" and ranks.size > 1:
        name = f"cuda:{ranks.local_rank}"
    elif name.startswith("cuda") and ranks.size > 1:
        raise ConfigError(
            f"each rank needs a GPU of its own, not {name!r}. Set TrainerConfig.device = 'cuda', "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES.",
            _KEY,
        )
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (colon and not index.isdecimal()):
        problem = f"must be 'cpu', 'cuda' or 'cuda:N', not {name!r}."
    elif int(index or 0) >= torch.cuda.device_count():
        problem = f"is {name!r}, but torch finds no such GPU here. Use 'cpu'."
    else:
        return torch.device(name)
    raise ConfigError(f"{_KEY} {problem}", _KEY)
