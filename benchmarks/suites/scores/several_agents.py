"""MAPPO on two tasks of mpe2, beside baselines that show what its return is worth.

In `simple_spread` it must close 80% of the gap between random play and a script, within 30 minutes.
In `simple_speaker_listener` it must lose less than half of what it does when the listener gets no
message. All steps are mpe2's own, and the seconds are those of the whole command, on one core.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import options as flags
from benchmarks.harness.processes import measure, trained
from benchmarks.harness.tables import ExampleRows, Table

TAKES = "20 minutes"
NEEDS = "two cores, and the `pettingzoo` extra"
QUICK = {"seeds": [0], "gin_param": ["TrainerConfig.num_env_steps = 2000"]}
EXAMPLE, EPISODES = "mappo_simple_spread", 500
TALKING = [
    "create_environment.env_name = 'mpe2.simple_speaker_listener_v4'",
    "TrainerConfig.num_env_steps = 150_000",
]
DEAF = "create_environment.gym_env_wrappers = [@benchmarks.workloads.agents.Deaf]"
CASES = {"spread": [], "talking": TALKING, "deaf": [*TALKING, DEAF]}


def add_options(parser):
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    flags.add_bindings(parser)
    flags.add_jobs(parser, 2)


def run(options):
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            case: [
                pool.submit(trained, EXAMPLE, seed, EPISODES, bindings + options.gin_param)
                for seed in options.seeds
            ]
            for case, bindings in CASES.items()
        }
        baselines = [pool.submit(measure, "scripted.simple_spread", s, EPISODES) for s in (0, 1)]
    chance, script = (job.result() for job in baselines)
    medians, cells, seconds = {}, {}, {}
    for case, own in jobs.items():
        runs = [job.result() for job in own]
        scores = [status["eval"]["Metrics/AverageReturn"] for status in runs]
        medians[case] = statistics.median(scores)
        seconds[case] = statistics.median(status["seconds"] for status in runs)
        cells[case] = (
            f"{runs[0]['num_env_steps']:,}",
            f"{seconds[case] / 60:.1f}",
            f"{medians[case]:.1f} ({', '.join(f'{score:.1f}' for score in scores)})",
        )
    share = (medians["spread"] - chance) / (script - chance)
    rows = [
        ["`simple_spread`", *cells["spread"], f"Random {chance:.1f}, the script {script:.1f}"],
        ["`simple_speaker_listener`", *cells["talking"], f"No message {cells['deaf'][-1]}"],
    ]
    yield Table("scores", ["Task", "Steps", "Minutes", "MAPPO's return", "Beside"], rows)
    yield Table("gap", ["Gap closed"], [[f"{share:.0%}"]])
    yield ExampleRows([[f"`{EXAMPLE}`", f"{medians['spread']:.1f}", f"{seconds['spread']:,.0f}"]])
    if share < 0.8 or seconds["spread"] > 1800:
        yield f"simple_spread closes {share:.0%} of the gap, in {seconds['spread']:,.0f} s"
    if medians["talking"] < medians["deaf"] / 2:
        yield f"the listener has {medians['talking']:.1f}, and {medians['deaf']:.1f} if deaf"


def findings(tables):
    share = tables["gap"][0]["Gap closed"]
    return [f"In `simple_spread`, MAPPO closes {share} of the gap from random play to the script."]
