"""All that can only be checked on a GPU, in under 10 minutes: `make gpu-check`.

It runs the tests marked `gpu`, trains the main examples, and times compiled beside eager code. A
part that outlasts its share of the time is stopped and counts as failed. The report, with the
output of whatever failed, is also written to a file. Exits with 1 if anything failed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contestants import WORKLOADS
from harness import FOLDER, ONE_THREAD, bindings_of, print_table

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


class Check:
    def __init__(self, device):
        self.device, self.failures = device, {}

    def python(self, name, arguments, deadline):
        """The output, or None after a failure."""
        with subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=FOLDER.parent,
            env=os.environ | ONE_THREAD,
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
        tests = (FOLDER.parent / "tests").rglob("test_*.py")
        files = [path for path in tests if "mark.gpu" in path.read_text()]  # Others need extras.
        flags = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", f"--numprocesses={JOBS}"]
        output = self.python("tests", [*flags, *files], deadline)
        print(f"\nTests: {output.splitlines()[-1] if output else 'failed'}")

    def example(self, name, deadline):
        tag, least = EXAMPLES[name]
        settings = {"device": self.device, "random_seed": 0, "compile": True, "stop_above": least}
        settings["stop_metric"] = f"eval/{tag.removeprefix('eval/')}"
        flags = [f"--gin_param={binding}" for binding in bindings_of(settings)]
        with tempfile.TemporaryDirectory() as root:
            start = time.monotonic()
            command = ["-m", "alf_like.bin.train", f"--gin_file={name}", f"--root_dir={root}"]
            if (output := self.python(name, [*command, *flags], deadline)) is None:
                return [f"`{name}`", "failed", least, ""]
            score = json.loads(Path(root, "status.json").read_text())["eval"][tag]
        if score < least or "eagerly" in output:
            self.failures[name] = output
        return [f"`{name}`", f"{score:,.1f}", least, f"{time.monotonic() - start:.0f}"]

    def examples(self, deadline):
        with ThreadPoolExecutor(JOBS) as pool:
            rows = list(pool.map(lambda name: self.example(name, deadline), EXAMPLES))
        print_table(["Example", "Score", "At least", "Seconds"], rows)

    def steps_per_second(self, contestant, workload, deadline):
        command = [FOLDER / "contestants.py", contestant, workload, f"--device={self.device}"]
        output = self.python(f"{contestant} on {workload}", [*command, "--seconds=1.5"], deadline)
        lines = [line for line in (output or "").splitlines() if line.startswith("{")]
        return json.loads(lines[-1])["steps_per_second"] if lines else float("nan")

    def speed(self, deadline):
        rows = []
        for name in WORKLOADS:
            contestants = ("alf_like", "alf_like_eager")
            compiled, eager = (self.steps_per_second(c, name, deadline) for c in contestants)
            cells = [f"{compiled:,.0f}", f"{eager:,.0f}", f"{compiled / eager:.2f}"]
            rows.append([f"`{name}`", *cells])
        print_table(["Steps/s", "Compiled", "Eager", "Ratio"], rows)


class _Both:
    """Writes to the console and to the report."""

    def __init__(self, *files):
        self._files = files

    def write(self, text):
        for file in self._files:
            file.write(text)
            file.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args()
    check, start = Check(options.device), time.monotonic()
    if (about := check.python("torch", ["-c", _ABOUT.format(options.device)], start + 60)) is None:
        cause = check.failures["torch"].strip().splitlines()[-1]
        return f"torch cannot compute on a GPU here: {cause}"
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file, contextlib.redirect_stdout(_Both(sys.stdout, file)):
        print(about.splitlines()[-1])
        deadline = start  # What one part leaves of its time goes to the next.
        for part, seconds in SECONDS.items():
            getattr(check, part)(deadline := deadline + seconds)
        for name, output in check.failures.items():
            print(f"\nThe output of {name}:\n\n```\n{output.strip()[-20_000:]}\n```")
        failed = ", ".join(check.failures) or "nothing"
        print(f"\nFailed: {failed}. It took {time.monotonic() - start:.0f} s.")
    print(f"This report is in {options.output}.")
    return int(bool(check.failures))


if __name__ == "__main__":
    sys.exit(main())
