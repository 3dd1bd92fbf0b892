"""The speed of priorities, QR-DQN and TD3: `python benchmarks/off_policy_speed.py`.

The method is that of `speed.py`, so it needs an idle machine. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile

from harness import Ratio, measure, median, pin_to_one_core, print_table, verdict

# Our workload: the contestant and workload that it is held against, and the lowest ratio.
RACES = {
    "dqn_prioritized": ("alf_like", "dqn", 0.6),
    "qr_dqn": ("sb3_contrib", "qr_dqn", 2),
    "qr_dqn_large": ("sb3_contrib", "qr_dqn_large", 2),
    "td3": ("sb3", "td3", 2),
    "td3_large": ("sb3", "td3_large", 2),
}


def race(workload, options):
    sides = [("alf_like", workload), RACES[workload][:2]]
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            measure("contestants.py", *side, f"--seconds={options.seconds}", cache=cache)
            for side in sides * options.repeats
        ]
    return runs[::2], runs[1::2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="the least to time in each run")
    options = parser.parse_args()
    pin_to_one_core()
    rows, misses = [], []
    for workload in options.workloads:
        (ours, theirs), (rival, its_workload, lowest) = race(workload, options), RACES[workload]
        ratio, speeds = Ratio(ours, theirs), [f"{median(runs):,.0f}" for runs in (ours, theirs)]
        against = f"{rival}, `{its_workload}`"
        rows.append([f"`{workload}`", speeds[0], against, speeds[1], ratio, lowest])
        if ratio.value < lowest:
            misses.append(f"{workload}: the ratio is {ratio.value:.2f}, below {lowest}")
        if median(ours, "updates_per_step") < 0.995 * median(theirs, "updates_per_step"):
            misses.append(f"{workload}: it makes fewer updates a step than {rival}")
    print_table(["Workload", "Steps/s", "Against", "Its steps/s", "Ratio", "Target"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
