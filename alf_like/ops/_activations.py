"""The torch functions that a gin file may pass as an activation."""

import torch

from alf_like.core._configurable import named_function

for _name in ("relu", "relu_", "tanh", "sigmoid", "exp"):
    named_function(getattr(torch, _name), "torch")
for _name in ("elu", "gelu", "silu", "leaky_relu", "softplus"):
    named_function(getattr(torch.nn.functional, _name), "torch.nn.functional")
