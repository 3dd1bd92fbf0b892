"""The algorithms that the shared suites run. A new algorithm joins them all by a line here."""

import dataclasses

import runs
import torch

import alf_like


@dataclasses.dataclass(frozen=True)
class Entry:
    """`small` is a quick set-up with a schedule in it. `gamma` names the discount's parameter."""

    small: str
    gamma: str
    continuous: bool = False
    iterations_to_learn: int = 300


_RATE = """
    Adam.lr = @lr/LinearScheduler()
    lr/LinearScheduler.progress_type = 'percent'
    lr/LinearScheduler.schedule = [(0, 1e-2), (1, 1e-3)]
"""
_ACTOR_CRITIC = """
    ActorDistributionNetwork.fc_layer_params = (16,)
    ValueNetwork.fc_layer_params = (16,)
    create_environment.num_parallel_environments = 4
"""
_REPLAY = """
    create_environment.num_parallel_environments = 2
    TrainerConfig.initial_collect_steps = 20
    TrainerConfig.unroll_length = 2
    TrainerConfig.mini_batch_size = 64
"""

ALGORITHMS = {
    "a2c": Entry(
        f"""TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        TrainerConfig.unroll_length = 6
        ActorCriticLoss.entropy_regularization = 0.01
        {_ACTOR_CRITIC}{_RATE}""",
        "ActorCriticLoss.gamma",
        iterations_to_learn=500,
    ),
    "ppo": Entry(
        f"""TrainerConfig.algorithm_ctor = @PPOAlgorithm
        TrainerConfig.unroll_length = 12
        TrainerConfig.mini_batch_size = 20
        TrainerConfig.num_updates_per_train_iter = 2
        {_ACTOR_CRITIC}{_RATE}""",
        "PPOLoss.gamma",
        iterations_to_learn=80,
    ),
    "dqn": Entry(
        f"""TrainerConfig.algorithm_ctor = @DqnAlgorithm
        QNetwork.fc_layer_params = (16,)
        DqnAlgorithm.target_update_period = 3
        DqnAlgorithm.rollout_epsilon_greedy = @epsilon/LinearScheduler()
        epsilon/LinearScheduler.progress_type = 'iterations'
        epsilon/LinearScheduler.schedule = [(0, 1.0), (20, 0.3)]
        {_REPLAY}{_RATE}""",
        "OneStepTDLoss.gamma",
        iterations_to_learn=500,
    ),
    "sac": Entry(
        f"""TrainerConfig.algorithm_ctor = @SacAlgorithm
        ActorDistributionNetwork.fc_layer_params = (16,)
        CriticNetwork.joint_fc_layer_params = (32, 32)
        SacAlgorithm.target_update_tau = 0.5
        SacAlgorithm.actor_update_period = 2
        SacAlgorithm.initial_log_alpha = -5
        {_REPLAY}{_RATE}""",
        "OneStepTDLoss.gamma",
        continuous=True,
        iterations_to_learn=500,
    ),
}


def on_toy(name, task, **arguments):
    """The gin text for an algorithm on a task of toy_envs.py."""
    entry = ALGORITHMS[name]
    return f"""{entry.small}
        create_environment.env_name = 'toy_envs:{task}-v0'
        create_environment.env_kwargs = {arguments | {"continuous": entry.continuous}}
    """


def on_classic_control(name):
    entry = ALGORITHMS[name]
    return f"""{entry.small}
        create_environment.env_name = '{"Pendulum-v1" if entry.continuous else "CartPole-v1"}'
        create_environment.max_episode_steps = 15
    """


def assert_equal_trees(ours, theirs, path="", **tolerance):
    """Equal bits, or with `rtol` and `atol`, floats that are close."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_equal_trees(ours[key], theirs[key], f"{path}/{key}", **tolerance)
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), path
        for key, pair in enumerate(zip(ours, theirs)):
            assert_equal_trees(*pair, f"{path}/{key}", **tolerance)
    elif isinstance(ours, torch.Tensor):
        limits = tolerance or {"rtol": 0, "atol": 0}
        torch.testing.assert_close(ours, theirs, msg=lambda text: f"{path}: {text}", **limits)
    else:
        assert ours == theirs, path


@alf_like.configurable
class Hook(alf_like.Callback):
    """Calls whatever a test has put into `Hook.actions`, with the trainer."""

    actions = {}

    def on_start(self, trainer):
        self.actions.get("start", lambda _: None)(trainer)

    def on_iteration(self, trainer):
        for key in ("every", trainer.progress.iteration):
            self.actions.get(key, lambda _: None)(trainer)

    def on_end(self, trainer):
        self.actions.get("end", lambda _: None)(trainer)


def train_with_hook(root, text, actions, **settings):
    Hook.actions = actions
    try:
        return runs.train(root, f"import suite\n{text}", callbacks="[@Hook()]", **settings)
    finally:
        Hook.actions = {}
