import argparse
import ast
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))  # benchmarks/ is not installed.

from benchmarks import __main__ as entry
from benchmarks import suites
from benchmarks.harness import options, pages, stopwatch, store
from benchmarks.harness.processes import ROOT, Failure, in_turns
from benchmarks.harness.stopwatch import Clock
from benchmarks.harness.tables import Table, span

SOURCES = sorted((ROOT / "benchmarks").rglob("*.py"))


def imports_of_alf_like(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    found = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return [(n.module, a.name) for n in found if n.module.startswith("alf_like") for a in n.names]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """The `speed` suite with made-up figures, on an AMD processor and a copy of the results."""
    shutil.copytree(store.RESULTS, tmp_path / "results")
    monkeypatch.setattr(store, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(store, "TRIALS", tmp_path / "trials")
    monkeypatch.setattr(store, "processor", lambda: "AMD Example")
    suite = types.SimpleNamespace(items=[Table("training", ["Figure"], [["made up"]])])

    def run(options):
        for item in suite.items:
            if isinstance(item, Exception):
                raise item
            yield item

    monkeypatch.setattr(suites.load("speed"), "run", run)
    return suite


def test_the_docs_show_the_stored_results():
    """`python -m benchmarks docs` brings them up to date."""
    texts = [page.read_text("utf-8") for page in pages.every_page()]
    assert any(map(pages.BLOCK.search, texts))
    for text in texts:
        assert len(pages.BLOCK.findall(text)) == text.count("<!-- results:")
        assert pages.filled(text) == text


@pytest.mark.parametrize("name", suites.NAMES)
def test_a_suite_describes_itself_and_has_results(name):
    suite = suites.load(name)
    assert suite.__doc__.splitlines()[0].endswith(".") and suite.TAKES and suite.NEEDS
    assert f"\n  {name} " in entry.listing()
    required = ["HEAD"] * (name == "against_commit")
    usual, is_published = entry.parse(name, required)
    assert is_published == bool(store.read(name))
    assert suite.QUICK.keys() <= vars(usual).keys()
    assert not entry.parse(name, [*required, "--quick"])[1]


@pytest.mark.parametrize("name", store.names())
def test_a_result_says_where_it_comes_from(name):
    for result in store.read(name):
        assert all(result[key] for key in ("command", "processor", "commit", "date", "tables"))


def test_suites_load_without_torch():
    """A measured process would inherit their peak of memory."""
    code = "import sys, benchmarks.__main__ as m; m.listing(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_private_names_are_in_one_file_and_all_imports_exist():
    for path in SOURCES:
        for module, name in imports_of_alf_like(path):
            assert hasattr(__import__(module, fromlist=[name]), name), path
            assert path.name == "internals.py" or "._" not in f"{module}.{name}", path
        assert path.name == "internals.py" or not re.search(r"trainer\._", path.read_text()), path


def test_the_usual_options_replace_the_figures_of_the_same_maker(stand_in):
    intel = [result for result in store.read("speed") if result["processor"].startswith("Intel")]
    stand_in.items.append("a target")
    assert entry.main(["speed", "--sbx_python=elsewhere", "--repeats=3"]) == 1
    *others, new = store.read("speed")
    assert intel and others == intel
    assert new["tables"] == {"training": [{"Figure": "made up"}]}
    assert (new["command"], new["missed"]) == ("python -m benchmarks speed", ["a target"])


@pytest.mark.parametrize("option", ["--quick", "--seconds=1", "--workloads=dqn", "--device=cuda"])
def test_a_trial_leaves_the_stored_figures(stand_in, option):
    before = store.read("speed")
    assert entry.main(["speed", option]) == 0
    assert store.read("speed") == before
    assert option in (store.TRIALS / "speed.json").read_text()


@pytest.mark.parametrize(("name", "exit_code"), [("speed", 0), ("muzero", 0), ("kills", 1)])
def test_only_a_check_has_targets_in_a_tiny_trial(name, exit_code, monkeypatch):
    monkeypatch.setattr(suites.load(name), "run", lambda options: iter(["a target"]))
    monkeypatch.setattr(suites.load(name), "findings", lambda tables: [])
    assert entry.main([name, "--quick"]) == exit_code


def test_a_failed_run_keeps_its_tables_apart(stand_in):
    before = store.read("speed")
    stand_in.items.append(Failure())
    with pytest.raises(Failure):
        entry.main(["speed"])
    assert store.read("speed") == before
    assert "made up" in (store.TRIALS / "speed.json").read_text()


def test_the_table_of_examples_keeps_its_first_two_columns():
    table = (
        "| a | b |\n|---|---|\n| `ppo_cart_pole` | [PPO](a.md) | 0 | 0 |\n| `new` | A \\| B | | |"
    )
    lines = pages.filled(f"<!-- results: examples -->\n{table}\n<!-- end -->").splitlines()
    assert re.fullmatch(r"\| `ppo_cart_pole` \| \[PPO\]\(a.md\) \| [1-9].* \| \d+ \|", lines[3])
    assert lines[4] == "| `new` | A \\| B | not measured | |"


@pytest.mark.parametrize("item", ["sped", "speed.trainig", "other"])
def test_a_block_without_a_result_is_refused(item):
    with pytest.raises(Failure, match="has no"):
        pages.filled(f"<!-- results: {item} -->\n<!-- end -->")


def test_a_table_is_shown_once_with_the_processor_that_measured_it_last(stand_in):
    def result(processor, **counts):
        tables = {name: [{"Frames": n, "Replay GB": n, "Peak GB": n}] for name, n in counts.items()}
        return store.new_result("the command") | {"processor": processor, "tables": tables}

    results = [result("Old", memory="111"), result("New", memory="222"), result("Other", more="3")]
    store.write(store.RESULTS / "atari.json", results)
    for item in ("atari", "atari.memory"):
        text = " ".join(pages.filled(f"<!-- results: {item} -->\n<!-- end -->").split())
        assert "222" in text and "`the command` on New." in text
        assert not re.search("111|Old|Other", text)


def test_a_span_orders_figures_by_value_and_leaves_out_their_ranges():
    assert span(["1,200 / 90", "-3.5 (-9 to 5,000)"]) == "-3.5 to 1,200"
    assert span(["500 / 500"]) == "500"


TAKING_TURNS = """
import sys
from benchmarks.harness.processes import hand_over
for turn in range(3):
    print("noise", end="")
    with open(sys.argv[1], "a") as log:
        log.write(sys.argv[2])
    hand_over([sys.argv[2], turn])
sys.exit("no more turns")
"""


def test_programs_work_only_in_their_turns(tmp_path):
    calls = {name: [sys.executable, "-c", TAKING_TURNS, f"{tmp_path}/log", name] for name in "ab"}
    assert in_turns(calls, 2) == {"a": [["a", 0], ["a", 1]], "b": [["b", 0], ["b", 1]]}
    assert (tmp_path / "log").read_text() == "abab"
    with pytest.raises(Failure, match="\nno more turns"):
        in_turns(calls, 4)


def test_a_clock_leaves_out_its_pauses(monkeypatch):
    spent = []
    fake = types.SimpleNamespace(perf_counter=lambda: sum(spent), process_time=lambda: len(spent))
    monkeypatch.setattr(stopwatch, "time", fake)
    clock = Clock()
    inner = clock.pausing(lambda: spent.append(100))
    outer = clock.pausing(lambda: (inner(), spent.append(1000)))
    outer()
    with clock:
        spent.append(1)
        outer()
        spent.append(2)
    outer()
    assert clock.results() == {"seconds": 3, "cpu_seconds": 2}


@pytest.mark.parametrize("peer", options.PEERS)
def test_a_missing_peer_is_named_with_its_make_target(peer):
    with pytest.raises(Failure, match=f"`make {peer}`, or give --{peer}_python"):
        options.python_of(peer, argparse.Namespace(**{f"{peer}_python": "nowhere"}))
    recipe = subprocess.check_output(["make", "--dry-run", "-B", peer], cwd=ROOT, text=True)
    assert f"requirements-{peer}.txt" in recipe and f".venv-{peer}/bin/python" in recipe


@pytest.mark.parametrize(
    ("change", "miss"),
    [
        ({}, None),
        ({"final_return": -165}, None),  # The standard error of the difference is 8.2.
        ({"final_return": -170}, "our return is -170"),
        ({"seconds": 2.6}, "the ratio is 1.15"),
        ({"updates": 9899}, "we make 9,899 updates"),
        ({"cpu_seconds": 3}, "more than one core"),
    ],
)
def test_a_race_is_won_only_with_the_same_work_and_return(change, miss):
    def runs(**changes):
        run = {"seconds": 2, "cpu_seconds": 2, "env_steps": 10_000, "updates": 9900}
        run = run | {"final_return": -150} | changes
        return [run | {"final_return": run["final_return"] + noise} for noise in (-10, 0, 10)]

    sides = runs(**change), runs(seconds=3)
    found = list(suites.load("whole_loop").misses("pendulum_sac", "tensor", *sides, "seconds"))
    assert [miss in text for text in found] == [True] * bool(miss)


def test_the_readme_names_the_fastest_peer_even_where_it_wins(stand_in):
    workloads = list(pages.SB3_WORKLOADS)
    ratios = [["Compiled / SB3", 12, 3, 4, 5], ["Compiled / SBX", 9, 10, 2, 0.5]]
    race = ["`pendulum_ppo`", "Compiled", "RLtools", "0.97 (0.90 to 1.10)"]
    tables = {
        "speed": Table("training", ["Figure", *workloads], ratios),
        "whole_loop": Table("races", ["Workload", "Environment", "Peer", "Times as fast"], [race]),
    }
    for name, table in tables.items():
        result = store.new_result(name) | {"tables": {table.name: table.rows}}
        store.write(store.RESULTS / f"{name}.json", [result])
    lines = pages.filled("<!-- results: fastest -->\n<!-- end -->").splitlines()[3:8]
    cells = [line.strip("| ").split(" | ")[2] for line in lines]
    assert cells == ["0.97 x RLtools", "9 x SBX", "3 x SB3", "2 x SBX", "0.5 x SBX"]
