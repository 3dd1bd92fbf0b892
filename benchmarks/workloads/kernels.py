"""The networks whose updates the `kernels` suite times, as an example and further bindings."""

_SHORT_REPLAY = [
    "TrainerConfig.initial_collect_steps = 400",
    "TrainerConfig.replay_buffer_length = 1000",
]
NETWORKS = {
    "minatar": ("rainbow_minatar_breakout", []),
    "atari": ("rainbow_atari", _SHORT_REPLAY),
    "connect_four": ("muzero_connect_four", []),
    "transformer": ("rainbow_minatar_breakout", ["QNetwork.encoder_ctor = @RowTransformer"]),
}
