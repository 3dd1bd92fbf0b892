"""The programs of the suites that measure the compiler: whole loops, and single kernels."""
