"""What all commands share: parsing flags, `--help`, and turning errors into exit codes."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

from alf_like.core.errors import ConfigError, TrainingError, _suggest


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


def run(
    name: str, description: str, values: Any, action: Callable[[], int], arguments: list[str] | None
) -> NoReturn:
    try:
        _parse(name, description, values, sys.argv[1:] if arguments is None else arguments)
        code = action()
    except (ConfigError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        code = 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)
