"""Whether an algorithm keeps the platform's promises: that of compiling, and that of resuming."""

import math
from pathlib import Path
from typing import Any

import torch

from alf_like._storage.checkpoints import CheckpointStore
from alf_like.core.errors import ConfigError, TrainingError
from alf_like.workflow._probe.subject import Subject, scratch
from alf_like.workflow._probe.verdicts import Failed, Skipped, StopTraining

_TASK = "memory"
_COMPARED_UPDATES, _RESUMED_UPDATES = 10, 120
_ROUNDING = 0.05  # Of the way that the weights have gone. Adam makes much of a tiny gradient.


def _weights(root: Path) -> torch.Tensor:
    weights = CheckpointStore(root).read_policy("latest")[1]["weights"].values()
    return torch.cat([each.double().flatten() for each in weights if each.is_floating_point()])


def compiled(subject: Subject) -> str:
    count = 1 + math.ceil(_COMPARED_UPDATES / subject.updates_per_iteration)
    with scratch() as folder:

        def trained(name: str, iterations: int, compiles: bool) -> torch.Tensor:
            root = folder / name
            subject.train(_TASK, root, lambda _: None, num_iterations=iterations, compile=compiles)
            return _weights(root)

        try:
            ours = trained("compiled", count, True)
        except ConfigError as error:
            raise Skipped(
                error.message.partition("compile is True, but ")[2].partition(" Or set")[0]
                or error.message
            ) from None
        except TrainingError as error:
            raise Failed("the compiled run stopped", str(error)) from None
        eager, early = trained("eager", count, False), trained("early", 1, False)
    share = float(
        (ours - eager).nan_to_num().norm() / (eager - early).nan_to_num().norm().clamp(min=1e-6)
    )
    measured = f"the weights differ by {share:.1e} of their change"
    if share > _ROUNDING:
        raise Failed(
            measured,
            "A step probably reads something that a graph takes as fixed, such as shared memory "
            "or a file. Make it a buffer or a Hyperparameter, or set compile = False.",
        )
    return measured


def resume(subject: Subject) -> str:
    count = max(4, math.ceil(_RESUMED_UPDATES / subject.updates_per_iteration))

    def stop_half_way(trainer: Any) -> None:
        if trainer.progress.iteration == count // 2:
            trainer.request_checkpoint()
        elif trainer.progress.iteration > count // 2:
            raise StopTraining

    with scratch() as folder:
        unbroken = subject.train(_TASK, folder / "unbroken", lambda _: None, num_iterations=count)
        advice = [warning for warning in subject.warnings if "is not saved" in warning]
        try:
            subject.train(_TASK, folder / "broken", stop_half_way, num_iterations=count)
        except StopTraining:
            resumed = subject.train(_TASK, folder / "broken", lambda _: None, num_iterations=count)
    advice += [warning for warning in subject.warnings if "not exact" in warning]
    if resumed.weights_sha256 != unbroken.weights_sha256:
        raise Failed(
            "the weights differ from an unbroken run's",
            " ".join(advice)
            or "Some state is not saved: a global, a class attribute, a closure's variable or a "
            "random generator of its own. Make it a buffer, or name it in declare_state.",
        )
    return "the weights equal an unbroken run's"
