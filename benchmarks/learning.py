"""The learning table: `python benchmarks/learning.py`.

Trains each example with `compile=True` on seeds 0, 1 and 2, through the `train` command, and plays
the final checkpoint greedily for 100 fresh episodes. Exits with 1 if a score misses its target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Example: (environment steps, lowest acceptable mean return).
TARGETS = {
    "ppo_cart_pole": (100_000, 475),
    "dqn_cart_pole": (100_000, 475),
    "ac_cart_pole": (500_000, 475),
    "sac_pendulum": (20_000, -180),
    "ppo_pendulum": (200_000, -250),
}


def command(name, *flags):
    result = subprocess.run(
        [sys.executable, "-m", f"alf_like.bin.{name}", *flags],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=3600,
    )
    if result.returncode:
        raise RuntimeError(f"{name} {' '.join(flags)} failed:\n{result.stderr}")
    return result.stdout


def score(example, seed, folder):
    root = folder / f"{example}_{seed}"
    bindings = {"random_seed": seed, "compile": True, "num_env_steps": TARGETS[example][0]}
    flags = [f"--gin_param=TrainerConfig.{name}={value}" for name, value in bindings.items()]
    command("train", f"--gin_file={example}", f"--root_dir={root}", *flags)
    if not json.loads((root / "status.json").read_text())["compiled"]:
        raise RuntimeError(f"{root} did not run compiled")
    played = command("play", f"--root_dir={root}", "--num_episodes=100")
    mean_return = json.loads(played.splitlines()[-1])["mean_return"]
    print(f"{example}, seed {seed}: {mean_return:.1f}", file=sys.stderr)
    return mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--root_dir", type=Path, help="keep the runs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        folder = options.root_dir or Path(scratch)
        jobs = {
            example: [pool.submit(score, example, seed, folder) for seed in options.seeds]
            for example in options.examples
        }
        scores = {example: [job.result() for job in row] for example, row in jobs.items()}
    print("| Example | Steps | Target |", " | ".join(f"Seed {s}" for s in options.seeds), "|")
    print("|---" * (3 + len(options.seeds)) + "|")
    for example, row in scores.items():
        steps, target = TARGETS[example]
        print(f"| `{example}` | {steps:,} | {target} |", " | ".join(f"{s:.1f}" for s in row), "|")
    return int(any(min(row) < TARGETS[example][1] for example, row in scores.items()))


if __name__ == "__main__":
    sys.exit(main())
