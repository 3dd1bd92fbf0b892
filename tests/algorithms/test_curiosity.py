"""RND and ICM, where chance does not find the reward."""

import pytest
import runs
import torch
from suite import ALGORITHMS, assert_paths_agree, assert_resumes_exactly, on_classic_control

from alf_like import Experience, TensorSpec, TimeStep
from alf_like.algorithms import ICM, RND

CLASSES = {"a2c": "ActorCritic", "ppo": "PPO", "pqn": "Pqn", "dqn": "Dqn", "sac": "Sac"}
CLASSES |= {"td3": "Td3", "tqc": "Tqc", "crossq": "CrossQ"}


def curious(name, kind):
    return f"""{CLASSES[name]}Algorithm.intrinsic_reward_ctor = @{kind}
        {kind}.fc_layer_params = (16,)
        {kind}.embedding_size = 8
        {kind}.optimizer = @Adam()
    """


@pytest.mark.parametrize("kind", ["RND", "ICM", None])
def test_only_curiosity_opens_a_lock_that_chance_does_not(kind):
    text = f"""TrainerConfig.algorithm_ctor = @PPOAlgorithm
        create_environment.env_name = 'alf_like/DeepChain-v0'
        create_environment.env_kwargs = {{'length': 18}}
        create_environment.backend = 'tensor'
        TrainerConfig.unroll_length = 38
        TrainerConfig.num_updates_per_train_iter = 4
        PPOLoss.entropy_regularization = 0.01
        PPOLoss.gamma = 0.9
        Adam.lr = 2e-3
        {f"PPOAlgorithm.intrinsic_reward_ctor = @{kind}" if kind else ""}"""
    runs.train("run", text, num_env_steps=30_000, summary_interval=1, compile=True)
    best = max(value for _, value in runs.events("run/train")["Metrics/AverageReturn"])
    assert best > 0.8 if kind else best == 0


def transitions(before, action, later):
    def steps(observation):
        time_step = TimeStep(*[None] * 3, observation[None], None, None, {})
        return Experience(time_step, action[None], (), (), torch.ones(1, len(action), dtype=bool))

    return steps(before), steps(later)


def fit(module, draw, count):
    optimizer = torch.optim.Adam(module.parameters(), 3e-3)
    for _ in range(count):
        optimizer.zero_grad()
        module.loss(*draw()).mean().backward()
        optimizer.step()


def test_rnd_pays_about_its_weight_at_first_and_then_only_where_it_has_not_been():
    torch.manual_seed(0)
    rnd, places, action = (
        RND(TensorSpec((6,)), TensorSpec.discrete(2)),
        torch.eye(6),
        torch.zeros(6),
    )
    everywhere = transitions(places, action, places)
    with torch.no_grad():
        rnd.observe(*everywhere)
    assert rnd.reward(*everywhere).square().mean().item() == pytest.approx(1)
    fit(rnd, lambda: transitions(places[:5], action[:5], places[:5]), 100)
    bonus = rnd.reward(*everywhere)[0]
    assert bonus[5] > 100 * bonus[:5].max()


def test_a_centered_bonus_keeps_its_differences_and_has_no_mean_over_the_valid_steps():
    now, after = transitions(torch.eye(6), torch.zeros(6), torch.eye(6))
    now.valid[0, 0] = False
    bonuses = []
    for centered in (False, True):
        torch.manual_seed(0)
        bonuses.append(RND(TensorSpec((6,)), TensorSpec(), centered=centered).reward(now, after)[0])
    torch.testing.assert_close(bonuses[1], bonuses[0] - bonuses[0][1:].mean())


@pytest.mark.parametrize("spec", [TensorSpec.discrete([2, 3]), TensorSpec((2,), "float32", -1, 1)])
def test_icm_is_surprised_by_another_outcome_and_not_by_noise_that_no_action_moves(spec):
    torch.manual_seed(0)
    icm = ICM(TensorSpec((3,)), spec, embedding_size=4)

    def draw(sign=1):
        action = torch.rand(128, 2) * torch.tensor([2, 3])
        action = action.long() if spec.is_discrete else action - 1
        noise = torch.randn(2, 128, 1)
        later = torch.cat([sign * (action + 1.0), noise[1]], 1)
        return transitions(torch.cat([0 * action, noise[0]], 1), action, later)

    fit(icm, draw, 300)
    assert icm.reward(*draw(-1)).mean() > 20 * icm.reward(*draw()).mean()


@pytest.mark.parametrize(("name", "kind"), [("ppo", "RND"), ("dqn", "ICM")])
@pytest.mark.quick_cases(1)
def test_the_compiled_bonus_matches_eager_code(name, kind):
    text = on_classic_control(name) + curious(name, kind) + "Adam.eps = 1e-3"
    assert_paths_agree(text, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["RND", "ICM"])
@pytest.mark.parametrize("name", runs.slow_unless(CLASSES, {"ppo", "sac"}.__contains__))
@pytest.mark.quick_cases(2)
def test_a_curious_run_resumes_exactly(name, kind):
    assert_resumes_exactly(on_classic_control(name) + curious(name, kind))


@pytest.mark.parametrize("kind", ["RND", "ICM"])
def test_every_kind_of_space_has_a_bonus(kind):
    text = f"""{ALGORITHMS["ppo"].small}{curious("ppo", kind)}
        create_environment.env_name = 'toy_envs:Everything-v0'"""
    runs.train("run", text, num_iterations=1)
    assert 0.03 < runs.events("run/train")["values/intrinsic_reward"][0][1] <= 0.1
