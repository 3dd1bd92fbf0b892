"""The process that trials are copies of. It does what each would, but runs no user code."""

import contextlib

from alf_like._process.startup import permanent_imports

with permanent_imports():
    import numpy as np
    import torch

    import alf_like.workflow.training  # noqa: F401
    from alf_like._capture import cpu, self_check
    from alf_like._capture.cpu import products
    from alf_like._process.template import serve_copies
    from alf_like.workflow._sweep import trial_main


def _prepare_to_compile() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A copy would wait for ever for OpenMP's threads, had any started.
    # A backward pass starts the driver and a thread for each GPU, and then no copy can make one.
    if torch.accelerator.current_accelerator() is None:
        self_check.obstacle()
    torch.set_num_threads(threads)
    if cpu.identity():
        with contextlib.suppress(OSError, RuntimeError):  # Each trial meets it too, and says so.
            products.runtime()


def _trial() -> None:
    np.random.seed()  # As in a new interpreter. Python sees to its own stream.
    torch.default_generator.seed()
    trial_main.main()


if __name__ == "__main__":
    serve_copies(_trial, _prepare_to_compile)
