"""`alf-like NAME ...` runs the command NAME."""

import importlib
import sys

from alf_like.core.errors import _suggest

_COMMANDS = {
    "train": "Train from a gin file, or resume a run.",
    "play": "Run a trained policy.",
    "predict": "Apply a supervised model to files.",
    "status": "Show the runs under a folder.",
    "grid_search": "Train over settings and seeds, and rank the settings.",
    "report": "Write a page that shows a run, or compares several.",
    "export": "Write a policy or a model as a .pt2 or .onnx file.",
    "probe": "Test an algorithm on tiny tasks with known answers.",
}


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _COMMANDS:
        importlib.import_module(f"alf_like.bin.{name}").main(arguments)
    elif name in ("-h", "--help"):
        print("usage: alf-like COMMAND [flags]\n")
        print("\n".join(f"  {command:13}{purpose}" for command, purpose in _COMMANDS.items()))
    else:
        advice = _suggest(name, _COMMANDS) or f" The commands are: {', '.join(_COMMANDS)}."
        print(f"Error: unknown command '{name}'.{advice}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
