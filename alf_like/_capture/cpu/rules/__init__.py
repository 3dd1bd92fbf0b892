"""The rules that turn a torch call into statements, where one expression will not do."""

from alf_like._capture.cpu.rules import (  # noqa: F401  # Importing a module registers its rules.
    attention,
    convolutions,
    indexing,
    linear,
    losses,
    norms,
    pooling,
    rearranging,
    reductions,
)
from alf_like._capture.cpu.rules.registry import RULES
from alf_like._capture.cpu.rules.transposing import with_aligned_inputs

__all__ = ["RULES", "with_aligned_inputs"]
