import gc
import json
import sys

import gymnasium
import numpy as np
import psutil
import pytest
import runs
import torch
from batches import advance, as_bits
from gymnasium import spaces

import alf_like
from alf_like import ConfigError, StepType, TrainingError, create_environment
from alf_like.environments._batches import envpool

VECTOR_BACKENDS = ["native", "envpool"]


@pytest.fixture
def short_lived_pools(monkeypatch):
    monkeypatch.setattr(envpool, "_lifetime", lambda size: 10)


def scripted(backend, size=2, info_keys=(), **arguments):
    name = "odd_envs:VectorScripted-v0" if backend == "native" else "odd_envs:Scripted-v0"
    return create_environment(name, size, arguments, info_keys=info_keys, backend=backend)


@pytest.mark.parametrize("limit", [None, 14])
@pytest.mark.parametrize("backend", ["gymnasium", *VECTOR_BACKENDS])
def test_every_transition_is_one_that_gymnasiums_cart_pole_makes(backend, limit, short_lived_pools):
    reference, random = gymnasium.make("CartPole-v1").unwrapped, np.random.default_rng(0)
    lengths, episodes, starts, discounts = [0] * 4, [], [], set()
    with create_environment("CartPole-v1", 4, backend=backend, max_episode_steps=limit) as batch:
        before = batch.current_time_step()
        assert before.is_first().all() and before.env_id.tolist() == [0, 1, 2, 3]
        for _ in range(150):
            actions = random.integers(0, 2, 4)
            assert batch._step(actions) == 4 - before.is_last().sum()
            after = batch.current_time_step()
            for row in range(4):
                names = ("step_type", "reward", "discount", "prev_action")
                found = [getattr(after, name)[row].item() for name in names]
                if before.is_last()[row]:
                    assert found == [StepType.FIRST, 0, 1, 0]
                    starts.append(tuple(after.observation[row].tolist()))
                    lengths[row] = 0
                    continue
                reference.reset()
                reference.state = before.observation[row].double().numpy()
                observation, reward, has_fallen, *_ = reference.step(actions[row])
                np.testing.assert_allclose(after.observation[row], observation, atol=1e-5)
                lengths[row] += 1
                is_last = has_fallen or lengths[row] == limit
                if backend == "envpool" and lengths[row] == limit:
                    has_fallen = False  # EnvPool calls any ending on the last step a time limit.
                assert found == [1 + is_last, reward, not has_fallen, actions[row]]
                if is_last:
                    episodes.append((row, lengths[row], lengths[row], {}))
                    discounts.add(found[2])
            before = after
        assert batch._finished == episodes
    assert discounts == ({0, 1} if limit else {0})
    assert len(set(starts)) == len(starts) > 15 and np.abs(starts).max() <= 0.05


def test_envpool_gets_continuous_actions_on_the_environments_scale():
    reference = gymnasium.make("Pendulum-v1").unwrapped
    reference.reset()
    with create_environment("Pendulum-v1", backend="envpool") as batch:
        cosine, sine, speed = batch.current_time_step().observation[0].tolist()
        reference.state = np.array([np.arctan2(sine, cosine), speed])
        observation, reward, *_ = reference.step(np.array([1.5]))
        step = batch.step([[0.75]])
    np.testing.assert_allclose(step.observation[0], observation, atol=1e-5)
    assert step.reward.item() == pytest.approx(reward, abs=1e-4) and step.prev_action == 0.75


def test_envpools_stand_in_for_no_bounds_is_not_taken_for_bounds():
    extremes = np.finfo(np.float64)
    unbounded = spaces.Box(extremes.tiny, extremes.max, (2,), np.float64)
    assert envpool._with_true_bounds(unbounded) == spaces.Box(-np.inf, np.inf, (2,), np.float64)
    assert envpool._with_true_bounds(spaces.Box(0, 1, (2,))) == spaces.Box(0, 1, (2,))


def test_a_time_limit_holds_even_where_envpool_ignores_it():
    with create_environment("CliffWalking-v1", backend="envpool", max_episode_steps=3) as batch:
        steps = [batch.step([0]) for _ in range(8)]
    assert [step.step_type.item() for step in steps] == [1, 1, 2, 0] * 2
    assert [step.observation.item() for step in steps] == [24, 12, 0, 36] * 2
    assert all(step.discount == 1 for step in steps)


@pytest.mark.parametrize("backend", VECTOR_BACKENDS)
def test_a_limit_of_zero_lifts_the_registered_one(backend):
    for limit, wanted in ((None, 200), (0, None)):
        with create_environment("CartPole-v0", backend=backend, max_episode_steps=limit) as batch:
            assert batch._interface.max_episode_steps == wanted
            step, num_endings = batch.current_time_step(), 0
            for _ in range(220):
                step = batch.step((step.observation @ torch.tensor([0.1, 0.5, 10, 2]) > 0).long())
                num_endings += step.is_last().item()
            assert num_endings == (limit is None)


@pytest.mark.parametrize("backend", VECTOR_BACKENDS)
def test_episodes_follow_from_the_seed_and_a_seeded_reset_from_its_seeds_alone(backend):
    def history(seed, reset_seeds=None):
        with create_environment("CartPole-v1", 2, backend=backend, seed=seed) as batch:
            if reset_seeds:
                advance(batch, seed, 0)
                assert batch.reset(reset_seeds).is_first().all()
            return as_bits(advance(batch, 60, 0))

    assert history(1) == history(1) != history(2)
    assert history(1, [7, 2**40]) == history(30, [7, 2**40]) != history(1, [7, 8])


def test_a_vector_environment_gives_what_its_single_ones_would():
    space = spaces.Dict(arm=spaces.Box(3, 3, (2,)), grip=spaces.Discrete(1, start=5))
    infos = [{"speed": 2, "other": "text"}, {}, {"speed": 5, "is_success": True}]

    def history(backend):
        actions = spaces.MultiDiscrete([2, 3], start=[4, -1])
        arguments = {"infos": infos, "observation_space": space, "action_space": actions}
        with scripted(backend, 2, ["speed"], reward=0.1, **arguments) as batch:
            seen = [(as_bits(advance(batch, 1, seed)), [*batch._finished]) for seed in range(9)]
            env = batch._env.envs[1] if backend == "native" else batch._resumables[1].env
            return seen, np.array(env.unwrapped.actions).tolist()

    assert history("native") == history("gymnasium")
    assert history("native")[0][2][1][0].extras == {"speed": 5, "speed_sum": 7, "SuccessRate": 1}


def test_info_counts_only_for_the_environments_that_report_it():
    with scripted("native", 2, ["speed"], length=1) as batch:
        batch._env.envs[1].unwrapped.infos = [{"speed": 3, "is_success": False}]
        assert batch.step([0, 0]).env_info["speed"].tolist() == [0, 3]
        extras = [episode.extras for episode in batch._finished]
    assert extras == [{}, {"speed": 3, "speed_sum": 3, "SuccessRate": 0}]


def test_envpools_info_is_kept_while_its_pools_are_replaced(short_lived_pools):
    settings = {"backend": "envpool", "info_keys": ["elapsed_step", "env_id"]}
    with create_environment("CartPole-v1", 3, **settings) as batch:
        lengths = torch.zeros(3)
        for step in advance(batch, 100, 0):
            lengths = (lengths + 1) * ~step.is_first()
            assert torch.equal(step.env_info["elapsed_step"], lengths)
            assert step.env_info["env_id"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", np.nan, "environment 1, at step 2 .* non-finite reward nan"),
        ("reward", -1e39, "environment 1, at step 2 .* non-finite reward"),
        ("observation", np.array([np.inf]), "environment 1, at step 2 .* non-finite observation"),
        ("infos", [{}, {"speed": "high"}], r"environment 1, .* info\['speed'\] = 'high'"),
    ],
)
def test_a_bad_value_from_a_vector_environment_is_reported_with_its_place(name, value, message):
    with scripted("native", 3, ["speed"]) as batch:
        batch.step([0, 0, 0])
        setattr(batch._env.envs[1].unwrapped, name, value)
        with pytest.raises(TrainingError, match=message):
            batch.step([0, 0, 0])


@pytest.mark.parametrize(
    ("index", "message"), [(0, r"does not fit .* shape \(2, 4\)"), (1, "one number for each")]
)
def test_a_result_that_is_not_batched_is_reported(index, message):
    with create_environment("CartPole-v1", 2, backend="native") as batch:
        result = list(batch._env.step(np.zeros(2, int)))
        result[index] = result[index][0]
        batch._env.step = lambda actions: result
        with pytest.raises(TrainingError, match=message):
            batch.step([0, 0])


@pytest.mark.parametrize(
    ("backend", "settings", "parameter", "message"),
    [
        ("evnpool", {}, "backend", "Did you mean 'envpool'"),
        ("native", {"num_workers": 2}, "num_workers", "num_workers to 0"),
        ("EnvPool", {"num_workers": 2}, "num_workers", "'num_threads' in env_kwargs"),
        ("Native", {"gym_env_wrappers": [print]}, "gym_env_wrappers", "backend 'gymnasium'"),
        ("native", {"env_name": "Pendulum-v1"}, "backend", "Pendulum-v1 has none"),
        ("native", {"env_name": "Cartpole-v1"}, "env_name", "Did you mean 'CartPole-v1'"),
        ("native", {"env_name": "odd_envs:VectorCounting-v0"}, "backend", "SAME_STEP"),
        ("native", {"env_kwargs": {"lenght": 1}}, "env_kwargs", "argument 'lenght'"),
        ("native", {"env_kwargs": {"num_envs": 3}}, "env_kwargs", "num_parallel_environments"),
        (
            "native",
            {"env_name": "ALE/Pong-v5", "max_episode_steps": 9},
            "max_episode_steps",
            "takes no `max_episode_steps`",
        ),
        ("envpool", {"env_name": "ALE/Pong-v5"}, "env_name", "Did you mean 'Pong-v5'"),
        ("envpool", {"env_name": "TicTacToe-v1"}, "env_name", "several players"),
        ("envpool", {"env_kwargs": {"lenght": 1}}, "env_kwargs", "argument 'lenght'"),
        ("envpool", {"env_kwargs": {"num_threads": "two"}}, "env_kwargs", "has the wrong type.\n"),
        ("envpool", {"env_kwargs": {"batch_size": 1}}, "env_kwargs", "step together"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(backend, settings, parameter, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        create_environment(**{"env_name": "CartPole-v1"} | settings, backend=backend)
    assert refusal.value.parameter == f"create_environment.{parameter}"


def test_a_missing_envpool_is_named_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ConfigError, match=r'pip install .*"\.\[envpool\]"'):
        create_environment("CartPole-v1", backend="envpool")


def test_replaced_and_closed_pools_leave_no_threads(short_lived_pools):
    def use():
        with create_environment("CartPole-v1", 2, backend="envpool") as batch:
            advance(batch, 200, 0)
        return batch

    use()
    gc.collect()
    before, kept = psutil.Process().num_threads(), use()
    runs.wait_until(lambda: kept and psutil.Process().num_threads() <= before, seconds=10)


@pytest.mark.parametrize("backend", VECTOR_BACKENDS)
def test_the_window_follows_the_first_environment(backend, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    import pygame

    with create_environment("CartPole-v1", backend=backend, render_mode="human") as batch:
        first = pygame.surfarray.array3d(pygame.display.get_surface())
        for _ in range(6):
            batch.step([0])
        shown = pygame.surfarray.array3d(pygame.display.get_surface())
        assert np.array_equal(shown.swapaxes(0, 1), batch._render())
    assert not np.array_equal(first, shown)


@pytest.mark.parametrize("backend", VECTOR_BACKENDS)
@pytest.mark.quick_cases(1)
def test_a_run_evaluates_resumes_exactly_and_plays(backend):
    text = f"""
        create_environment.env_name = 'CartPole-v1'
        create_environment.backend = '{backend}'
        TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
        TrainerConfig.evaluate = True
    """
    runs.train("unbroken", text, num_iterations=8)
    runs.train("resumed", text, num_iterations=3)
    runs.train("resumed", text, num_iterations=8)
    unbroken, resumed = runs.status("unbroken"), runs.status("resumed")
    assert resumed["exact_resume"] and resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert resumed["eval"]["Metrics/AverageReturn"] == unbroken["eval"]["Metrics/AverageReturn"] > 5
    played = json.loads(runs.command("play", "--root_dir=resumed").stdout.splitlines()[-1])
    assert played["mean_return"] == played["mean_length"] > 5
    assert alf_like.load_policy("resumed").act(np.zeros(4, np.float32)) in (0, 1)


def test_negative_thread_count_is_refused_before_envpool_aborts():
    with pytest.raises(ConfigError, match="'num_threads' cannot be -1"):
        create_environment("CartPole-v1", env_kwargs={"num_threads": -1}, backend="envpool")


def test_id_with_only_a_vector_environment_names_its_backend(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Only-v0", vector_entry_point="odd_envs:Unused")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(ConfigError, match="backend = 'native'"):
        create_environment("Only-v0")


def test_refusal_of_the_evaluation_environment_says_that_it_is_that_one():
    text = """
        TrainerConfig.algorithm_ctor = @PPOAlgorithm
        create_environment.env_name = 'CartPole-v1'
        create_environment.backend = 'envpool'
        create_environment.env_kwargs = {'num_threads': 1}
        eval/create_environment.backend = 'gymnasium'
    """
    with pytest.raises(ConfigError, match=r"for evaluation, .*'eval/'"):
        runs.train("run", text, num_iterations=1, evaluate=True)
