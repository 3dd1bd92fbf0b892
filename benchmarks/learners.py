"""One run of one example, in a process of its own: `learners.py CONTESTANT EXAMPLE SEED`.

The last line of stdout is JSON: the `curve` of periodic greedy evaluations, and the `final_return`
over 100 fresh episodes. Stable-Baselines3 stops at a fixed target, and then has no final return.
"""

import argparse
import contextlib
import dataclasses
import json
import tempfile
import time

from harness import bindings_of, seconds_since_start

FINAL_EPISODES = 100


@dataclasses.dataclass(frozen=True)
class Example:
    steps: int
    target: float | None  # The lowest acceptable mean return. None: it follows the peer's.
    # For a race against Stable-Baselines3, the environment steps between evaluations. One waits for
    # the end of the iteration.
    eval_interval: int | None = None
    eval_episodes: int = 20
    seeds: tuple[int, ...] = (0, 1, 2)
    gin_file: str | None = None  # If it is not the example's name.
    bindings: tuple[str, ...] = ()
    is_control: bool = False  # Then the return has to stay below the target.


def control(example, steps, target, *bindings):
    """An example without the part that its task needs."""
    return Example(steps, target, gin_file=example, bindings=bindings, is_control=True)


EXAMPLES = {
    "ppo_cart_pole": Example(100_000, 475, 2560),
    "dqn_cart_pole": Example(100_000, 475, 2560),
    "ac_cart_pole": Example(500_000, 475, 5120),
    "sac_pendulum": Example(20_000, -180, 500),
    "ppo_pendulum": Example(200_000, -250, 4096),
    "sac_half_cheetah": Example(100_000, None, 10_000, eval_episodes=10, seeds=(0,)),
    "rainbow_cart_pole": Example(100_000, 475),
    "iqn_cart_pole": Example(100_000, 475),
    "vae_dqn_cart_pole": Example(100_000, 475),
    "sac_cart_pole": Example(100_000, 475),
    "dqn_mountain_car": Example(150_000, -120),
    "td3_pendulum": Example(20_000, -180),
    "ddpg_pendulum": Example(20_000, -180),
    "r2d2_masked_cart_pole": Example(150_000, 400),
    "async_sac_pendulum": Example(20_000, -180),
    "ray_r2d2_masked_cart_pole": Example(150_000, 400),
    "r2d2_without_memory": control(
        "r2d2_masked_cart_pole", 150_000, 100, "QNetwork.lstm_hidden_size = None"
    ),
    "ppo_lstm_masked_cart_pole": Example(150_000, 400),
    "ppo_without_memory": control(
        "ppo_lstm_masked_cart_pole",
        150_000,
        100,
        "ActorDistributionNetwork.lstm_hidden_size = None",
        "ValueNetwork.lstm_hidden_size = None",
    ),
    "r2d3_deep_chain": Example(50_000, 0.9),
    "r2d3_without_demonstrations": control(
        "r2d3_deep_chain", 50_000, 0.9, "TrainerConfig.demonstrations = []"
    ),
    "rainbow_minatar_breakout": Example(500_000, 10, seeds=(0,)),
}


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


def learn_alf_like(name, seed, curve):
    import alf_like
    from alf_like.workflow._play.play import play

    @alf_like.configurable
    def note_curve(trainer):
        curve.note(trainer.progress.env_steps, lambda: trainer._evaluate()["Metrics/AverageReturn"])

    example = EXAMPLES[name]
    settings = {
        "random_seed": seed,
        "compile": True,
        "num_env_steps": example.steps,
        "num_eval_episodes": example.eval_episodes,
        "eval_interval": 10**9,  # It counts iterations, whose steps vary, so the curve decides.
    }
    bindings = [
        *bindings_of(settings),
        *example.bindings,
        "TrainerConfig.callbacks = [@note_curve]",
    ]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(example.gin_file or name, bindings, root).compiled
        return play(root, "latest", FINAL_EPISODES, seed=0)["mean_return"]


def learn_sb3(name, seed, curve):
    from sb3_examples import build, mean_return
    from stable_baselines3.common.callbacks import BaseCallback

    example, model = EXAMPLES[name], build(name, seed)

    def evaluate():
        # Environment i has the seed plus i, so each evaluation starts far from the others.
        first_seed = 10_000_000 * seed + 1000 * (len(curve.points) + 1)
        return mean_return(name, model, example.eval_episodes, first_seed)

    class NoteCurve(BaseCallback):
        def _on_rollout_start(self):
            curve.note(model.num_timesteps, evaluate)
            if curve.has_reached_target:
                raise TargetReached

        _on_training_end = _on_rollout_start

        def _on_step(self):
            return True

    with contextlib.suppress(TargetReached):
        model.learn(example.steps, callback=NoteCurve())
        return mean_return(name, model, FINAL_EPISODES, 1_000_000)
    return None


LEARNERS = {"alf_like": learn_alf_like, "sb3": learn_sb3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestant", choices=LEARNERS)
    parser.add_argument("example", choices=EXAMPLES)
    parser.add_argument("seed", type=int)
    options = parser.parse_args()
    curve = Curve(EXAMPLES[options.example])
    final_return = LEARNERS[options.contestant](options.example, options.seed, curve)
    print(json.dumps({"curve": curve.points, "final_return": final_return}))


if __name__ == "__main__":
    main()
