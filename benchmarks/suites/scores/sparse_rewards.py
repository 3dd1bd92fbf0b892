"""Hindsight, RND and ICM on sparse rewards, beside the same examples without them.

The score is the median of three seeds, each over 100 fresh episodes of the last weights. It
is the share of episodes that reach the goal or, for MiniGrid, the return. An example must reach its
upper target, and stay under its lower one with the same budget once its method is taken out.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import options as flags
from benchmarks.harness.processes import trained
from benchmarks.harness.tables import ExampleRows, Table

TAKES = "8 minutes"
NEEDS = "two cores, and the `minigrid` extra"
QUICK = {"examples": ["icm_mountain_car"], "seeds": [0]}
SUCCESS, RETURN = "Metrics/SuccessRate", "Metrics/AverageReturn"
NO_BONUS = "PPOAlgorithm.intrinsic_reward_ctor = None"
# The metric, its upper and lower target, and the binding that takes the method out.
EXAMPLES = {
    "her_bit_flipping": (SUCCESS, 0.95, 0.05, "TrainerConfig.sampler_ctor = None"),
    "rnd_minigrid": (RETURN, 0.8, 0.2, NO_BONUS),
    "icm_mountain_car": (SUCCESS, 0.8, 0.2, NO_BONUS),
}
# The example runs on for its slowest seeds, and by then plain PPO often solves the maze too.
BUDGETS = {"rnd_minigrid": ["TrainerConfig.num_env_steps = 250_000"]}
COUNTING_GOALS = (
    "eval/create_environment.gym_env_wrappers = [@benchmarks.workloads.wrappers.EndingIsSuccess]"
)


def add_options(parser):
    flags.add_subset(parser, "--examples", EXAMPLES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[109, 110, 111])
    flags.add_bindings(parser)
    flags.add_jobs(parser, 2)


def run(options):
    rows, for_examples = [], []
    for example in options.examples:
        metric, upper, lower, removal = EXAMPLES[example]
        with ThreadPoolExecutor(options.jobs) as pool:
            common = [COUNTING_GOALS, *BUDGETS.get(example, ()), *options.gin_param]
            jobs = [
                [pool.submit(trained, example, s, 100, common + more) for s in options.seeds]
                for more in ([], [removal])
            ]
        runs = [[job.result() for job in side] for side in jobs]
        scores = [[status["eval"][metric] for status in side] for side in runs]
        medians = list(map(statistics.median, scores))
        cells = [
            f"{m:.2f} ({', '.join(f'{s:.2f}' for s in each)})" for m, each in zip(medians, scores)
        ]
        steps, name = f"{runs[0][0]['num_env_steps']:,}", f"`{example}`"
        rows.append([name, steps, "Success" if metric == SUCCESS else "Return", *cells])
        seconds = statistics.median(status["seconds"] for status in runs[0])
        for_examples.append([name, f"{rows[-1][2].lower()} {medians[0]:.2f}", f"{seconds:,.0f}"])
        if medians[0] < upper or medians[1] >= lower:
            yield f"{example} scores {medians[0]:.2f}, and {medians[1]:.2f} without its method"
    yield Table("scores", ["Example", "Steps", "Score", "With its method", "Without"], rows)
    yield ExampleRows(for_examples)
