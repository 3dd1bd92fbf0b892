import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import runs
import torch
from suite import on_classic_control, on_toy, train_with_hook

import alf_like
from alf_like import ConfigError, TrainingError
from alf_like._process import memory
from alf_like.trainers import _interrupts
from alf_like.trainers._resume import checkpointer

DQN = on_classic_control("dqn")
SETTINGS = {"num_iterations": 20, "num_checkpoints": 4}


def train(root="run", actions=None, text=DQN, **settings):
    return train_with_hook(root, text, actions or {}, **SETTINGS | settings)


def stop_at_15():
    with pytest.raises(SystemExit):
        train(actions={15: lambda _: signal.raise_signal(signal.SIGTERM)})


def checkpoints(root="run"):
    return sorted(int(path.name[5:]) for path in Path(root, "checkpoints").iterdir())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20])


def newest_chunk():
    return max(Path("run/replay").iterdir(), key=lambda path: int(path.name.split("-")[0]))


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, Path.unlink])
@pytest.mark.parametrize("name", ["manifest.json", "policy.pt", "training.pt", "replay"])
def test_damaged_newest_checkpoint_is_skipped_and_the_resume_is_still_exact(name, damage):
    stop_at_15()
    damage(newest_chunk() if name == "replay" else Path("run/checkpoints/ckpt-15", name))
    assert train().weights_sha256 == train("straight").weights_sha256
    assert "WARNING" in runs.log("run") and "Resuming run at iteration 10" in runs.log("run")
    assert runs.status("run")["exact_resume"]
    assert Path("run/damaged/ckpt-15").is_dir()


def test_run_goes_on_from_the_newest_checkpoint_when_all_replay_is_lost():
    stop_at_15()
    for path in Path("run/replay").iterdir():
        path.unlink()
    assert train().state == "finished"
    assert "Resuming run at iteration 15" in runs.log("run")
    assert not runs.status("run")["exact_resume"]


def test_run_with_only_damaged_checkpoints_is_refused_rather_than_restarted():
    stop_at_15()
    for path in Path("run/checkpoints").glob("*/policy.pt"):
        cut_short(path)
    with pytest.raises(ConfigError, match=r"every checkpoint .* is damaged"):
        train()


@pytest.mark.parametrize("name", ["checkpoints/ckpt-15/manifest.json", "run.json"])
def test_newer_format_is_refused(name):
    stop_at_15()
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ConfigError, match=r"format version 99.*Upgrade"):
        train()


def test_checkpoints_load_without_unpickling_code():
    train()
    paths = list(Path("run/checkpoints").glob("*/*.pt"))
    assert len(paths) == 8
    assert all(isinstance(torch.load(path, weights_only=True), dict) for path in paths)


@pytest.fixture
def full_disk(monkeypatch):
    """While the list holds anything, nothing reaches the disk."""
    is_full, fsync = [], os.fsync

    def failing(descriptor):
        if is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    monkeypatch.setattr(checkpointer, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(_interrupts, "_TICK_SECONDS", 0)
    return is_full


def test_failed_write_warns_and_is_tried_again(full_disk):
    run = train(actions={6: full_disk.append, 12: lambda _: full_disk.clear()})
    assert "No space left on device. Trying again" in runs.log("run")
    assert checkpoints() == [5, 12, 15, 20]
    assert run.weights_sha256 == train("straight").weights_sha256


def test_failed_last_write_fails_the_run_and_leaves_earlier_checkpoints_whole(full_disk):
    with pytest.raises(TrainingError, match="No space left"):
        train(actions={16: full_disk.append})
    assert runs.status("run")["state"] == "failed" and checkpoints() == [5, 10, 15]
    full_disk.clear()
    assert train().weights_sha256 == train("straight").weights_sha256


def test_clock_saves_and_only_the_newest_two_of_those_stay():
    seen = []

    def wait(_trainer):
        time.sleep(0.3)
        seen.append(runs.status("run")["checkpoint_iteration"])

    train(
        actions={"every": wait},
        num_iterations=5,
        num_checkpoints=1,
        checkpoint_interval_seconds=0.1,
    )
    assert seen[1:] == [1, 2, 3, 4]
    assert checkpoints() == [4, 5]


def test_replay_is_saved_in_increments_and_only_for_the_newest_two():
    sizes = []

    def note_chunks(_trainer):
        sizes.append({path.name: path.stat().st_mtime_ns for path in Path("run/replay").iterdir()})

    actions = dict.fromkeys([6, 11], note_chunks)
    train(actions=actions, num_iterations=40, num_checkpoints=8, replay_buffer_length=20)
    assert len(sizes[1]) == 2 and sizes[0].items() < sizes[1].items()
    spans = sorted(
        tuple(map(int, path.name.split("-")[:2])) for path in Path("run/replay").iterdir()
    )
    assert [stop - start for start, stop in spans] == [10, 10, 10]


def test_saving_and_loading_500_mb_of_replay_takes_no_second_copy():
    script = """if True:
        import resource, zlib
        from pathlib import Path
        import numpy as np
        from alf_like import Experience, TensorSpec, Window
        from alf_like.data import ReplayBuffer
        from alf_like._storage.replay_chunks import ReplayChunks

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        spec = Experience(TensorSpec((100_000,), "uint8"), (), (), (), ())
        buffer = ReplayBuffer(spec, 1, 5000, Window())
        for number in range(700):
            buffer.add(np.full((11, 1, 100_000), number % 251, np.uint8))
        before, checksum, state = peak(), zlib.crc32(buffer._table.bytes), buffer.state_dict()
        chunks = ReplayChunks(Path(), buffer).save()
        buffer._table.bytes[...] = 0
        buffer.load_state_dict(state)
        ReplayChunks(Path(), buffer).load(chunks)
        print(zlib.crc32(buffer._table.bytes) == checksum, peak() - before)
    """
    matches, growth = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert matches == "True" and float(growth) < 100
    for path in Path("replay").iterdir():
        path.unlink()


KILLING_SCRIPT = """if True:
    import json, os, signal, sys
    import runs, suite

    def child(moment):
        calls = []

        def arm(trainer):
            def count(event, arguments):
                is_ours = event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
                if is_ours and "status" not in str(arguments[0]):
                    calls.append(event)
                    if len(calls) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(count)

        suite.train_with_hook(f"run{moment}", sys.argv[1], {15: arm}, **json.loads(sys.argv[2]))
        os._exit(0)

    for moment in range(1, 25):
        if (pid := os.fork()) == 0:
            child(moment)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_sigkill_at_each_step_of_a_save_leaves_a_whole_checkpoint():
    settings = {"keep_checkpoints": 2, "replay_buffer_length": 12}
    codes = runs.python("-c", KILLING_SCRIPT, DQN, json.dumps(SETTINGS | settings)).stdout
    assert codes.split() == [str(-signal.SIGKILL)] * 24
    expected = train("straight", **settings).weights_sha256
    resumed_at = set()
    for root in (f"run{moment}" for moment in range(1, 25)):
        assert train(root, **settings).weights_sha256 == expected
        assert "WARNING" not in runs.log(root)
        resumed_at.add(runs.log(root).partition("at iteration ")[2][:2])
    assert resumed_at == {"10", "15"}


def test_low_memory_saves_and_stops(monkeypatch):
    def use_up_memory(running):
        monkeypatch.setattr(memory, "free_bytes", lambda: 50_000_000)
        running._requests.pending = True

    with pytest.raises(TrainingError, match=r"only 50\.0 MB of memory is free"):
        train(actions={7: use_up_memory})
    assert runs.status("run")["checkpoint_iteration"] == 7
    assert "50.0 MB" in runs.status("run")["error"]


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_free_memory_respects_a_containers_limit(
    membership, folder, limit, usage, monkeypatch, tmp_path
):
    (tmp_path / "cgroup").write_text(f"{membership}\n1:cpu:/other\n")
    for path, size in ((tmp_path / folder, "5000"), (tmp_path / folder / "step", "max")):
        path.mkdir(parents=True)
        (path / limit).write_text(size)
        (path / usage).write_text("4500")
        (path / "memory.stat").write_text("anon 4000\nactive_file 100\ninactive_file 300\n")
    monkeypatch.setattr(memory, "_PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.free_bytes() == 900


def test_replay_that_cannot_fit_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"replay buffer needs .* GB.*make it less than"):
        train(replay_buffer_length="1e12")
    assert not Path("run").exists()


def test_failure_while_building_is_recorded(monkeypatch):
    stop_at_15()
    monkeypatch.setattr(alf_like.networks.EncodingNetwork, "__init__", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train()
    status = runs.status("run")
    assert (status["state"], status["checkpoint_iteration"]) == ("failed", 15)
    assert status["error"].startswith("ZeroDivisionError")


def from_source(text, lines=""):
    return f"""{text}
        TrainerConfig.initial_weights = @InitialWeights()
        InitialWeights.root_dir = 'source'
        {lines}"""


def test_whole_weights_of_another_run_start_a_new_one():
    text = on_toy("ppo", "Cue") + "TrainerConfig.data_transformer_ctor = @ObservationNormalizer\n"
    source = train("source", text=text)
    new = train(text=from_source(text, "Adam.lr = 0"), random_seed=1, num_iterations=1)
    assert new.weights_sha256 == source.weights_sha256
    assert runs.saved("run")["transformers"]["links.0.moments.0.count"] == (20 + 1) * 12 * 4


def test_frozen_submodule_stays_as_loaded_also_after_a_resume_without_its_source():
    train("source", text=on_classic_control("ppo"))
    source = runs.saved("source")["weights"]
    lines = """InitialWeights.modules = {'q_network.encoder': 'actor.encoder'}
        InitialWeights.freeze = True"""
    train(text=from_source(DQN, lines), num_iterations=2)
    head = runs.saved("run")["weights"]["q_network.head.weight"]
    Path("source").rename("gone")
    train(text=from_source(DQN, lines))
    weights = runs.saved("run")["weights"]
    for network in ("q_network", "target.network"):
        layer = "encoder.layers.0.weight"
        assert torch.equal(weights[f"{network}.{layer}"], source[f"actor.{layer}"])
    assert not torch.equal(weights["q_network.head.weight"], head)


def test_optimizer_whose_modules_are_all_frozen_rests():
    text = on_classic_control("sac")
    train("source", text=text, num_iterations=2)
    train(
        text=from_source(text, "InitialWeights.modules = ['actor']\nInitialWeights.freeze = True")
    )
    name = "actor.projection.mean.weight"
    assert torch.equal(runs.saved("run")["weights"][name], runs.saved("source")["weights"][name])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("InitialWeights.modules = ['q_netwrk']", "Did you mean 'q_network'"),
        ("QNetwork.fc_layer_params = (8,)", r"is \(8,\) here and \(16,\) in source"),
        ("InitialWeights.root_dir = 'nowhere'", "nowhere holds no checkpoint"),
    ],
)
def test_initial_weights_that_do_not_fit_are_named(lines, message):
    train("source", num_iterations=1)
    with pytest.raises(ConfigError, match=message):
        train(text=from_source(DQN, lines))
