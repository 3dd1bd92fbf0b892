"""Short runs for tests, in this process or in a real one, and ways to read what they leave."""

import contextlib
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import alf_like
from alf_like._storage.checkpoints import CheckpointStore
from alf_like.workflow.training import _configured

SUPPORT = str(Path(__file__).parent)


def slow_unless(names, is_quick):
    """Parameters for a test, of which `make test` runs only some."""
    return [pytest.param(n, marks=() if is_quick(n) else pytest.mark.slow) for n in names]


def bindings(text="", **settings):
    """Gin lines, then `TrainerConfig` settings as gin text or numbers. Quiet and eager if unset."""
    quiet = {"random_seed": 0, "evaluate": False, "num_checkpoints": 1, "compile": False}
    lines = [f"TrainerConfig.{name} = {value}" for name, value in quiet.items()]
    lines += [line.strip() for line in text.splitlines() if line.strip()]
    return lines + [f"TrainerConfig.{name} = {value}" for name, value in settings.items()]


def train(root, text="", gin_file=None, **settings):
    return alf_like.train(gin_file, bindings(text, **settings), root)


def check(gin_files, gin_params, root):
    """What `train --check` prints, from this process."""
    with _configured(gin_files, gin_params, root) as trainer:
        return trainer.check()


def status(root):
    return json.loads((Path(root) / "status.json").read_text())


def log(root):
    return (Path(root) / "train.log").read_text()


def saved(root, part="policy"):
    """A part of the newest checkpoint."""
    return next(CheckpointStore(Path(root)).readable()).read(part)


def events(folder):
    """`{tag: [(step, value)]}`, as TensorBoard reads one folder."""
    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    reader.Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto)) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def _variables():
    folders = [SUPPORT, str(Path(alf_like.__file__).parents[1])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1"}


def command(name, *flags, **options):
    """Run a command to its end."""
    return python("-m", f"alf_like.bin.{name}", *flags, **options)


def call(name, *flags, code=0):
    """Run a command in this process. Returns its stdout or, with an exit `code`, its stderr."""
    module = importlib.import_module(f"alf_like.bin.{name}")
    out, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as ending,
    ):
        module.main(list(flags))
    assert ending.value.code == code, errors.getvalue()
    sys.stderr.write(errors.getvalue())
    return (errors if code else out).getvalue()


def python(*flags, **options):
    arguments = [sys.executable, *map(str, flags)]
    options = {"env": _variables(), "stdin": subprocess.DEVNULL, "timeout": 300} | options
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def train_flags(root, text="", **settings):
    return [f"--root_dir={root}", *(f"--gin_param={b}" for b in bindings(text, **settings))]


@contextlib.contextmanager
def started(flags, program=(sys.executable, "-m", "alf_like.bin.train"), **options):
    """A `train` command in a process group of its own, which is killed afterwards."""
    options = {"env": _variables(), "stdin": subprocess.DEVNULL} | options
    with subprocess.Popen([*program, *flags], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, seconds=120):
    """Poll until `condition()` is true. A file that does not exist yet counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            if result := condition():
                return result
        time.sleep(0.02)
    raise TimeoutError(f"{condition} did not come true in {seconds} s")
