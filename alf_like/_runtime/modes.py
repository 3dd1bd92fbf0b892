"""Switches modules between training and evaluation mode, as `train()` and `eval()` do."""

import logging
from collections.abc import Collection, Iterable

from torch import nn

_log = logging.getLogger(__name__)

_TRAIN, _EVAL, _SETATTR = nn.Module.train, nn.Module.eval, nn.Module.__setattr__
_HAVE_MODES = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)


class TrainingMode:
    """`root.train()` for the length of a block, except for `resting` modules and their targets."""

    def __init__(self, root: nn.Module, resting: Iterable[nn.Module]) -> None:
        self._root, self._resting = root, set(resting)
        pairs = [pair for part in root.modules() for pair in vars(part).get("_module_pairs", ())]
        self._resting |= {target for target, online in pairs if online in self._resting}

    def __enter__(self) -> None:
        self._switch(self._root, True)

    def __exit__(self, *exception: object) -> None:
        self._switch(self._root, False)

    def _switch(self, module: nn.Module, is_training: bool) -> None:
        mode, kind = is_training and module not in self._resting, type(module)
        is_torchs = getattr(module.train, "__func__", None) is _TRAIN and kind.eval is _EVAL
        if is_torchs and kind.__setattr__ is _SETATTR:  # All that they do, in a tenth of the time.
            if module.training is not mode:
                object.__setattr__(module, "training", mode)
            for child in module._modules.values():
                if child is not None:
                    self._switch(child, is_training)
            return
        module.train() if mode else module.eval()
        if is_training and self._resting and module.training == mode:
            self._make_exceptions(module, mode)

    def _make_exceptions(self, module: nn.Module, mode: bool) -> None:
        for child in module.children():
            if (child in self._resting) == mode:
                self._switch(child, True)
            else:
                self._make_exceptions(child, mode)


def warn_of_resting_models(root: nn.Module, resting: Collection[nn.Module], name: str = "") -> None:
    """A whole model that is trained but was left in evaluation mode is seldom meant to be."""
    name = name or type(root).__name__
    if root not in resting:
        for key, child in root.named_children():
            warn_of_resting_models(child, resting, f"{name}.{key}")
        return
    parts = list(root.named_modules(prefix=name))[1:]
    idle = [n for n, part in parts if isinstance(part, _HAVE_MODES) and part in resting]
    is_pretrained = hasattr(root, "from_pretrained")  # Its dropout may be no module.
    if (idle or is_pretrained) and any(p.requires_grad for p in root.parameters()):
        more = f" and {len(idle) - 3} more" * (len(idle) > 3)
        _log.warning(
            "%s was left in evaluation mode, as from_pretrained leaves a model, so it trains "
            "without dropout and with fixed batch norm%s. If that is not meant, call .train() on "
            "it where it is built.",
            name,
            f" ({', '.join(idle[:3])}{more})" * bool(idle),
        )
