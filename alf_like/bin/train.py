"""Train from gin files, or resume the run in --root_dir."""

import signal

from absl import flags

from alf_like._process.signals import HANDLED_SIGNALS, handling_signals
from alf_like._process.startup import permanent_imports
from alf_like.bin import _command

_FLAGS = flags.FlagValues()
_command.define_gin_flags(_FLAGS)
flags.DEFINE_string(
    "root_dir", None, "The run's folder; by default runs/<last gin file>.", flag_values=_FLAGS
)
flags.DEFINE_bool(
    "check",
    False,
    "Only build the run, try one tiny iteration and describe it.",
    flag_values=_FLAGS,
)
flags.DEFINE_integer(
    "nproc", 1, "How many data-parallel ranks train on this machine.", flag_values=_FLAGS
)

_EXIT_TRY_AGAIN = 75


def _test_result(results: dict[str, float]) -> str:
    if (accuracy := results.get("eval/test_acc")) is not None:
        return f", with a test accuracy of {accuracy:.1f}%"
    loss = results.get("eval/test_loss")
    return "" if loss is None else f", with a test loss of {loss:.4g}"


def _train() -> int:
    with permanent_imports():
        from alf_like._distributed.group import launched_rank
        from alf_like._storage.run_folder import read_status
        from alf_like.workflow.training import _check, train

    if _FLAGS.check:
        print(_check(_FLAGS.gin_file, _FLAGS.gin_param, _FLAGS.root_dir))
        print(f"The configuration works{' on one rank' * (_FLAGS.nproc > 1)}. Nothing was written.")
        return 0
    run = train(_FLAGS.gin_file, _FLAGS.gin_param, _FLAGS.root_dir, _FLAGS.nproc)
    if run.state != "finished":
        return _EXIT_TRY_AGAIN
    if launched_rank():
        return 0
    command, root = _command.program("alf-like"), _command.quoted(run.root_dir)
    status = read_status(run.root_dir)
    if (error := run.eval.get("Metrics/rand_error")) is not None:
        print(f"Finished after {run.env_steps:,} steps, with a Rand error of {error:.3f}.")
        print(f"  Use it:         {command} predict --root_dir {root} --input PATH --output FOLDER")
    elif status.get("samples") and not run.env_steps:
        epochs = f"{run.iteration:,} epoch{'s' * (run.iteration != 1)}"
        print(f"Finished after {epochs}{_test_result(run.eval)}.")
        if (best := status.get("best")) and best["iteration"] != run.iteration:
            print(f"Epoch {best['iteration']:,} did best on validation, so predict uses that one.")
        print(f"  Use it:         {command} predict --root_dir {root} --input PATH")
    else:
        score = run.eval.get("Metrics/AverageReturn")
        result = "" if score is None else f", with an evaluation return of {score:,.1f}"
        print(f"Finished after {run.env_steps:,} environment steps{result}.")
        print(f"  Play it:        {command} play --root_dir {root} --render")
    print(f"  See the curves: {_command.program('tensorboard')} --logdir {root}")
    return 0


def main(arguments: list[str] | None = None) -> None:
    # This is what `handling_signals` puts back, so that a late signal cannot change the exit code.
    for number in HANDLED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with handling_signals():
        _command.run("train", __doc__, _FLAGS, _train, arguments)


if __name__ == "__main__":
    main()
