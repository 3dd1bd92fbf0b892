"""Train each setting of a search with each seed, and rank the settings. Run it again to resume."""

import os
import sys
from pathlib import Path

from alf_like._process.signals import handling_signals
from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command, program, quoted
from alf_like.core.errors import ConfigError

_COMMAND = Command("grid_search", __doc__)
_COMMAND.add_gin_flags()
_COMMAND.add_string("root_dir", None, "The sweep's folder; by default runs/<the JSON's name>.")
_COMMAND.add_string("search_config", None, "The search, as a JSON file.")


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        if not flags.search_config or not (flags.gin_file or flags.gin_param):
            raise ConfigError("give a --gin_file, and the --search_config with the values to try.")
        from alf_like._config.reader import read_configuration
        from alf_like.workflow._sweep.pool import launching
        from alf_like.workflow._sweep.space import read_space

        with handling_signals() as requests:
            space = read_space(flags.search_config)
            base = read_configuration(flags.gin_file, flags.gin_param)
            root = Path(os.path.expanduser(flags.root_dir or Path("runs", Path(space.path).stem)))
            with launching(space.is_on_ray) as launcher:
                with permanent_imports():
                    from alf_like.workflow._sweep.sweep import Sweep

                table, code = Sweep(base, space, root, requests, launcher).run()
        print(table)
        if code > 1:
            print("The sweep is not complete. Run the same command to continue.")
        else:
            command = program("alf-like")
            print(f"Compare them: {command} report --root_dir {quoted(root)}")
        sys.exit(code)


if __name__ == "__main__":
    main()
