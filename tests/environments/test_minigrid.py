"""MiniGrid's ids, with no code of the user's."""

import gymnasium
import pytest
from suite import ALGORITHMS, assert_resumes_exactly

from alf_like import TrainingError, create_environment

wrappers = pytest.importorskip("minigrid.wrappers")


def test_cells_become_categories_and_a_constant_mission_is_dropped():
    with create_environment("MiniGrid-DoorKey-8x8-v0") as batch:
        spec, seen = batch.observation_spec(), batch.reset([7]).observation
    original, _ = gymnasium.make("MiniGrid-DoorKey-8x8-v0").reset(seed=7)
    assert spec.keys() == {"image", "direction"} and spec["image"].num_categories[:3] == (11, 6, 3)
    assert seen["image"][0].tolist() == original["image"].tolist()


@pytest.mark.parametrize("name", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-SynthSeq-v0"])
def test_missions_that_differ_stay_apart(name):
    env = gymnasium.make(name)
    texts = [env.reset(seed=seed)[0]["mission"] for seed in range(12)]
    with create_environment(name) as batch:
        words = [
            tuple(batch.reset([seed]).observation["mission"][0].tolist()) for seed in range(12)
        ]
    assert 1 < len(set(texts)) == len(set(words)) == len(set(zip(texts, words)))


@pytest.mark.parametrize(
    ("wrapper", "shape"),
    [
        ("ImgObsWrapper", (7, 7, 3)),
        ("FullyObsWrapper", (5, 5, 3)),
        ("RGBImgObsWrapper", (40, 40, 3)),
    ],
)
def test_the_image_of_a_wrapper_stays_as_it_is(wrapper, shape):
    name, given = "MiniGrid-Empty-5x5-v0", [getattr(wrappers, wrapper)]
    with create_environment(name, gym_env_wrappers=given) as batch:
        spec = batch.observation_spec()
    image = spec["image"] if isinstance(spec, dict) else spec
    assert (image.shape, image.dtype) == (shape, "uint8")


def test_a_run_resumes_exactly():
    text = f"{ALGORITHMS['a2c'].small}create_environment.env_name = 'MiniGrid-DoorKey-5x5-v0'"
    assert_resumes_exactly(text)


def test_a_word_that_is_not_known_is_named():
    def make():
        env = gymnasium.make("MiniGrid-GoToDoor-5x5-v0").unwrapped
        return gymnasium.wrappers.TransformObservation(env, lambda o: o | {"mission": "jump"}, None)

    with pytest.raises(TrainingError, match="unknown word 'jump'"):
        create_environment(make)
