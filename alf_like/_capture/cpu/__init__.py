"""Compiles a trace to C++ for the CPU.

`_lowering` and `_elementwise` turn torch calls into statements, `_schedule` fuses those into
kernels and plans their memory, `_kernels` writes the C++, `_library` builds and caches it, and
`_program` links it with the calls that are left to torch.
"""

from alf_like._capture.cpu.library import has_compiler, identity
from alf_like._capture.cpu.program import GraphFault, Program

__all__ = ["GraphFault", "Program", "has_compiler", "identity"]
