"""Times one workload with our Adam and with torch's."""

import contextlib

from benchmarks.harness.stopwatch import TimeIsUp
from benchmarks.programs.training import run_alf_like, stopwatch

# What the workloads' files and their algorithms' defaults give our Adam.
SETTINGS = {
    "ppo": {"lr": 3e-4, "eps": 1e-5, "gradient_clipping": 0.5, "clip_by_global_norm": True},
    "sac": {"lr": 3e-4},
}
OPTIMIZERS = {
    "ppo": ["PPOAlgorithm.optimizer"],
    "sac": [f"SacAlgorithm.{name}_optimizer" for name in ("actor", "critic", "alpha")],
}


def race(workload, repeats, seconds):
    """The stopwatch's results of each round, by contestant."""
    import torch

    import alf_like

    kind = workload.partition("_")[0]

    @alf_like.configurable
    def torchs_adam(fused):
        return alf_like.optimizers.TorchOptimizer(torch.optim.Adam, fused=fused, **SETTINGS[kind])

    replaced = [f"{key} = @torchs_adam()" for key in OPTIMIZERS[kind]]
    replaced.append("TrainerConfig.unused_bindings = 'warn'")  # The file sets our Adam's rate.
    sides = {
        "ours": [],
        "torch": [*replaced, "torchs_adam.fused = None"],
        "fused": [*replaced, "torchs_adam.fused = True"],
    }
    runs = {side: [] for side in sides}
    for side in list(sides) * repeats:
        watch = stopwatch(workload, seconds)
        with contextlib.suppress(TimeIsUp):
            run_alf_like(workload, watch, *sides[side], compile=True)
        runs[side].append(watch.results())
    return runs
