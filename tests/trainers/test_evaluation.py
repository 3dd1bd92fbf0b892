import subprocess
import sys

import numpy as np
import pytest
import runs
from suite import ALGORITHMS, on_classic_control, on_toy, train_with_hook

import alf_like
from alf_like import ConfigError


def test_parallel_evaluation_does_not_favour_short_episodes():
    text = f"""{ALGORITHMS["a2c"].small}
        create_environment.env_name = 'toy_envs:ShortOrLong-v0'
        eval/create_environment.num_parallel_environments = 16
    """
    runs.train(
        "run", text, num_iterations=100, evaluate=True, eval_interval=1, num_eval_episodes=16
    )
    means = [value for _, value in runs.events("run/eval")["Metrics/AverageReturn"]]
    assert len(means) == 100 and np.mean(means) == pytest.approx(50.5, abs=4)


def test_eval_scope_sets_another_environment_and_an_endless_one_is_cut_off():
    text = on_toy("a2c", "Constant") + "eval/create_environment.env_kwargs = {'length': -1}"
    run = runs.train("run", text, num_iterations=1, evaluate=True, max_eval_episode_steps=30)
    assert run.eval["Metrics/AverageEpisodeLength"] == run.eval["Metrics/AverageReturn"] == 30
    assert "cut off" in runs.log("run")


def test_evaluation_environment_with_other_spaces_is_refused():
    text = on_toy("a2c", "Constant") + "eval/create_environment.env_name = 'toy_envs:Cue-v0'"
    with pytest.raises(ConfigError, match=r"shape \(2,\).* in training.* shape \(1,\)"):
        runs.train("run", text, num_iterations=1, evaluate=True)


def test_epsilon_greedy_is_the_chance_of_sampling():
    text = on_toy("dqn", "Cue") + "DqnAlgorithm.rollout_epsilon_greedy = 1.0"
    settings = {"evaluate": True, "eval_interval": 999, "num_eval_episodes": 600}
    run = runs.train("run", text, num_iterations=100, epsilon_greedy=0.5, **settings)
    assert run.eval["Metrics/SuccessRate"] == pytest.approx(0.75, abs=0.06)


def test_best_checkpoint_survives_a_resume_and_the_retention_limit(monkeypatch):
    scores = [0.1, 0.9, 0.3, 0.2, 0.5, 0.4, 0.1]
    results = ({"Metrics/AverageReturn": score} for score in scores)
    monkeypatch.setattr(
        "alf_like.trainers._stages.playing.evaluation_metrics", lambda _: next(results)
    )
    settings = {"evaluate": True, "eval_interval": 1, "num_checkpoints": 100, "keep_checkpoints": 2}
    for budget in (4, 7):
        runs.train("run", on_classic_control("a2c"), num_iterations=budget, **settings)
    assert alf_like.load_policy("run", "best").iteration == 2
    assert alf_like.load_policy("run", 6).iteration == 6
    with pytest.raises(ConfigError, match="one of: 2, 6, 7"):
        alf_like.load_policy("run", 5)


def test_policy_loaded_in_a_new_process_keeps_the_observation_statistics():
    text = f"""{on_toy("ppo", "Cue", offset=1000.0)}
        TrainerConfig.data_transformer_ctor = @ObservationNormalizer"""
    run = runs.train("run", text, num_iterations=30, evaluate=True, eval_interval=99)
    assert run.eval["Metrics/SuccessRate"] == 1
    script = """if True:
        import numpy, alf_like
        policy = alf_like.load_policy("run")
        print([policy.act(numpy.array([1000 + cue, 1000.0])) for cue in (-1, 1, 1, -1)])
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "[0, 1, 1, 0]"


def test_loaded_policy_keeps_the_bindings_of_functions_that_it_calls():
    text = f"""{on_toy("sac", "Cue")}
        NormalProjectionNetwork.std_transform = @clipped_exp
        clipped_exp.clip_value_max = -15
    """
    train_with_hook("run", text, {}, num_iterations=1)
    policy = alf_like.load_policy("run")
    policy.algorithm.predict_step = policy.algorithm.rollout_step
    assert np.ptp([policy.act(np.ones(2, np.float32)) for _ in range(10)]) < 1e-5


def test_policy_refuses_an_observation_of_another_shape():
    runs.train("run", on_classic_control("a2c"), num_iterations=1)
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        alf_like.load_policy("run").act(np.zeros((2, 4)))
