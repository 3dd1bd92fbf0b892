"""Keeps modules in evaluation mode outside updates, whatever a step or a callback leaves them in.

The quick check does not follow this file, or each step would depend on every module.
"""

import operator

from torch import nn

_IS_TRAINING = operator.methodcaller("get", "training")  # TorchScript keeps it elsewhere.


class EvalMode:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._attributes = [vars(module) for module in root.modules()]

    def restore(self) -> None:
        if any(map(_IS_TRAINING, self._attributes)):
            self._root.eval()
