"""Compiles a trace to C++ for the CPU.

`lowering` turns torch calls into `statements`, by way of `elementwise` and `rules`. `schedule`
fuses those into kernels and plans their memory, `kernels` writes the C++, `library` builds and
caches it, and `program` links it with the calls that are left to torch.
"""

from alf_like._capture.cpu.library import has_compiler, identity
from alf_like._capture.cpu.program import GraphFault, Program

__all__ = ["GraphFault", "Program", "has_compiler", "identity"]
