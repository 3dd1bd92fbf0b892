"""The trainings that RLtools and rejax do too. Each is also the gin file of its name."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Training:
    """What a peer needs to do as alf_like does with the gin file. The rest is its defaults."""

    peer: str
    algorithm: str
    env_name: str
    env_steps: int
    updates: int
    settings: dict


TRAININGS = {
    "pendulum_ppo": Training(
        "rltools",
        "PPO",
        "Pendulum-v1",
        env_steps=303_104,
        updates=2368,
        settings={
            "STEP_LIMIT": 73,  # It makes one iteration more than this.
            "N_ENVIRONMENTS": 4,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024,
            "BATCH_SIZE": 256,
            "N_EPOCHS": 2,
            "GAMMA": 0.9,
        },
    ),
    "pendulum_sac": Training(
        "rltools",
        "SAC",
        "Pendulum-v1",
        env_steps=10_000,
        updates=9900,
        settings={"STEP_LIMIT": 10_000, "ACTOR_BATCH_SIZE": 100, "CRITIC_BATCH_SIZE": 100},
    ),
    "cart_pole_ppo": Training(
        "rejax",
        "PPO",
        "CartPole-v1",
        env_steps=512_000,
        updates=16_000,
        settings={
            "num_envs": 4,
            "num_steps": 128,
            "num_minibatches": 4,
            "num_epochs": 4,
            "agent_kwargs": {"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        },
    ),
}
