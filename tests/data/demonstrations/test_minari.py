import os
import sys
from pathlib import Path

import gymnasium
import minari
import numpy as np
import psutil
import pytest
import toy_envs  # noqa: F401
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from recorded import demonstration_steps

from alf_like.core.errors import ConfigError
from alf_like.data import load_demonstrations
from alf_like.environments._spaces import Interface

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SOURCE = "minari:toy/expert-v0"
NESTED = spaces.Dict(
    {"goal": spaces.Box(0, 9, (2,)), "pair": spaces.Tuple([spaces.Discrete(3, start=1)] * 2)}
)


@pytest.fixture(autouse=True)
def with_datasets_in_the_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def create(observations, observation_space, terminations=([False, True], [False, False])):
    buffers = [
        EpisodeBuffer(
            observations=observations,
            actions=np.float32([[0], [3]]),
            rewards=[1.0, 2.0],
            terminations=ends,
            truncations=[False, not ends[-1]],
        )
        for ends in terminations
    ]
    actions = spaces.Box(0, 4, (1,))
    minari.create_dataset_from_buffers(
        "toy/expert-v0", buffers, observation_space=observation_space, action_space=actions
    )
    return Interface.of_spaces(observation_space, actions, (), (), None)


def create_plain(**options):
    return create(np.float32([[1], [2], [3]]), spaces.Box(0, 9, (1,)), **options)


def test_a_dataset_with_nested_observations_becomes_time_steps():
    seen = {"goal": np.float32([[0, 1], [2, 3], [4, 5]]), "pair": ([1, 2, 3], [3, 3, 1])}
    steps, actions = demonstration_steps([SOURCE], create(seen, NESTED), [])
    assert steps.observation["goal"].tolist() == [[0, 1], [2, 3], [4, 5]] * 2
    assert [p.tolist() for p in steps.observation["pair"]] == [[0, 1, 2] * 2, [2, 2, 0] * 2]
    assert steps.discount.tolist() == [1, 1, 0, 1, 1, 1] and steps.reward.tolist() == [0, 1, 2] * 2
    assert actions.tolist() == [[-1], [0.5], [0]] * 2


def test_a_dataset_of_another_environment_is_refused():
    create_plain()
    with pytest.raises(ConfigError, match=rf"{SOURCE}: 'observations' has steps of shape \(1,\)"):
        demonstration_steps([SOURCE], Interface.of(gymnasium.make("Cue-v0"), ()), [])


def test_an_absent_dataset_is_not_downloaded(monkeypatch):
    create_plain()
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    with pytest.raises(ConfigError, match=r"mean 'toy/expert-v0'.*minari download toy/expert-v1"):
        load_demonstrations("minari:toy/expert-v1")


def test_a_dataset_that_is_cut_short_is_refused():
    create_plain()
    (path,) = Path("datasets").rglob("*.hdf5")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ConfigError, match=rf"{SOURCE} cannot be read.*truncated"):
        load_demonstrations(SOURCE)


def test_an_episode_that_lacks_a_termination_flag_is_refused():
    create_plain(terminations=[[False]])
    with pytest.raises(ConfigError, match=rf"{SOURCE}, episode 0: 'terminations' has 1"):
        load_demonstrations(SOURCE)


def test_a_dataset_that_exceeds_free_memory_is_refused(monkeypatch):
    create_plain()
    memory = psutil.virtual_memory()._replace(available=50)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(ConfigError, match=rf"{SOURCE}: its 4 steps would take"):
        load_demonstrations(SOURCE)


@pytest.mark.parametrize("module", ["minari", "h5py"])
def test_a_missing_extra_gives_the_pip_line(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[minari\]"'):
        load_demonstrations(SOURCE)
