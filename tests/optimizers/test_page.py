"""The examples of docs/extending/optimizer.md."""

import functools
import re
from pathlib import Path

import pytest
import runs
import torch
from toy_supervised import NUMBERED

import alf_like

PAGE = Path(__file__).parents[2] / "docs" / "extending" / "optimizer.md"
RMS_PROP, MUON, MUON_IN_GIN, LION = re.findall(r"(?ms)^```\w*\n(.*?)^```", PAGE.read_text())


def stepped(root):
    """The parameters for which the checkpoint has state of a torch optimizer, and its class."""
    state = runs.saved(root, "training")["shared"]["learner"]["optimizers"]["main"]
    ((kind, names),) = ((k, v) for k, v in state.items() if k.endswith(("Muon", "RMSprop")))
    return kind.rpartition("/")[2], [name for name in names if "." in name]


def run_script(code, monkeypatch, **settings):
    quick = {"num_env_steps": 2000, "evaluate": False, "compile": False, "random_seed": 0}
    train = functools.partial(alf_like.train, **quick | settings)
    with monkeypatch.context() as patch:
        patch.setattr(alf_like, "train", train)
        exec(code.replace("num_env_steps=50_000, ", ""), {"__name__": "__main__"})


def test_a2c_trains_with_rms_prop(monkeypatch):
    run_script(RMS_PROP, monkeypatch, num_env_steps=200)
    kind, names = stepped("runs/rms")
    assert kind == "RMSprop" and set(names) == runs.saved("runs/rms")["weights"].keys()


HIDDEN = [f"{name}.encoder.layers.1.weight" for name in ("actor", "critic")]


@pytest.mark.slow
def test_ppo_with_muon_resumes_exactly_from_python_and_loads(monkeypatch):
    assert len(MUON.splitlines()) <= 15
    run_script(MUON.replace("runs/muon", "unbroken"), monkeypatch)
    for budget in (500, 2000):
        run_script(MUON, monkeypatch, num_env_steps=budget)
    assert stepped("runs/muon") == ("Muon", HIDDEN)
    weights = alf_like.load_policy("runs/muon").algorithm.state_dict()
    torch.testing.assert_close(weights, runs.saved("unbroken")["weights"], rtol=0, atol=0)


def test_ppo_trains_with_muon_from_gin():
    runs.train("run", MUON_IN_GIN, num_env_steps=1, num_updates_per_train_iter=1)
    assert stepped("run") == ("Muon", HIDDEN)


def test_lion_moves_each_number_by_its_rate():
    Path("page_lion.py").write_text(LION)
    Path("lion.gin").write_text("import page_lion\nTwoLayers.optimizer = @Lion()")
    for rate in (0, 0.25):
        text = f"{NUMBERED}Lion.lr = {rate}"
        runs.train(str(rate), text, "lion.gin", num_iterations=1, mini_batch_size=64)
    before, after = (runs.saved(rate)["weights"]["head.bias"] for rate in ("0", "0.25"))
    assert (after - before).abs().tolist() == pytest.approx([0.25, 0.25])
