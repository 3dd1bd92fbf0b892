import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import runs

from alf_like._config.reader import examples_folder
from alf_like.workflow._export.export import export
from alf_like.workflow._sweep.space import read_space

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
CODE_BLOCK = re.compile(r"(?ms)^```\w*\n(.*?)^```")


def blocks(page):
    return CODE_BLOCK.findall((DOCS / page).read_text())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_that_of_the_code():
    """`make reference` brings it up to date. Other tests' names would change a default's."""
    page = DOCS / "reference" / "gin_names.md"
    assert runs.python(DOCS / "make_reference.py").stdout == page.read_text()


def test_every_example_is_in_the_table():
    listed = re.findall(r"(?m)^\| `(\w+)`", (DOCS / "start" / "examples.md").read_text())
    assert sorted(listed) == sorted(path.stem for path in examples_folder().glob("*.gin"))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_every_page_is_in_the_index():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert [page for page in PAGES if page != index and page.resolve() not in listed] == []


def test_every_page_that_the_code_names_exists():
    folders = ("alf_like", "benchmarks", "docs", "examples")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    files = [ROOT / "Makefile", *(file for file in files if file.suffix in (".py", ".gin"))]
    named = [
        (file, page) for file in files for page in re.findall(r"docs/[\w/]+\.md", file.read_text())
    ]
    assert named
    assert [(file, page) for file, page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(
    "page", runs.slow_unless(["extending/environment", "guides/python"], lambda p: "ext" in p)
)
def test_the_script_on_a_page_learns(page):
    found = [code for code in blocks(f"{page}.md") if "register(" not in code]
    exec("\n".join(found), script := {"__name__": "__main__"})
    assert script["run"].eval["Metrics/AverageReturn"] > (-5.1 if "Corridor" in script else 195)


@pytest.mark.slow
def test_the_tensor_environment_on_its_page_learns():
    exec(blocks("extending/tensor_environment.md")[0], script := {"__name__": "__main__"})
    assert script["run"].eval["Metrics/AverageReturn"] > -3


@pytest.mark.slow
def test_the_agents_on_their_page_learn_to_meet():
    exec(blocks("guides/agents.md")[-1], script := {"__name__": "__main__"})
    assert script["run"].eval["Metrics/AverageReturn"] > -10


def test_the_scan_on_its_page_runs():
    exec(blocks("extending/compiling.md")[0], script := {})
    assert script["outputs"][-1].equal(script["last_state"])


def test_the_tutorials_files_work():
    environment, gin, _, search, _, _, use = blocks("start/tutorial.md")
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


@pytest.mark.parametrize(
    ("page", "bindings"),
    [
        (
            "callbacks",
            """include 'ac_cart_pole'
            TrainerConfig.callbacks = [@WeightNorm()]""",
        ),
        (
            "supervised",
            """TrainerConfig.algorithm_ctor = @Ridge
            TrainerConfig.data_ctor = @arrays
            arrays.inputs = 'inputs.npy'
            arrays.targets = 'targets.npy'""",
        ),
    ],
    ids=["callback", "supervised algorithm"],
)
def test_the_class_on_a_page_trains(page, bindings):
    (code,) = [block for block in blocks(f"extending/{page}.md") if "\nclass " in block]
    Path(f"page_{page}.py").write_text(code)
    np.save("inputs.npy", np.eye(20))
    np.save("targets.npy", np.linspace(0, 1, 20))
    lines = [f"import page_{page}", *map(str.strip, bindings.splitlines())]
    Path("page.gin").write_text("\n".join(lines))
    runs.train("run", "", "page.gin", num_iterations=1)
    assert runs.status("run")["updates"] > 0
