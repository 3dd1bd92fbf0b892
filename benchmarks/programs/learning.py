"""One run of one example, by alf_like or by Stable-Baselines3.

Each gives the `curve` of periodic greedy evaluations, and the `final_return` over 100 fresh
episodes. Stable-Baselines3 stops at a fixed target, and then has no final return.
"""

import contextlib
import tempfile
import time

from benchmarks import internals
from benchmarks.harness.processes import bindings_of, play, seconds_since_start
from benchmarks.workloads.learning import EXAMPLES

FINAL_EPISODES = 100


class TargetReached(Exception):
    pass


class Curve:
    """Evaluations up to the first that reaches the target. The clocks stand still during each."""

    def __init__(self, example):
        self.points = []
        self.has_reached_target = False
        self._example = example
        self._due = example.eval_interval or float("inf")
        self._paused_wall = self._paused_cpu = 0.0

    def note(self, env_steps, evaluate):
        """Call this between iterations. `evaluate` gives the mean return of the greedy policy."""
        if env_steps < self._due or self.has_reached_target:
            return
        wall, cpu = seconds_since_start(), time.process_time()
        mean_return, example = evaluate(), self._example
        clocks = {"wall_seconds": wall - self._paused_wall, "cpu_seconds": cpu - self._paused_cpu}
        self.points.append({"env_steps": env_steps, **clocks, "mean_return": mean_return})
        self.has_reached_target = example.target is not None and mean_return >= example.target
        self._due = (env_steps // example.eval_interval + 1) * example.eval_interval
        self._paused_wall += seconds_since_start() - wall
        self._paused_cpu += time.process_time() - cpu


def alf_like(name, seed, steps):
    import alf_like

    example = EXAMPLES[name]
    curve = Curve(example)

    @alf_like.configurable
    def note_curve(trainer):
        curve.note(trainer.progress.env_steps, lambda: internals.evaluate(trainer))

    settings = {
        "random_seed": seed,
        "compile": True,
        "num_env_steps": steps,
        "num_eval_episodes": example.eval_episodes,
        "eval_interval": 10**9,  # It counts iterations, whose steps vary, so the curve decides.
    }
    bindings = [
        *bindings_of(settings),
        *example.bindings,
        "TrainerConfig.callbacks = [@note_curve]",
    ]
    if example.eval_interval:  # In a race, both sides step the same environment.
        bindings.append("create_environment.backend = 'gymnasium'")
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(example.gin_file or name, bindings, root).compiled
        final_return = play(root, "latest", FINAL_EPISODES)["mean_return"]
    return {"curve": curve.points, "final_return": final_return}


def sb3(name, seed, steps):
    from benchmarks.peers.sb3 import BetweenIterations
    from benchmarks.peers.sb3_examples import build, mean_return

    example, model = EXAMPLES[name], build(name, seed)
    curve, final_return = Curve(example), None

    def evaluate():
        # Environment i has the seed plus i, so each evaluation starts far from the others.
        first_seed = 10_000_000 * seed + 1000 * (len(curve.points) + 1)
        return mean_return(name, model, example.eval_episodes, first_seed)

    def note_curve():
        curve.note(model.num_timesteps, evaluate)
        if curve.has_reached_target:
            raise TargetReached

    with contextlib.suppress(TargetReached):
        model.learn(steps, callback=BetweenIterations(note_curve))
        final_return = mean_return(name, model, FINAL_EPISODES, 1_000_000)
    return {"curve": curve.points, "final_return": final_return}
