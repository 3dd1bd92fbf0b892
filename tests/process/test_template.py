import gzip
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import runs
from ranks import assert_all_end

from alf_like import TrainingError
from alf_like._process import cores, memory
from alf_like._process.template import Template

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes copies")

MODULE = """
import os, pathlib, tempfile
from alf_like._process.child import train_as_child
from alf_like._process.template import serve_copies

seen, scratch = [], tempfile.TemporaryDirectory(dir=".", prefix="scratch")
serve_copies(lambda: train_as_child(lambda job: exec(job, globals())), lambda: seen.append("warm"))
"""
WAITS = "import time; pathlib.Path('pid').write_text(str(os.getpid())); time.sleep(60)"


@pytest.fixture
def template(monkeypatch):
    Path("copied.py").write_text(MODULE)
    monkeypatch.syspath_prepend(os.getcwd())
    template = Template("copied")
    yield template
    template.close()


def started(template, job):
    child = template.copy("the copy")
    child.send(0, job)
    return child


def test_each_copy_starts_from_the_template_and_not_from_the_copy_before(template):
    template.warm_up()
    for _ in range(2):
        job = "assert seen == ['warm'] and os.path.isdir(scratch.name); seen.append(1)"
        assert started(template, job).process.wait(30) == 0


def test_a_copy_ends_as_an_interpreter_does(template):
    job = """if True:
        import atexit, gzip, sys, threading
        plain, packed = open("plain", "w"), gzip.open("packed", "wt")
        packed.write("never closed")
        threading.Timer(0.1, plain.write, ["thread, "]).start()
        atexit.register(plain.write, "atexit")
        sys.exit(7)
    """
    assert started(template, job).process.wait(30) == 7
    assert Path("plain").read_text() == "thread, atexit"
    assert gzip.decompress(Path("packed").read_bytes()) == b"never closed"


def test_errors_and_deaths_of_a_copy_are_reported(template):
    for job, message in [("1 / 0", "ZeroDivision"), ("os.kill(os.getpid(), 9)", "by SIGKILL")]:
        with pytest.raises(TrainingError, match=f"the copy .*{message}"):
            started(template, job).receive(time.monotonic() + 30, 30)


def test_a_signal_that_comes_before_a_copy_has_handlers_is_kept_for_it(template):
    child = template.copy("the copy")
    child.process.send_signal(signal.SIGUSR1)
    job = """if True:
        import time
        from alf_like._process.signals import handling_signals
        with handling_signals() as requests:
            while not requests.save:
                time.sleep(0.01)
    """
    child.send(0, job)
    assert child.process.wait(30) == 0


def test_copies_die_with_their_template_and_a_new_one_takes_its_place(template):
    child = started(template, WAITS)
    process = psutil.Process(int(runs.wait_until(Path("pid").read_text)))
    process.parent().kill()
    assert child.process.wait(30) == -signal.SIGKILL
    assert_all_end([process])
    assert started(template, "pass").process.wait(30) == 0


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "99999"}, 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores_respect_a_containers_quota(membership, files, expected, monkeypatch):
    for name, text in (files | {"cgroup": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROC_CGROUP", Path.cwd() / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", Path.cwd())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert cores.usable_cores() == expected
