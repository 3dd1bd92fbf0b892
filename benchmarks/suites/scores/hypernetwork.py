"""Hypernetworks beside a posterior in closed form, and their accuracy and uncertainty on digits.

On Bayesian linear regression it compares 100,000 draws with the closed form, by the relative
Euclidean norm for the mean and the relative Frobenius norm for the covariance. On digits it scores
the vote. Then it trains on the digits 0 to 5, and gives the AUROC with which the uncertainty
separates 6 to 9 from those. Targets hold for the median over the seeds.
"""

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure
from benchmarks.harness.tables import Table, by_seed, grouped, median, span

TAKES = "3 minutes"
NEEDS = "the `digits` extra"
QUICK = {"seeds": [0], "gin_param": ["TrainerConfig.num_iterations = 2"]}
SEEDS = (0, 1, 2)
METHODS = {
    f"{par_vi.upper()} on {space}": [
        f"HyperNetwork.par_vi = '{par_vi}'",
        f"HyperNetwork.function_vi = {space == 'functions'}",
    ]
    for space in ("weights", "functions")
    for par_vi in ("svgd", "gfsf")
}
# The title, the program and its bindings.
TASKS = {
    "regression": [(name, "posterior", bindings) for name, bindings in METHODS.items()],
    "digits": [("Digits", "vote", []), ("Digits 0-5 against 6-9", "novelty", [])],
}
LIMITS = {
    "error of the mean": ("at most", 0.05, ".1%"),
    "error of the covariance": ("at most", 0.35, ".1%"),
    "accuracy": ("at least", 0.95, ".1%"),
    "AUROC": ("at least", 0.85, ".3f"),
}


def add_options(parser):
    flags.add_subset(parser, "--tasks", TASKS)
    flags.add_seeds(parser)
    flags.add_bindings(parser)
    parser.add_argument("--split", choices=["test", "validation"], default="test")


def run(options):
    rows = []
    for title, program, bindings in (case for task in options.tasks for case in TASKS[task]):
        runs = [
            measure(f"hypernetwork.{program}", seed, bindings + options.gin_param, options.split)
            for seed in options.seeds or SEEDS
        ]
        for metric in runs[0]:
            middle, (side, limit, layout) = median(runs, metric), LIMITS[metric]
            target = f"{side} {limit:{layout}}"
            rows.append(
                [title, metric, f"{middle:{layout}}", by_seed(runs, metric, layout), target]
            )
            if not (middle <= limit if side == "at most" else middle >= limit):
                yield f"{title}: the {metric} is {middle:{layout}}, and should be {target}"
    yield Table("scores", ["Task", "Measure", "Median", "By seed", "Target"], rows)


def findings(tables):
    spans = {
        key: span(cells) for key, cells in grouped(tables["scores"], "Measure", "Median").items()
    }
    words = {
        "error of the mean": "On Bayesian linear regression, SVGD and GFSF miss the exact "
        "posterior's mean by {error of the mean} and its covariance by {error of the covariance}.",
        "accuracy": "On digits, the sampled networks' vote is right {accuracy} of the time. After "
        "training on 0 to 5, their uncertainty detects 6 to 9 with an AUROC of {AUROC}.",
    }
    return [text.format_map(spans) for measure, text in words.items() if measure in spans]
