"""Every algorithm, on tasks whose answers have a closed form."""

import gymnasium
import numpy as np
import pytest
import runs
import torch
from suite import ALGORITHMS, on_toy

import alf_like
from alf_like import Experience, TensorSpec, TimeStep
from alf_like.algorithms import DqnAlgorithm, SacAlgorithm, Td3Algorithm


def every_algorithm(turn):
    """Of three tasks, `make test` gives all to PPO, and one to each of the rest."""
    quick = {"ppo", *list(ALGORITHMS)[turn::3]}
    return pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, quick.__contains__))


def learn(name, text, patience=1, **settings):
    iterations = patience * ALGORITHMS[name].iterations_to_learn
    run = runs.train("run", text, num_iterations=iterations, **settings)
    return run, alf_like.load_policy("run")


@every_algorithm(0)
def test_time_limit_keeps_bootstrapping(name):
    """TQC is slow to get there, since it drops the quantiles that rise first."""
    text = on_toy(name, "Constant") + f"{ALGORITHMS[name].gamma} = 0.9"
    _, policy = learn(name, text, patience=4 if name == "tqc" else 1)
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("name", runs.slow_unless(ALGORITHMS, {"ppo", "td3"}.__contains__))
def test_time_limit_of_a_tensor_environment_keeps_bootstrapping(name):
    text = f"""{on_toy(name, "Constant")}{ALGORITHMS[name].gamma} = 0.9
        create_environment.env_name = 'tensor_envs:Steady'
    """
    _, policy = learn(name, text)
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(10, abs=0.3)


@every_algorithm(1)
def test_true_ending_stops_bootstrapping(name):
    text = on_toy(name, "Constant", terminates=True) + f"{ALGORITHMS[name].gamma} = 0.9"
    _, policy = learn(name, text)
    # The five steps look alike. Their mean return is 2.6, and TD(0) settles at 1 / (1 - 0.72).
    assert 2.3 < policy.value(np.ones(1, np.float32)) < 4.1


@every_algorithm(2)
def test_delayed_reward_is_credited_and_discounted(name):
    text = on_toy(name, "Cue", delay=1) + f"{ALGORITHMS[name].gamma} = 0.5"
    run, policy = learn(name, text, evaluate=True, eval_interval=10_000, num_eval_episodes=20)
    assert run.eval["Metrics/SuccessRate"] == 1
    assert run.eval["Metrics/AverageReturn"] > 0.9
    assert run.eval["Metrics/InitialValue"] == pytest.approx(0.5, abs=0.12)
    for cue in (-1, 1):
        action = policy.act(np.array([cue, 1], np.float32))
        right = pytest.approx([2 + cue], abs=0.3) if ALGORITHMS[name].continuous else (cue > 0)
        assert action == right


def test_ppo_learns_continuous_actions_on_the_environments_scale():
    text = on_toy("ppo", "Cue") + "create_environment.env_kwargs = {'continuous': True}"
    _, policy = learn("ppo", text)
    actions = [policy.act(np.array([cue, 0], np.float32))[0] for cue in (-1, 1)]
    assert actions == pytest.approx([1, 3], abs=0.3)


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        *((name, "recurrent") for name in ("ppo", "r2d2", "sac")),
        *(pytest.param(name, "recurrent", marks=pytest.mark.slow) for name in ("a2c", "ddpg")),
        pytest.param("ppo", "frames", marks=pytest.mark.slow),
        ("dqn", "frames"),
    ],
)
@pytest.mark.quick_cases(2)
def test_memory_recalls_a_hidden_cue(name, memory):
    entry = ALGORITHMS[name]
    text = {
        "recurrent": f"{entry.memory(8)}TrainerConfig.mini_batch_length = 4",
        "frames": "TrainerConfig.data_transformer_ctor = @FrameStacker",
    }[memory]
    _, policy = learn(name, on_toy(name, "Cue", delay=1, hidden=True) + text)
    env = gymnasium.make("toy_envs:Cue-v0", delay=1, hidden=True, continuous=entry.continuous)
    for seed in range(8):
        policy.reset()
        observation, _ = env.reset(seed=seed)
        policy.value(observation)  # Asking must not count as a step.
        observation, *_ = env.step(policy.act(observation))
        assert env.step(policy.act(observation))[-1]["is_success"]


@pytest.mark.parametrize("name", [n for n, entry in ALGORITHMS.items() if not entry.continuous])
@pytest.mark.quick_cases(6)
def test_illegal_actions_are_never_taken(name):
    """The environment raises on one: in the initial collection, exploration and evaluation."""
    text = f"""{ALGORITHMS[name].small}
        create_environment.env_name = 'toy_envs:Masked-v0'
        create_environment.num_parallel_environments = 100
    """
    run = runs.train("run", text, num_env_steps=3000, evaluate=True, epsilon_greedy=0.5)
    assert run.env_steps >= 3000
    assert run.eval["Metrics/AverageReturn"] == 4


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("a2c", "multi_binary"),
        ("ppo", "multi_discrete"),
        ("ppo", "matrix"),
        ("dqn", "discrete"),
        ("sac", "matrix"),
        ("ddpg", "matrix"),
        ("discrete_sac", "discrete"),
        ("variational_qr_dqn", "discrete"),
    ],
)
@pytest.mark.parametrize("compiles", runs.slow_unless([False, True], lambda compiles: not compiles))
def test_every_kind_of_space_trains_and_plays(name, actions, compiles):
    compiles |= (name, actions) == ("ppo", "multi_discrete")
    text = f"""{ALGORITHMS[name].small}
        create_environment.env_name = 'toy_envs:Everything-v0'
        create_environment.env_kwargs = {{'actions': '{actions}'}}
        TrainerConfig.data_transformer_ctor = [@ObservationNormalizer, @FrameStacker]
        {ALGORITHMS[name].network}.conv_layer_params = [(4, 3, 2)]
    """
    assert runs.train("run", text, num_iterations=4, compile=compiles).compiled == compiles
    env = gymnasium.make("toy_envs:Everything-v0", actions=actions)
    assert env.action_space.contains(alf_like.load_policy("run").act(env.reset(seed=0)[0]))


def transition(observation, action, reward, state=()):
    """One transition, `[2, 1]`, with the same observation before and after."""
    time_step = TimeStep(
        torch.tensor([[1], [1]]),
        torch.tensor([[0.0], [reward]]),
        torch.ones(2, 1),
        observation,
        action,
        torch.zeros(2, 1),
        {},
    )
    return Experience(time_step, action, state, (), torch.tensor([[True], [False]]))


def set_output(network, values):
    with torch.no_grad():
        network.head.weight.zero_()
        network.head.bias.copy_(torch.tensor(values))


@pytest.mark.parametrize(("double_q", "target"), [(False, 1.8), (True, 0.9)])
def test_q_target_uses_only_legal_actions(double_q, target):
    spec = {"action_mask": TensorSpec.discrete([2] * 4)}
    dqn = DqnAlgorithm(spec, TensorSpec.discrete(4), double_q=double_q)
    dqn.td_loss.gamma.value.fill_(0.9)
    set_output(dqn.q_network, [0.0, 50.0, -1.0, 50.0])
    set_output(dqn.target.network, [1.0, 100.0, 2.0, 100.0])
    observation = {"action_mask": torch.tensor([1, 0, 1, 0]).expand(2, 1, 4)}
    batch = transition(observation, torch.zeros(2, 1, dtype=torch.int64), reward=0.0)
    assert dqn.train_step(batch).loss["td"].item() == pytest.approx(target**2)


def test_sac_bootstraps_from_the_smaller_target_critic():
    sac = SacAlgorithm(TensorSpec((1,)), TensorSpec((1,), "float32", -1, 1), initial_log_alpha=-50)
    for critic, value in zip([*sac.critics, *sac.target.network], [1.0, 2.0, 7.0, 5.0]):
        set_output(critic, [value])
    batch = transition(torch.zeros(2, 1, 1), torch.zeros(2, 1, 1), 3.0, sac.initial_state(1))
    losses = sac.train_step(batch).loss
    target = 3 + 0.99 * 5
    assert losses["critic"].item() == pytest.approx((target - 1) ** 2 + (target - 2) ** 2)
    assert losses["actor"].item() == pytest.approx(-1)


def test_discrete_sac_takes_exact_expectations_over_the_legal_actions():
    sac = SacAlgorithm({"action_mask": TensorSpec.discrete([2] * 3)}, TensorSpec.discrete(3))
    values = [[1.0, 9, 2], [2.0, 9, 1], [4.0, 99, 8], [6.0, 99, 7]]
    for critic, value in zip([*sac.critics, *sac.target.network], values):
        set_output(critic, value)
    sac.actor.projection.logits.weight.detach().zero_()
    observation = {"action_mask": torch.tensor([1, 0, 1]).expand(2, 1, 3)}
    action = torch.zeros(2, 1, dtype=torch.int64)
    losses = sac.train_step(transition(observation, action, 3.0, sac.initial_state(1))).loss
    target = 3 + 0.99 * ((4 + 7) / 2 + np.log(2))
    assert losses["critic"].item() == pytest.approx((target - 1) ** 2 + (target - 2) ** 2)
    assert losses["actor"].item() == pytest.approx(-1 - np.log(2))
    surplus = torch.autograd.grad(losses["alpha"].sum(), sac.log_alpha)[0].item()
    assert surplus == pytest.approx(np.log(2) + 0.9 * np.log(0.9) + 0.1 * np.log(0.1))


def test_soft_value_counts_the_entropy_of_every_step_of_an_n_step_return():
    text = f"""{on_toy("discrete_sac", "Constant")}
        SacAlgorithm.temperature = 1.0
        SacAlgorithm.critic_loss_ctor = @NStepTDLoss
        NStepTDLoss.num_steps = 3
        NStepTDLoss.gamma = 0.9
    """
    _, policy = learn("discrete_sac", text)
    soft_value = (1 + 0.9 * np.log(2)) / 0.1
    assert policy.value(np.ones(1, np.float32)) == pytest.approx(soft_value, abs=0.2)


def test_td3_bootstraps_from_the_smaller_critic_and_its_actor_follows_the_first():
    td3 = Td3Algorithm(TensorSpec((1,)), TensorSpec((1,), "float32", -1, 1))
    for critic, value in zip([*td3.critics, *td3.target_critics.network], [2.0, 1.0, 7.0, 5.0]):
        set_output(critic, [value])
    batch = transition(torch.zeros(2, 1, 1), torch.zeros(2, 1, 1), 3.0, td3.initial_state(1))
    info, target = td3.train_step(batch), 3 + 0.99 * 5
    assert info.loss["critic"].item() == pytest.approx((target - 1) ** 2 + (target - 2) ** 2)
    assert info.loss["actor"].item() == pytest.approx(-2)
    assert info.priority.item() == pytest.approx(target - 1)


def test_td3_clips_the_noise_on_its_target_action_and_keeps_it_in_bounds():
    torch.manual_seed(0)
    td3 = Td3Algorithm(TensorSpec((1,)), TensorSpec((1,), "float32", -1, 1))
    actions = td3._target_action(torch.tensor([0.0, 0.9]).expand(10_000, 2))
    assert actions.amin(0).tolist() == pytest.approx([-0.5, 0.4])
    assert actions.amax(0).tolist() == pytest.approx([0.5, 1])
    assert actions[:, 0].std().item() == pytest.approx(0.2, abs=0.01)


def test_each_environment_explores_with_an_epsilon_of_its_own():
    torch.manual_seed(0)
    dqn = DqnAlgorithm(
        TensorSpec((1,)), TensorSpec.discrete(2), rollout_epsilon_greedy=0.5, epsilon_spread=2
    )
    set_output(dqn.q_network, [1.0, 0.0])
    step = TimeStep(*[None] * 3, torch.zeros(3, 1), None, torch.arange(3), {})
    actions = torch.stack([dqn.rollout_step(step, ()).output for _ in range(3000)])
    assert (2 * actions.float().mean(0)).tolist() == pytest.approx([0.5, 0.25, 0.125], abs=0.04)


@pytest.mark.parametrize(
    ("name", "target_entropy"),
    [("sac", -1.0), pytest.param("discrete_sac", 0.4, marks=pytest.mark.slow)],
)
def test_sac_tunes_its_entropy_to_the_target(name, target_entropy):
    text = f"""{on_toy(name, "Cue")}
        SacAlgorithm.target_entropy = {target_entropy}
        SacAlgorithm.initial_log_alpha = -1
        SacAlgorithm.actor_update_period = 1
    """
    runs.train("run", text, num_iterations=700, summary_interval=10)
    entropies = [value for _, value in runs.events("run/train")["values/entropy"]]
    assert np.mean(entropies[-20:]) == pytest.approx(
        target_entropy, abs=0.25 if name == "sac" else 0.05
    )
