import errno
import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from alf_like.core.errors import ConfigError
from alf_like.data import Episode, load_demonstrations, save_demonstrations

STORED = Path(__file__).parents[2] / "stored_demonstrations"


def assert_same(found, wanted):
    assert [e.terminated for e in found] == [e.terminated for e in wanted]
    for ours, theirs in zip(found, wanted):
        optree.tree_map(
            lambda a, b: np.testing.assert_array_equal(a, b, strict=True),
            (ours.observations, ours.actions, ours.rewards),
            (theirs.observations, theirs.actions, theirs.rewards),
        )


def two_episodes():
    def observations(start, stop):
        rows = np.arange(start, stop)
        image = np.uint8(rows[:, None, None] * [[1, 2], [3, 4]])
        return {"a/b": image, "parts": (rows, np.float32(rows / 2)), "keys": {"0": rows % 2 == 0}}

    return [
        Episode(observations(0, 3), np.array([-1, 1]), np.array([0.5, 1.5]), True),
        Episode(observations(3, 5), np.array([0]), np.array([-2.0]), False),
    ]


def write_by_hand(**changes):
    content = {
        "format_version": 1,
        "episode_lengths": [2, 1],
        "terminated": [1, 0],
        "observations": np.arange(10.0).reshape(5, 2),
        "actions": np.int32([0, 1, 1]),
        "rewards": [1, 2, 3],
    } | changes
    np.savez("mine.npz", **{name: value for name, value in content.items() if value is not None})
    return "mine.npz"


@st.composite
def episode_lists(draw):
    dtypes = st.sampled_from(["uint8", "int32", "int64", "float32", "float64", "bool"])
    leaf = st.builds(np.empty, arrays.array_shapes(min_dims=0, max_dims=2, max_side=2), dtypes)
    keys = st.text("ab01/%.\\ é", max_size=3)
    layout = st.recursive(
        leaf,
        lambda inner: (
            st.lists(inner, min_size=1, max_size=3).map(tuple)
            | st.dictionaries(keys, inner, min_size=1, max_size=3)
        ),
        max_leaves=4,
    )
    observation, action, reward = draw(layout), draw(leaf), draw(leaf)
    rng = np.random.default_rng(draw(st.integers(0, 9)))

    def rows(nest, count):
        return optree.tree_map(
            lambda a: (rng.integers(0, 200, (count, *a.shape)) / 3).astype(a.dtype), nest
        )

    return [
        Episode(rows(observation, n + 1), rows(action, n), rows(reward, n), draw(st.booleans()))
        for n in draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    ]


@given(episode_lists())
def test_episodes_come_back_as_they_were_saved(episodes):
    save_demonstrations("demo.npz", episodes)
    assert_same(load_demonstrations("demo.npz"), episodes)


@given(episode_lists(), st.floats(0, 1, exclude_max=True))
def test_a_file_cut_at_any_byte_is_refused(episodes, fraction):
    save_demonstrations("demo.npz", episodes)
    os.truncate("demo.npz", int(fraction * os.path.getsize("demo.npz")))
    with pytest.raises(ConfigError, match=r"demo\.npz is cut short"):
        load_demonstrations("demo.npz")


def test_a_cut_names_the_field_that_it_fell_in():
    content = Path(write_by_hand()).read_bytes()
    Path("mine.npz").write_bytes(content[: content.index(b"actions.npy") + 60])
    with pytest.raises(ConfigError, match=r"mine\.npz is cut short.*'actions'"):
        load_demonstrations("mine.npz")


def test_a_changed_byte_is_refused_or_changes_nothing():
    save_demonstrations("demo.npz", two_episodes())
    content, num_refused = Path("demo.npz").read_bytes(), 0
    for at in range(len(content)):
        Path("demo.npz").write_bytes(content[:at] + bytes([content[at] ^ 0x41]) + content[at + 1 :])
        try:
            assert_same(load_demonstrations("demo.npz"), two_episodes())
        except ConfigError as error:
            assert "demo.npz" in str(error)
            num_refused += 1
    assert num_refused > len(content) / 2


def test_the_stored_file_of_format_1_still_opens():
    assert_same(load_demonstrations(STORED / "v1" / "episodes.npz"), two_episodes())


def test_numpy_reads_the_documented_fields():
    save_demonstrations("demo", two_episodes())
    with np.load("demo", allow_pickle=False) as file:
        content = {name: file[name].tolist() for name in file}
    assert content.pop("observations/a%2Fb")[1] == [[1, 2], [3, 4]]
    assert content == {
        "format_version": 1,
        "episode_lengths": [2, 1],
        "terminated": [True, False],
        "observations/parts/0": [0, 1, 2, 3, 4],
        "observations/parts/1": [0, 0.5, 1, 1.5, 2],
        "observations/keys/%30": [True, False, True, False, True],
        "actions": [-1, 1, 0],
        "rewards": [0.5, 1.5, -2],
    }


def test_a_file_from_numpy_savez_loads_and_other_fields_are_ignored():
    path = write_by_hand(episode_lengths=[2.0, 1.0], notes=np.array({"by": "me"}))
    first, second = load_demonstrations(path)
    assert (first.terminated, second.terminated) == (True, False)
    assert second.observations.tolist() == [[6, 7], [8, 9]]
    assert (first.actions.tolist(), second.rewards.tolist()) == ([0, 1], [3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3, "actions": None}, "'format_version' is 3.*Upgrade"),
        ({"format_version": [1, 1]}, "'format_version' must be the number 1"),
        ({"format_version": None}, "no field 'format_version'"),
        ({"observations": None}, "no field 'observations'"),
        ({"rewards": None, "reward": [1, 2, 3]}, "no field 'rewards', only 'reward'"),
        ({"observations": np.array([{}] * 5)}, "'observations' holds pickled"),
        ({"actions": ["a", "b", "c"]}, "'actions' is an array of <U1"),
        ({"observations": np.zeros((3, 2))}, r"'observations' has the shape \(3, 2\).*5 rows"),
        ({"observations/x": np.zeros(5)}, "both 'observations' and 'observations/x'"),
        ({"actions": [0, 1]}, "'actions' has the shape.*3 rows"),
        ({"rewards": 1.0}, "'rewards' has the shape.*3 rows"),
        ({"terminated": [0, 1, 0]}, "'terminated' has the shape.*one for each episode"),
        ({"terminated": [0, 2]}, "episode 1: 'terminated' is 2"),
        ({"episode_lengths": []}, "'episode_lengths' lists no episodes"),
        ({"episode_lengths": [3, 0]}, "'episode_lengths' is.*at least 1"),
        ({"episode_lengths": [1.5, 1.5]}, "'episode_lengths' is.*whole"),
        ({"episode_lengths": 3}, "'episode_lengths' is 3"),
        ({"rewards": [1, np.nan, 3]}, "episode 0: 'rewards' is nan at step 1"),
        ({"observations": [0, 0, 0, 0, np.inf]}, "episode 1: 'observations' is inf at step 1"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_field(changes, message):
    with pytest.raises(ConfigError, match=rf"^mine\.npz.*{message}"):
        load_demonstrations(write_by_hand(**changes))


def test_what_is_no_npz_file_is_refused():
    np.save("one.npy", np.zeros(3))
    for path, message in [("one.npy", "not an .npz"), (".", "not a file"), ("x", "does not exist")]:
        with pytest.raises(ConfigError, match=message):
            load_demonstrations(path)


@pytest.mark.parametrize(("rows", "message"), [(10**14, "MB of memory"), (5, "cut short")])
def test_a_header_that_declares_too_much_is_refused(rows, message):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (rows, 2)}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(write_by_hand(observations=None), "a") as archive:
        archive.writestr("observations.npy", header.getvalue())
    with pytest.raises(ConfigError, match=rf"mine\.npz: 'observations'.*{message}"):
        load_demonstrations("mine.npz")


def test_lists_of_what_an_environment_returned_are_stacked():
    seen = [{"x": [t, 0.5], "pair": (t, -t)} for t in range(3)]
    save_demonstrations("new/folder/demo.npz", iter([Episode(seen, [1, 0], [1, 1], np.True_)]))
    wanted = {
        "x": np.array([[0, 0.5], [1, 0.5], [2, 0.5]]),
        "pair": (np.array([0, 1, 2]), np.array([0, -1, -2])),
    }
    episode = Episode(wanted, np.array([1, 0]), np.array([1, 1]), True)
    assert_same(load_demonstrations("new/folder/demo.npz"), [episode])


GOOD = Episode([0, 1], [0], [0], True)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no episodes"),
        (GOOD, "a list of Episodes"),
        ([{}], "episode 0: expected an alf_like.data.Episode"),
        ([Episode([0], [], [], True)], "'actions' is empty"),
        ([Episode([0], [0], [0], True)], "'observations' has 1 entries.*need 2"),
        ([Episode({}, [0], [0], True)], "'observations' is a dict"),
        ([Episode([0, 1], [0], [0, 1], True)], "'rewards' has 2 entries"),
        ([Episode([[0], [1, 2]], [0], [0], True)], "'observations' is no array"),
        ([Episode([{"a": 0}, {"b": 0}], [0], [0], True)], "differ in their keys"),
        ([Episode([0, 1], [None], [0], True)], "'actions' is an array of object"),
        ([Episode([0, 1], [0], [0], [False, True])], "'terminated' is of shape"),
        ([GOOD, Episode([0, 1], [[0]], [0], True)], r"episode 1: 'actions'.*\(1,\)"),
        ([GOOD, Episode({"a": [0, 1]}, [0], [0], True)], "episode 1: 'observations' is absent"),
    ],
)
def test_bad_episodes_are_not_saved(episodes, message):
    with pytest.raises(ConfigError, match=rf"cannot save demo\.npz.*{message}"):
        save_demonstrations("demo.npz", episodes)
    assert not os.listdir()


def test_a_failed_save_leaves_the_old_file_alone(monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_demonstrations("demo.npz", two_episodes())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ConfigError, match=r"demo\.npz: No space left"):
        save_demonstrations("demo.npz", [GOOD])
    assert os.listdir() == ["demo.npz"]
    assert_same(load_demonstrations("demo.npz"), two_episodes())


def test_saving_and_loading_make_no_second_copy():
    episodes = [Episode(np.zeros((101, 10_000), np.uint8), *np.zeros((2, 100)), True)] * 20
    tracemalloc.start()
    try:
        save_demonstrations("demo.npz", episodes)
        saving = tracemalloc.get_traced_memory()[1]
        load_demonstrations("demo.npz")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 5e6 and 20e6 < loading < 25e6
