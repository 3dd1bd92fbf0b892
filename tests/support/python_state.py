"""Ways to keep a number in Python. Each gives `read(model)` and `change(model)`, from 1 to 0.25."""

import argparse
import builtins
import collections
import configparser
import contextvars
import ctypes
import dataclasses
import enum
import functools
import logging
import multiprocessing
import os
import queue
import sqlite3
import threading
import types
import weakref
from pathlib import Path

import gin
import numpy as np
import torch
from torch import nn

from alf_like import LinearScheduler
from alf_like.core.schedulers import Progress

NEW = 0.25
WAYS = {}


def way(make):
    WAYS[make.__name__] = make
    return make


def attribute(holder, name="gain"):
    setattr(holder, name, 1.0)
    return lambda m: getattr(holder, name), lambda m: setattr(holder, name, NEW)


def acting_on_the_model(change):
    return lambda m: 1.0, change


@way
def namespace():
    return attribute(argparse.Namespace())


@way
def slot_of_a_dataclass():
    return attribute(dataclasses.make_dataclass("Settings", ["gain"], slots=True)(1.0))


@way
def dictionary_in_a_partial():
    read = functools.partial(lambda table, m: table["gain"], {"gain": 1.0})
    return read, lambda m: read.args[0].update(gain=NEW)


@way
def variable_of_a_closure():
    gain = 1.0

    def change(m):
        nonlocal gain
        gain = NEW

    return lambda m: gain, change


@way
def forward_hook():
    return acting_on_the_model(lambda m: m.net[0].register_forward_hook(lambda *a: a[2] * NEW))


@way
def weight_decay_of_an_optimizer():
    return acting_on_the_model(lambda m: setattr(m.optimizers[0], "weight_decay", 1.0))


@way
def helper_of_alf_like():
    schedule = LinearScheduler("iterations", [(0, 1.0), (1, NEW)])
    progress = Progress()
    return lambda m: schedule(progress), lambda m: setattr(progress, "iteration", 1)


@way
def environment_variable():
    os.environ["TEST_GAIN"] = "1"
    return lambda m: float(os.getenv("TEST_GAIN")), lambda m: os.environ.update(TEST_GAIN=str(NEW))


@way
def file():
    Path("gain.txt").write_text("1")
    return lambda m: float(Path("gain.txt").read_text()), lambda m: Path("gain.txt").write_text("0")


@way
def thread_local():
    return attribute(threading.local())


@way
def context_variable():
    variable = contextvars.ContextVar("gain", default=1.0)
    return lambda m: variable.get(), lambda m: variable.set(NEW)


@way
def default_argument():
    def read(m, gain=1.0):
        return gain

    return read, lambda m: setattr(read, "__defaults__", (NEW,))


@way
def reloaded_function():
    def read(m):
        return 1.0

    return read, lambda m: setattr(read, "__code__", (lambda m: 0.25).__code__)


@way
def attribute_of_a_function():
    def read(m):
        return read.gain

    read.gain = 1.0
    return read, lambda m: setattr(read, "gain", NEW)


@way
def patched_function_of_torch():
    torch.nn.functional.test_gain = lambda: 1.0
    return (
        lambda m: torch.nn.functional.test_gain(),
        lambda m: setattr(torch.nn.functional, "test_gain", lambda: NEW),
    )


@way
def method_replaced_on_an_instance():
    def change(m):
        m.net[1].forward = types.MethodType(lambda self, x: x.relu(), m.net[1])

    return acting_on_the_model(change)


@way
def class_of_a_module_swapped():
    return acting_on_the_model(lambda m: setattr(m.net[1], "__class__", nn.Sigmoid))


@way
def layer_inserted():
    return acting_on_the_model(lambda m: m.net.insert(1, nn.Softsign()))


@way
def parametrization_registered():
    register = nn.utils.parametrize.register_parametrization
    return acting_on_the_model(lambda m: register(m.net[0], "weight", nn.Hardtanh(-0.1, 0.1)))


@way
def member_of_an_enum():
    mode = enum.Enum("Mode", {"FULL": 1.0, "GENTLE": NEW})
    stack = collections.deque([mode.FULL], 1)
    return lambda m: stack[-1].value, lambda m: stack.append(mode.GENTLE)


@way
def chain_of_dictionaries():
    chain = collections.ChainMap({}, {"gain": 1.0})
    return lambda m: chain["gain"], lambda m: chain.maps[0].update(gain=NEW)


@way
def order_of_a_dictionary():
    table = collections.OrderedDict(a=1.0, b=NEW)
    return lambda m: next(iter(table.values())), lambda m: table.move_to_end("a")


@way
def option_of_a_config_parser():
    parser = configparser.ConfigParser()
    parser.read_dict({"loss": {"gain": "1"}})
    return lambda m: parser.getfloat("loss", "gain"), lambda m: parser.set("loss", "gain", str(NEW))


@gin.configurable
def bound_gain(gain=1.0):
    return gain


@way
def gin_binding():
    return lambda m: bound_gain(), lambda m: gin.bind_parameter("bound_gain.gain", NEW)


@way
def view_of_a_numpy_array():
    whole = np.ones((2, 3))
    column = whole[:, 1]
    return lambda m: float(column[0]), lambda m: whole.fill(NEW)


@way
def shared_memory():
    shared = multiprocessing.RawValue(ctypes.c_double, 1.0)
    return lambda m: shared.value, lambda m: setattr(shared, "value", NEW)


@way
def event_of_a_thread():
    event = threading.Event()
    return lambda m: NEW if event.is_set() else 1.0, lambda m: event.set()


@way
def length_of_a_queue():
    waiting = queue.SimpleQueue()
    return lambda m: 1.0 if waiting.empty() else NEW, lambda m: waiting.put(None)


@way
def cleared_cache():
    settings = {"gain": 1.0}
    cached = functools.cache(lambda: settings["gain"])
    return lambda m: cached(), lambda m: (settings.update(gain=NEW), cached.cache_clear())


@way
def weak_proxy():
    owner = argparse.Namespace(gain=1.0)
    proxy = weakref.proxy(owner)
    return lambda m: proxy.gain, lambda m: setattr(owner, "gain", NEW)


@way
def builtin():
    builtins.TEST_GAIN = 1.0
    return lambda m: TEST_GAIN, lambda m: setattr(builtins, "TEST_GAIN", NEW)  # noqa: F821


@way
def level_of_a_logger():
    logger = logging.Logger("gain", 4)
    return lambda m: logger.level / 4, lambda m: logger.setLevel(1)


@way
def row_of_a_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table settings as select 1.0 as gain")
    return (
        lambda m: database.execute("select gain from settings").fetchone()[0],
        lambda m: database.execute("update settings set gain = 0.25"),
    )


@way
def rate_of_a_torch_optimizer():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    group = optimizer.param_groups[0]
    return lambda m: optimizer.param_groups[0]["lr"], lambda m: group.update(lr=NEW)


@way
def attribute_of_a_parameter():
    return (
        lambda m: getattr(m.net[0].weight, "gain", 1.0),
        lambda m: setattr(m.net[0].weight, "gain", NEW),
    )
