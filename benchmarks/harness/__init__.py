"""What the suites and the programs share.

Nothing here imports torch or alf_like. So a peer's environment needs neither, and a measured
process inherits no large peak of memory from its parent.
"""
