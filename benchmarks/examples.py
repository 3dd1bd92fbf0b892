"""The table of docs/start/examples.md: `python benchmarks/examples.py`.

Runs each example as it is, on seed 0, and gives its last evaluation and the seconds of the whole
command. Those that need data or take long have benchmarks of their own, and run only if named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import FOLDER, ONE_THREAD, print_table

ELSEWHERE = {
    *("sac_half_cheetah", "rainbow_atari", "muzero_connect_four", "muzero_cart_pole"),
    *("muzero_tic_tac_toe", "ray_muzero_tic_tac_toe", "graph_sac_discs", "graph_sac_folder"),
    *("feature_extractor_folder", "image_classifier", "text_classifier"),
}
SCORES = {
    "Metrics/WinRate": "win rate {:.2f}",
    "Metrics/AverageReturn": "return {:,.1f}",
    "eval/test_acc": "test accuracy {:.1f}%",
    "eval/test_loss": "test loss {:.3g}",
    "eval/validation_acc": "validation accuracy {:.1f}%",
}


def run(example, bindings):
    with tempfile.TemporaryDirectory() as root:
        flags = [f"--gin_file={example}", f"--root_dir={root}"]
        flags += [f"--gin_param={b}" for b in ("TrainerConfig.random_seed = 0", *bindings)]
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "alf_like.bin.train", *flags],
            check=True,
            capture_output=True,
            env=os.environ | ONE_THREAD,
            timeout=7200,
        )
        seconds = time.monotonic() - start
        results = json.loads(Path(root, "status.json").read_text())["eval"]
    print(example, seconds, results, file=sys.stderr, flush=True)
    score = next((text.format(results[tag]) for tag, text in SCORES.items() if tag in results), "")
    return [f"`{example}`", score, f"{seconds:,.0f}"]


def main():
    every = sorted(path.stem for path in (FOLDER.parent / "examples").glob("*.gin"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=every)
    parser.add_argument("--gin_param", action="append", default=[], help="such as a data folder")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    names = options.examples or [name for name in every if name not in ELSEWHERE]
    with ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(lambda name: run(name, options.gin_param), names))
    print_table(["Example", "Last evaluation", "Seconds"], rows)


if __name__ == "__main__":
    main()
