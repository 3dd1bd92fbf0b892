"""MuZero's examples against their opponents.

Each run has a process of its own with one thread, and is timed from the start of that to the end of
training, with compiling and evaluations. The example on Ray has both cores. Then the last
checkpoint plays fresh episodes, and in games it takes each side in turn. The perfect player varies
its moves. Two thirds of an example's seeds must meet all of its targets.
"""

import math
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import ExampleRows, Table, by_seed, grouped, span

TAKES = "an hour"
NEEDS = "the `ray` extra"
QUICK = {
    "examples": ["muzero_tic_tac_toe"],
    "seeds": [0],
    "gin_param": ["TrainerConfig.num_env_steps = 3000", "TrainerConfig.compile = True"],
}
# Each example has its seeds; its matches, as a checkpoint, the episodes and the opponent; and its
# figures, as a title, a layout and the allowed range.
TIC_TAC_TOE = (
    (0, 1, 2),
    {"perfect": ("latest", 200, "perfect"), "random": ("latest", 2000, "random")},
    {
        "perfect loss_rate": ("Losses in 200 games against perfect play", ".1%", 0, 0),
        "random loss_rate": ("Losses in 2,000 games against random play", ".2%", 0, 0.01),
        "random win_rate_first": ("Wins in those as X", ".1%", 0.9, 1),
        "random win_rate_second": ("Wins in those as O", ".1%", 0.72, 1),
        "minutes": ("Minutes", ".1f", 0, 20),
    },
)
EXAMPLES = {
    "muzero_tic_tac_toe": TIC_TAC_TOE,
    "ray_muzero_tic_tac_toe": TIC_TAC_TOE,
    "muzero_connect_four": (
        (0,),
        {"trained": ("latest", 1000, "win_or_block"), "untrained": (0, 1000, "win_or_block")},
        {
            "trained win_rate": ("Wins in 1,000 games against win-or-block", ".1%", 0.75, 1),
            "trained loss_rate": ("Losses in those", ".1%", 0, 1),
            "untrained win_rate": ("Wins with the untrained network", ".1%", 0, 1),
            "minutes": ("Minutes", ".1f", 0, 30),
        },
    ),
}
# How the table of examples puts the first figure.
IN_BRIEF = {
    "perfect loss_rate": "loses {} to perfect play",
    "trained win_rate": "wins {} against win-or-block",
}


def add_options(parser):
    flags.add_subset(parser, "--examples", EXAMPLES)
    flags.add_seeds(parser)
    flags.add_bindings(parser)
    flags.add_jobs(parser)


def train(example, seed, bindings):
    bindings = [f"TrainerConfig.random_seed = {seed}", *bindings]
    return measure("muzero.train_and_play", example, bindings, EXAMPLES[example][1], timeout=3600)


def example_row(example, runs):
    key, (_, layout, _, _) = next(iter(EXAMPLES[example][2].items()))
    score = IN_BRIEF[key].format(span(format(each[key], layout) for each in runs))
    return [f"`{example}`", score, span(f"{60 * each['minutes']:,.0f}" for each in runs)]


def run(options):
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            example: [
                pool.submit(train, example, seed, options.gin_param)
                for seed in options.seeds or EXAMPLES[example][0]
            ]
            for example in options.examples
        }
    rows, in_brief = [], []
    for example, futures in jobs.items():
        runs, figures = [future.result() for future in futures], EXAMPLES[example][2]
        for key, (title, layout, low, high) in figures.items():
            target = f"{low:{layout}} to {high:{layout}}"
            rows.append([f"`{example}`", title, target, by_seed(runs, key, layout)])
        in_brief.append(example_row(example, runs))
        met = sum(all(a <= each[k] <= b for k, (*_, a, b) in figures.items()) for each in runs)
        if met < math.ceil(2 * len(runs) / 3):
            yield f"{example}: {met} of {len(runs)} seeds meet its targets"
    yield Table("scores", ["Example", "Figure", "Target", "By seed"], rows)
    yield ExampleRows(in_brief)


def findings(tables):
    """The numbers in a sentence are the places of its example's figures. The last is the time."""
    words = {
        "`muzero_tic_tac_toe`": "trains in {minutes} minutes, and loses {0} of 200 games against "
        "perfect play. Against random play it wins {2} as X and {3} as O.",
        "`ray_muzero_tic_tac_toe`": "trains in {minutes} minutes on two cores.",
        "`muzero_connect_four`": "trains in {minutes} minutes, and wins {0} of its games against "
        "`WinOrBlockOpponent`.",
    }
    found = grouped(tables["scores"], "Example", "By seed")
    spans = {example: [span([cell]) for cell in cells] for example, cells in found.items()}
    return [
        f"{example} {text.format(*spans[example], minutes=spans[example][-1])}"
        for example, text in words.items()
        if example in spans
    ]
