"""Every use of a private name of alf_like, so that a change of its internals is mended here.

Imports are inside the functions. The timed runs of `programs/training.py` call none of them, since
`against_commit` runs those with older packages.
"""


def replay_buffer(trainer):
    return trainer._parts.buffer


def stored_rows(buffer):
    """An `Experience` of all its rows, `[length, environments]`."""
    return buffer._table.tensors


def stored_bytes(buffer):
    return buffer._table.bytes.nbytes


def evaluate(trainer):
    """The mean return of one evaluation now, outside the run's timetable."""
    return trainer._parts.stage.evaluate()[1]


def actor_traffic(trainer):
    """Of one round of collection: its unrolls, and the bytes of the weights and of the steps."""
    from alf_like._distributed.actors.worker import packed

    source = trainer._parts.stage.collector.source
    unrolls = source._interval
    return unrolls, len(packed(trainer._parts.agent)), unrolls * stored_bytes(source.latest)


def role_of(command_line):
    """What a child process of a run with actors does."""
    roles = {"RayActor": "actors", "local_main": "actors", "ray_main": "driver"}
    return next((role for word, role in roles.items() if word in command_line), "rest of Ray")


def wrap_parts(wrap):
    """Replaces each function through which a run steps, acts, stores or updates.

    `wrap(function, part_of)` gives the replacement. `part_of` takes the function's first argument,
    and gives "environment", "acting", "replay" or "update".
    """
    from alf_like._capture.step import Captured
    from alf_like._runtime.loops.gymnasium_unroll import GymnasiumUnroll
    from alf_like._runtime.replay import Replay
    from alf_like.environments._batches.local import LocalEnvironment

    construct, parts = LocalEnvironment.__init__, {"acting": "acting", "the update": "update"}

    # With evaluation off, the only batch is for training.
    def construct_wrapped(batch, *arguments, **options):
        construct(batch, *arguments, **options)
        batch.steps[:] = (wrap(step, lambda _: "environment") for step in batch.steps)

    LocalEnvironment.__init__ = construct_wrapped
    GymnasiumUnroll.run = wrap(GymnasiumUnroll.run, lambda _: "acting")
    Replay.add = wrap(Replay.add, lambda _: "replay")
    Captured.run_some = wrap(Captured.run_some, lambda step: parts.get(step._name, "replay"))


def wrap_compiling_and_saving(wrap):
    """Replaces each function that traces or compiles a graph, or saves, by `wrap(function)`."""
    from alf_like._capture.graph_cache import GraphCache
    from alf_like.trainers._resume.checkpointer import Checkpointer

    for name in ("_new_graph", "_traced", "_compile"):
        setattr(GraphCache, name, wrap(getattr(GraphCache, name)))
    Checkpointer.save = wrap(Checkpointer.save)


def matrix_kernel():
    """The C function with which compiled updates multiply matrices."""
    from alf_like._capture.cpu.products import matmul

    return matmul()


def as_step(function, algorithm, compiles):
    """`function` as acting runs it: with the draws, and the checks before each call of a graph."""
    from alf_like._capture.step import Captured, CaptureMode
    from alf_like.core._streams import Stream

    return Captured("the search", function, algorithm, Stream(0), CaptureMode(compiles, compiles))


def compiled_bytes(function):
    """All the memory that `function` holds once it is compiled."""
    from alf_like._capture.cpu import Program
    from alf_like._capture.tracer import trace

    return Program(trace(function))._arena.nbytes()


def draw_baselines(files, path, decorate):
    """`report`'s figure for a paper. `decorate` gets each panel, with the files that it shows."""
    from alf_like.workflow._report import plots
    from alf_like.workflow._report.baselines import read_baselines
    from alf_like.workflow._report.comparison import compare

    comparisons = compare(read_baselines(list(map(str, files)), ()))
    with plots.styled(for_paper=True):
        figure = plots.paper_figure(comparisons)
        for axes, comparison in zip(figure.axes, comparisons):
            decorate(axes, {run.folder for run in comparison.runs})
        figure.savefig(path, dpi=110, pil_kwargs={"optimize": True})
