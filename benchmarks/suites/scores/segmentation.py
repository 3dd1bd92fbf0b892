"""Graph SAC's segmentations beside its baselines.

Each run has a process of its own with one thread, and is timed from the start of that to the end of
training. Then the `predict` command labels images that no run has seen: 50 disc images, or 4 of the
16 tiles of one image of nuclei (2018 Data Science Bowl, from the stardist package). A cell has the
mean adapted Rand error of each seed, with the background included, and in brackets the median
variation of information. Every row has the same superpixels and solver.

The target for discs is a median error of at most 0.10, and half of the threshold's, within 20
minutes. Without the warm start the U-Net keeps its random weights. The background makes up most
pairs of pixels, so the Rand error says little of touching nuclei that are merged.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import ExampleRows, Table, by_seed, median
from benchmarks.workloads.real_data import write_nuclei

TAKES = "an hour"
NEEDS = "the `segmentation` extra, and stardist for its image of nuclei"
QUICK = {
    "data": ["nuclei"],
    "seeds": [0],
    "gin_param": [
        "TrainerConfig.num_env_steps = 60",
        "TrainerConfig.initial_collect_steps = 20",
        "TrainerConfig.num_eval_episodes = 2",
        "TrainerConfig.compile = True",
        "warm_start/Phase.num_epochs = 1",
    ],
}
SEEDS, NUM_DISC_IMAGES, MOST_ERROR, MOST_MINUTES = (0, 1, 2), 50, 0.10, 20
EXAMPLES = {"discs": "graph_sac_discs", "nuclei": "graph_sac_folder"}
VARIANTS = {
    "agent": [],
    "episodic": ["GraphSacAlgorithm.replay = 'episodes'"],  # On discs, with the first seed.
    "cold": ["TrainerConfig.phases = []", "TrainerConfig.unused_bindings = 'warn'"],
}
TITLES = {
    "agent": "Graph SAC",
    "episodic": "Graph SAC with episodic replay, seed 0",
    "cold": "Graph SAC without the warm start",
    "untrained": "The untrained actor, after the warm start",
    "supervised": "A supervised classifier: the warm start's side network",
    "threshold": "Intensity differences, with the best threshold for the test images",
    "truth": "The truth: the best that the superpixels allow",
}


def add_options(parser):
    flags.add_subset(parser, "--data", EXAMPLES)
    flags.add_seeds(parser)
    flags.add_bindings(parser)
    flags.add_jobs(parser)


def train(data, variant, seed, folder, bindings):
    bindings = [f"TrainerConfig.random_seed = {seed}", *VARIANTS[variant], *bindings]
    bindings += [f"segmentation_folder.root = '{folder}/train'"] * (data == "nuclei")
    found = measure("segmentation.train", EXAMPLES[data], bindings, folder, variant == "agent")
    return {variant: found.pop("agent")} | found


def scores(data, options):
    """The runs of each row."""
    seeds, results = options.seeds or SEEDS, {row: [] for row in TITLES}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        if data == "discs":
            measure("segmentation.write_discs", folder, NUM_DISC_IMAGES)
        else:
            write_nuclei(Path(folder))
        jobs = [
            pool.submit(train, data, variant, seed, folder, options.gin_param)
            for variant in VARIANTS
            for seed in (seeds if variant != "episodic" else seeds[: data == "discs"])
        ]
        jobs.append(pool.submit(measure, "segmentation.without_learning", folder))
        for job in jobs:
            for row, figures in job.result().items():
                results[row].append(figures)
    return results


def cell(runs):
    return f"{by_seed(runs, 'rand', '.3f')} ({median(runs, 'information'):.2f})" if runs else ""


def run(options):
    found = {data: scores(data, options) for data in options.data}
    rows = [[title, *(cell(each[row]) for each in found.values())] for row, title in TITLES.items()]
    yield Table("errors", ["Edge weights from", *map(str.capitalize, found)], rows)
    minutes = {data: max(r["minutes"] for r in each["agent"]) for data, each in found.items()}
    yield Table("minutes", ["Data", "At most"], [[d, f"{m:.1f}"] for d, m in minutes.items()])
    yield ExampleRows(
        [f"`{EXAMPLES[d]}`", f"Rand error {each['agent'][0]['rand']:.3f}", f"{60 * minutes[d]:.0f}"]
        for d, each in found.items()
    )
    if discs := found.get("discs"):
        most = min(MOST_ERROR, median(discs["threshold"], "rand") / 2)
        if (error := median(discs["agent"], "rand")) > most:
            yield f"the error is {error:.3f}, above {most:.3f}"
        if minutes["discs"] > MOST_MINUTES:
            yield f"training takes over {MOST_MINUTES} minutes"


def findings(tables):
    times = (f"{row['At most']} minutes on {row['Data']}" for row in tables["minutes"])
    return [f"A run takes at most {' and '.join(times)}."]
