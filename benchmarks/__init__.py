"""Timings, scores and long checks. `python -m benchmarks` lists them.

suites/       What to measure, the targets, and the tables that result. One file is one suite.
programs/     What a suite measures. Each runs in a process of its own.
peers/        The same work in Stable-Baselines3, SBX, mctx, RLtools and rejax.
workloads/    The gin files, environments and data that the programs train on.
harness/      Starting programs, the stopwatch, storing results, and filling the docs from them.
results/      The published figures, a file for each suite.
internals.py  Every use of a private name of alf_like.
"""
