"""What all commands share: parsing flags, `--help`, and turning errors into exit codes."""

import contextlib
import io
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from alf_like.core.errors import ConfigError, TrainingError, _suggest


def define_gin_flags(values: Any) -> None:
    flags.DEFINE_multi_string(
        "gin_file", [], "A gin file, or the name of a bundled example", flag_values=values
    )
    flags.DEFINE_multi_string(
        "gin_param", [], "A binding, such as 'TrainerConfig.random_seed=1'", flag_values=values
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


def _parse(name: str, description: str, values: Any, arguments: list[str]) -> None:
    if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(arguments):
        print(f"usage: alf-like {name} [flags]\n\n{description}\n")
        for flag in values:
            print(
                flags.text_wrap(
                    f"--{flag}: {values[flag].help}", indent="    ", firstline_indent="  "
                )
            )
        sys.exit(0)
    try:
        extra = values([name, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        advice = _suggest(f"--{error.flagname}", [f"--{flag}" for flag in values])
        raise ConfigError(f"unknown flag --{error.flagname}.{advice or ' See --help.'}") from None
    except flags.Error as error:
        raise ConfigError(f"{str(error).rstrip('.')}. See --help.") from None
    if extra:
        raise ConfigError(f"unexpected argument {extra[0]!r}. Values follow a flag: see --help.")


@contextlib.contextmanager
def running(
    name: str, description: str, values: Any, arguments: list[str] | None
) -> Iterator[None]:
    """Parse the flags, run the block, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names must print in an ASCII locale too.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        _parse(name, description, values, sys.argv[1:] if arguments is None else arguments)
        yield
    except (ConfigError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)
