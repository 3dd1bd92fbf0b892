"""Draws the README's picture from ten new runs: `python docs/make_picture.py`.

The curve and its band are those of `alf-like report`, which needs the `report` extra.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

SEEDS = list(range(100, 110))
SEARCH = {"parameters": {}, "seeds": SEEDS, "metric": "train/Metrics/AverageReturn"}
PICTURE = Path(__file__).with_name("ppo_cart_pole.png")


def learning_curve():
    """The steps, and the interquartile mean of the training return with its 95% interval."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "seeds.json").write_text(json.dumps(SEARCH))
        for command in (
            "grid_search --gin_file ppo_cart_pole --search_config seeds.json",
            "report",
        ):
            arguments = [sys.executable, "-m", "alf_like.bin", *command.split()]
            subprocess.run(arguments, cwd=folder, check=True)
        rows = csv.DictReader(Path(folder, "report_curves.csv").read_text().splitlines())
    rows = [row for row in rows if row["axis"] == "steps"]
    return [[float(row[column]) for row in rows] for column in ("x", "iqm", "low", "high")]


def draw(steps, mean, low, high):
    figure = Figure((6.4, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(steps, low, high, alpha=0.2, linewidth=0, label="95% interval")
    axes.plot(steps, mean, label=f"interquartile mean of {len(SEEDS)} seeds")
    axes.set(title="PPO on CartPole-v1", xlabel="environment steps", ylabel="training return")
    axes.set_yticks([0, 250, 500])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False, reverse=True)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    draw(*learning_curve())
