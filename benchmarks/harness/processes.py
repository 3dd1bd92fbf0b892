"""Starting a measured process, and what such a process measures of itself."""

import contextlib
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}
TURN_MARK = "End of turn: "  # Peers print other lines too.
Folder = Path | str | None


class Failure(Exception):
    """A benchmark cannot go on. The message says why."""


def pin_to_one_core() -> None:
    """Keep this process and its children on one core, where the system allows it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def environment(cache: Folder = None, import_from: Folder = None) -> dict[str, str]:
    """For a child with one thread, which imports from `import_from` first and then from here."""
    paths = filter(None, (import_from, ROOT, os.environ.get("PYTHONPATH")))
    variables = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return variables | ({"ALF_LIKE_CACHE_DIR": str(cache)} if cache else {})


def program(name: str, *arguments: Any, python: str = sys.executable) -> list[str]:
    """The command that calls `programs/MODULE.py`'s FUNCTION, for a name MODULE.FUNCTION."""
    # Without -P, a package in the working folder would win over one on PYTHONPATH.
    return [python, "-P", "-m", "benchmarks.programs", name, json.dumps(arguments, default=str)]


def command(name: str, bindings: list[str] | None = None, **flags: Any) -> list[str]:
    """One of alf_like's commands. Flags that are None are left out."""
    given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    given += [f"--gin_param={binding}" for binding in bindings or []]
    return [sys.executable, "-P", "-m", f"alf_like.bin.{name}", *given]


def output_of(arguments: list[str], timeout: float = 1800, **folders: Folder) -> str:
    """Runs a command with one thread, and returns its stdout. `folders` go to `environment`."""
    done = subprocess.run(
        arguments, capture_output=True, text=True, env=environment(**folders), timeout=timeout
    )
    if done.returncode:
        raise Failure(f"{shlex.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def measure(name: str, *arguments: Any, python: str = sys.executable, **options: Any) -> Any:
    """What a program returns in a new process. Its raw figures also go to stderr."""
    call = program(name, *arguments, python=python)
    last_line = output_of(call, **options).splitlines()[-1]
    print(*call[-2:], last_line[:2000], file=sys.stderr)
    return json.loads(last_line)


def hand_over(result: Any) -> None:
    """Ends a program's turn. It returns when the next one begins, and exits if there is none."""
    print(f"\n{TURN_MARK}{json.dumps(result)}", flush=True)
    if not sys.stdin.readline():
        sys.exit()


def turns(call: list[str], cache: Folder, timeout: float = 1800) -> Iterator[Any]:
    """What a program hands over. It runs only while the caller waits for its next result."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(call, stderr=errors, env=environment(cache), **pipes) as process,
    ):
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.start()
        printed = []
        try:
            for line in process.stdout:
                if not line.startswith(TURN_MARK):
                    printed.append(line)
                    continue
                print(*call[-2:], result := line.removeprefix(TURN_MARK).strip(), file=sys.stderr)
                yield json.loads(result)
                print(file=process.stdin, flush=True)
        finally:
            watchdog.cancel()
        errors.seek(0)
        raise Failure(f"{shlex.join(call)} failed:\n{''.join(printed)}{errors.read()}")


def in_turns(calls: dict[str, list[str]], rounds: int, cache: Folder = None) -> dict[str, list]:
    """Each program's results. One runs at a time, and each starts up only once."""
    results: dict[str, list] = {name: [] for name in calls}
    with contextlib.ExitStack() as stack:
        sides = {n: stack.enter_context(contextlib.closing(turns(calls[n], cache))) for n in calls}
        for name in list(calls) * rounds:
            results[name].append(next(sides[name]))
    return results


def play(root_dir: str, checkpoint: str | int, episodes: int, opponent: str | None = None) -> dict:
    """What the `play` command reports of fresh episodes."""
    flags = {"checkpoint_step": checkpoint, "num_episodes": episodes, "opponent": opponent}
    return json.loads(output_of(command("play", root_dir=root_dir, **flags)).splitlines()[-1])


def seconds_since_start() -> float:
    """The age of this process, so the interpreter's start and the imports count."""
    return time.time() - psutil.Process().create_time()


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def bindings_of(settings: dict[str, Any]) -> list[str]:
    """Gin bindings for a dictionary of `TrainerConfig`'s settings."""
    return [f"TrainerConfig.{name} = {value!r}" for name, value in settings.items()]


def trained(example: str, seed: int, num_episodes: int, bindings: list[str]) -> dict[str, Any]:
    """The last status of a run that is evaluated only at its end, with its `seconds`."""
    settings = {"random_seed": seed, "eval_interval": 10**9, "num_eval_episodes": num_episodes}
    bindings = [*bindings_of(settings | {"unused_bindings": "warn"}), *bindings]
    with tempfile.TemporaryDirectory() as root:
        start = time.monotonic()
        output_of(command("train", bindings, gin_file=example, root_dir=root))
        status = json.loads(Path(root, "status.json").read_text())
    return status | {"seconds": time.monotonic() - start}
