import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import runs
import torch
from PIL import Image
from suite import ALGORITHMS, SUPERVISED, on_classic_control, with_memory_and_transformers
from tiny_encoder import WORDS, build_tiny_encoder

import alf_like
from alf_like import AlgStep, nest
from alf_like.algorithms import ActorCriticAlgorithm
from alf_like.data.sources.arrays import arrays

# For each file and its episodes of inputs: the first output at each step.
STRANGER = """
import json, pickle, sys
import numpy as np, onnxruntime, torch

def opened(name):
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        about = json.loads(session.get_modelmeta().custom_metadata_map["alf_like.json"])
        return about, lambda inputs: session.run(None, dict(zip(about["inputs"], inputs)))
    extra = {"alf_like.json": ""}
    module = torch.export.load(name, extra_files=extra).module()
    about = json.loads(extra["alf_like.json"])
    return about, lambda x: [y.numpy() for y in module(*map(torch.tensor, x))]

found = {}
for name, episodes in pickle.load(sys.stdin.buffer).items():
    (about, run), found[name] = opened(name), []
    for episode in episodes:
        spec = about["inputs"].get("state")
        state = [np.zeros((1, spec["shape"][1]), np.float32)] if spec else []
        for inputs in episode:
            action, *state = run([*inputs, *state])
            found[name].append(action[0])
assert not any(name.startswith("alf_like") for name in sys.modules)
pickle.dump(found, sys.stdout.buffer)
"""


@alf_like.configurable
class Greedy(ActorCriticAlgorithm):
    """Its action follows the reward and its own last action."""

    def predict_step(self, time_step, state):
        return AlgStep((time_step.prev_action + time_step.reward.long() + 1) % 3, state)


def on(name, env_name, more="", **arguments):
    return f"""{ALGORITHMS[name].small}
        create_environment.env_name = '{env_name}'
        create_environment.env_kwargs = {arguments}
        create_environment.max_episode_steps = 15
        {more}"""


BOTH = "TrainerConfig.data_transformer_ctor = [@ObservationNormalizer, @FrameStacker]"
NOISY = "TrainerConfig.data_transformer_ctor = @RewardNoise\nRewardNoise.std = 1"
POLICIES = {
    "ppo.onnx": on("ppo", "toy_envs:Everything-v0", BOTH, actions="matrix"),
    "dqn.pt2": on("dqn", "toy_envs:Masked-v0", NOISY),
    "masked.onnx": on("rainbow", "toy_envs:Masked-v0"),
    "sac.onnx": on("sac", "toy_envs:Cue-v0", continuous=True, delay=3),
    "lstm.pt2": with_memory_and_transformers("sac"),
    "lstm.onnx": with_memory_and_transformers("ppo"),
    "iqn.pt2": with_memory_and_transformers("r2d2"),
    "own.pt2": on(
        "a2c",
        "toy_envs:Everything-v0",
        "TrainerConfig.algorithm_ctor = @Greedy",
        actions="discrete",
    ),
}


def played(root, takes_reward):
    """Three episodes of inputs, and `load_policy`'s actions."""
    configured = dict(
        line.split(" = ")
        for line in Path(root, "configured.gin").read_text().splitlines()
        if " = " in line
    )
    name, arguments = (configured[f"create_environment.env_{key}"] for key in ("name", "kwargs"))
    env = gymnasium.make(eval(name), max_episode_steps=9, **eval(arguments) or {})
    policy, episodes, actions = alf_like.load_policy(root), [], []
    spaces = nest.flatten(
        nest.map_structure(lambda leaf: leaf.dtype, _as_nest(env.observation_space))
    )
    for seed in range(3):
        (observation, _), reward, ends = env.reset(seed=seed), 0.0, ()
        policy.reset()
        episodes.append([])
        while not any(ends):
            leaves = [np.array([x], dtype) for x, dtype in zip(nest.flatten(observation), spaces)]
            episodes[-1].append(leaves + [np.float32([reward])] * takes_reward)
            actions.append(policy.act(observation, reward))
            observation, reward, *ends, _ = env.step(actions[-1])
    return episodes, actions


def _as_nest(space):
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _as_nest(inner) for key, inner in space.items()}
    return tuple(map(_as_nest, space)) if isinstance(space, gymnasium.spaces.Tuple) else space


QUICK = {"ppo.onnx", "dqn.pt2", "iqn.pt2", "own.pt2"}


def export(root, output, code=0):
    return runs.call("export", f"--root_dir={root}", f"--output={output}", code=code)


def record(name, *flags, code=0):
    return runs.call("play", "--root_dir=run", f"--record_file={name}", *flags, code=code)


@pytest.mark.parametrize("are_quick", runs.slow_unless([True, False], bool))
def test_exported_policies_act_as_load_policy_does_in_a_process_without_alf_like(are_quick):
    episodes, expected = {}, {}
    for name in (name for name in POLICIES if (name in QUICK) == are_quick):
        runs.train(f"runs/{name}", POLICIES[name], num_iterations=3)
        said = export(f"runs/{name}", name)
        assert "[batch" in said and ("reward" in said) == (name == "own.pt2")
        episodes[name], expected[name] = played(f"runs/{name}", "reward" in said)
    command = [sys.executable, "-I", "-c", STRANGER]
    result = subprocess.run(command, input=pickle.dumps(episodes), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    for name, actions in pickle.loads(result.stdout).items():
        np.testing.assert_allclose(actions, expected[name], rtol=0, atol=1e-5, err_msg=name)
    assert not are_quick or len(np.unique(expected["own.pt2"])) > 1


@alf_like.configurable
def pixels():
    images = np.random.default_rng(0).integers(256, size=(24, 1, 8, 8), dtype=np.uint8)
    return arrays(images, np.array(["cat", "dog", "eel"] * 8))


@pytest.mark.parametrize("name", ["classifier", "hypernetwork"])
def test_an_exported_model_answers_as_load_model_does(name):
    text = (
        SUPERVISED[name] if name != "classifier" else "TrainerConfig.algorithm_ctor = @Classifier"
    )
    runs.train("run", f"{text}\nTrainerConfig.data_ctor = @pixels", num_iterations=1)
    export("run", "model.pt2")
    extra, model = {"alf_like.json": ""}, alf_like.load_model("run")
    images = np.random.default_rng(1).integers(256, size=(5, 1, 8, 8), dtype=np.uint8)
    classes, chances, *rest = torch.export.load("model.pt2", extra_files=extra).module()(
        torch.tensor(images)
    )
    names = json.loads(extra["alf_like.json"])["class_names"]
    assert [names[number] for number in classes] == model.predict(images)
    assert chances.numpy() == pytest.approx(model.probabilities(images), abs=1e-5)
    assert len(rest) == (name == "hypernetwork")


def test_a_text_model_is_exported_from_its_tokens():
    build_tiny_encoder(Path("encoder"))
    Path("texts.csv").write_text(
        "text,label\n" + "".join(f"{w} {n},{n % 2}\n" for n, w in enumerate(list(WORDS)[:5] * 3))
    )
    text = """TrainerConfig.algorithm_ctor = @Classifier
        TrainerConfig.data_ctor = @text_table
        text_table.path = 'texts.csv'
        TransformerClassifier.encoder = 'encoder'"""
    runs.train("run", text, num_iterations=1)
    assert "[batch, length]" in export("run", "model.pt2")
    model, texts = alf_like.load_model("run"), [" ".join(list(WORDS)[:n]) for n in (1, 7, 3)]
    tokens = nest.flatten(model.algorithm.prepare_inputs(texts))
    chances = torch.export.load("model.pt2").module()(*tokens)[1]
    assert chances.numpy() == pytest.approx(model.probabilities(texts), abs=1e-5)


@alf_like.configurable
class Unfit(ActorCriticAlgorithm):
    fault = ""

    def predict_step(self, time_step, state):
        if self.fault == "branches" and time_step.observation.sum() > 0:
            return super().predict_step(time_step, state)
        return self.rollout_step(time_step, state)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("searches", "searches a tree"), ("samples", "draws random numbers"), ("branches", "an `if`")],
)
def test_what_no_file_can_hold_is_refused_with_the_reason_and_the_old_file_stays(fault, reason):
    Unfit.fault, text = fault, on_classic_control("a2c") + "TrainerConfig.algorithm_ctor = @Unfit"
    runs.train(
        "run", on_classic_control("muzero") if fault == "searches" else text, num_iterations=1
    )
    Path("policy.pt2").write_text("old")
    message = export("run", "policy.pt2", code=2)
    assert re.search(f"predict_step cannot be exported: .*{reason}", message)
    assert Path("policy.pt2").read_text() == "old" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("name", ["film.gif", "film.MP4"])
def test_a_film_has_a_frame_for_each_time_step(name, monkeypatch):
    import av

    monkeypatch.delenv("DISPLAY", raising=False)
    runs.train("run", on_classic_control("sac"), num_iterations=1)
    assert json.loads(record(name, "--num_episodes=2").splitlines()[-1])["record_file"] == name
    with av.open(name) as film:
        frames = [np.asarray(frame.to_image(), float) for frame in film.decode(video=0)]
    assert len(frames) == 2 * 16 and frames[0].shape == (500, 500, 3)
    assert np.abs(frames[0] - frames[-1]).max() > 100 and np.median(frames[0]) > 245
    assert name != "film.gif" or Image.open(name).info["duration"] == 30


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_environment_that_draws_nothing_is_refused():
    runs.train("run", on("a2c", "toy_envs:Constant-v0"), num_iterations=1)
    assert "render_mode" in record("film.gif", code=2)
    assert "ends in .mp4 or .gif" in record("film.avi", code=2)
    assert [path.name for path in Path().iterdir()] == ["run"]
