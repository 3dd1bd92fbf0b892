"""N-step transitions as algorithms get them from replay, and recurrent state across both."""

import gymnasium
import numpy as np
import pytest
import runs
import torch
from suite import ALGORITHMS, on_classic_control, on_toy, train_with_hook
from torch.testing import assert_close
from toy_envs import Constant

from alf_like import nest, ops
from alf_like.algorithms import Transitions


class UnequalPay(Constant):
    """Observes the step of its episode. Every other one that is built pays 100, not 1."""

    built = 0

    def __init__(self, **options):
        super().__init__(**options)
        self.pay = 100 if UnequalPay.built % 2 else 1
        UnequalPay.built += 1

    def _observe(self):
        return np.float32([self.t])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


gymnasium.register("UnequalPay-v0", UnequalPay)


def after_training(text, **settings):
    """The algorithm, and a large batch from its replay."""
    found = []

    def look(trainer):
        found.extend([trainer.algorithm, trainer._parts.buffer.sample(400)])

    train_with_hook("run", text, {"end": look}, **settings)
    return found


def counting(**arguments):
    return f"""{ALGORITHMS["dqn"].small}
        create_environment.env_name = 'UnequalPay-v0'
        create_environment.env_kwargs = {arguments}
        DqnAlgorithm.critic_loss_ctor = @NStepTDLoss
        NStepTDLoss.gamma = 0.9
        TrainerConfig.replay_buffer_length = 10
        TrainerConfig.initial_collect_steps = 0
        TrainerConfig.unroll_length = 1
    """


def test_returns_keep_to_one_environment_and_off_the_write_position():
    dqn, batch = after_training(counting(length=100), num_iterations=25)
    steps = dqn.td_loss.transitions(batch)
    assert set(steps.now.observation.flatten().tolist()) == set(range(15, 22))
    assert (steps.next_observation == steps.now.observation + 3).all()
    assert steps.reward.unique().tolist() == pytest.approx([2.71, 271])
    target = ops.one_step_target(steps.reward, steps.discount, torch.tensor(20.0))
    assert target.min().item() == pytest.approx(17.29)


@pytest.mark.parametrize("terminates", [False, True])
def test_returns_stop_at_the_end_of_their_episode(terminates):
    dqn, batch = after_training(counting(length=4, terminates=terminates), num_iterations=25)
    steps = dqn.td_loss.transitions(batch)
    pay = batch.reward.amax(0)
    columns = (steps.now.observation[..., 0], steps.next_observation[..., 0], steps.reward / pay)
    found = torch.stack([*columns, steps.discount], -1)[steps.now.valid].round(decimals=4)
    goes_on = not terminates
    expected = [
        [0, 3, 2.71, 0.729],
        [1, 4, 2.71, 0.729 * goes_on],
        [2, 4, 1.9, 0.81 * goes_on],
        [3, 4, 1.0, 0.9 * goes_on],
    ]
    assert_close(found.unique(dim=0), torch.tensor(expected))


def frozen(name, more=""):
    return f"""{on_classic_control(name)}{ALGORITHMS[name].memory(5)}{more}
        lr/LinearScheduler.schedule = [(0, 0)]
        TrainerConfig.mini_batch_length = 4
    """


@pytest.mark.parametrize("name", ["dqn", "r2d2", "sac", "discrete_sac", "td3"])
def test_replaying_from_the_stored_state_gives_the_states_of_the_rollout(name):
    algorithm, batch = after_training(frozen(name), num_iterations=30)
    is_first = batch.time_step.is_first()
    assert is_first[1:].any() and not is_first[0].all()
    for leaf in nest.flatten(batch.state):
        assert torch.equal((leaf == 0).all(-1), is_first)
    observation, state, step_type = batch.steps(stop=-1).network_inputs()
    if ALGORITHMS[name].network == "QNetwork":
        state = algorithm.q_network(observation, state, step_type)[1]
    else:
        inputs = observation if name == "discrete_sac" else (observation, batch.action[:-1])
        calls = zip((algorithm.actor, algorithm.critics), (observation, inputs), state)
        state = [network(given, own, step_type)[1] for network, given, own in calls]
    for ours, stored in zip(nest.flatten(state), nest.flatten(batch.state), strict=True):
        assert_close(ours[~is_first[-1]], stored[-1][~is_first[-1]], rtol=0, atol=1e-5)


def test_burn_in_and_look_ahead_give_the_outputs_of_the_rollout():
    more = "DqnAlgorithm.critic_loss_ctor = @NStepTDLoss\nNStepTDLoss.burn_in_steps = 2"
    dqn, batch = after_training(frozen("dqn", more), num_iterations=30)
    network, last = dqn.q_network, batch.time_step.is_last()
    flat = nest.map_structure(lambda leaf: leaf.flatten(0, 1), (batch.observation, batch.state))
    acted = network(*flat)[0].unflatten(0, last.shape)
    # Only the state at the start of the burn-in may be used.
    spoilt = nest.map_structure(lambda x: torch.cat([x[:1], x[1:] + 1]), batch.state)
    observation = batch.observation.clone().requires_grad_()
    time_step = batch.time_step._replace(observation=observation)
    steps = Transitions(batch._replace(state=spoilt, time_step=time_step), 0.9, 3, burn_in=2)
    q, _ = network(*steps.inputs(network))
    assert_close(q, acted[2:5], rtol=0, atol=1e-5)
    ends = torch.where(
        last[3:6, :, None], acted[3:6], torch.where(last[4:7, :, None], acted[4:7], acted[5:8])
    )
    assert_close(steps.at_end(network), ends, rtol=0, atol=1e-5)
    reached = torch.autograd.grad(q.sum(), observation)[0].flatten(1).any(1)
    assert reached.tolist() == [False] * 2 + [True] * 3 + [False] * 3


@pytest.mark.parametrize(("name", "steps"), [("sac", (32, 17)), ("ppo", (16, 16))])
def test_a_memory_is_trained_on_long_windows_by_default(name, steps):
    text = on_toy(name, "Constant") + ALGORITHMS[name].memory(2)
    found = []

    def look(trainer):
        found.append((trainer.config.mini_batch_size, trainer._parts.buffer.window.length))

    train_with_hook("run", text, {"end": look}, num_iterations=8, mini_batch_size=None)
    assert found == [steps] and runs.status("run")["updates"] > 0
