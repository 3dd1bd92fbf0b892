"""The tree search beside mctx: `python benchmarks/search_speed.py`, on an idle machine.

Both sides search with the same network and weights, on one core, and take turns. mctx runs under
`jax.jit` in the environment that `make sbx` makes. Exits with 1 if, at the largest batch, we have
less than half of its rate, if the two find different visits, or if memory grows more than linearly.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import FOLDER, Ratio, measure, median, pin_to_one_core, print_table, verdict
from searchers import NETWORKS, SEARCHES, SIDES, build

from alf_like._capture.cpu import Program
from alf_like._capture.tracer import trace

BATCH_SIZES, LEAST_RATIO, LEAST_AGREEMENT = (1, 16, 256), 0.5, 0.9
JAX_PYTHON = FOLDER.parent / ".venv-sbx" / "bin" / "python"


def race(network, repeats):
    torch.manual_seed(0)
    weights = {name: value.numpy() for name, value in build(network).model.state_dict().items()}
    observation = torch.randn(max(BATCH_SIZES), 42).numpy()
    runs = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "network.npz"
        np.savez(file, network=network, observation=observation, **weights)
        for side in list(SIDES) * repeats:
            python = JAX_PYTHON if side == "mctx" else sys.executable
            runs[side].append(measure("searchers.py", side, file, *BATCH_SIZES, python=python))
    return runs


def memory(batch_size, num_simulations):
    """The bytes of all that a compiled search holds: its trees, hidden states and temporaries."""
    muzero, observation = build("default", "puct", num_simulations), torch.zeros(batch_size, 42)
    with torch.no_grad():
        return Program(trace(lambda: list(muzero.plan(observation, False))))._arena.nbytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not JAX_PYTHON.exists():
        parser.error("mctx's environment is missing. Run `make sbx`.")
    pin_to_one_core()
    rows, agreements, misses = [], [], []
    for network in NETWORKS:
        runs = race(network, options.repeats)
        for search in SEARCHES:
            for size in BATCH_SIZES:
                rates = {side: [run[f"{search} {size}"] for run in runs[side]] for side in SIDES}
                ratio = Ratio(rates["compiled"], rates["mctx"])
                rows.append([network, search, size, *(f"{median(r):,.0f}" for r in rates.values())])
                rows[-1].append(ratio)
                if size == max(BATCH_SIZES) and ratio.value < LEAST_RATIO:
                    misses.append(f"{network}, {search}: the ratio is {ratio.value:.2f}")
            visits = (np.array(runs[side][0][search]) for side in ("compiled", "mctx"))
            share = np.equal(*visits).all(1).mean()
            agreements.append([network, search, f"{share:.0%}"])
            misses += [f"{network}, {search}: the visits differ"] * int(share < LEAST_AGREEMENT)
    print_table(
        ["Network", "Search", "Batch", "Compiled", "Eager", "mctx", "Compiled / mctx"], rows
    )
    print_table(["Network", "Search", "Trees with the visits of mctx"], agreements)
    shapes = [(16, 50), (256, 50), (256, 200), (256, 800)]
    per_node = [memory(*shape) / (shape[0] * shape[1]) for shape in shapes]
    rows = [[*shape, f"{size:.0f}"] for shape, size in zip(shapes, per_node)]
    print_table(["Batch", "Simulations", "Bytes for each simulation of a tree"], rows)
    misses += ["memory grows faster than the trees"] * (max(per_node) > 1.1 * per_node[0])
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
