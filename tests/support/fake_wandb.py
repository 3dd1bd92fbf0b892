"""Stands in for the package `wandb` in a tracker's process, with a server that is a file.

It is as rude as a library can be, and `TROUBLE` makes it fail or hang in one of its calls.
"""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def _enter(call):
    print("noise from the tracker", flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    trouble, _, where = os.environ.get("TROUBLE", "").partition(" in ")
    if where == call:
        Path("troubled").write_text(str(os.getpid()))
        if trouble == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "hang":
            time.sleep(600)
        raise RuntimeError("the tracker is broken")


def setup():
    return SimpleNamespace(settings=SimpleNamespace(mode="a server"))


def init(id, resume, **_):
    _enter("init")
    server = Path(os.environ["WANDB_DIR"], f"server-{id}")
    server.touch()
    steps = [json.loads(line)["_step"] for line in server.read_text().splitlines()]

    def log(row, step, commit):
        _enter("log")
        with server.open("a") as file:
            print(json.dumps(row | {"_step": step}), file=file)

    run = mock.Mock(dir=str(server.parent / "files"), step=max(steps, default=-1) + 1, log=log)
    run.finish = lambda exit_code: _enter("finish")
    Path(run.dir).mkdir(exist_ok=True)
    return run


_enter("import")
