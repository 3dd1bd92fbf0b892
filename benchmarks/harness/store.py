"""The published figures: `results/SUITE.json` is a list of results, the newest last.

A result has its `command`, `processor`, `commit` and `date`, and its `tables`. What is not known
is "unknown". One with `carried_over` was not written by its suite: it was copied from the page or
the notes that this field names, and its command is the one that measures the same today. Its
`recorded_in` is the commit that put it on that page, which need not be the one that was measured.
`other.json` has the figures that no suite measures.
"""

import contextlib
import datetime
import hashlib
import json
import platform
import re
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.harness.processes import ROOT

RESULTS = ROOT / "benchmarks" / "results"
TRIALS = ROOT / "runs" / "benchmarks"
UNKNOWN = "unknown"
Result = dict[str, Any]


def cpu_info() -> dict[str, str]:
    """Empty, except on Linux."""
    path = Path("/proc/cpuinfo")
    return dict(re.findall(r"(?m)^(.+?)\s*: (.*)", path.read_text())) if path.exists() else {}


def processor() -> str:
    """A virtual machine's model name may lack the generation, so the instruction set is added."""
    info = cpu_info()
    model = info.get("model name", platform.processor())
    name = re.sub(r"\((R|TM)\)| Processor| CPU| @.*", "", model)
    flags, details = info.get("flags", "").split(), []
    if info.get("vendor_id") == "AuthenticAMD":
        zen = {"25": "Zen 4" if "avx512f" in flags else "Zen 3", "26": "Zen 5"}
        details.append(zen.get(info["cpu family"]))
    details.append("AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else None)
    words = ", ".join(filter(None, details))
    return f"{name} ({words})" if words else name or UNKNOWN


def commit() -> str:
    """It ends in `-dirty` if the measured code differs from the commit's."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True).strip()

    try:
        code = [
            "alf_like",
            "examples",
            "benchmarks",
            ":!benchmarks/results",
            ":!examples/baselines",
        ]
        is_dirty = bool(git("status", "--porcelain", "--", *code))
        return git("rev-parse", "--short", "HEAD") + "-dirty" * is_dirty
    except (OSError, subprocess.CalledProcessError):
        return UNKNOWN


def new_result(command: str) -> Result:
    software = {"python": platform.python_version()}
    for package in ("torch", "gymnasium", "stable-baselines3"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            software[package] = metadata.version(package)
    return {
        "command": command,
        "processor": processor(),
        "commit": commit(),
        "date": datetime.date.today().isoformat(),
        "software": software,
        "tables": {},
    }


def describe(result: Result) -> str:
    """All that is known of a result but its figures."""
    facts = {key: value for key, value in result.items() if key != "tables" and value}
    return "\n".join(
        f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in facts.items()
    )


def names() -> list[str]:
    return sorted(path.stem for path in RESULTS.glob("*.json"))


def read(name: str) -> list[Result]:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else []


def write(path: Path, results: list[Result]) -> Path:
    """With a line for each row, so that a diff shows which figures changed."""
    text = json.dumps(results, indent=1, ensure_ascii=False)
    text = re.sub(r"(?ms)^ {4}\{$.*?^ {4}\}", lambda row: re.sub(r"\n *", " ", row[0]), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n", "utf-8")
    return path


def keep_trial(name: str, result: Result) -> Path:
    return write(TRIALS / f"{name}.json", [result])


def publish(name: str, result: Result) -> Path:
    """It replaces the results of the same maker's processors, and those of an unknown one."""
    replaced = {UNKNOWN, result["processor"].split()[0]}
    others = [old for old in read(name) if old["processor"].split()[0] not in replaced]
    return write(RESULTS / f"{name}.json", [*others, result])


def remembered(folder: Path | None, key: Any, measure: Callable[[], Any]) -> Any:
    """What `measure` gave for this key, commit and processor, if `folder` has it."""
    if folder is None:
        return measure()
    digest = hashlib.sha256(repr((key, commit(), processor())).encode()).hexdigest()
    path = folder / f"{digest[:16]}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"key": repr(key), "result": measure()}))
        partial.replace(path)
    return json.loads(path.read_text())["result"]
