"""What the speed suites train. Each workload is the gin file of its name in this folder."""

import dataclasses
from pathlib import Path

ENDLESS = 10**9  # Environment steps.
BUSY_CART_POLE = "benchmarks.workloads.busy:Busy-v0"


def gin_file(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.gin")


@dataclasses.dataclass(frozen=True)
class Workload:
    """What the peers need to do as alf_like does with the gin file of the same name."""

    algorithm: str
    env_name: str
    layers: list[int]
    settings: dict
    warm_up_updates: int
    num_environments: int = 1
    policy: dict = dataclasses.field(default_factory=dict)  # More of the peers' `policy_kwargs`.
    updates_per_epoch: int = 1  # The peers' PPO counts epochs, not updates.
    iterations_per_summary: int = 1000  # alf_like's default: the fewest that make 1,000 steps.

    @property
    def updates_per_iteration(self):
        return self.updates_per_epoch * self.settings.get("n_epochs", 1)


_REPLAY = {"buffer_size": 100_000, "learning_starts": 500, "train_freq": 1, "gradient_steps": 1}
_DQN = {"batch_size": 64, "target_update_interval": 500, "exploration_initial_eps": 0.05}
WORKLOADS = {
    "ppo": Workload(
        "PPO",
        "CartPole-v1",
        [64, 64],
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        warm_up_updates=64,
        num_environments=8,
        updates_per_epoch=4,
        iterations_per_summary=1,
    ),
    "dqn": Workload("DQN", "CartPole-v1", [128, 128], _REPLAY | _DQN, 550),
    "sac_small": Workload("SAC", "Pendulum-v1", [100, 100], _REPLAY | {"batch_size": 64}, 200),
    "sac_large": Workload("SAC", "Pendulum-v1", [256, 256], _REPLAY | {"batch_size": 256}, 50),
}
# The small QR-DQN has the RL Baselines3 Zoo's quantiles for CartPole. The large ones have the
# peers' defaults: 200 quantiles, and TD3's layers and batch.
_QR_DQN = dataclasses.replace(
    WORKLOADS["dqn"],
    algorithm="QRDQN",
    settings=_REPLAY | _DQN | {"exploration_final_eps": 0.05, "max_grad_norm": 10},
)
ALL_WORKLOADS = WORKLOADS | {
    "dqn_prioritized": WORKLOADS["dqn"],
    "qr_dqn": dataclasses.replace(_QR_DQN, policy={"n_quantiles": 10}),
    "qr_dqn_large": dataclasses.replace(_QR_DQN, policy={"n_quantiles": 200}, warm_up_updates=50),
    "td3": dataclasses.replace(WORKLOADS["sac_small"], algorithm="TD3"),
    "td3_large": dataclasses.replace(WORKLOADS["sac_large"], algorithm="TD3", layers=[400, 300]),
    "tqc": dataclasses.replace(WORKLOADS["sac_large"], algorithm="TQC"),
    "crossq": dataclasses.replace(WORKLOADS["sac_large"], algorithm="CrossQ"),
    "droq": dataclasses.replace(
        WORKLOADS["sac_large"],
        settings=_REPLAY | {"batch_size": 256, "gradient_steps": 20, "policy_delay": 20},
        policy={"dropout_rate": 0.01, "layer_norm": True},
        warm_up_updates=100,
    ),
}
