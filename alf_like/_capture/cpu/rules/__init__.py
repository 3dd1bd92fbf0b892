"""The rules that turn a torch call into statements, where one expression will not do."""

from alf_like._capture.cpu.rules import indexing, linear, rearranging, reductions
from alf_like._capture.cpu.rules.registry import RULES

__all__ = ["RULES", "indexing", "linear", "rearranging", "reductions"]
