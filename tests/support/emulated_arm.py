"""A pytest plugin that builds each graph's C++ for ARM, and runs it under qemu.

The tests, and torch with their expected numbers, stay on this processor. Each call of a graph
copies its memory to the emulator and back. `ARM_CXX` is the cross-compiler with its `-mcpu`.
"""

import ctypes
import functools
import itertools
import mmap
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from alf_like._capture.cpu import library, products, program

GCC = "aarch64-linux-gnu-g++"
MEMORY_BYTES = 2**31
# It reads a library, a function and the offsets of its memory, and prints what the function gives.
SERVER = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int, char **arguments) {
  int file = open(arguments[1], O_RDWR), count;
  char *shared = (char *)mmap(0, %dL, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  static char path[4096], name[64], *memory[65536];
  memory[0] = (char *)dlsym(dlopen(arguments[2], RTLD_NOW), "shared");
  while (scanf(" %%4095[^\n] %%63s %%d", path, name, &count) == 3) {
    for (long n = 1, offset; n <= count && scanf("%%ld", &offset); n++) memory[n] = shared + offset;
    printf("%%d\n", ((int (*)(char **))dlsym(dlopen(path, RTLD_NOW), name))(memory));
    fflush(stdout);
  }
}
"""


class Emulator:
    def __init__(self, folder):
        self.folder, self.num_calls = folder, 0
        server, memory = folder / "server", folder / "memory"
        source = SERVER % MEMORY_BYTES
        subprocess.run([GCC, "-xc++", "-o", server, "-"], input=source, text=True, check=True)
        with memory.open("w+b") as file:
            file.truncate(MEMORY_BYTES)
            self.memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        libc = subprocess.check_output([GCC, "-print-file-name=libc.so.6"], text=True).strip()
        shared = self.build(products.source(), fuses_multiply_add=True)
        command = ["qemu-aarch64", "-cpu", "max", "-L", Path(libc).resolve().parents[1]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*command, server, memory, shared], **pipes)

    def build(self, source, **options):
        """With the flags of a real run, except for those that ask for this processor."""
        compiler = tuple(os.environ.get("ARM_CXX", GCC).split())
        flags = tuple(flag for flag in library._FLAGS if flag not in library._PROCESSOR)
        with mock.patch.multiple(library, _FLAGS=flags, _compiler=lambda: compiler, _opened=bytes):
            content = library.load(source, **options)
        if not (path := self.folder / f"{library._digest(content)}.so").exists():
            path.write_bytes(content)
        return path

    def call(self, path, name, storages):
        spans = []  # Storages that overlap here, as NumPy's may, must overlap there too.
        for start, size in sorted((each.data_ptr(), each.nbytes()) for each in storages):
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], start + size)
            else:
                spans.append([start, start + size])
        places = [0, *itertools.accumulate((end - start) // 64 * 64 + 64 for start, end in spans)]
        for (start, end), place in zip(spans, places):
            ctypes.memmove(self.memory.data_ptr() + place, start, end - start)
        shifts = [(start, place - start) for (start, _), place in zip(spans, places)]
        addresses = [each.data_ptr() for each in storages]
        offsets = [at + max(pair for pair in shifts if pair[0] <= at)[1] for at in addresses]
        print(f"{path}\n{name}", len(offsets), *offsets, file=self.process.stdin, flush=True)
        result = int(self.process.stdout.readline())
        for (start, end), place in zip(spans, places):
            ctypes.memmove(start, self.memory.data_ptr() + place, end - start)
        self.num_calls += 1
        return result


class Library:
    def __init__(self, emulator, source):
        self.call = functools.partial(emulator.call, emulator.build(source))

    def __getitem__(self, name):
        return lambda storages: self.call(name, storages)


@pytest.fixture(autouse=True, scope="session")
def on_arm(with_an_empty_cache):
    def link(self, trace, stream=None, original=program.Program.__init__):
        original(self, trace)  # Torch draws, and Python repeats.
        self.repeats = False
        self.repeat = lambda times, *_: len([self() for _ in range(times)])
        storages = [self._arena, *(buffer.storage for buffer in self._lasting)]
        self._steps = [
            functools.partial(step.func, storages) if isinstance(step, functools.partial) else step
            for step in self._steps
        ]

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        emulator = Emulator(Path(folder))
        patch.setattr(program, "load", functools.partial(Library, emulator))
        patch.setattr(program, "runtime", lambda: None)  # The emulator has its own.
        patch.setattr(program.Program, "__init__", link)
        with emulator.process:
            yield
    assert emulator.num_calls, "no test has run compiled code"
