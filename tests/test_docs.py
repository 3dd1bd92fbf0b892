import re
import runpy
from pathlib import Path

import pytest
import runs

from alf_like._config.reader import examples_folder
from alf_like.workflow._export.files import export
from alf_like.workflow._sweep.space import read_space

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"(?ms)^```\w*\n(.*?)^```", (DOCS / page).read_text())


def test_the_reference_is_that_of_the_code():
    """`make reference` brings it up to date. Other tests' names would change a default's."""
    assert runs.python(DOCS / "make_reference.py").stdout == (DOCS / "reference.md").read_text()


def test_every_example_is_in_the_table():
    listed = re.findall(r"(?m)^\| `(\w+)`", (DOCS / "examples.md").read_text())
    assert sorted(listed) == sorted(path.stem for path in examples_folder().glob("*.gin"))


@pytest.mark.parametrize(
    "page", [DOCS.parent / "README.md", *DOCS.glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
        ]


def test_the_tutorials_files_work():
    environment, gin, _, search, _, _, use = blocks("tutorial.md")
    for name, text in {
        "heater.py": environment,
        "heater.gin": gin,
        "rates.json": search,
        "use.py": use,
    }.items():
        Path(name).write_text(text)
    runs.train(
        "run",
        f"Adam.lr = {read_space('rates.json').parameters['Adam.lr'][0]}",
        "heater.gin",
        num_iterations=1,
    )
    export("run", None, "heater.pt2")
    assert 0 < runpy.run_path("use.py")["power"].item() < 3
