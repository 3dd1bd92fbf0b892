"""Whether the working tree trains as fast as another commit, on the four speed workloads.

A machine's speed drifts by more than the few percent that matter here. So the two processes share
one core at the same time, and each is measured in steps per second of its own CPU time. The drift
then reaches both alike, and a loss of 2% shows. The median ratio must be at least 0.97.
"""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.harness import options as flags
from benchmarks.harness.processes import ROOT, Failure, measure, pin_to_one_core
from benchmarks.harness.tables import Table
from benchmarks.workloads import WORKLOADS

TAKES = "6 minutes"
NEEDS = "git, and the commit as its argument"
QUICK = {"workloads": ["dqn"], "rounds": 1, "seconds": 0.5}
IS_PUBLISHED = False


def add_options(parser):
    parser.add_argument("commit")
    parser.add_argument("--contestant", choices=["alf_like", "alf_like_eager"], default="alf_like")
    flags.add_subset(parser, "--workloads", WORKLOADS)
    parser.add_argument("--rounds", type=flags.count, default=5)
    flags.add_seconds(parser, 12)
    parser.add_argument("--least", type=float, default=0.97, help="the target for each ratio")


def unpack(commit, folder):
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", commit, "alf_like"], capture_output=True
    )
    if archive.returncode:
        raise Failure(f"git cannot give alf_like at {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def compare(workload, trees, options):
    """The speeds of each tree's package, round by round."""

    def speed(tree):
        arguments = options.contestant, workload, options.seconds
        result = measure("training.speed", *arguments, import_from=tree)
        if not Path(result["package"]).is_relative_to(tree):
            raise Failure(f"the run for {tree} imported {result['package']}.")
        return result["steps_per_second"] / result["cores_used"]

    with ThreadPoolExecutor(len(trees)) as pool:
        return list(zip(*(list(pool.map(speed, trees)) for _ in range(options.rounds))))


def run(options):
    pin_to_one_core()
    rows = []
    with tempfile.TemporaryDirectory() as other:
        unpack(options.commit, other)
        for name in options.workloads:
            ours, theirs = compare(name, [ROOT, other], options)
            ratios = sorted(a / b for a, b in zip(ours, theirs))
            ratio = f"{median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
            rows.append([f"`{name}`", f"{median(ours):,.0f}", f"{median(theirs):,.0f}", ratio])
            if median(ratios) < options.least:
                yield f"{name} is at {ratio}"
    yield Table("speeds", ["Steps a CPU second", "Working tree", options.commit, "Ratio"], rows)
