"""`Callback.on_scalars`."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from ranks import on_ranks
from suite import on_classic_control
from toy_supervised import NUMBERED
from tracking import curves_of, in_tensorboard

import alf_like

RL = f"{on_classic_control('a2c')}\nTrainerConfig.num_eval_episodes = 1"
SETTINGS = {"num_iterations": 6, "evaluate": True, "eval_interval": 3, "summary_interval": 2}


@alf_like.configurable
class Listener(alf_like.Callback):
    points = []

    def on_start(self, trainer):
        Listener.points = []
        alf_like.summary.scalar("at_start", 1)

    def on_iteration(self, trainer):
        alf_like.summary.scalar("rank", trainer.rank)

    def on_scalars(self, trainer, scalars, step):
        assert all(type(value) is float for value in scalars.values())
        Listener.points += [(tag, step, value) for tag, value in scalars.items()]
        scalars.clear()
        alf_like.summary.scalar("ignored", random.random() + np.random.rand() + torch.rand(()))

    def on_end(self, trainer):
        alf_like.summary.scalar("at_end", 2)


def listen(text, **settings):
    run = runs.train("run", text, callbacks="[@Listener()]", **SETTINGS | settings)
    return run, curves_of(Listener.points)


@pytest.mark.parametrize("by_updates", [False, True])
@pytest.mark.parametrize(
    ("text", "tag"),
    [(RL, "eval/Metrics_vs_EnvironmentSteps/AverageReturn"), (NUMBERED, "eval/test_acc")],
    ids=["rl", "supervised"],
)
def test_it_gets_what_tensorboard_has_and_nothing_else(text, tag, by_updates):
    _, curves = listen(text, update_counter_every_mini_batch=by_updates)
    assert curves == in_tensorboard("run")
    assert {tag, "loss", "at_start", "rank", "at_end"} <= curves.keys() and "ignored" not in curves


def test_its_random_draws_do_not_change_training():
    text = f"{NUMBERED}\nTwoLayers.is_noisy = True\nTrainerConfig.data_ctor = @Jittered"
    run, _ = listen(text)
    assert run.weights_sha256 == runs.train("plain", text, **SETTINGS).weights_sha256


def test_the_documented_callback_prints_each_evaluation(capsys):
    page = (Path(__file__).parents[2] / "docs" / "extending" / "callbacks.md").read_text()
    names = {"alf_like": alf_like, "__name__": __name__}
    exec(re.search(r"(?s)class PrintReturn.*?(?=```)", page)[0], names)
    alf_like.configurable(names["PrintReturn"])
    runs.train("run", RL, callbacks="[@PrintReturn()]", **SETTINGS)
    wanted = in_tensorboard("run")["eval/Metrics/AverageReturn"]
    assert capsys.readouterr().out.splitlines() == [f"{step} {value}" for step, value in wanted]
    assert len(wanted) == 2


def test_rank_0_alone_gets_the_means_over_all_ranks():
    first, second = on_ranks(2, lambda _: listen(RL)[1])
    assert first == in_tensorboard("run") and not second
    assert first["rank"] == [(step, 0.5) for step in range(1, 7)]
