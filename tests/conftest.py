import collections
import gc
import os

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("suite", "conformance")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def with_an_empty_cache(tmp_path_factory):
    """Parallel workers share it. Each has a folder of its own in that of the session."""
    own = tmp_path_factory.getbasetemp()
    session = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALF_LIKE_CACHE_DIR", str(session / "cache"))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for group in cases.values():
        (count,) = group[0].get_closest_marker("quick_cases").args
        quick = group[:: -(-len(group) // count)]
        for item in (item for item in group if item not in quick):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk all that the test modules have imported.
