import collections
import re
from pathlib import Path

import runs

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "alf_like"
PAGE = (ROOT / "docs" / "architecture.md").read_text()

# Prints the files on the stack as a batch is drawn, losses are made and reduced, and Adam steps.
WATCHED_RUN = """if True:
    import runpy, sys, traceback
    import alf_like.algorithms.sac, alf_like.workflow.training

    def watch(frame, event, _):
        if frame.f_code.co_name in ("draw", "windows", "train_step", "losses", "_step_in_place"):
            if event == "call" and "networks" not in frame.f_code.co_filename:
                print(*(entry.filename for entry in traceback.extract_stack(frame)), sep="\\n")

    sys.setprofile(watch)
    runpy.run_module("alf_like.bin.train", run_name="__main__")
"""


def first_column(title):
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^\| `(.+?)`", section)


def test_a_gradient_step_passes_through_the_listed_files():
    flags = runs.train_flags("run", num_iterations=1, initial_collect_steps=4)
    lines = runs.python("-c", WATCHED_RUN, "--gin_file=sac_pendulum", *flags).stdout.splitlines()
    ours = (Path(line) for line in dict.fromkeys(lines) if line.startswith(str(PACKAGE)))
    assert list(ours) == [PACKAGE / name for name in first_column("One gradient step")]


def test_no_folder_but_that_of_the_algorithms_has_over_twenty_files():
    folders = collections.Counter(file.parent for file in PACKAGE.rglob("*.py"))
    assert {folder.name for folder, count in folders.items() if count > 20} <= {"algorithms"}


def test_every_package_is_listed():
    packages = [f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")]
    assert sorted(first_column("The packages")) == sorted(packages)


def test_every_file_that_it_names_exists():
    names = re.findall(r"`([\w/]+\.(?:py|h))`", PAGE)
    assert names
    assert [
        name for name in names if not any(PACKAGE.rglob(name)) and not (ROOT / name).exists()
    ] == []
