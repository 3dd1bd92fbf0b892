"""The examples in Stable-Baselines3, with the settings of their gin files as near as it allows.

What differs:
- Its DQN has no double Q, and always uses the Huber loss.
- Its SAC steps the critics before it takes the actor's gradient, and halves their loss.
- It updates its observation statistics at every step, not once an unroll.
- Each library initialises its networks in its own way.
- It resets an environment within a step. We take a filler step, which earns updates too.
"""

import contextlib

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize


def falling(start):
    return LinearSchedule(start, end=0.0, end_fraction=1.0)


def like_ppo_pendulum(env):
    """Our policies act in [-1, 1]. Returns are recorded inside this wrapper, so stay unscaled."""
    scaled = gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return gymnasium.wrappers.TransformReward(scaled, lambda reward: 0.1 * reward)


# Example: (algorithm, environment, their number, what differs from the algorithm's defaults).
SETTINGS = {
    "ppo_cart_pole": (
        sb3.PPO,
        "CartPole-v1",
        8,
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "clip_range": falling(0.2),
            "learning_rate": falling(1e-3),
        },
    ),
    "dqn_cart_pole": (
        sb3.DQN,
        "CartPole-v1",
        1,
        {
            "learning_starts": 1000,
            "buffer_size": 100_000,
            "train_freq": 256,
            "gradient_steps": 128,
            "batch_size": 128,
            "target_update_interval": 256,  # Environment steps, which make 128 updates.
            "exploration_fraction": 0.1,
            "exploration_final_eps": 0.2,
            "max_grad_norm": float("inf"),
            "learning_rate": falling(1e-3),
            "policy_kwargs": {"net_arch": [128, 128]},
        },
    ),
    "ac_cart_pole": (
        sb3.A2C,
        "CartPole-v1",
        8,
        {
            "n_steps": 16,
            "gamma": 0.98,
            "gae_lambda": 0.95,
            "ent_coef": 1e-3,
            "use_rms_prop": False,
            "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-3}},
            "learning_rate": falling(1e-3),
        },
    ),
    "sac_pendulum": (
        sb3.SAC,
        "Pendulum-v1",
        1,
        {
            "learning_starts": 1000,
            "buffer_size": 100_000,
            "batch_size": 128,
            "gamma": 0.98,
            "learning_rate": 1e-3,
            "policy_kwargs": {"net_arch": [100, 100]},
        },
    ),
    "ppo_pendulum": (
        sb3.PPO,
        "Pendulum-v1",
        8,
        {
            "n_steps": 256,
            "batch_size": 128,
            "n_epochs": 10,
            "gamma": 0.95,
            "gae_lambda": 0.9,
            "learning_rate": falling(1e-3),
            "policy_kwargs": {"log_std_init": -0.5},
        },
    ),
    "sac_half_cheetah": (sb3.SAC, "HalfCheetah-v5", 1, {"learning_starts": 10_000}),
}


def environments(name, count, seed=None):
    env_name = SETTINGS[name][1]
    wrapper = like_ppo_pendulum if name == "ppo_pendulum" else None
    envs = make_vec_env(env_name, count, seed, wrapper_class=wrapper)
    is_normalized = name in ("ppo_pendulum", "dqn_cart_pole")
    return VecNormalize(envs, norm_reward=False) if is_normalized else envs


def build(name, seed):
    torch.set_num_threads(1)
    algorithm, _, count, settings = SETTINGS[name]
    return algorithm("MlpPolicy", environments(name, count), seed=seed, device="cpu", **settings)


def mean_return(name, model, episodes, first_seed):
    """Of the greedy policy, with one episode on each of as many new environments."""
    envs = environments(name, episodes, first_seed)
    if isinstance(envs, VecNormalize):
        envs.obs_rms, envs.training = model.get_vec_normalize_env().obs_rms, False
    with contextlib.closing(envs):
        return float(evaluate_policy(model, envs, episodes, deterministic=True)[0])
