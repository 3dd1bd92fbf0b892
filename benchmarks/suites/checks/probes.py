"""The `probe` command on the model-free examples, and on planted faults.

The examples cover every model-free algorithm. `memory` is skipped for those without one, and Graph
SAC has only `compiled` and `resume`. The faults are those of tests/support/planted.py, in DQN and
PPO. Each probe has a process of its own with one thread and an empty cache, and is timed from its
start. Every example must pass, and every fault must be named.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import options as flags
from benchmarks.harness.processes import ROOT, command, environment, measure
from benchmarks.harness.tables import Table, sentences, span

TAKES = "4 minutes"
NEEDS = "two cores and the `segmentation` extra"
QUICK = {"examples": ["ac_cart_pole"], "most_faults": 1}
SUPPORT = ROOT / "tests" / "support"
EXAMPLES = (
    *("ac_cart_pole", "ppo_cart_pole", "ppo_pendulum", "ppo_lstm_masked_cart_pole"),
    *("dqn_cart_pole", "rainbow_cart_pole", "iqn_cart_pole", "vae_dqn_cart_pole"),
    *("r2d2_masked_cart_pole", "r2d3_deep_chain", "sac_cart_pole", "sac_pendulum"),
    *("ddpg_pendulum", "td3_pendulum", "reinforce_cart_pole", "graph_sac_discs"),
)


def add_options(parser):
    parser.add_argument("--examples", nargs="+", default=list(EXAMPLES))
    parser.add_argument("--most_faults", type=flags.count, help="plant only so many")
    parser.add_argument("--seed", type=int, default=0)
    flags.add_jobs(parser, 2)


def probe(example, seed, *bindings):
    call = command("probe", [f"TrainerConfig.random_seed = {seed}", *bindings], gin_file=example)
    with tempfile.TemporaryDirectory() as cache:
        variables, start = environment(cache, SUPPORT), time.monotonic()
        result = subprocess.run(call, capture_output=True, text=True, env=variables, timeout=900)
    print(example, seed, *bindings, f"\n{result.stdout}{result.stderr}", file=sys.stderr)
    return result, f"{time.monotonic() - start:.0f}"


def run(options):
    planted = measure("faults.planted", import_from=SUPPORT)
    with ThreadPoolExecutor(options.jobs) as pool:
        sound = {name: pool.submit(probe, name, options.seed) for name in options.examples}
        faulty = {
            fault: pool.submit(probe, f"{name}_cart_pole", options.seed, "import planted", binding)
            for fault, (name, binding, _, _) in list(planted.items())[: options.most_faults]
        }
    examples, faults, misses = [], [], {"examples": [], "faults": []}
    for name, job in sound.items():
        result, seconds = job.result()
        examples.append([f"`{name}`", (result.stdout or "error").splitlines()[-1], seconds])
        misses["examples"] += [f"{name} fails"] * bool(result.returncode)
    for fault, job in faulty.items():
        result, seconds = job.result()
        failed = [f"`{line.split()[0]}`" for line in result.stdout.splitlines() if "FAILED" in line]
        faults.append([fault.capitalize(), ", ".join(failed), seconds])
        misses["faults"] += [f"{fault} is not named"] * (planted[fault][-1] not in result.stdout)
    yield Table("each_example", ["Example", "Checks", "Seconds"], examples)
    yield Table("faults", ["Planted fault", "The check that fails", "Seconds"], faults)
    passed, named = (
        f"{len(rows) - len(missed)} of {len(rows)}"
        for rows, missed in zip((examples, faults), misses.values())
    )
    slowest = max(int(row[-1]) for row in faults)
    totals = [passed, span(row[-1] for row in examples), named, slowest]
    yield Table("totals", ["Examples that pass", "Seconds", "Faults named", "Within"], [totals])
    yield from (*misses["examples"], *misses["faults"])


def findings(tables):
    return sentences(
        tables,
        totals="`probe` passes {Examples that pass} model-free examples, in {Seconds} s each. It "
        "names {Faults named} faults planted in DQN and PPO, such as a missing discount, within "
        "{Within} s.",
    )
