"""All that can only be checked on a GPU: its tests, the main examples, and speed.

It runs the tests marked `gpu`, trains the main examples, and times compiled beside eager code. A
part that outlasts its share of the time is stopped and counts as failed. The report, with the
output of whatever failed, is also written to a file. `make gpu-check` installs what it needs.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import options as flags
from benchmarks.harness.processes import ROOT, Failure, bindings_of, command, environment, program
from benchmarks.harness.tables import Table, markdown
from benchmarks.workloads import WORKLOADS

TAKES = "under 10 minutes"
NEEDS = "a GPU, and the `test`, `digits` and `segmentation` extras"
QUICK = {"examples": ["ppo_cart_pole"], "workloads": ["ppo"]}
IS_PUBLISHED = False
SECONDS = {"tests": 270, "examples": 180, "speed": 120}
JOBS = min(6, os.cpu_count() or 1)
# A score far above that of an untrained run, at which each stops.
EXAMPLES = {
    "ppo_cart_pole": ("Metrics/AverageReturn", 400),
    "dqn_cart_pole": ("Metrics/AverageReturn", 100),
    "sac_pendulum": ("Metrics/AverageReturn", -400),
    "ppo_lstm_masked_cart_pole": ("Metrics/AverageReturn", 100),
    "classifier_digits": ("eval/test_acc", 95),
    "vat_digits": ("eval/test_acc", 93),
}
_ABOUT = """import torch
device = torch.device("{}")
torch.ones(1, device=device).add(1).item()
name = torch.cuda.get_device_name() if device.type == "cuda" else "The CPU"
print(f"{{name}}, torch {{torch.__version__}}")"""


def add_options(parser):
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    flags.add_subset(parser, "--examples", EXAMPLES)
    flags.add_subset(parser, "--workloads", WORKLOADS)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))


class Check:
    """Each part gives a table, and notes what failed with its output."""

    def __init__(self, options):
        self.options, self.device, self.failures = options, options.device, {}

    def output_of(self, name, arguments, deadline):
        """The output, or None after a failure."""
        with subprocess.Popen(
            arguments,
            cwd=ROOT,
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=max(0, deadline - time.monotonic()))[0]
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(stop, KeyboardInterrupt):
                    raise
                output = f"{process.communicate()[0]}\nIts time was up."
        if process.returncode == 0:
            return output.strip()
        self.failures[name] = output
        return None

    def tests(self, deadline):
        tests = (ROOT / "tests").rglob("test_*.py")
        files = [path for path in tests if "mark.gpu" in path.read_text()]  # Others need extras.
        pytest = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", f"--numprocesses={JOBS}"]
        output = self.output_of("tests", [sys.executable, *pytest, *files], deadline)
        return Table("tests", ["Tests"], [[output.splitlines()[-1] if output else "failed"]])

    def example(self, name, deadline):
        tag, least = EXAMPLES[name]
        settings = {"device": self.device, "random_seed": 0, "compile": True, "stop_above": least}
        settings["stop_metric"] = f"eval/{tag.removeprefix('eval/')}"
        with tempfile.TemporaryDirectory() as root:
            start = time.monotonic()
            train = command("train", bindings_of(settings), gin_file=name, root_dir=root)
            if (output := self.output_of(name, train, deadline)) is None:
                return [f"`{name}`", "failed", least, ""]
            score = json.loads(Path(root, "status.json").read_text())["eval"][tag]
        if score < least or "eagerly" in output:
            self.failures[name] = output
        return [f"`{name}`", f"{score:,.1f}", least, f"{time.monotonic() - start:.0f}"]

    def examples(self, deadline):
        with ThreadPoolExecutor(JOBS) as pool:
            rows = list(pool.map(lambda name: self.example(name, deadline), self.options.examples))
        return Table("examples", ["Example", "Score", "At least", "Seconds"], rows)

    def steps_per_second(self, contestant, workload, deadline):
        call = program("training.speed", contestant, workload, 1.5, self.device)
        output = self.output_of(f"{contestant} on {workload}", call, deadline)
        lines = [line for line in (output or "").splitlines() if line.startswith("{")]
        return json.loads(lines[-1])["steps_per_second"] if lines else float("nan")

    def speed(self, deadline):
        rows = []
        for name in self.options.workloads:
            contestants = ("alf_like", "alf_like_eager")
            compiled, eager = (self.steps_per_second(c, name, deadline) for c in contestants)
            cells = [f"{compiled:,.0f}", f"{eager:,.0f}", f"{compiled / eager:.2f}"]
            rows.append([f"`{name}`", *cells])
        return Table("speed", ["Steps/s", "Compiled", "Eager", "Ratio"], rows)


def run(options):
    check, start = Check(options), time.monotonic()
    ask = [sys.executable, "-c", _ABOUT.format(options.device)]
    if (about := check.output_of("torch", ask, start + 60)) is None:
        cause = check.failures["torch"].strip().splitlines()[-1]
        raise Failure(f"torch cannot compute on a GPU here: {cause}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file:

        def say(text):
            print(text, flush=True)
            print(text, file=file, flush=True)

        say(about.splitlines()[-1])
        deadline = start  # What one part leaves of its time goes to the next.
        for part, seconds in SECONDS.items():
            yield (table := getattr(check, part)(deadline := deadline + seconds))
            print(f"\n{markdown(table.rows)}", file=file, flush=True)
        for name, output in check.failures.items():
            say(f"\nThe output of {name}:\n\n```\n{output.strip()[-20_000:]}\n```")
        failed = ", ".join(check.failures) or "nothing"
        say(f"\nFailed: {failed}. It took {time.monotonic() - start:.0f} s.")
    print(f"This report is in {options.output}.")
    yield from (f"{name} failed" for name in check.failures)
