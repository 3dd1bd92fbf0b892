"""A function to export, and what can be learned of it by running it once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from alf_like._capture.refusals import Untraceable
from alf_like._capture.trace import Trace
from alf_like._capture.tracer import trace
from alf_like.core.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Function:
    """
    Attributes:
        module: Takes the inputs in order, and returns a tuple.
        sample: Makes inputs for a batch of a size.
        free_axes: How many leading axes of each input may have any size.
        about: What else its user needs to know, as plain data.
    """

    module: nn.Module
    input_names: Sequence[str]
    output_names: Sequence[str]
    sample: Callable[[int], tuple[Tensor, ...]]
    free_axes: int = 1
    about: dict[str, Any] = dataclasses.field(default_factory=dict)


def traced(name: str, function: Callable[[], list[Tensor]]) -> Trace:
    """Refuses, with the reason, what no file can stand in for."""
    try:
        found = trace(function)
    except Untraceable as problem:
        raise ConfigError(f"{name} cannot be exported: {problem}.") from None
    if any(call.operation.namespace == "alf_like" for call in found.calls):
        raise ConfigError(
            f"{name} cannot be exported: it searches a tree, for as many steps as the values say, "
            "and a file holds a fixed graph. Use alf_like.load_policy."
        )
    # A trace takes batch norm to write its statistics even where it only reads them.
    calls = (call for call in found.calls if call.given.get("training") is not False)
    if any(view.buffer.storage is not None for call in calls for view in call.writes):
        raise ConfigError(
            f"{name} cannot be exported: it changes a buffer. Carry that in the recurrent state."
        )
    return found


def needed(found: Trace) -> Callable[[Tensor], bool]:
    """Says whether the outputs depend on a tensor that existed before the trace."""
    buffers = {view.buffer for view in found.outputs}
    for call in reversed(found.calls):
        if any(view.buffer in buffers for view in call.writes):
            buffers.update(view.buffer for view in call.reads)
    addresses = {buffer.storage.data_ptr() for buffer in buffers if buffer.storage is not None}
    return lambda tensor: tensor.untyped_storage().data_ptr() in addresses
