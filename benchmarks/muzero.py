"""MuZero's examples against their opponents: `python benchmarks/muzero.py`.

Each run has a process of its own with one thread, and is timed from the start of that to the end of
training, with compiling and evaluations. Then its last checkpoint plays fresh episodes. Exits with
1 if fewer than two thirds of an example's seeds meet all of its targets.
"""

import argparse
import json
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from harness import measure, print_table, seconds_since_start, verdict

# For each example: its seeds, the episodes against each opponent, and each figure's allowed range.
EXAMPLES = {
    "muzero_tic_tac_toe": (
        (0, 1, 2),
        {"perfect": 200, "random": 2000},
        {
            "minutes": (0, 20),
            "perfect loss_rate": (0, 0),
            "random loss_rate": (0, 0.01),
            "random win_rate_first": (0.9, 1),
            "random win_rate_second": (0.72, 1),
        },
    ),
    "muzero_cart_pole": ((0, 1, 2), {"": 100}, {"minutes": (0, 20), "mean_return": (450, 500)}),
    "muzero_connect_four": (
        (0,),
        {"win_or_block": 1000},
        {
            "minutes": (0, 30),
            "win_or_block win_rate": (0.75, 1),
            "win_or_block loss_rate": (0, 1),
            "untrained win_or_block win_rate": (0, 1),
        },
    ),
}
EXAMPLES["ray_muzero_tic_tac_toe"] = EXAMPLES["muzero_tic_tac_toe"]


def one(example, seed):
    import alf_like
    from alf_like.workflow._play.play import play

    @alf_like.configurable
    class SaveUntrained(alf_like.Callback):
        def on_start(self, trainer):
            trainer.request_checkpoint()

    _, episodes, targets = EXAMPLES[example]
    bindings = [
        f"TrainerConfig.random_seed = {seed}",
        "TrainerConfig.callbacks = [@SaveUntrained()]",
    ]
    checkpoints = {"": "latest"}
    if any(name.startswith("untrained") for name in targets):
        checkpoints["untrained"] = 0
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(example, bindings, root).compiled
        found = {"minutes": seconds_since_start() / 60}
        for label, checkpoint in checkpoints.items():
            for opponent, count in episodes.items():
                played = play(root, checkpoint, count, seed=0, opponent=opponent or None)
                found |= {f"{label} {opponent} {k}".strip(): v for k, v in played.items()}
    print(json.dumps({name: found[name] for name in targets}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return one(options.one[0], int(options.one[1]))
    rows, misses = [], []
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            example: [
                pool.submit(measure, "muzero.py", "--one", example, seed, timeout=3600)
                for seed in EXAMPLES[example][0]
            ]
            for example in options.examples
        }
        for example, futures in jobs.items():
            runs, targets = [future.result() for future in futures], EXAMPLES[example][2]
            for name, (low, high) in targets.items():
                figures = " / ".join(f"{run[name]:.4g}" for run in runs)
                rows.append([f"`{example}`", name, f"{low} to {high}", figures])
            met = sum(all(a <= run[name] <= b for name, (a, b) in targets.items()) for run in runs)
            if met < math.ceil(2 * len(runs) / 3):
                misses.append(f"{example}: {met} of {len(runs)} seeds meet its targets")
    print_table(["Example", "Figure", "Target", "By seed"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
