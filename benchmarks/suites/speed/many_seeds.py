"""16 seeds of `cart_pole_ppo` as one command, beside rejax's `vmap` over 16 keys.

Each side is timed as a whole process that may use every core, so imports and compiling count.
Neither finds any compiled code. Neither evaluates. We write our default summaries and a final
checkpoint for each seed, and rejax writes nothing. We must finish first. The `whole_loop` suite
compares the returns.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import options as flags
from benchmarks.harness.processes import (
    ONE_THREAD,
    Failure,
    bindings_of,
    command,
    environment,
    program,
)
from benchmarks.harness.tables import Ratio, Table, median, sentences
from benchmarks.workloads import gin_file
from benchmarks.workloads.whole_loop import TRAININGS

TAKES = "2 minutes"
NEEDS = "two cores and `make rejax`"
QUICK = {"num_seeds": 2}
WORKLOAD, FIRST_SEED = "cart_pole_ppo", 100


def add_options(parser):
    parser.add_argument("--num_seeds", type=flags.count, default=16)
    parser.add_argument("--first_seed", type=int, default=FIRST_SEED)
    flags.add_repeats(parser, 1)
    flags.add_bindings(parser)
    flags.add_python(parser, "rejax")


def timed(call, cache=None):
    variables = {k: v for k, v in environment(cache).items() if k not in ONE_THREAD}
    variables["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    start = time.perf_counter()
    done = subprocess.run(call, capture_output=True, text=True, env=variables, timeout=1800)
    if done.returncode:
        raise Failure(f"{' '.join(call)} failed:\n{done.stderr}")
    return {"seconds": time.perf_counter() - start}


def ours(seeds, bindings):
    bindings = bindings_of({"compile": True, "evaluate": False, "num_checkpoints": 1}) + bindings
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
        given = {"gin_file": gin_file(WORKLOAD), "seeds": f"{seeds[0]}-{seeds[-1]}"}
        result = timed(command("train", bindings, root_dir=root, **given), cache)
        statuses = [json.loads(path.read_text()) for path in Path(root).rglob("status.json")]
    whole = sum(each.get("env_steps", 0) >= TRAININGS[WORKLOAD].env_steps for each in statuses)
    if whole != len(seeds):
        raise Failure(f"only {whole} of the {len(seeds)} seeds were trained to the end.")
    return result


def run(options):
    python = flags.python_of("rejax", options)
    seeds = list(range(options.first_seed, options.first_seed + options.num_seeds))
    peer = program("compiled.whole_loop.rejax_together", WORKLOAD, seeds, python=python)
    rounds = [(ours(seeds, options.gin_param), timed(peer)) for _ in range(options.repeats)]
    sides = list(zip(*rounds))
    ratio = Ratio(sides[1], sides[0], "seconds").value
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    seconds = (f"{median(runs, 'seconds'):.1f}" for runs in sides)
    header = ["Seeds", "Cores", "Our seconds", "rejax's", "Times as fast"]
    yield Table("seeds", header, [[len(seeds), cores, *seconds, f"{ratio:.2f}"]])
    if ratio <= 1:
        yield f"rejax finishes first: the ratio is {ratio:.2f}"


def findings(tables):
    return sentences(
        tables,
        seeds="With start-up and compiling, {Seeds} seeds of `cart_pole_ppo` take {Our seconds} s "
        "on {Cores} cores, and rejax's `vmap` takes {rejax's} s.",
    )
