"""`probe` on the model-free examples, and on planted faults: `python benchmarks/probes.py`.

Each has a process of its own with one thread and an empty cache, and is timed from its start. Exits
with 1 if an example fails a check, or if a fault is missed or is blamed on something else.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness import FOLDER, ONE_THREAD, print_table, verdict

SUPPORT = str(FOLDER.parent / "tests" / "support")
EXAMPLES = (
    *("ac_cart_pole", "ppo_cart_pole", "ppo_pendulum", "ppo_lstm_masked_cart_pole"),
    *("dqn_cart_pole", "rainbow_cart_pole", "iqn_cart_pole", "vae_dqn_cart_pole"),
    *("r2d2_masked_cart_pole", "r2d3_deep_chain", "sac_cart_pole", "sac_pendulum"),
    *("ddpg_pendulum", "td3_pendulum", "reinforce_cart_pole", "graph_sac_discs"),
)


def probe(example, seed, *bindings):
    command = [sys.executable, "-m", "alf_like.bin.probe", f"--gin_file={example}"]
    command += [f"--gin_param={b}" for b in (f"TrainerConfig.random_seed = {seed}", *bindings)]
    paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), SUPPORT)))
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | ONE_THREAD | {"ALF_LIKE_CACHE_DIR": cache, "PYTHONPATH": paths}
        start = time.monotonic()
        result = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=900)
    print(example, seed, *bindings, f"\n{result.stdout}{result.stderr}", file=sys.stderr)
    return result, time.monotonic() - start


def main():
    sys.path.append(SUPPORT)
    from planted import PLANTED

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="*", default=EXAMPLES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="probes at a time")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        sound = {name: pool.submit(probe, name, options.seed) for name in options.examples}
        faulty = {
            fault: pool.submit(probe, f"{name}_cart_pole", options.seed, "import planted", binding)
            for fault, (name, binding, _, _) in PLANTED.items()
        }
    rows, misses = [], []
    for name, job in sound.items():
        result, seconds = job.result()
        rows.append([f"`{name}`", (result.stdout or "error").splitlines()[-1], f"{seconds:.0f}"])
        misses += [f"{name} fails"] * bool(result.returncode)
    print_table(["Example", "Checks", "Seconds"], rows)
    rows = []
    for fault, job in faulty.items():
        result, seconds = job.result()
        failed = [line.split()[0] for line in result.stdout.splitlines() if "FAILED" in line]
        is_named = PLANTED[fault][-1] in result.stdout
        rows.append([fault, ", ".join(failed), "yes" if is_named else "no", f"{seconds:.0f}"])
        misses += [f"{fault} is not named"] * (not is_named)
    print_table(["Planted fault", "Fails", "Named", "Seconds"], rows)
    return verdict(misses)


if __name__ == "__main__":
    sys.exit(main())
