"""The four speed workloads, with the working tree's package beside that of another commit.

A machine's speed drifts by more than the few percent that matter here. So the two processes share
one core at the same time, and each is measured in steps per second of its own CPU time.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from contestants import WORKLOADS
from harness import FOLDER, measure, pin_to_one_core, print_table, verdict


def compare(workload, packages, options):
    """The speeds of each package, round by round."""

    def run(package):
        arguments = [options.contestant, workload, f"--seconds={options.seconds}"]
        result = measure("contestants.py", *arguments, package=package)
        return result["steps_per_second"] / result["cores_used"]

    with ThreadPoolExecutor(len(packages)) as pool:
        return list(zip(*(list(pool.map(run, packages)) for _ in range(options.rounds))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--contestant", choices=["alf_like", "alf_like_eager"], default="alf_like")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--least", type=float, default=0.97, help="the target for each ratio")
    options = parser.parse_args()
    pin_to_one_core()
    rows, misses = [], []
    with tempfile.TemporaryDirectory() as other:
        command = ["git", "-C", FOLDER.parent, "archive", options.commit, "alf_like"]
        archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for name in options.workloads:
            ours, theirs = compare(name, [FOLDER.parent, other], options)
            ratios = sorted(a / b for a, b in zip(ours, theirs))
            ratio = f"{median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
            rows.append([f"`{name}`", f"{median(ours):,.0f}", f"{median(theirs):,.0f}", ratio])
            misses += [f"{name} is at {ratio}"] * (median(ratios) < options.least)
    print_table(["Steps a CPU second", "Working tree", options.commit, "Ratio"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
