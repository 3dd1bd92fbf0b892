"""What the benchmarks share: measuring in a new process, and reporting ratios and targets.

It imports neither torch nor alf_like, so a peer's environment needs neither, and a measured process
inherits no large peak of memory from its parent.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

FOLDER = Path(__file__).parent
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


def pin_to_one_core():
    """Keep this process and its children on one core, where the system allows it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure(script, *arguments, cache=None, python=sys.executable, timeout=1800, package=None):
    """Run a script of this folder with one thread. Returns the JSON on its last line of stdout."""
    arguments = list(map(str, arguments))
    folders = {"ALF_LIKE_CACHE_DIR": cache, "PYTHONPATH": package}
    result = subprocess.run(
        [python, FOLDER / script, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | ONE_THREAD | {name: str(path) for name, path in folders.items() if path},
        timeout=timeout,
    )
    if result.returncode:
        raise RuntimeError(f"{script} {' '.join(arguments)} failed:\n{result.stderr}")
    last_line = result.stdout.splitlines()[-1]
    print(script, *arguments, last_line, file=sys.stderr)
    return json.loads(last_line)


def seconds_since_start():
    """The age of this process, so the interpreter's start and the imports count."""
    return time.time() - psutil.Process().create_time()


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def bindings_of(settings):
    """Gin bindings for a dictionary of `TrainerConfig`'s settings."""
    return [f"TrainerConfig.{name} = {value!r}" for name, value in settings.items()]


def median(runs, name="steps_per_second"):
    return statistics.median(run[name] for run in runs)


class Ratio:
    """Of the median speeds of two lists of runs. `low` and `high` are of single rounds."""

    def __init__(self, ours, theirs):
        rounds = [a["steps_per_second"] / b["steps_per_second"] for a, b in zip(ours, theirs)]
        self.value, self.low, self.high = median(ours) / median(theirs), min(rounds), max(rounds)

    def __str__(self):
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def verdict(misses):
    """Print the missed targets, and return the exit code."""
    misses = list(misses)
    print("", *(f"Missed: {miss}." for miss in misses), sep="\n")
    return int(bool(misses))
