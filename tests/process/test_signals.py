import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios
import threading
from pathlib import Path

import psutil
import pytest
import runs

import alf_like
from alf_like._process.signals import HANDLED_SIGNALS

ENDLESS = """
    create_environment.env_name = 'odd_envs:Gated-v0'
    TrainerConfig.algorithm_ctor = @ActorCriticAlgorithm
    TrainerConfig.num_env_steps = 1e12
"""
SHORT = """
    import odd_envs
    create_environment.env_name = 'odd_envs:Gated-v0'
    eval/create_environment.env_kwargs = {'gate': 'evaluation'}
    OneStepTDLoss.td_error_loss_fn = @gated_loss
    TrainerConfig.algorithm_ctor = @DqnAlgorithm
    TrainerConfig.initial_collect_steps = 40
    TrainerConfig.unroll_length = 4
    TrainerConfig.num_updates_per_train_iter = 2
    TrainerConfig.num_iterations = 12
    TrainerConfig.evaluate = True
    TrainerConfig.eval_interval = 6
"""


@contextlib.contextmanager
def held_at(gate):
    """Close a gate for the block, and give a function that waits until the run stands there."""
    Path(gate).touch()
    yield lambda: runs.wait_until(Path(f"{gate}.reached").exists)
    Path(gate).unlink()


def deliver(process, number):
    """Send a signal, and wait until it is no longer pending, so that the next is not merged."""
    process.send_signal(number)
    status = Path(f"/proc/{process.pid}/status")
    if status.exists():
        runs.wait_until(lambda: re.search(r"ShdPnd:\s+0+\n", status.read_text()))


def stop_at(gate, flags, *numbers):
    Path(f"{gate}.reached").unlink(missing_ok=True)
    Path(gate).touch()
    with runs.started(flags, stderr=subprocess.PIPE, text=True) as process:
        with held_at(gate) as arrival:
            arrival()
            for number in numbers:
                deliver(process, number)
        errors = process.communicate(timeout=30)[1]
    status = runs.status("run")
    assert (process.returncode, status["state"]) == (128 + numbers[0], "interrupted"), errors
    assert status["checkpoint_iteration"] == status["iteration"]
    assert f"Stopped by {numbers[0].name}, and saved" in errors and "Traceback" not in errors
    return status


def is_training():
    return runs.status("run")["iteration"] > 0


@pytest.mark.slow
def test_a_run_stopped_in_each_phase_resumes_there_and_ends_as_an_unbroken_one():
    flags = runs.train_flags("run", SHORT)
    status = stop_at("rollout", flags, signal.SIGTERM, signal.SIGTERM, signal.SIGTERM)
    assert 0 < status["env_steps"] < 40 and status["updates"] == 0
    assert stop_at("update", flags, signal.SIGINT)["updates"] == 2
    assert stop_at("rollout", flags, signal.SIGTERM)["iteration"] == 2
    status = stop_at("evaluation", flags, signal.SIGTERM)
    assert (status["iteration"], status["eval"]) == (6, {})

    result = runs.command("train", *flags)
    assert result.returncode == 0 and "Resuming run at iteration 6" in result.stderr
    assert runs.log("run").count("Evaluation at") == 2
    assert runs.status("run")["exact_resume"]
    assert runs.status("run")["weights_sha256"] == runs.train("unbroken", SHORT).weights_sha256
    # Away from a terminal the output is plain timed lines, and then what to do next.
    assert all(re.match(r"\[\d\d:\d\d:\d\d\] \w", line) for line in result.stderr.splitlines())
    assert re.search(r"Iteration 12 \(100%\): \d+ steps, return .* steps/s", result.stderr)
    assert re.search(r"Finished after .*\n.*play --root_dir run.*\n.*--logdir run", result.stdout)


def test_a_job_saves_and_logs_its_stacks_on_request_and_holds_its_folder_until_killed():
    flags = runs.train_flags("run", ENDLESS)
    with runs.started(flags, stderr=subprocess.DEVNULL) as process:
        runs.wait_until(lambda: runs.status("run")["pid"] == process.pid)
        assert runs.status("run")["checkpoint_iteration"] is None
        process.send_signal(signal.SIGUSR2)
        for stack in ("Stack of thread status", r"Stack of thread MainThread:(.|\n)*trainer\.py"):
            runs.wait_until(lambda stack=stack: re.search(stack, runs.log("run")))
        runs.wait_until(is_training)
        process.send_signal(signal.SIGUSR1)
        saved = runs.wait_until(lambda: runs.status("run")["checkpoint_iteration"])

        second = runs.command("train", *flags)
        assert second.returncode == 2 and len(second.stderr.splitlines()) == 1
        assert f"in use by another trainer (pid {process.pid})" in second.stderr
        runs.wait_until(lambda: runs.status("run")["iteration"] > saved)
        status = runs.status("run")
        assert (status["state"], status["pid"]) == ("running", process.pid)
        assert status["checkpoint_iteration"] == saved
        process.kill()
        process.wait()

    result = runs.command("train", *runs.train_flags("run", ENDLESS, max_wall_time=0.01))
    assert result.returncode == 75 and "Stopped by max_wall_time, and saved" in result.stderr
    assert f"Resuming run at iteration {saved:,}." in result.stderr
    assert runs.status("run")["state"] == "interrupted"
    assert runs.status("run")["checkpoint_iteration"] > saved


def test_a_second_interrupt_exits_at_once_but_only_a_second_or_more_later():
    Path("rollout").touch()
    flags = runs.train_flags("run", ENDLESS)
    with runs.started(flags, stderr=subprocess.PIPE, text=True) as process:
        runs.wait_until(Path("rollout.reached").exists)
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
            deliver(process, number)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        deliver(process, signal.SIGTERM)
        Path("rollout.reached").unlink()
        runs.wait_until(Path("rollout.reached").exists, seconds=30)
        process.send_signal(signal.SIGINT)
        assert "exiting without saving" in process.communicate(timeout=30)[1]
    assert process.returncode == 130 and runs.status("run")["checkpoint_iteration"] is None


def test_signals_while_torch_loads_wait_until_the_run_can_act_on_them():
    Path("slow").mkdir()
    # It stands in the way of the first import of torch.
    Path("slow/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "class Gate:\n"
        "    def find_spec(self, name, *_):\n"
        "        while name == 'torch' and os.path.exists('import'):\n"
        "            open('import.reached', 'w').close()\n"
        "            time.sleep(0.01)\n"
        "sys.meta_path.insert(0, Gate())\n"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([runs.SUPPORT, "slow"])}
    Path("import").touch()
    with runs.started(runs.train_flags("run", ENDLESS), env=variables) as process:
        with held_at("import") as arrival:
            arrival()
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
                deliver(process, number)
        assert process.wait(120) == 143
    assert (runs.status("run")["state"], runs.status("run")["env_steps"]) == ("interrupted", 0)
    resumed = runs.train("run", ENDLESS, max_wall_time=0.01)
    assert resumed.iteration > 0 and runs.status("run")["exact_resume"]


@pytest.mark.parametrize("times", runs.slow_unless([2, 10], lambda times: times == 2))
def test_ctrl_c_to_the_process_group_saves_the_workers_environments_and_leaves_no_child(times):
    text = f"""{ENDLESS}
        create_environment.num_parallel_environments = 8
        create_environment.num_workers = 8
    """
    for gate in ["start"] + ["rollout"] * (times - 1):
        Path(gate).touch()
        flags = runs.train_flags("run", text)
        with runs.started(flags, stderr=subprocess.PIPE, text=True) as process:
            with held_at(gate) as arrival:
                arrival()
                children = psutil.Process(process.pid).children
                runs.wait_until(lambda children=children: len(children()) == 8)
                workers = children()
                os.killpg(process.pid, signal.SIGINT)
            errors = process.communicate(timeout=120 if gate == "start" else 10)[1]
            assert not any(worker.is_running() for worker in workers)
        assert process.returncode == 130 and "Traceback" not in errors, errors
        assert "and saved" in errors
    assert "Resuming" in errors and runs.status("run")["exact_resume"]


def test_a_terminal_shows_a_progress_bar_and_the_debugger():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 160, 0, 0))
    os.set_blocking(ours, False)
    shown = bytearray()

    def expect(pattern):
        """Wait for `pattern`, and forget all up to its end."""

        def find():
            with contextlib.suppress(BlockingIOError):
                shown.extend(os.read(ours, 65536))
            return re.search(pattern, bytes(shown))

        match = runs.wait_until(find)
        del shown[: match.end()]
        return match

    bar = rb"\r +0%\|.*?\| ([\d,]+) steps, return [\d.]+, [\d,]+ steps/s, [\d:]+ left"
    flags = runs.train_flags("run", ENDLESS)
    with runs.started(flags, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        expect(bar)
        process.send_signal(signal.SIGUSR2)
        expect(rb"\(Pdb\) ")
        os.write(ours, b"p trainer.progress\n")
        steps = int(expect(rb"Progress\(.*?\benv_steps=(\d+)\D")[1])
        os.write(ours, b"p type(algorithm).__name__\n")
        expect(rb"'ActorCriticAlgorithm'")
        os.write(ours, b"continue\n")
        assert int(expect(bar)[1].replace(b",", b"")) > steps > 0
        process.terminate()
        expect(rb"Stopped by SIGTERM")
        assert process.wait(30) == 143
    os.close(ours)
    os.close(theirs)


class Interrupting(alf_like.Callback):
    def __init__(self, number):
        self.number = number

    def on_iteration(self, trainer):
        signal.raise_signal(self.number)


@pytest.mark.parametrize(
    ("number", "effect"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_in_python_a_signal_saves_then_has_its_usual_effect_and_leaves_no_handler(number, effect):
    handlers = [signal.getsignal(number) for number in HANDLED_SIGNALS]
    config = alf_like.TrainerConfig(
        algorithm_ctor=alf_like.algorithms.ActorCriticAlgorithm,
        root_dir="run",
        num_iterations=5,
        compile=False,
        evaluate=False,
        callbacks=[Interrupting(number)],
    )

    def environments(**arguments):
        return alf_like.create_environment("CartPole-v1", **arguments)

    with pytest.raises(effect):
        alf_like.RLTrainer(config, environments).train()
    assert runs.status("run")["checkpoint_iteration"] == 1
    assert [signal.getsignal(number) for number in HANDLED_SIGNALS] == handlers


def test_training_works_outside_the_main_thread_where_signals_cannot_be_handled():
    text = "create_environment.env_name = 'CartPole-v1'"
    settings = {"algorithm_ctor": "@ActorCriticAlgorithm", "num_iterations": 2}
    thread = threading.Thread(target=runs.train, args=("run", text), kwargs=settings)
    thread.start()
    thread.join()
    assert runs.status("run")["state"] == "finished"
