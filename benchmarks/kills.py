"""Kills runs at 100 random moments: `python benchmarks/kills.py`.

Each case is trained once unbroken, and once under SIGKILL with the same command after each kill. A
third of the kills wait for a save to be under way; the others come at a random time, some during
start-up. Exits with 1 unless every broken run ends with the weights of its unbroken one.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Case: (example, environment steps, compile, further bindings).
CASES = {
    "dqn": ("dqn_cart_pole", 14_000, False, ["TrainerConfig.replay_buffer_length=3000"]),
    "sac_compiled": ("sac_pendulum", 7_000, True, []),
    "ppo_workers": ("ppo_pendulum", 50_000, False, ["create_environment.num_workers=2"]),
    "a2c_box2d": ("ac_cart_pole", 50_000, False, ["create_environment.env_name='LunarLander-v3'"]),
}


def start(case, root):
    example, steps, compiles, bindings = CASES[case]
    settings = {
        "random_seed": 0,
        "num_env_steps": steps,
        "compile": compiles,
        "num_eval_episodes": 2,
        "checkpoint_interval_seconds": 0.1,
    }
    bindings = bindings + [f"TrainerConfig.{name}={value}" for name, value in settings.items()]
    flags = [f"--gin_file={example}", f"--root_dir={root}", *(f"--gin_param={b}" for b in bindings)]
    return subprocess.Popen(
        [sys.executable, "-m", "alf_like.bin.train", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )


def status(root):
    path = root / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def wait_for(process, condition, pause=0.01):
    while process.poll() is None and not condition():
        time.sleep(pause)


def kill_once(case, root, draw):
    """Returns what the run was doing, or None if it finished first."""
    saving, before = root / ".saving", status(root).get("checkpoint_iteration")
    process, kind = start(case, root), draw.random()
    if kind < 0.1:
        time.sleep(draw.uniform(0, 2.5))
    else:
        wait_for(process, lambda: status(root).get("checkpoint_iteration") != before)
        time.sleep(draw.uniform(0, 0.4))
    if kind > 2 / 3:
        wait_for(process, saving.exists, pause=0.0002)
        time.sleep(draw.uniform(0, 0.003))
    process.kill()
    if process.wait() >= 0:
        if process.returncode:
            raise RuntimeError(f"{root} exited with {process.returncode}: {status(root)}")
        return None
    if status(root).get("pid") != process.pid:
        return "start-up"
    return "saving" if saving.exists() and kind >= 0.1 else "running"


def finish(case, root):
    if start(case, root).wait(timeout=1800):
        raise RuntimeError(f"{root} failed: {status(root)}")
    return status(root)["weights_sha256"] if status(root)["exact_resume"] else "not exact"


def trial(case, num_kills, folder, seed):
    draw = random.Random(f"{case} {seed}")
    expected = finish(case, folder / case / "unbroken")
    moments, hashes = [], []
    while len(moments) < num_kills:  # A run that finishes early is followed by a new one.
        root = folder / case / f"broken{len(hashes)}"
        while len(moments) < num_kills and (moment := kill_once(case, root, draw)):
            moments.append(moment)
        hashes.append(finish(case, root))
    counts = [moments.count(moment) for moment in ("start-up", "running", "saving")]
    row = [f"`{case}`", *counts, f"{hashes.count(expected)} of {len(hashes)}"]
    return "| " + " | ".join(map(str, row)) + " |", set(hashes) == {expected}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, shared among the cases")
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    each = -(-options.kills // len(CASES))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda case: trial(case, each, Path(folder), options.seed), CASES))
    print("| Case | Kills in start-up | While running | In a save | Runs with equal weights |")
    print("|---|---|---|---|---|")
    print("\n".join(row for row, _ in results))
    return int(not all(is_equal for _, is_equal in results))


if __name__ == "__main__":
    sys.exit(main())
