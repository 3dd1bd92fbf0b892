"""Hindsight relabelling, against the rules of its tasks."""

import gymnasium
import numpy as np
import pytest
import runs
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from suite import ALGORITHMS, assert_paths_agree, assert_resumes_exactly, train_with_hook

import alf_like
from alf_like import ConfigError, Experience, StepType, TensorSpec, TimeStep, Window
from alf_like.data import Episode, HindsightSampler, ReplayBuffer, save_demonstrations

HINDSIGHT = "TrainerConfig.sampler_ctor = @HindsightSampler\n"
BITS = f"""{ALGORITHMS["dqn"].small}
    create_environment.env_name = 'alf_like/BitFlipping-v0'
    create_environment.env_kwargs = {{'n_bits': 4}}
    {HINDSIGHT}"""


class Walk(gymnasium.Env):
    """It moves one place on in each step, and falls at 6. Its functions take one pair of goals."""

    observation_space = spaces.Dict(
        {k: spaces.Box(0, 9, (1,)) for k in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(float(achieved_goal[0] - desired_goal[0])) - info["effort"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)

    def _observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = 0, self.np_random.choice([4, 9])
        return self._observe(), {}

    def step(self, action):
        self.place += 1
        seen, info = self._observe(), {"effort": abs(float(action[0]))}
        reward = self.compute_reward(*seen.values(), info)
        return seen, reward, self.place in (self.goal, 6), False, info


gymnasium.register("Walk-v0", Walk)
WALK = f"""{ALGORITHMS["sac"].small}
    create_environment.env_name = 'Walk-v0'
    create_environment.info_keys = ['effort']
    {HINDSIGHT}"""


def stored_and_relabelled(text, **settings):
    found = []

    def relabel(trainer):
        buffer = trainer._parts.buffer
        starts = buffer.starts_at(torch.rand(3000))
        found.append(stored := buffer.windows(starts))
        found.append(trainer._parts.agent.sampler.relabel(buffer, starts, stored))

    train_with_hook("run", text, {"end": relabel}, num_iterations=30, **settings)
    return found


def goals(batch):
    return (batch.observation[key][..., 0] for key in ("achieved_goal", "desired_goal"))


def test_goals_come_evenly_from_the_rest_of_the_episode_and_are_paid_by_the_task():
    stored, batch = stored_and_relabelled(WALK + "HindsightSampler.relabel_ratio = 0.6")
    (place, old), (_, goal) = goals(stored), goals(batch)
    chosen = goal[0][(place[0] == 2) & (old[0] == 9)].long()
    shares = torch.bincount(chosen, minlength=10) / len(chosen)
    assert shares.tolist() == pytest.approx([0, 0, 0, *[0.15] * 4, 0, 0, 0.4], abs=0.08)
    valid, effort = batch.valid[0], batch.time_step.env_info["effort"]
    assert (goal[0] == goal[1])[valid].all() and (goal[0] <= old[0])[valid].all()
    torch.testing.assert_close(batch.reward[1, valid], (-(place - goal).abs() - effort)[1, valid])
    ends = ((place == goal) | (place == 6))[1, valid]
    assert torch.equal(batch.discount[1, valid] == 0, ends)
    assert torch.equal(batch.time_step.is_last()[1, valid], ends)
    assert "does not give the rewards" not in runs.log("run")


def test_a_long_window_keeps_the_goals_of_its_other_episodes_and_lifts_the_old_ending():
    text = f"{WALK}HindsightSampler.relabel_ratio = 1\nTrainerConfig.mini_batch_length = 9"
    stored, batch = stored_and_relabelled(text)
    (place, old), (_, goal) = goals(stored), goals(batch)
    is_own = stored.time_step.is_first()[1:].cumsum(0) == 0
    assert torch.equal(goal[1:], torch.where(is_own, goal[0], old[1:]))
    assert (batch.reward[stored.time_step.is_first()] == 0).all()
    reaches_only_the_old = (place == old) & (goal != old)
    assert reaches_only_the_old.any() and (batch.discount[reaches_only_the_old] == 1).all()
    assert batch.time_step.is_last()[reaches_only_the_old].all()
    assert (batch.discount[place == 6] == 0).all()


def test_the_final_goal_is_the_last_that_is_within_reach():
    text = f"""{WALK}HindsightSampler.relabel_ratio = 1
        HindsightSampler.strategy = 'final'
        HindsightSampler.max_look_ahead = 3"""
    stored, batch = stored_and_relabelled(text)
    (place, old), (_, goal) = goals(stored), goals(batch)
    is_expected = goal[0] == torch.minimum(place[0] + 3, old[0].clamp(max=6))
    assert is_expected.float().mean() > 0.9  # The newest episodes have not got that far.


@given(
    st.lists(st.integers(1, 150), min_size=2, max_size=5), st.integers(1, 200), st.integers(9, 400)
)
def test_steps_left_counts_to_the_end_of_the_episode_or_of_the_buffer(lengths, most, size):
    kinds = [kind for n in lengths for kind in (0, *[1] * (n - 1), 2)][:-1]
    step_type = torch.tensor([kinds, [1] * len(kinds)], dtype=torch.int32).T
    spec = Experience(TimeStep(TensorSpec((), "int32"), *[()] * 6), TensorSpec(), (), (), ())
    buffer = ReplayBuffer(spec, 2, size, Window())
    buffer.add(Experience(TimeStep(step_type, *[()] * 6), step_type.float(), (), (), ()))
    positions = torch.arange(int(buffer.first), int(buffer.end))
    rests = (step_type[p // 2 : -1, p % 2].tolist() for p in positions.tolist())
    expected = [min(most, [*rest, StepType.LAST].index(StepType.LAST)) for rest in rests]
    assert buffer.steps_left(positions, most).tolist() == expected


@pytest.mark.parametrize("has_hindsight", [True, False])
def test_only_hindsight_reaches_a_goal_that_chance_never_does(has_hindsight):
    text = f"""create_environment.env_kwargs = {{'n_bits': 14}}
        QNetwork.fc_layer_params = (128,)
        DqnAlgorithm.target_update_period = 20
        Adam.lr = 3e-3
        {"TrainerConfig.sampler_ctor = None" * (not has_hindsight)}"""
    settings = {"evaluate": True, "eval_interval": 10**6, "num_eval_episodes": 50, "compile": True}
    run = runs.train("run", text, "her_bit_flipping", num_env_steps=25_000, **settings)
    success = run.eval["Metrics/SuccessRate"]
    assert run.compiled and (success > 0.9 if has_hindsight else success < 0.1)


N_STEP_AND_PRIORITIES = """TrainerConfig.priority_replay = True
    TrainerConfig.data_transformer_ctor = [@FrameStacker, @ObservationNormalizer]
    TrainerConfig.replay_buffer_length = 25
    {}Algorithm.critic_loss_ctor = @NStepTDLoss
"""


def test_the_compiled_update_matches_eager_code():
    assert_paths_agree(BITS + N_STEP_AND_PRIORITIES.format("Dqn"))


@pytest.mark.parametrize(("text", "name"), [(BITS, "Dqn"), (WALK, "Sac")], ids=["dqn", "sac"])
def test_a_run_resumes_exactly(text, name):
    assert_resumes_exactly(text + N_STEP_AND_PRIORITIES.format(name))


@alf_like.configurable
def closeness(achieved_goal, desired_goal, info):
    return -np.abs(achieved_goal - desired_goal).sum(-1)


def test_offline_data_is_relabelled_by_a_function_of_ones_own():
    seen = {"achieved_goal": np.float32([[0], [1]]), "desired_goal": np.float32([[5], [5]])}
    save_demonstrations("steps.npz", [Episode(seen, [1], [-4], True)])
    text = f"""{ALGORITHMS["dqn"].small}{HINDSIGHT}
        TrainerConfig.offline_data = 'steps.npz'
        HindsightSampler.relabel_ratio = 0.5"""
    with pytest.raises(ConfigError, match="finds no compute_reward"):
        runs.train("run", text, num_iterations=1)
    text += "\nHindsightSampler.compute_reward = @closeness"
    network = runs.train("run", text, num_iterations=150).policy().algorithm.q_network
    asked = {"achieved_goal": torch.zeros(2, 1), "desired_goal": torch.tensor([[5.0], [1.0]])}
    assert network(asked)[0][:, 1].tolist() == pytest.approx([-4, 0], abs=0.1)


def test_a_wrapper_that_changes_the_rewards_is_pointed_out():
    text = f"""{WALK}HindsightSampler.relabel_ratio = 0.2
        create_environment.gym_env_wrappers = [@gymnasium.wrappers.ClipReward]
        gymnasium.wrappers.ClipReward.min_reward = -0.1"""
    runs.train("run", text, num_iterations=2)
    assert "does not give the rewards that the environment gave" in runs.log("run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("create_environment.info_keys = []", "compute_reward reads 'effort'.*info_keys"),
        (
            "create_environment.env_name = 'Pendulum-v1'\ncreate_environment.info_keys = []",
            "needs a Dict observation",
        ),
    ],
)
def test_what_cannot_be_relabelled_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", WALK + text, num_iterations=2)


def test_recorded_episodes_do_not_pass_zeros_for_the_info_that_they_lack():
    seen = {"achieved_goal": np.float32([[0], [1]]), "desired_goal": np.float32([[4], [4]])}
    save_demonstrations("steps.npz", [Episode(seen, [[1.0]], [-4], False)])
    with pytest.raises(ConfigError, match="Recorded episodes have no info"):
        runs.train("run", WALK, offline_data="'steps.npz'", num_iterations=1)


class Priced(Walk):
    """Its goals are numbered from -3, and a goal's reward is its number times `price`."""

    observation_space = spaces.Dict(
        {k: spaces.Discrete(20, start=-3) for k in Walk.observation_space}
    )
    price = 1.0

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.price * desired_goal

    def _observe(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}


gymnasium.register("Priced-v0", Priced)


def test_the_task_is_asked_with_its_own_numbers_and_its_present_attributes():
    text = f"{WALK}create_environment.env_name = 'Priced-v0'"
    _, batch = stored_and_relabelled(text, env_attributes={"price": 2.0})
    goal, valid = batch.observation["desired_goal"] - 3, batch.valid[0]
    assert torch.equal(batch.reward[1, valid], 2.0 * goal[1, valid])


def test_a_function_of_one_pair_is_not_taken_for_a_batched_one_by_chance():
    def first_coordinate(achieved_goal, desired_goal, info):
        return achieved_goal[0]

    goals = {key: TensorSpec((2,)) for key in ("achieved_goal", "desired_goal")}
    sampler = HindsightSampler(relabel_ratio=1, compute_reward=first_coordinate)
    sampler.meet_task(goals, None)
    numbers = TensorSpec((), "int32"), TensorSpec(), TensorSpec()
    spec = Experience(TimeStep(*numbers, goals, (), (), {}), TensorSpec(), (), (), ())
    buffer, seen = ReplayBuffer(spec, 1, 9, Window()), torch.arange(6.0).view(3, 1, 2)
    steps = TimeStep(*torch.ones(3, 3, 1), dict.fromkeys(goals, seen), (), (), {})
    buffer.add(Experience(steps, torch.ones(3, 1), (), (), ()))
    starts = torch.tensor([0])
    assert sampler.relabel(buffer, starts, buffer.windows(starts)).reward.tolist() == [[0], [2]]
