"""The calls that a graph cannot stand in for, each with what to write instead."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alf_like.core.nest import flatten
from alf_like.ops import _torch_private


class Untraceable(Exception):
    """A graph would not do what the function does. The message says why."""


_READS_VALUE = "it reads a tensor's value in Python ({}), as an `if` on a tensor or .item() does"
_ESCAPES = {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__"}
_ESCAPES |= {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__format__"}
_KNOWN = ("aten", "prims", "alf_like", "alf_like_loop", "alf_like_ranks", "alf_like_optim")
_GRAD = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]

# Stops a graph with a message, unless a 0-d tensor is true.
REQUIRE = _torch_private.assert_async
# These ask `if not valid.all()`, and raise an error if so.
_VALIDATIONS = {
    function.__code__
    for function in (
        torch.distributions.Distribution.__init__,
        torch.distributions.ContinuousBernoulli.__init__,
        torch.distributions.Geometric.__init__,
        *_torch_private.validations,
    )
}
# It asks whether a mask is causal, to choose a kernel. With "no", the mask itself is applied.
_CAUSAL_HINT = _torch_private.detect_causal_mask.__code__


def check_operation(operation: Any, given: dict[str, Any]) -> None:
    """For a call that passes through torch's dispatcher."""
    name, tags = operation.overloadpacket.__name__, operation.tags
    if operation.namespace not in _KNOWN:
        raise Untraceable(f"it calls the custom operation {operation}, whose effects are unknown")
    if torch.Tag.data_dependent_output in tags:
        raise Untraceable(_READS_VALUE.format(name))
    # Indexing has a fixed shape unless an index is a mask, of one byte per element.
    has_fixed_shape = name == "index" and all(
        index.dtype.itemsize > 1 for index in flatten(given["indices"])
    )
    is_dynamic = torch.Tag.dynamic_output_shape in tags or name == "_pack_padded_sequence"
    if is_dynamic and not has_fixed_shape:
        raise Untraceable(f"a shape depends on values ({name}); use torch.where or a mask")
    if name == "_nested_tensor_from_mask_left_aligned":  # Torch would avoid that path in a trace.
        raise Untraceable(
            "an nn.TransformerEncoder may zero its padded outputs; give it "
            "enable_nested_tensor=False"
        )
    if given.get("generator") is not None:
        raise Untraceable("it draws from a torch.Generator of its own")
    if name in ("as_strided_copy", "as_strided_scatter"):
        raise Untraceable(f"it depends on where a tensor lies in memory ({name})")


def _problem_with(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    name, arguments = getattr(function, "__name__", ""), (*args, *kwargs.values())
    if name in _ESCAPES:
        return _READS_VALUE.format(name)
    most_tensors = {"tensor_split": 1, "ctc_loss": 2}.get(name)  # Any more are sizes.
    if most_tensors and sum(isinstance(x, Tensor) for x in arguments) > most_tensors:
        return _READS_VALUE.format(name)
    if function == Tensor.data.__set__:  # type: ignore[attr-defined]
        return "it assigns to a tensor's .data; use copy_ instead"
    if function in _GRAD and any(x is not None for x in (args[0].grad, *args[1:])):
        return "it uses a tensor's .grad; use a buffer"
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        if any(isinstance(x, Tensor) for x in flatten([p for p in parts if isinstance(p, list)])):
            return "it indexes with a list of tensors; use torch.stack"
    if name == "backward":
        return "it calls backward; return a loss instead"
    if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
        lists = [argument for argument in arguments if isinstance(argument, list | tuple)]
        if any(isinstance(leaf, Tensor) for leaf in flatten(lists)):
            return f"it passes a list of tensors to torch.{name}; use torch.stack"
    return None


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the smallest and the largest index in Python, to check them."""
    if num_classes < 1 or input.dtype != torch.int64:
        return torch.nn.functional.one_hot(input, num_classes)
    index = input.unsqueeze(-1)
    return index.new_zeros(*input.shape, num_classes).scatter_add_(
        -1, index, torch.ones_like(index)
    )


class EscapeGuard(TorchFunctionMode):
    """Refuses the calls that move values without passing through torch's dispatcher."""

    problem: Untraceable | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.__bool__:
            caller = sys._getframe(1)
            if caller.f_code is _CAUSAL_HINT:
                return False
            if caller.f_code in _VALIDATIONS:
                kind = type(caller.f_locals["self"]).__name__
                REQUIRE(args[0], f"an argument or a sample of a {kind} distribution is not valid")
                return True
        if problem := _problem_with(function, args, kwargs):
            self.problem = self.problem or Untraceable(problem)
            raise self.problem
        if function is torch.autograd.grad:  # Hooks and custom backward passes are guarded too.
            with self:
                return _torch_private.grad_past_modes(*args, **kwargs)
        return (_one_hot if function is torch.nn.functional.one_hot else function)(*args, **kwargs)
