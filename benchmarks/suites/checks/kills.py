"""Whether runs that are killed at 100 random moments end with the weights of unbroken ones.

Each case is trained once unbroken, and once under SIGKILL with the same command after each kill. A
third of the kills wait for a save to be under way; the others come at a random time, some during
start-up. By default the cases are those on Gymnasium, and other suites run the rest.
"""

import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import options as flags
from benchmarks.harness.processes import Failure, bindings_of, command, environment
from benchmarks.harness.tables import Table, column

TAKES = "10 minutes"
NEEDS = "the `box2d` extra"
QUICK = {"cases": ["sac_compiled"], "kills": 2}
# Case: (example, environment steps, compile, further bindings).
ON_GYMNASIUM = {
    "dqn": ("dqn_cart_pole", 14_000, False, ["TrainerConfig.replay_buffer_length=3000"]),
    "sac_compiled": ("sac_pendulum", 7_000, True, []),
    "ppo_workers": ("ppo_pendulum", 50_000, False, ["create_environment.num_workers=2"]),
    "a2c_box2d": ("ac_cart_pole", 50_000, False, ["create_environment.env_name='LunarLander-v3'"]),
}
ON_TENSORS = {
    "ppo_tensor": ("ppo_cart_pole", 400_000, True, []),
    "sac_tensor": ("sac_pendulum", 8_000, True, []),
    "ppo_lstm_tensor": ("ppo_lstm_masked_cart_pole", 100_000, True, []),
    "r2d2_tensor": ("r2d2_masked_cart_pole", 30_000, True, []),
}
_OFFLINE = [
    "TrainerConfig.offline_data = @benchmarks.workloads.episodes.random_pendulum",
    "create_environment.env_name = 'Pendulum-v1'",
    "TrainerConfig.num_iterations = 3000",
    "TrainerConfig.mini_batch_size = 64",
]
_WITH_PRIORITIES = ["TrainerConfig.priority_replay = True"]
FROM_DATA_AND_GOALS = {
    "iql": ("iql", 0, True, _OFFLINE),
    "td3_bc_prioritized": ("td3_bc", 0, True, _OFFLINE + _WITH_PRIORITIES),
    "hindsight": ("her_bit_flipping", 30_000, True, []),
    "hindsight_prioritized": ("her_bit_flipping", 30_000, True, _WITH_PRIORITIES),
}
_TWO_GROUPS = [
    "create_environment.backend = 'pettingzoo'",
    "create_environment.env_name = 'mpe2.simple_speaker_listener_v4'",
    "create_environment.num_parallel_environments = 4",
    "TrainerConfig.unroll_length = 40",
]
_DICT = ["create_environment.gym_env_wrappers = [@benchmarks.workloads.agents.DirectionAndForce]"]
_ATTENTION = [
    "QNetwork.lstm_hidden_size = None",
    "QNetwork.gru_hidden_size = None",
    "QNetwork.memory_ctor = @AttentionMemory",
    "AttentionMemory.memory_length = 16",
]
AGENTS_ACTIONS_AND_ATTENTION = {
    "mappo": ("mappo_simple_spread", 16_000, True, _TWO_GROUPS),
    "dict_actions": ("ppo_pendulum", 80_000, True, _DICT),
    "ppo_attention": ("ppo_attention_repeat_previous", 60_000, True, []),
    "r2d2_attention": ("r2d2_masked_cart_pole", 15_000, True, _ATTENTION),
}
CASES = ON_GYMNASIUM | ON_TENSORS | FROM_DATA_AND_GOALS | AGENTS_ACTIONS_AND_ATTENTION
MOMENTS = {"start-up": "Kills in start-up", "running": "While running", "saving": "In a save"}


def add_options(parser):
    flags.add_subset(parser, "--cases", CASES)
    parser.set_defaults(cases=list(ON_GYMNASIUM))
    parser.add_argument("--kills", type=flags.count, default=100, help="shared among the cases")
    parser.add_argument("--seed", type=int, default=0)
    flags.add_jobs(parser, 2)


def start(case, root):
    example, steps, compiles, bindings = CASES[case]
    backend = "tensor" if case in ON_TENSORS else "gymnasium"
    bindings = [f"create_environment.backend = {backend!r}", *bindings]
    settings = {
        "random_seed": 0,
        "num_env_steps": steps,
        "compile": compiles,
        "num_eval_episodes": 2,
        "checkpoint_interval_seconds": 0.1,
    }
    return subprocess.Popen(
        command("train", bindings + bindings_of(settings), gin_file=example, root_dir=root),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment(),
    )


def status(root):
    path = root / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def wait_for(process, condition, pause=0.01):
    while process.poll() is None and not condition():
        time.sleep(pause)


def kill_once(case, root, draw):
    """Returns what the run was doing, or None if it finished first."""
    saving, before = root / ".saving", status(root).get("checkpoint_iteration")
    process, kind = start(case, root), draw.random()
    if kind < 0.1:
        time.sleep(draw.uniform(0, 2.5))
    else:
        wait_for(process, lambda: status(root).get("checkpoint_iteration") != before)
        time.sleep(draw.uniform(0, 0.4))
    if kind > 2 / 3:
        wait_for(process, saving.exists, pause=0.0002)
        time.sleep(draw.uniform(0, 0.003))
    process.kill()
    if process.wait() >= 0:
        if process.returncode:
            raise Failure(f"{root} exited with {process.returncode}: {status(root)}")
        return None
    if status(root).get("pid") != process.pid:
        return "start-up"
    return "saving" if saving.exists() and kind >= 0.1 else "running"


def finish(case, root):
    if start(case, root).wait(timeout=1800):
        raise Failure(f"{root} failed: {status(root)}")
    return status(root)["weights_sha256"] if status(root)["exact_resume"] else "not exact"


def trial(case, num_kills, folder, seed):
    """A row of the table."""
    draw = random.Random(f"{case} {seed}")
    expected = finish(case, folder / case / "unbroken")
    moments, hashes = [], []
    while len(moments) < num_kills:  # A run that finishes early is followed by a new one.
        root = folder / case / f"broken{len(hashes)}"
        while len(moments) < num_kills and (moment := kill_once(case, root, draw)):
            moments.append(moment)
        hashes.append(finish(case, root))
    counts = [moments.count(moment) for moment in MOMENTS]
    return [f"`{case}`", *counts, "yes" if set(hashes) == {expected} else "no"]


def run(options):
    each = -(-options.kills // len(options.cases))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        rows = list(pool.map(lambda c: trial(c, each, Path(folder), options.seed), options.cases))
    yield Table("kills", ["Case", *MOMENTS.values(), "Equal weights"], rows)
    yield from (f"{row[0]} ends with other weights" for row in rows if row[-1] == "no")


def findings(tables):
    rows = tables["kills"]
    counts = [sum(map(int, column(rows, title))) for title in MOMENTS.values()]
    return [
        f"{len(rows)} runs were killed at {sum(counts)} random moments, {counts[-1]} of them "
        f"during a save, and resumed each time. {column(rows, 'Equal weights').count('yes')} of "
        f"the {len(rows)} ended with exactly the weights of an unbroken run."
    ]
