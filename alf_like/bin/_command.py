"""What all commands share: parsing flags, `--help`, and turning errors into exit codes."""

import contextlib
import functools
import io
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from alf_like.core.errors import ConfigError, TrainingError, _suggest


class Command:
    """Its flags are its own, so that several commands can be imported into one process."""

    def __init__(self, name: str, description: str | None) -> None:
        self._name, self._description = name, description
        self._flags = flags.FlagValues()
        self.add_string = functools.partial(flags.DEFINE_string, flag_values=self._flags)
        self.add_strings = functools.partial(flags.DEFINE_multi_string, flag_values=self._flags)
        self.add_list = functools.partial(flags.DEFINE_list, flag_values=self._flags)
        self.add_integer = functools.partial(flags.DEFINE_integer, flag_values=self._flags)
        self.add_bool = functools.partial(flags.DEFINE_bool, flag_values=self._flags)
        self.add_choice = functools.partial(
            flags.DEFINE_enum, flag_values=self._flags, case_sensitive=False
        )

    def add_gin_flags(self) -> None:
        self.add_strings("gin_file", [], "A gin file, or the name of a bundled example")
        self.add_strings("gin_param", [], "A binding, such as 'TrainerConfig.random_seed=1'")

    @contextlib.contextmanager
    def running(self, arguments: list[str] | None) -> Iterator[Any]:
        """Parse the flags, run the block with their values, and exit."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names must print in any locale.
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        try:
            self._parse(sys.argv[1:] if arguments is None else arguments)
            yield self._flags
        except (ConfigError, TrainingError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, ConfigError) else 1)
        except KeyboardInterrupt:
            sys.exit(130)
        sys.exit(0)

    def _parse(self, arguments: list[str]) -> None:
        if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(arguments):
            print(f"usage: alf-like {self._name} [flags]\n\n{self._description}\n")
            for name in self._flags:
                text = f"--{name}: {self._flags[name].help}"
                print(flags.text_wrap(text, indent="    ", firstline_indent="  "))
            sys.exit(0)
        self._flags.unparse_flags()  # Of an earlier call in this process.
        try:
            extra = self._flags([self._name, *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            unknown = f"--{error.flagname}"
            advice = _suggest(unknown, [f"--{name}" for name in self._flags])
            raise ConfigError(f"unknown flag {unknown}.{advice or ' See --help.'}") from None
        except flags.Error as error:
            raise ConfigError(f"{str(error).rstrip('.')}. See --help.") from None
        if extra:
            raise ConfigError(
                f"unexpected argument {extra[0]!r}. Values follow a flag: see --help."
            )


def program(name: str) -> str:
    """How to start a program of this Python environment from the user's shell."""
    path = os.path.join(os.path.dirname(sys.executable), name)
    if shutil.which(name) == path or not os.path.exists(path):
        return name
    relative = os.path.relpath(path)
    return shlex.quote(path if relative.startswith("..") else relative)


def quoted(path: object) -> str:
    return shlex.quote(str(path))
