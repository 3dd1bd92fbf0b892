"""The examples that the `learning` suite trains, with their budgets and targets."""

import dataclasses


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
    "ray_r2d2_masked_cart_pole": Example(150_000, 400),
    "r2d2_without_memory": control(
        "r2d2_masked_cart_pole", 150_000, 100, "QNetwork.lstm_hidden_size = None"
    ),
    "ppo_without_memory": control(
        "ppo_lstm_masked_cart_pole",
        150_000,
        100,
        "ActorDistributionNetwork.lstm_hidden_size = None",
        "ValueNetwork.lstm_hidden_size = None",
    ),
    "r2d3_without_demonstrations": control(
        "r2d3_deep_chain", 50_000, 0.9, "TrainerConfig.demonstrations = []"
    ),
    "rainbow_minatar_breakout": Example(500_000, 10, seeds=(0,)),
}
