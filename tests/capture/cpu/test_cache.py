"""Compiled code is found again on disk, and never for anything but the same code."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys

import pytest
import runs
import torch
from graphs import compiled

from alf_like._capture.cpu import library, products

GIN = """
import my_loss
create_environment.env_name = 'CartPole-v1'
TrainerConfig.algorithm_ctor = @DqnAlgorithm
TrainerConfig.num_iterations = 20
TrainerConfig.initial_collect_steps = 50
TrainerConfig.random_seed = 0
TrainerConfig.evaluate = False
TrainerConfig.compile = True
OneStepTDLoss.td_error_loss_fn = @error
"""
LOSS = """
import alf_like

@alf_like.configurable
def error(target, prediction):
    return (target - prediction).{}()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    products.matmul()
    monkeypatch.setenv("ALF_LIKE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def libraries(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("*.so")}


@pytest.mark.slow
def test_second_start_compiles_nothing_and_edited_code_compiles_again(cache, tmp_path):
    def train(root, function):
        (tmp_path / "my_loss.py").write_text(LOSS.format(function))
        command = ["-B", "-m", "alf_like.bin.train", "--gin_file=my.gin", f"--root_dir={root}"]
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return runs.status(root)["weights_sha256"], libraries(cache)

    (tmp_path / "my.gin").write_text(GIN)
    first = train("first", "square")
    assert train("second", "square") == first
    weights, found = train("edited", "abs")
    assert weights != first[0]
    assert len(found) == len(first[1]) + 1 and found.items() > first[1].items()


def test_changed_constant_or_shape_gets_its_own_library(cache):
    for size, factor in [(3, 2.0), (3, 2.5), (4, 2.5), (3, 2.0)]:
        x = torch.ones(size)
        assert compiled(lambda x=x, f=factor: [x * f])()[0].tolist() == [factor] * size
    assert len(libraries(cache)) == 3


def test_other_processor_gets_its_own_library(cache, monkeypatch):
    for target in ("#define __AVX2__ 1", "#define __AVX512F__ 1"):
        monkeypatch.setattr(library, "_target", lambda _, target=target: target)
        library.load("int x;")
    assert len({name.partition("-")[0] for name in libraries(cache)}) == 2


def test_damaged_library_is_built_again(cache):
    source = 'extern "C" int answer() { return 42; }'
    library.load(source)
    (path,) = cache.glob("*.so")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 3])
    assert library.load(source).answer() == 42
    assert len(whole) in [path.stat().st_size for path in cache.glob("*.so")]


def test_cache_that_cannot_be_written_is_a_warning(cache, caplog):
    cache.write_text("a file")
    assert compiled(lambda: [torch.ones(2) + 6])()[0].tolist() == [7, 7]
    assert "ALF_LIKE_CACHE_DIR" in caplog.text


def answering(number):
    return f'extern "C" int answer() {{ return {number}; }}'


def test_least_recently_used_libraries_go_when_the_cache_is_full(cache, monkeypatch):
    paths = []
    for number in range(3):
        library.load(answering(number))
        paths += set(cache.iterdir()) - set(paths)
        os.utime(paths[-1], (number + 1, number + 1))
    abandoned, foreign = paths[0].with_suffix(".part"), cache / "libmine.so"
    for path in (abandoned, foreign):
        path.write_bytes(b"0")
        os.utime(path, (0, 0))
    monkeypatch.setattr(library, "MAX_CACHE_BYTES", int(3.5 * paths[0].stat().st_size))
    library.load(answering(0))
    assert library.load(answering(3)).answer() == 3
    assert [path.exists() for path in paths] == [True, False, True]
    assert foreign.exists() and not abandoned.exists() and len(libraries(cache)) == 4


def test_library_in_use_outlives_its_file(cache):
    """Emptying a mapped file ends a process as removing it on another NFS client does."""
    code = f"""if True:
        from alf_like._capture.cpu import library
        loaded = [library.load({answering(7)!r}) for _ in range(2)]
        for path in library.cache_folder().iterdir():
            path.write_bytes(b"")
        print([each.answer() for each in loaded])"""
    assert runs.python("-c", code).stdout == "[7, 7]\n"


@pytest.mark.slow
def test_processes_that_prune_each_others_libraries_all_get_theirs(cache):
    code = """if True:
        from alf_like._capture.cpu import library
        library.MAX_CACHE_BYTES = 40_000
        for number in [0, 1, 2, 3] * 8:
            assert library.load('extern "C" int f() { return %d; }' % number).f() == number"""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: runs.python("-c", code), range(3)))
    assert [result.returncode for result in results] == [0] * 3
    assert 1 <= len(libraries(cache)) <= 4


def test_library_is_loaded_beside_the_cache_where_temporary_files_cannot_run(cache, monkeypatch):
    def load(name, real=ctypes.CDLL):
        if not name.startswith(str(cache)):
            raise OSError("failed to map segment from shared object")
        return real(name)

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert library.load(answering(11)).answer() == 11
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("flag", ["-ffinite-math-only", "-ffast-math"])
def test_compiler_that_assumes_finite_numbers_is_told_not_to(cache, monkeypatch, flag):
    monkeypatch.setenv("CXX", f"{library._compiler()[0]} {flag}")
    x = torch.tensor([1.0, torch.nan, torch.inf])
    found = compiled(lambda: [x.isnan(), x.isfinite()])()
    assert [each.tolist() for each in found] == [[False, True, False], [True, False, False]]
