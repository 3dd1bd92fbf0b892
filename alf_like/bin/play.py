"""Run a trained policy. The last line of stdout is JSON that sums up the episodes."""

import json

from absl import flags

from alf_like._process.startup import permanent_imports
from alf_like.bin import _command
from alf_like.core.errors import ConfigError

_FLAGS = flags.FlagValues()
flags.DEFINE_string("root_dir", None, "The run's folder.", flag_values=_FLAGS)
flags.DEFINE_string(
    "checkpoint_step", "latest", "latest (the default), best or an iteration.", flag_values=_FLAGS
)
flags.DEFINE_integer(
    "num_episodes", None, "How many; 10 by default, or 1 with you or a film.", 1, flag_values=_FLAGS
)
flags.DEFINE_integer("random_seed", 0, "Seeds the episodes; 0 by default.", 0, flag_values=_FLAGS)
flags.DEFINE_bool("render", False, "Show the episodes in a window.", flag_values=_FLAGS)
flags.DEFINE_string(
    "save_demonstrations", None, "A new .npz file to record the episodes in.", flag_values=_FLAGS
)
flags.DEFINE_string("record_file", None, "An .mp4 or .gif file to film in.", flag_values=_FLAGS)
flags.DEFINE_enum(
    "opponent",
    None,
    ["human", "random", "win_or_block", "perfect"],
    "Who takes the other side of a game; the run's own opponent by default.",
    case_sensitive=False,
    flag_values=_FLAGS,
)
flags.DEFINE_enum(
    "opponent_side",
    None,
    ["first", "second", "both"],
    "When the opponent moves. By default it takes both sides in turn, the second side first.",
    case_sensitive=False,
    flag_values=_FLAGS,
)


def main(arguments: list[str] | None = None) -> None:
    with _command.running("play", __doc__, _FLAGS, arguments):
        if not _FLAGS.root_dir:
            raise ConfigError("give the --root_dir of the run to play.")
        with permanent_imports():
            from alf_like.workflow._play.play import play

        checkpoint = _FLAGS.checkpoint_step.lower()
        results = play(
            _FLAGS.root_dir,
            checkpoint,
            _FLAGS.num_episodes or (1 if _FLAGS.opponent == "human" or _FLAGS.record_file else 10),
            _FLAGS.random_seed,
            _FLAGS.render,
            _FLAGS.save_demonstrations,
            _FLAGS.opponent,
            _FLAGS.opponent_side,
            _FLAGS.record_file,
        )
        print(json.dumps(results))


if __name__ == "__main__":
    main()
