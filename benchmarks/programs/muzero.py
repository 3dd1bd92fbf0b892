"""One run of a MuZero example, whose checkpoints then play fresh episodes."""

import tempfile

import alf_like
from benchmarks.harness.processes import play, seconds_since_start


@alf_like.configurable
class SaveUntrained(alf_like.Callback):
    def on_start(self, trainer):
        trainer.request_checkpoint()


def train_and_play(example, bindings, matches):
    """`matches` has a checkpoint, the episodes and the opponent under each of its names."""
    bindings = [*bindings, "TrainerConfig.callbacks = [@SaveUntrained()]"]
    with tempfile.TemporaryDirectory() as root:
        assert alf_like.train(example, bindings, root).compiled
        found = {"minutes": seconds_since_start() / 60}
        for name, match in matches.items():
            found |= {f"{name} {figure}": value for figure, value in play(root, *match).items()}
    return found
