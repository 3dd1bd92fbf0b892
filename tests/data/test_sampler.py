"""A user's sampler: what it draws, weighs and relabels, and what is refused."""

import itertools
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import pretend_gpu
from suite import assert_paths_agree, assert_resumes_exactly, on_toy, train_with_hook
from torch import nn
from toy_images import GRAPH_SAC

import alf_like
from alf_like import AlgStep, ConfigError, LossInfo, TrainingError, Window
from alf_like.core._table import Table
from alf_like.core.specs import TensorSpec
from alf_like.core.time_step import Experience, TimeStep
from alf_like.data import Episode, ReplayBuffer, Sampler, save_demonstrations
from alf_like.optimizers import SGD

PAGE = Path(__file__).parents[2] / "docs" / "extending" / "sampler.md"
RECENT, FINAL_GOAL = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
both_paths = pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)


def numbered(num_envs, length, num_rows):
    """A buffer whose observations are their own positions."""
    number, index = TensorSpec(), TensorSpec((), "int64")
    spec = Experience(TimeStep(index, number, number, index, index, index, {}), index, (), (), ())
    rows = Table(spec, (num_rows + 1, num_envs)).tensors
    rows.observation.copy_(torch.arange((num_rows + 1) * num_envs).view(-1, num_envs))
    buffer = ReplayBuffer(spec, num_envs, length, Window())
    buffer.add(rows)
    return buffer


@given(st.integers(1, 3), st.integers(2, 9), st.integers(2, 30), st.integers(0, 12))
def test_shares_span_the_windows_and_later_steps_stop_at_the_newest(num_envs, length, rows, steps):
    buffer = numbered(num_envs, length, rows)
    expected = list(range(max(0, rows - length) * num_envs, (rows - 1) * num_envs))
    starts = buffer.starts_at((torch.arange(len(expected)) + 0.5) / len(expected))
    assert buffer.windows(starts).observation[0].tolist() == expected
    assert buffer.starts_at(torch.tensor([0.0, 1.0])).tolist() == [expected[0], expected[-1]]
    later = [(min(p // num_envs + steps, rows), p % num_envs) for p in expected]
    found = buffer.read(buffer.later(starts, steps))
    assert found.observation.tolist() == [row * num_envs + env for row, env in later]
    assert found.valid.tolist() == [row < rows for row, _ in later]


@pytest.mark.parametrize("position", [11, 22])
def test_a_step_that_is_overwritten_or_still_to_come_cannot_be_read(position):
    with pytest.raises(TrainingError, match=rf"position \({position}\) outside the stored steps"):
        numbered(2, 4, 10).read(torch.tensor([12, position, 21]))


@alf_like.configurable
class FitReward(alf_like.OffPolicyAlgorithm):
    """Fits one number to the rewards, each of which is its own priority."""

    def __init__(self, observation_spec, action_spec, has_priority=True):
        super().__init__(observation_spec, action_spec)
        self.mean, self.has_priority = nn.Parameter(torch.zeros(())), has_priority
        self.add_optimizer(SGD(0.05))

    def rollout_step(self, time_step, state):
        return AlgStep((time_step.env_id == 0).long())

    def train_step(self, batch):
        reward = batch.reward[1:]
        priority = reward if self.has_priority else None
        return LossInfo((reward - self.mean).square(), extra={"reward": reward}, priority=priority)


def fitting(sampler):
    """Of four environments, the first pays 4 and the others pay 1."""
    return f"""TrainerConfig.algorithm_ctor = @FitReward
        TrainerConfig.sampler_ctor = @{sampler}
        create_environment.env_name = 'toy_envs:Wage-v0'
        create_environment.num_parallel_environments = 4
        TrainerConfig.unroll_length = 3
        TrainerConfig.replay_buffer_length = 8
        TrainerConfig.num_updates_per_train_iter = 20
        TrainerConfig.mini_batch_size = 200
    """


def mean_reward():
    return float(runs.events("run/train")["values/reward"][-1][1])


@alf_like.configurable
class FavourFirst(Sampler):
    """Takes a `share` of the windows from the first environment, and the rest from the second."""

    def __init__(self, share=0.5):
        super().__init__()
        self.share = alf_like.Hyperparameter(share)

    def draw(self, buffer, batch_size):
        is_other = torch.arange(batch_size) >= self.share.value * batch_size
        return super().draw(buffer, batch_size) // 4 * 4 + is_other


@alf_like.configurable
class Corrected(FavourFirst):
    def weights(self, buffer, starts):
        return torch.where(starts % 4 == 0, 0.5, 1.5)


@both_paths
def test_a_sampler_tilts_the_batch_and_its_weights_undo_that(compiles):
    runs.train("run", fitting("Corrected"), num_iterations=4, compile=compiles)
    assert mean_reward() == pytest.approx((4 + 1) / 2)
    assert runs.saved("run")["weights"]["mean"].item() == pytest.approx((4 + 3) / 4, abs=0.01)


@both_paths
def test_its_hyperparameter_follows_a_schedule(compiles):
    text = f"""{fitting("FavourFirst")}FavourFirst.share = @StepScheduler()
        StepScheduler.progress_type = 'iterations'
        StepScheduler.schedule = [(1, 1.0), (2, 0.25)]"""
    runs.train("run", text, num_iterations=2, summary_interval=1, compile=compiles)
    assert [value for _, value in runs.events("run/train")["values/reward"]] == [4, 1.75]


def test_its_hyperparameter_follows_a_live_change():
    def edit(trainer):
        Path("run/live.gin").write_text("FavourFirst.share = 1.0")
        runs.wait_until(lambda: trainer._answer_requests(True) or "Changed at" in runs.log("run"))

    train_with_hook("run", fitting("FavourFirst"), {1: edit}, num_iterations=2, summary_interval=1)
    assert [value for _, value in runs.events("run/train")["values/reward"]] == [2.5, 4]


@alf_like.configurable
class CountingSampler(Sampler):
    count = 0

    def start(self, buffer, batch_size):
        self.rng = np.random.default_rng(0)

    def prepare(self, buffer):
        self.count += self.rng.random()


def test_state_that_no_checkpoint_holds_is_named():
    runs.train("run", fitting("CountingSampler"), num_iterations=1)
    assert "The sampler's attribute 'count' changes in training" in runs.log("run")
    assert re.search(r"'rng' changes .* the global np\.random", runs.log("run"))


@alf_like.configurable
class Rebinding(Sampler):
    def start(self, buffer, batch_size):
        self.register_buffer("count", torch.zeros(()))

    def draw(self, buffer, batch_size):
        self.count = self.count + 1
        return super().draw(buffer, batch_size)


def test_a_buffer_that_is_assigned_to_should_be_changed_in_place():
    with pytest.raises(ConfigError, match=r"'count' of Rebinding; .* change it in place"):
        runs.train("run", fitting("Rebinding"), num_iterations=20, compile=True)


@alf_like.configurable
class GreedySampler(Sampler):
    """Of two uniform draws, takes the one that last had the higher priority."""

    def start(self, buffer, batch_size):
        self.register_buffer("priority", torch.zeros(buffer.capacity))

    def draw(self, buffer, batch_size):
        one, other = super().draw(buffer, 2 * batch_size).view(2, -1)
        is_higher = self.priority[one % buffer.capacity] > self.priority[other % buffer.capacity]
        return torch.where(is_higher, one, other)

    def update(self, buffer, starts, priority, valid):
        self.priority[starts % buffer.capacity] = priority


@both_paths
def test_a_sampler_learns_from_priorities(compiles):
    runs.train(
        "run", fitting("GreedySampler"), num_iterations=5, summary_interval=1, compile=compiles
    )
    assert mean_reward() == pytest.approx(4 - 3 * 0.75**2, abs=0.1)


@both_paths
def test_its_state_resumes_exactly(compiles):
    text = f"{fitting('GreedySampler')}TrainerConfig.num_updates_per_train_iter = 1"
    assert_resumes_exactly(f"{text}\nTrainerConfig.mini_batch_size = 5", compile=compiles)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["Corrected", "GreedySampler"])
def test_it_stays_on_the_cpu_beside_an_algorithm_on_a_gpu(sampler):
    with pretend_gpu():
        assert runs.train("run", fitting(sampler), num_iterations=1, device="'cuda'").updates == 20


def test_a_state_that_no_longer_fits_starts_afresh():
    runs.train("run", fitting("GreedySampler"), num_iterations=1)
    runs.train("run", fitting("GreedySampler"), num_iterations=2, replay_buffer_length=12)
    assert "not exact: the sampler's saved state does not fit" in runs.log("run")


@alf_like.configurable
class Doubling(Sampler):
    compiles = False

    def relabel(self, buffer, starts, batch):
        reward = torch.from_numpy(np.multiply(batch.reward.numpy(), 2))
        return batch._replace(time_step=batch.time_step._replace(reward=reward))


@both_paths
def test_numpy_relabels_both_buffers_and_priorities_follow_the_new_rewards(compiles):
    shown = Episode(np.ones((4, 1)), np.zeros(3), np.full(3, 10.0), terminated=False)
    save_demonstrations("shown.npz", [shown])
    settings = {"priority_replay": True, "priority_replay_alpha": 1, "priority_replay_eps": 2}
    text = f"{fitting('Doubling')}TrainerConfig.demonstrations = 'shown.npz'"
    run = runs.train("run", text, num_iterations=1, compile=compiles, **settings)
    assert run.compiled == compiles
    online = (8 * (8 + 2) + 3 * 2 * (2 + 2)) / ((8 + 2) + 3 * (2 + 2))
    assert mean_reward() == pytest.approx(0.25 * 20 + 0.75 * online, abs=0.4)


def test_demonstrations_take_their_share_from_a_sampler_that_draws():
    shown = Episode(np.ones((4, 1)), np.zeros(3), np.full(3, 10.0), terminated=False)
    save_demonstrations("shown.npz", [shown])
    text = f"{fitting('FavourFirst')}TrainerConfig.demonstrations = 'shown.npz'"
    runs.train("run", text, num_iterations=1)
    assert mean_reward() == pytest.approx(0.25 * 10 + 0.75 * 2.5, abs=0.15)


@alf_like.configurable
class Faulty(Sampler):
    """Gives what `fault` says, once the buffer has dropped `since` steps."""

    def __init__(self, fault="", since=0):
        super().__init__()
        self.fault, self.since = fault, since
        if fault == "parameter":
            self.scale = nn.Parameter(torch.ones(()))

    def draw(self, buffer, batch_size):
        starts, is_due = super().draw(buffer, batch_size), buffer.first >= self.since
        if self.fault == "array":
            starts = buffer.starts_at(np.zeros(batch_size))
        if self.fault == "read":
            starts = starts + 0 * buffer.read(starts + 100 * is_due).time_step.env_id
        return {
            "floats": starts.float(),
            "column": starts[:, None],
            "old": starts - buffer.first * is_due,
            "new": starts + is_due,
        }.get(self.fault, starts)

    def weights(self, buffer, starts):
        negative = 1 - 2.0 * (buffer.first >= self.since).expand(len(starts))
        return {"negative": negative, "number": 1.0}.get(self.fault, torch.ones(len(starts)))

    def relabel(self, buffer, starts, batch):
        wrong = {"time_step": batch.time_step, "short": batch._replace(action=batch.action[1:])}
        return wrong.get(self.fault, batch)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("floats", r"Faulty.draw must .* int64 of shape \(200,\), not float32 of shape \(200,\)"),
        ("column", r"not int64 of shape \(200, 1\)"),
        ("array", "starts_at takes a tensor of shares, .* not ndarray.*from_numpy"),
        ("number", "Faulty.weights must .* not a float"),
        ("time_step", "Faulty.relabel must return an Experience"),
        ("short", r"'action' was int64 of shape \(2, 200\) and is now int64 of shape \(1, 200\)"),
        ("parameter", "Faulty.scale is a parameter"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(fault, message):
    with pytest.raises(ConfigError, match=message):
        runs.train("run", f"{fitting('Faulty')}Faulty.fault = '{fault}'", num_iterations=1)


FAULTS = {
    "old": "Faulty.draw gave a position.* at which no stored window starts",
    "new": "Faulty.draw gave a position.* at which no stored window starts",
    "negative": "Faulty.weights gave a number.* that is negative",
    "read": "buffer.read got a position.* outside the stored steps",
}


@pytest.mark.parametrize(
    ("fault", "compiles"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case[1] and case[0] != "old"))
        for case in itertools.product(FAULTS, (False, True))
    ],
)
def test_a_bad_value_in_mid_run_stops_it(fault, compiles):
    text = f"{fitting('Faulty')}Faulty.fault = '{fault}'\nFaulty.since = 1"
    with pytest.raises(TrainingError, match=FAULTS[fault]):
        runs.train("run", text, num_iterations=4, compile=compiles)
    assert runs.status("run")["iteration"] == 2


@alf_like.configurable
class Early(Sampler):
    def __init__(self, buffer):
        super().__init__()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fitting("FavourFirst") + "TrainerConfig.priority_replay = True", "FavourFirst.draw"),
        (
            fitting("GreedySampler") + "TrainerConfig.demonstrations = 'shown.npz'",
            "GreedySampler.update would",
        ),
        (fitting("GreedySampler") + "FitReward.has_priority = False", "GreedySampler.update needs"),
        (fitting("Early"), "constructor gets no `buffer`"),
        (fitting("GreedySampler()"), "sampler_ctor must be a class of Sampler"),
        (on_toy("ppo", "Cue") + "TrainerConfig.sampler_ctor = @GreedySampler", "take each once"),
    ],
    ids=["priorities", "demonstrations", "no_priority", "constructor", "built", "epochs"],
)
def test_what_cannot_work_is_refused(text, message):
    save_demonstrations("shown.npz", [Episode(np.ones((4, 1)), np.zeros(3), np.ones(3), True)])
    with pytest.raises(ConfigError, match=message):
        runs.train("run", text, num_iterations=1)


@alf_like.configurable
class Newest(Sampler):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def draw(self, buffer, batch_size):
        return buffer.starts_at(torch.ones(batch_size)) - self.shift


@pytest.mark.slow
def test_whole_episodes_are_drawn_from_their_first_steps_only():
    text = f"{GRAPH_SAC}GraphSacAlgorithm.replay = 'episodes'\nTrainerConfig.sampler_ctor = @Newest"
    assert runs.train("run", text, num_iterations=12).updates > 0
    text += "\nNewest.shift = 2\nTrainerConfig.initial_collect_steps = 40"
    with pytest.raises(TrainingError, match="that begins none"):
        runs.train("shifted", text, num_iterations=12)


class Bits(gymnasium.Env):
    """Each action flips one bit, or none. The reward is 0 at the goal, and -1 elsewhere."""

    def __init__(self, size=12):
        bits = gymnasium.spaces.Box(0, 1, (size,))
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space, self.size = gymnasium.spaces.Discrete(size + 1), size

    def _observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.bits = np.abs(self.bits - (np.arange(self.size) == action), dtype=np.float32)
        is_there = bool((self.bits == self.goal).all())
        return self._observe(), is_there - 1.0, False, False, {"is_success": is_there}


gymnasium.register("Bits-v0", Bits, max_episode_steps=12)
BITS = """TrainerConfig.algorithm_ctor = @DqnAlgorithm
    create_environment.env_name = 'Bits-v0'
    create_environment.num_parallel_environments = 4
    DqnAlgorithm.critic_loss_ctor = @NStepTDLoss
    NStepTDLoss.num_steps = 2
    NStepTDLoss.gamma = 0.9
    TrainerConfig.priority_replay = True
"""


@pytest.fixture
def final_goal():
    """The relabelling sampler of the docs."""
    namespace = {"__name__": "sampler_page"}
    exec(FINAL_GOAL, namespace)
    return namespace["FinalGoal"]


def test_a_sampler_reads_the_end_of_each_windows_episode(final_goal):
    found = []
    keep = {"end": lambda trainer: found.append(trainer._parts.buffer)}
    text = f"{BITS}TrainerConfig.sampler_ctor = @FinalGoal\nTrainerConfig.replay_buffer_length = 50"
    train_with_hook("run", text, keep, num_iterations=3, initial_collect_steps=300)
    (buffer,) = found
    torch.manual_seed(0)
    starts = Sampler().draw(buffer, 400)
    stored = buffer.windows(starts)
    batch = final_goal().relabel(buffer, starts, stored)
    is_changed = (batch.observation["desired_goal"] != stored.observation["desired_goal"]).any(-1)
    assert is_changed[0].float().mean() == pytest.approx(0.5, abs=0.07)
    # Each episode has 13 rows, and the newest row may lie before the end of one.
    rows = (starts // 4 // 13 * 13 + 12).clamp(max=buffer.count)
    final = buffer.read(rows * 4 + starts % 4).observation["achieved_goal"]
    assert (batch.observation["desired_goal"] == final).all(-1)[:, is_changed[0]].all()


@pytest.mark.slow
def test_relabelling_compiles_and_resumes_exactly(final_goal):
    text = f"""{BITS}TrainerConfig.sampler_ctor = @FinalGoal
        QNetwork.fc_layer_params = (16,)
        TrainerConfig.initial_collect_steps = 40
        TrainerConfig.replay_buffer_length = 20"""
    assert_paths_agree(text)
    assert_resumes_exactly(text, compile=True)


@pytest.mark.slow
def test_relabelling_reaches_goals_that_chance_does_not(final_goal):
    text = f"""{BITS}QNetwork.fc_layer_params = (256,)
        Adam.lr = 2e-3
        DqnAlgorithm.rollout_epsilon_greedy = 0.2"""
    settings = {"num_iterations": 15_000, "compile": True, "evaluate": True}
    settings |= {"num_eval_episodes": 50, "eval_interval": 10**6}
    plain = runs.train("plain", text, **settings)
    relabelled = runs.train("relabelled", text, sampler_ctor="@FinalGoal", **settings)
    assert plain.eval["Metrics/SuccessRate"] < 0.1
    assert relabelled.eval["Metrics/SuccessRate"] > 0.7


@pytest.mark.slow
def test_the_docs_script_is_short_and_resumes_exactly_in_a_new_process():
    assert len(RECENT.splitlines()) <= 15
    seeded = RECENT.replace("sampler_ctor=", "random_seed=0, compile=True, sampler_ctor=")
    Path("unbroken.py").write_text(seeded.replace('"a"', '"unbroken"'))
    Path("resumed.py").write_text(seeded)
    Path("stopped.py").write_text(seeded.replace("2000", "1500"))
    for script in ("unbroken.py", "stopped.py", "resumed.py"):
        result = runs.python(script)
        assert result.returncode == 0, result.stderr
    assert runs.status("a")["exact_resume"] and "eagerly" not in runs.log("a")
    assert runs.status("a")["weights_sha256"] == runs.status("unbroken")["weights_sha256"]


def test_the_docs_sampler_draws_recent_steps_by_a_power_law():
    namespace = {}
    exec(RECENT.partition("alf_like.train(")[0], namespace)
    torch.manual_seed(0)
    counts = namespace["Recent"]().draw(numbered(1, 5, 15), 20_000).bincount()
    expected = [0] * 10 + [((n + 1) / 4) ** 4 - (n / 4) ** 4 for n in range(4)]
    assert (counts / 20_000).tolist() == pytest.approx(expected, abs=0.01)
