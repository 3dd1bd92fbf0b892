"""What `train` prints when a run has finished: its result, and what to try next."""

from alf_like._storage.run_folder import is_offline, read_status
from alf_like.algorithms.base import Algorithm
from alf_like.bin._command import program, quoted
from alf_like.trainers import Run
from alf_like.workflow._play import screen


def _showing(render_modes: list[str]) -> str:
    """The flags with which `play` can show such an environment on this machine."""
    if screen.opens_window(render_modes):
        return "--render" if screen.has_display() else screen.FILM_FLAGS
    return "--render" if "human" in render_modes else ""


def print_closing(run: Run, algorithm: type[Algorithm]) -> None:
    status, root = read_status(run.root_dir), quoted(run.root_dir)
    results = algorithm.closing_results.items()
    found = (f", with {words.format(run.eval[tag])}" for tag, words in results if tag in run.eval)
    if status.get("samples") and not run.env_steps:
        print(
            f"Finished after {run.iteration:,} epoch{'s' * (run.iteration != 1)}{next(found, '')}."
        )
        if (best := status.get("best")) and best["iteration"] != run.iteration:
            print(f"Epoch {best['iteration']:,} did best on validation, so predict uses that one.")
    elif is_offline(status):
        print(f"Finished after {run.updates:,} updates{next(found, '')}.")
    else:
        print(f"Finished after {run.env_steps:,} environment steps{next(found, '')}.")
    name, _, flags = algorithm.closing_command.partition(" ")
    label = "Play it:" if name == "play" else "Use it:"
    flags = flags.replace("--render", _showing(status.get("render_modes", [])))
    usage = f"{program('alf-like')} {name} --root_dir {root} {flags}".rstrip()
    if is_offline(status) and not status.get("env_name"):
        label, usage = "Use it:", f"alf_like.load_policy({str(run.root_dir)!r})"
    print(f"  {label:16}{usage}")
    print(f"  See the curves: {program('tensorboard')} --logdir {root}")
