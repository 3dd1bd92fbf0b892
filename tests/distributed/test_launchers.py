"""`train --nproc` and `torchrun`, from a shell."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import runs
from ranks import assert_all_end, save_on

from alf_like import ConfigError, train

PAYING = """
    import odd_envs
    create_environment.env_name = 'odd_envs:Paying-v0'
    create_environment.gym_env_wrappers = [@Bonus]
    Paying.reward = 4
    Bonus.bonus = 3
    TrainerConfig.data_transformer_ctor = @RewardScaling
    RewardScaling.scale = 2  # Left behind by the next line, which only rank 0 gets to see.
    TrainerConfig.data_transformer_ctor = None
    TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
    TrainerConfig.num_env_steps = 1e12
"""


def rank_pids(count=1):
    """Those of the run's `count`-th start, once it trains."""

    def found():
        lists = re.findall(r"ranks \(pids (.*)\)", runs.log("run"))
        return len(lists) == count and [int(pid) for pid in lists[-1].split(",")]

    pids = runs.wait_until(found)
    runs.wait_until(lambda: runs.status("run")["pid"] == pids[0])
    return pids


def test_nproc_saves_stops_and_resumes_and_outlives_neither_a_rank_nor_the_launcher():
    flags = ["--nproc=2", *runs.train_flags("run", PAYING)]
    options = {"stderr": subprocess.PIPE, "text": True}
    with runs.started(flags, **options) as process:
        launcher, other = rank_pids()
        listening = [c for p in (launcher, other) for c in psutil.Process(p).net_connections()]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        save_on(launcher)
        save_on(other)
        os.killpg(launcher, signal.SIGTERM)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 143 and errors.count("Stopped by SIGTERM, and saved") == 1
    assert not psutil.pid_exists(other)
    assert {float(v) for _, v in runs.events("run/train")["Metrics/AverageReturn"]} == {3 * 7}

    with runs.started(flags, **options) as process:
        os.kill(rank_pids(2)[1], signal.SIGKILL)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 1 and "Resuming" in errors and "Traceback" not in errors
    assert re.search(r"Error: rank 1 \(on .*\) was killed by SIGKILL\.", errors)
    assert runs.status("run")["exact_resume"]

    with runs.started(flags) as process:
        other = psutil.Process(rank_pids(3)[1])
        process.kill()
        assert_all_end([other])


def test_a_number_of_ranks_that_cannot_be_is_refused(monkeypatch):
    with pytest.raises(ConfigError, match="--nproc must be from 1 to 256, not 0"):
        train("ppo_cart_pole", nproc=0)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="torchrun has started the ranks already"):
        train("ppo_cart_pole", nproc=2)
    assert not Path("runs").exists()


ISOLATED = ["unshare", "--map-root-user", "--net"]
TWO_NODES = """
    ip link set lo up
    for node in 0 1; do
        "$0" -m torch.distributed.run --nnodes 2 --node-rank $node --nproc-per-node 1 \\
            --master-addr 127.0.0.1 -m alf_like.bin.train "$@" &
    done
    wait
"""


def has_namespaces():
    tools = shutil.which("unshare") and shutil.which("ip")
    trial = [*ISOLATED, "ip", "link", "set", "lo", "up"]
    return tools and subprocess.run(trial, capture_output=True).returncode == 0


@pytest.mark.skipif(not has_namespaces(), reason="torchrun would listen on every interface")
@pytest.mark.slow
def test_two_torchrun_nodes_train_take_signals_and_resume():
    def nodes(**settings):
        flags = runs.train_flags("run", PAYING, **settings)
        return runs.started(
            flags,
            program=[*ISOLATED, "sh", "-c", TWO_NODES, sys.executable],
            env=runs._variables() | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )

    with nodes() as shell:
        second = psutil.Process(rank_pids()[1])
        save_on(second.pid)
        second.parent().terminate()  # The second node's torchrun.
        shell.communicate(timeout=60)
    status = runs.status("run")
    assert (status["state"], status["num_ranks"]) == ("interrupted", 2)
    assert status["checkpoint_iteration"] == status["iteration"] > 0
    with nodes(num_iterations=status["iteration"] + 2) as shell:
        assert shell.communicate(timeout=120)[0].count("Finished after") == 1
    resumed = runs.status("run")
    assert resumed["iteration"] == status["iteration"] + 2 and resumed["exact_resume"]
