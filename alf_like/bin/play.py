"""Run a trained policy. The last line of stdout is JSON that sums up the episodes."""

import json

from alf_like._process.startup import permanent_imports
from alf_like.bin._command import Command
from alf_like.bin._seeds import one_run
from alf_like.core.errors import ConfigError

_COMMAND = Command("play", __doc__)
_COMMAND.add_string("root_dir", None, "The run's folder.")
_COMMAND.add_string("checkpoint_step", "latest", "latest (the default), best or an iteration.")
_COMMAND.add_integer("num_episodes", None, "How many; 10 by default, or 1 with you or a film.", 1)
_COMMAND.add_integer("random_seed", 0, "Seeds the episodes; 0 by default.", 0)
_COMMAND.add_bool("render", False, "Show the episodes in a window.")
_COMMAND.add_string("save_demonstrations", None, "A new .npz file to record the episodes in.")
_COMMAND.add_string("record_file", None, "An .mp4 or .gif file to film in.")
_COMMAND.add_choice(
    "opponent",
    None,
    ["human", "random", "win_or_block", "perfect"],
    "Who takes the other side of a game; the run's own opponent by default.",
)
_COMMAND.add_choice(
    "opponent_side",
    None,
    ["first", "second", "both"],
    "When the opponent moves. By default it takes both sides in turn, the second side first.",
)


def main(arguments: list[str] | None = None) -> None:
    with _COMMAND.running(arguments) as flags:
        if not flags.root_dir:
            raise ConfigError("give the --root_dir of the run to play.")
        with permanent_imports():
            from alf_like.workflow._play.play import play

        checkpoint = flags.checkpoint_step.lower()
        results = play(
            one_run(flags.root_dir),
            checkpoint,
            flags.num_episodes or (1 if flags.opponent == "human" or flags.record_file else 10),
            flags.random_seed,
            flags.render,
            flags.save_demonstrations,
            flags.opponent,
            flags.opponent_side,
            flags.record_file,
        )
        print(json.dumps(results))


if __name__ == "__main__":
    main()
